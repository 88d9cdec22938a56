"""Processes that each keep a share of the images and normalise it on request."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import numpy as np

from vkfuse_daemon.commands.demo import maths
from vkfuse_daemon.commands.demo.images import Values

Outcome = TypeVar("Outcome")

_MAX_WORKERS = 4

# A worker's own. They stay there so that the timing leaves out the pipe to its parent.
_stacks: list[Values] = []
_results: list[Values] = []


def _keep(stacks: Sequence[Values]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    _stacks[:] = stacks


def _normalize(library: str) -> None:
    _results[:] = [np.asarray(maths.normalized(maths.LIBRARIES[library], stack)) for stack in _stacks]


def _hand_over() -> list[Values]:
    return _results


class Team:
    """`stacks` and `results()` are in the same order."""

    def __init__(self, stack: contextlib.ExitStack, stacks: Sequence[Values]) -> None:
        parts = [part for each in stacks for part in np.array_split(each, min(len(each), _MAX_WORKERS))]
        shares = [parts[first::_MAX_WORKERS] for first in range(min(len(parts), _MAX_WORKERS))]
        context = multiprocessing.get_context("spawn")
        self.stacks = [part for share in shares for part in share]
        self.size = len(shares)
        self._workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in shares]
        for future in [worker.submit(_keep, share) for worker, share in zip(self._workers, shares, strict=True)]:
            future.result()

    def _in_each(self, function: Callable[..., Outcome], *args: object) -> list[Outcome]:
        futures = [worker.submit(function, *args) for worker in self._workers]
        return [future.result() for future in futures]

    def normalize(self, library: str) -> None:
        self._in_each(_normalize, library)

    def results(self) -> list[Values]:
        return [result for share in self._in_each(_hand_over) for result in share]


@contextlib.contextmanager
def team_for(stacks: Sequence[Values]) -> Iterator[Team]:
    with contextlib.ExitStack() as stack:
        yield Team(stack, stacks)

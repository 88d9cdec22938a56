"""Calling a provider as the daemon's event loop does."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.plan import Group
from vkfuse_providers.oracle import Values
from vkfuse_providers.spec import Awaited, HostBytes, Latch, Provider, Steps, Task

_PATIENCE_S = 120
_POLL_S = 0.0002
# What outputs hold beforehand. It is no bool, and no likely answer in any other dtype.
_POISON = 0xE5


class Fault(Exception):
    """The provider has broken the specification."""


class Run(NamedTuple):
    """A group, with flat arrays and scalars for it."""

    group: Group
    inputs: Sequence[Values]
    scalars: Sequence[bytes]


class Bench:
    def __init__(self, provider: Provider[Any]) -> None:
        self.provider = provider

    def _wait(self, awaited: Awaited | None) -> None:
        provider, deadline = self.provider, time.monotonic() + _PATIENCE_S
        while provider.is_full or not (awaited is None or awaited.done()):
            if time.monotonic() > deadline:
                raise Fault(f"its work did not end within {_PATIENCE_S} s")
            if provider.has_work:
                provider.submit()
            elif isinstance(awaited, Future) and not awaited.done():
                wait([awaited], 25 * _POLL_S)
            else:
                time.sleep(_POLL_S)
            provider.collect()

    def _turns(self, steps: Steps) -> Iterator[None]:
        if not isinstance(steps, Iterable):
            raise Fault(f"it returned {steps!r} in place of steps: return (), or yield as a generator")

        def delegated() -> Any:
            yield from steps

        work, error = delegated(), None
        with contextlib.suppress(StopIteration):
            while True:
                awaited = next(work) if error is None else work.throw(error)
                if not isinstance(awaited, Future | Latch | None):
                    raise Fault(f"its steps gave a {type(awaited).__name__}: only None, a Future or a Latch will do")
                yield
                self._wait(awaited)
                error = awaited.exception() if isinstance(awaited, Future) else None

    def drive(self, *steps: Steps) -> None:
        """Several take turns, as the work of several clients does."""
        for _ in itertools.zip_longest(*map(self._turns, steps)):
            pass

    def settle(self) -> None:
        self.drive([self.provider.finish()])

    def write(self, buffer: Any, values: Values, start: int = 0) -> None:
        raw = values.ravel().view(np.uint8).copy()
        self.drive(self.provider.upload(buffer, start, HostBytes(raw.data)))
        raw[:] = ~raw  # the daemon uses this memory again

    def read(self, buffer: Any, nbytes: int, start: int = 0) -> Values:
        raw = np.full(nbytes, _POISON, np.uint8)
        self.drive(self.provider.download(buffer, start, HostBytes(raw.data)))
        return raw.copy()

    @contextlib.contextmanager
    def holding(self, arrays: Sequence[Values]) -> Iterator[list[Any]]:
        with contextlib.ExitStack() as stack:
            buffers = []
            for values in arrays:
                buffers.append(buffer := self.provider.allocate(values.nbytes))
                stack.callback(self.provider.free, buffer)
                self.write(buffer, values)
            yield buffers

    def results(self, task: Task[Any], *runs: Run) -> list[list[Values]]:
        """Each run's flat results. Raises Fault if the task writes to anything else."""
        slots, bystander = runs[0].group.results(), np.full(256, _POISON, np.uint8)
        blank = [np.full(slot.nbytes, _POISON, np.uint8) for slot in slots]
        with contextlib.ExitStack() as stack:
            hold = [
                [stack.enter_context(self.holding(each)) for each in (run.inputs, blank, [bystander])] for run in runs
            ]
            self.drive(*(task(ins, outs, list(run.scalars)) for run, (ins, outs, _) in zip(runs, hold, strict=True)))
            found = []
            for run, (ins, outs, (beside,)) in zip(runs, hold, strict=True):
                found.append(
                    [self.read(x, slot.nbytes).view(DTYPES[slot.dtype]) for x, slot in zip(outs, slots, strict=True)]
                )
                for number, (buffer, values) in enumerate(zip(ins, run.inputs, strict=True)):
                    if self.read(buffer, values.nbytes).tobytes() != values.tobytes():
                        raise Fault(f"it changed its input {number}: arrays are shared, and must stay as they are")
                if (self.read(beside, bystander.size) != bystander).any():
                    raise Fault("it wrote past its outputs, into another array")
            return found

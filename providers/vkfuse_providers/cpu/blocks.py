"""Cutting a shape into blocks that fit the cache, and sharing them among threads."""

import contextlib
import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import layout
from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Shape
from vkfuse_providers.cpu.memory import aligned
from vkfuse_providers.cpu.turns import checkpoint, current
from vkfuse_providers.spec import Stoppable

Block: TypeAlias = tuple[slice, ...]
T = TypeVar("T")
R = TypeVar("R")

# Large enough that a NumPy call outweighs its overhead and the hand-over of the GIL, small enough for the L2 cache.
BLOCK_SIZE = 1 << 16
_ITEMS_PER_ROUND = 256


block_shape = functools.partial(layout.block_shape, size=BLOCK_SIZE)


def cuts(n: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, n)) for start in range(0, n, length)]


def blocks(shape: Shape, lengths: Shape) -> Iterator[Block]:
    return itertools.product(*map(cuts, shape, lengths))


def block_count(shape: Shape, lengths: Shape) -> int:
    return math.prod(-(-n // length) for n, length in zip(shape, lengths, strict=True))


def shape_of(block: Block) -> Shape:
    return tuple([part.stop - part.start for part in block])


class _Registers(threading.local):
    """Each thread's scratch arrays. They stay in its cache from block to block, where new arrays would fault.

    An expression's steps number theirs from 0 up, and whatever else needs one takes a negative number.
    """

    # Sets that no thread has at present. The last is the likeliest to be in a cache.
    _spare: ClassVar[list[dict[int, NDArray[np.uint8]]]] = []

    def __init__(self) -> None:
        self.buffers: dict[int, NDArray[np.uint8]] = {}

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """For the threads that run groups. There may be one for each client, and they must not each keep a set."""
        with contextlib.suppress(IndexError):
            self.buffers = self._spare.pop()
        try:
            yield
        finally:
            self._spare.append(self.buffers)
            self.buffers = {}

    def trim(self) -> None:
        self._spare.clear()

    def get(self, number: int, shape: Shape, dtype: DType) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self.buffers.get(number)
        if buffer is None or buffer.size < nbytes:
            buffer = self.buffers[number] = aligned(nbytes)
        return np.ndarray(shape, dtype, buffer)


registers = _Registers()


@dataclass(frozen=True)
class Threads:
    """The calling thread, and `count - 1` helpers from a pool that all groups share."""

    pool: ThreadPoolExecutor
    count: int

    def at_most(self, count: int) -> "Threads":
        return Threads(self.pool, max(1, min(count, self.count)))

    def left_for_each(self, shape: Shape, lengths: Shape) -> "Threads":
        """For the work inside a block, when the blocks themselves are shared out."""
        return self.at_most(self.count // block_count(shape, lengths))

    def _round(self, function: Callable[[T], R], batch: Sequence[T]) -> list[R]:
        """Each thread takes the next item when it is free, so one that starts late or loses its core holds up none."""
        if len(batch) == 1:
            checkpoint()
            return [function(batch[0])]
        results: dict[int, R] = {}
        waiting = deque(enumerate(batch))

        def work() -> None:
            with np.errstate(all="ignore"):
                while True:
                    try:
                        index, item = waiting.popleft()
                    except IndexError:
                        return
                    checkpoint()
                    results[index] = function(item)

        def help_with(helped: Stoppable | None) -> None:
            current.work = helped
            try:
                work()
            finally:
                current.work = None

        futures = [self.pool.submit(help_with, current.work) for _ in range(min(self.count, len(batch)) - 1)]
        try:
            work()
        finally:
            waiting.clear()
            if started := [future for future in futures if not future.cancel()]:
                wait(started)  # nothing may still write to a buffer once the task has failed
        for future in started:
            future.result()
        return [results[index] for index in range(len(batch))]

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, whichever thread made them. Only a bounded number are held at once."""
        if self.count == 1:
            for item in items:
                checkpoint()
                yield function(item)
            return
        items = iter(items)
        while batch := list(itertools.islice(items, _ITEMS_PER_ROUND)):
            yield from self._round(function, batch)

    def each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        for _ in self.map(function, items):
            pass

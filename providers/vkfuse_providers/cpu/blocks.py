"""Cutting a shape into blocks that fit the cache, and sharing them among threads."""

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Shape

Block: TypeAlias = tuple[slice, ...]
T = TypeVar("T")
R = TypeVar("R")

# Large enough that a NumPy call outweighs its overhead and the hand-over of the GIL, small enough for the L2 cache.
BLOCK_SIZE = 1 << 16
_ITEMS_PER_ROUND = 1024


def block_shape(shape: Shape, order: Sequence[int] | None = None, size: int = BLOCK_SIZE) -> Shape:
    """Lengths of a block of at most `size` elements, filled along the axes in `order` (by default, last to first)."""
    lengths = [1] * len(shape)
    for axis in reversed(range(len(shape))) if order is None else order:
        pieces = -(-shape[axis] // max(size, 1))
        lengths[axis] = -(-shape[axis] // pieces)
        size //= lengths[axis]
    return tuple(lengths)


def cuts(n: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, n)) for start in range(0, n, length)]


def blocks(shape: Shape, lengths: Shape) -> Iterator[Block]:
    return itertools.product(*map(cuts, shape, lengths))


def shape_of(block: Block) -> Shape:
    return tuple([part.stop - part.start for part in block])


class _Registers(threading.local):
    """Each thread's scratch arrays. They stay in its cache from block to block, where new arrays would fault.

    An expression's steps number theirs from 0 up, and whatever else needs one takes a negative number.
    """

    def __init__(self) -> None:
        self.buffers: dict[int, NDArray[np.uint8]] = {}

    def get(self, number: int, shape: Shape, dtype: DType) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self.buffers.get(number)
        if buffer is None or buffer.size < nbytes:
            buffer = self.buffers[number] = np.empty(nbytes, np.uint8)
        return np.ndarray(shape, dtype, buffer)


registers = _Registers()


class Threads:
    def __init__(self) -> None:
        self.count = len(os.sched_getaffinity(0))
        self._pool = ThreadPoolExecutor(self.count, "vkfuse-block")

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, whichever thread made them. Only a bounded number are held at once."""

        def run(share: Sequence[T]) -> list[R]:
            with np.errstate(all="ignore"):
                return [function(item) for item in share]

        items = iter(items)
        while batch := list(itertools.islice(items, _ITEMS_PER_ROUND)):
            first, *others = (batch[part] for part in cuts(len(batch), -(-len(batch) // self.count)))
            futures = [self._pool.submit(run, share) for share in others]
            try:
                results = run(first)
            finally:
                wait(futures)  # nothing may still write to a buffer once the task has failed
            yield from results
            for future in futures:
                yield from future.result()

    def each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        for _ in self.map(function, items):
            pass

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

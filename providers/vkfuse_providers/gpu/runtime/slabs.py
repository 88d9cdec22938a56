"""Device memory: arrays are blocks of a few large slabs, since a buffer of their own would cost half a millisecond."""

import bisect
import itertools
from dataclasses import dataclass
from typing import TypeAlias

from msgspec import Struct

from vkfuse_providers.gpu.runtime.driver import Memory

ALIGNMENT = 256


@dataclass(eq=False, slots=True)
class Slab:
    memory: Memory
    nbytes: int
    pool: "Slabs"
    number: int
    # The last wave that used any block that has since been freed.
    freed_at: int = 0


class Block(Struct, eq=False):
    slab: Slab
    start: int
    nbytes: int
    # The last waves that wrote the block, and that used it in any way.
    written_at: int = 0
    used_at: int = 0
    # The first wave of the submission whose uploads last wrote part of it.
    uploaded_at: int = 0


# An array: one block, or one for each page if it is larger than a binding.
Pages: TypeAlias = tuple[Block, ...]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Slabs:
    """Best fit, with freed neighbours joined. It does no I/O."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.free_nbytes = 0
        self._slabs: dict[int, Slab] = {}
        self._numbers = itertools.count()
        # Holes as sorted (length, slab, start), and by their two ends.
        self._holes: list[tuple[int, int, int]] = []
        self._length_from: dict[tuple[int, int], int] = {}
        self._length_to: dict[tuple[int, int], int] = {}

    def _open(self, number: int, start: int, length: int) -> None:
        bisect.insort(self._holes, (length, number, start))
        self._length_from[number, start] = self._length_to[number, start + length] = length
        self.free_nbytes += length

    def _close(self, number: int, start: int, length: int) -> None:
        del self._holes[bisect.bisect_left(self._holes, (length, number, start))]
        del self._length_from[number, start], self._length_to[number, start + length]
        self.free_nbytes -= length

    def add(self, memory: Memory, nbytes: int) -> None:
        slab = Slab(memory, nbytes, self, next(self._numbers))
        self._slabs[slab.number] = slab
        self.nbytes += nbytes
        self._open(slab.number, 0, nbytes)

    def take(self, nbytes: int) -> Block | None:
        nbytes = aligned(nbytes)
        index = bisect.bisect_left(self._holes, (nbytes,))
        if index == len(self._holes):
            return None
        length, number, start = self._holes[index]
        self._close(number, start, length)
        if length > nbytes:
            self._open(number, start + nbytes, length - nbytes)
        slab = self._slabs[number]
        return Block(slab, start, nbytes, slab.freed_at, slab.freed_at)

    def take_all(self) -> list[Block]:
        """Each hole as a block."""
        return [block for length, _, _ in self._holes.copy() if (block := self.take(length))]

    def give_back(self, block: Block) -> None:
        slab, start, end = block.slab, block.start, block.start + block.nbytes
        slab.freed_at = max(slab.freed_at, block.used_at)
        if before := self._length_to.get((slab.number, start), 0):
            self._close(slab.number, start - before, before)
        if after := self._length_from.get((slab.number, end), 0):
            self._close(slab.number, end, after)
        self._open(slab.number, start - before, before + block.nbytes + after)

    def empty(self) -> list[Slab]:
        return [slab for slab in self._slabs.values() if self._length_from.get((slab.number, 0)) == slab.nbytes]

    def remove(self, slab: Slab) -> None:
        self._close(slab.number, 0, slab.nbytes)
        self.nbytes -= slab.nbytes
        del self._slabs[slab.number]

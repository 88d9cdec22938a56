"""Blocks that are set aside for one run, and cut up for it alone."""

from collections.abc import Sequence

from vkfuse_providers.gpu.runtime.slabs import Block, Pages, Slabs, aligned
from vkfuse_providers.spec import Change

# Up to this, it is quicker to set aside the sum of all allocations than to work out how they share.
_MAX_SUM_NBYTES = 1 << 20


def _pages(nbytes: int, page_nbytes: int) -> list[int]:
    return [min(page_nbytes, nbytes - start) for start in range(0, nbytes, page_nbytes)]


def _shortfall(changes: Sequence[Change], arena_nbytes: int, page_nbytes: int) -> int:
    """The size of the first block that an arena would have no hole for, or 0."""
    holes, live = Slabs(), dict[int, list[Block]]()
    for nbytes in _pages(arena_nbytes, page_nbytes):
        holes.add(None, nbytes)
    for number, wanted_nbytes in changes:
        for block in live.pop(number, ()):
            holes.give_back(block)
        for nbytes in _pages(wanted_nbytes, page_nbytes):
            if (taken := holes.take(nbytes)) is None:
                return aligned(nbytes)
            live.setdefault(number, []).append(taken)
    return 0


def arena_nbytes(changes: Sequence[Change], page_nbytes: int) -> int:
    """A size in which these find room. Freed blocks leave holes, so that may be more than is ever live at once."""
    live_nbytes = nbytes = sum_nbytes = 0
    for _, change in changes:
        sum_nbytes += aligned(max(change, 0))
        live_nbytes += aligned(change) if change > 0 else -aligned(-change)
        nbytes = max(nbytes, live_nbytes)
    if sum_nbytes <= min(_MAX_SUM_NBYTES, page_nbytes):
        return sum_nbytes
    while shortfall := _shortfall(changes, nbytes, page_nbytes):
        nbytes = aligned(nbytes + max(shortfall // 2, nbytes // 16))
    return nbytes


class Arena:
    """What it hands out are ordinary blocks of their slabs, which may outlive it."""

    def __init__(self, pages: Pages) -> None:
        self._holes = Slabs()
        for page in pages:
            self._holes.add(page, page.nbytes)
        # For each block that is out, its twin among the holes.
        self._out: dict[Block, Block] = {}

    @staticmethod
    def _in_its_slab(inner: Block) -> Block:
        page = inner.slab.memory
        assert isinstance(page, Block)
        used_at = max(page.used_at, inner.used_at)
        return Block(page.slab, page.start + inner.start, inner.nbytes, used_at, used_at)

    def take(self, nbytes: int) -> Block | None:
        if (inner := self._holes.take(nbytes)) is None:
            return None
        self._out[block := self._in_its_slab(inner)] = inner
        return block

    def take_back(self, block: Block) -> bool:
        """Whether it was from here."""
        if (inner := self._out.pop(block, None)) is not None:
            inner.used_at = block.used_at
            self._holes.give_back(inner)
        return inner is not None

    def rest(self) -> Pages:
        return tuple(map(self._in_its_slab, self._holes.take_all()))

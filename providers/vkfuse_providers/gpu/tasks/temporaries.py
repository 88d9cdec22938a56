"""Where the temporaries of a joined plan lie in the workspace.

Best fit decides which lie above which. That order keeps them apart at any sizes, so other sizes only add up offsets.
"""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from vkfuse_providers.gpu.runtime.slabs import Block, Slabs

_UNLIMITED_NBYTES = 1 << 60
# An order is given up for sizes at which it takes so much more room, for each byte in use, than it did at its own.
_MAX_SPREAD = 1.25


class Turnover(NamedTuple):
    """The numbers of the temporaries that a step is the first to use, and the last."""

    taken: Sequence[int]
    freed: Sequence[int]


class Temporaries:
    """Each has one turnover that takes it and one that frees it."""

    def __init__(self, turnovers: Sequence[Turnover]) -> None:
        self._turnovers = turnovers
        self._numbers = [number for taken, freed in turnovers for number in (*taken, *freed)]
        self._signs = [sign for taken, freed in turnovers for sign in [1] * len(taken) + [-1] * len(freed)]
        # Pairs that are neighbours at some time, the lower one first. They are sorted from the bottom up.
        self._order: list[tuple[int, int]] | None = None
        self._spread = 1.0

    def lay_out(self, sizes: Sequence[int], max_nbytes: int) -> tuple[list[int], int] | None:
        """For aligned sizes, their starts and the end of the highest. None if that would pass `max_nbytes`."""
        changes = map(operator.mul, self._signs, map(sizes.__getitem__, self._numbers))
        if not (used_nbytes := max(itertools.accumulate(changes), default=0)):
            return [], 0
        if used_nbytes <= max_nbytes:
            starts, end = self._stacked(sizes)
            if end > min(max_nbytes, _MAX_SPREAD * self._spread * used_nbytes):
                self._order = self._best_fit(sizes)
                starts, end = self._stacked(sizes)
                self._spread = end / used_nbytes
            if end <= max_nbytes:
                return starts, end
        return None

    def _stacked(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        if self._order is None:
            return [], _UNLIMITED_NBYTES
        starts = [0] * len(sizes)
        for lower, upper in self._order:
            if (end := starts[lower] + sizes[lower]) > starts[upper]:
                starts[upper] = end
        return starts, max(map(operator.add, starts, sizes))

    def _best_fit(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        holes, blocks, live, pairs = Slabs(), dict[int, Block](), list[int](), list[tuple[int, int]]()
        holes.add(None, _UNLIMITED_NBYTES)

        def start_of(number: int) -> int:
            return blocks[number].start

        for taken, freed in self._turnovers:
            for number in taken:
                block = holes.take(sizes[number])
                assert block is not None
                blocks[number] = block
                live.insert(place := bisect.bisect(live, block.start, key=start_of), number)
                pairs += itertools.pairwise(live[max(place - 1, 0) : place + 2])
            for number in freed:
                holes.give_back(blocks[number])
                live.remove(number)
        return sorted(pairs, key=lambda pair: start_of(pair[0]))

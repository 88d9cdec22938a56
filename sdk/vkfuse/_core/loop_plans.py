"""The plans of one loop's blocks. Offsets and lengths that differ between two blocks become scalars of their plan.

A new size would cost the daemon some work for each group, and a new scalar costs it next to nothing. Each loop finds
out for itself which numbers move, so that its sums are taken in an order that does not depend on what ran before.
"""

import itertools
import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkfuse_plan.dtypes import as_bytes
from vkfuse_plan.fusion import moving_parts
from vkfuse_plan.fusion.moving_parts import PLACED, Rewritten, Unsuited
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.fusion.traces import ATTR, DTYPE, FIRST, OP, SECOND, SHAPE, Trace
from vkfuse_plan.limits import MAX_PLANS
from vkfuse_plan.recent import Recent

_MAX_FAMILIES, _MAX_CACHED_ROWS = 128, 1 << 17
_MIN_CAPACITY = 64
# Up to this size, padding costs less than a further plan would.
_FREE_PADDING_NBYTES = 1 << 20

_strides, _is_one, _as_int32 = operator.attrgetter("strides"), (1).__eq__, struct.Struct("<i").pack


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: tuple([items[at] for at in places])


class Moving(NamedTuple):
    """A plan for a traced graph. It takes `scalars` after the graph's own."""

    planned: Planned
    scalars: list[bytes]


class _General:
    """A rewritten graph, and its plan for the latest scalars."""

    def __init__(self, rewritten: Rewritten) -> None:
        self.rewritten, self.largest_nbytes = rewritten, rewritten.largest_nbytes
        self._constants, self._pick = as_bytes(rewritten.constants), _picker(rewritten.spots)
        self._planned: Planned | None = None

    def plan(self, planner: PlanCache, scalars: list[np.generic], numbers: Sequence[int]) -> Moving:
        planned, moving = self._planned, self._pick(numbers)
        if planned is None or planned.conditions:
            scalars = [*scalars, *self.rewritten.constants, *np.array(moving, np.int32)]
            if planned is None or not planned.suits(scalars):
                planned = planner.plan(Trace(self.rewritten.key, [], [], scalars))
                slots = dict(planned.stored)
                stored = [(row, slots[twin]) for row, twin in reversed(self.rewritten.twins) if twin in slots]
                self._planned = planned = planned._replace(stored=tuple(stored))
        return Moving(planned, [*self._constants, *map(_as_int32, moving)])


# None for those that cannot be rewritten.
_generals = Recent[Hashable, list[_General | None]](MAX_PLANS, _MAX_CACHED_ROWS)


class _Family:
    """A loop's blocks that differ only in their numbers, of which the first `length_count` are lengths."""

    def __init__(self, name: Hashable, numbers: tuple[int, ...], length_count: int) -> None:
        self._name, self._first, self._length_count = name, numbers, length_count
        self._take([False] * len(numbers))

    def _take(self, is_moving: list[bool]) -> None:
        self._is_moving, self.has_moved = is_moving, any(is_moving)
        self._pick_fixed = _picker([spot for spot, moves in enumerate(is_moving) if not moves])
        self._fixed = self._pick_fixed(self._first)
        self.moving_lengths = _picker([spot for spot in range(self._length_count) if is_moving[spot]])
        self._by_capacity: dict[int, _General | None] = {}

    def meet(self, numbers: tuple[int, ...]) -> None:
        if self._pick_fixed(numbers) != self._fixed:
            self._take(list(map(operator.or_, self._is_moving, map(operator.ne, numbers, self._first))))

    def general(self, traced: Trace, capacity: int) -> _General | None:
        if capacity not in self._by_capacity:
            if (found := _generals.get(key := (self._name, bytes(self._is_moving), self._fixed, capacity))) is None:
                try:
                    found = [_General(moving_parts.rewritten(traced.key, self._is_moving, capacity))]
                except Unsuited:
                    found = [None]
                _generals.put(key, found, len(traced.nodes))
            self._by_capacity[capacity] = found[0]
        return self._by_capacity[capacity]


class LoopPlans:
    def __init__(self) -> None:
        self._families = Recent[Hashable, _Family](_MAX_FAMILIES)

    def plan(self, planner: PlanCache, traced: Trace, max_nbytes: int) -> Moving | None:
        """None if the block has to be planned as it is. No part that moves has more than `max_nbytes`."""
        rows, roots, is_fused = traced.key
        names, shapes, attrs = rows.column(OP), rows.column(SHAPE), rows.column(ATTR)
        if not (max_nbytes and is_fused) or PLACED.isdisjoint(names):
            return None
        is_placed = list(map(PLACED.__contains__, names))
        placed, others = list(itertools.compress(attrs, is_placed)), map(operator.not_, is_placed)
        numbers = moving_parts.numbers_of(shapes, placed)
        length_count = len(numbers) - len(placed)
        name = (
            names, rows.column(FIRST), rows.column(SECOND), rows.column(DTYPE), roots, bytes(map(len, shapes)),
            bytes(map(_is_one, numbers[:length_count])), *map(_strides, placed), *itertools.compress(attrs, others),
        )  # fmt: skip
        if (family := self._families.get(name)) is None:
            self._families.put(name, _Family(name, numbers, length_count))
            return None
        family.meet(numbers)
        if not family.has_moved:
            return None
        lengths = family.moving_lengths(numbers)
        longest = max(lengths, default=0)
        general = family.general(traced, capacity := max(_MIN_CAPACITY, 1 << (longest - 1).bit_length()))
        if general is not None and lengths and general.largest_nbytes > _FREE_PADDING_NBYTES:
            if 4 * min(lengths) < capacity:
                return None
            if longest <= capacity * 3 // 4:
                general = family.general(traced, capacity * 3 // 4)
        if general is None or general.largest_nbytes > max_nbytes:
            return None
        return general.plan(planner, traced.scalars, numbers)

"""The plans of one loop's blocks. Offsets and lengths that differ between its rounds become scalars of their plan.

A new size would cost the daemon some work for each group, and a new scalar costs it next to nothing. Each loop finds
out for itself which numbers move, so that its sums are taken in an order that does not depend on what ran before.
"""

import itertools
import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from vkfuse._core.rounds import Motion, Motions
from vkfuse_plan import ops
from vkfuse_plan.dtypes import as_bytes
from vkfuse_plan.fusion import moving_parts
from vkfuse_plan.fusion.moving_parts import PLACED, Rewritten, Unsuited
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.fusion.traces import ATTR, DTYPE, FIRST, OP, SECOND, SHAPE, WIDTH, Key, Rows, Trace
from vkfuse_plan.limits import MAX_PLANS
from vkfuse_plan.recent import Recent

_MAX_FAMILIES, _MAX_CACHED_ROWS = 128, 1 << 17
_MIN_CAPACITY = 64
# Up to this size, padding costs less than a further plan would.
_FREE_PADDING_NBYTES = 8 << 20

_strides, _is_one, _as_int32 = operator.attrgetter("strides"), (1).__eq__, struct.Struct("<i").pack


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: tuple([items[at] for at in places])


class _Name(Struct, frozen=True, cache_hash=True):
    """All of a block but its lengths and offsets."""

    parts: tuple[Hashable, ...]


class Limits(NamedTuple):
    """For a part that moves, and for the array that it is a part of."""

    part_nbytes: int
    array_nbytes: int


class BlockPlan(NamedTuple):
    """A plan for a traced graph. It takes `scalars` after the graph's own."""

    planned: Planned
    scalars: list[bytes]


class _General:
    """A rewritten graph, and its plan for the latest scalars."""

    def __init__(self, rewritten: Rewritten, is_moving: Sequence[bool]) -> None:
        ranks = list(itertools.accumulate(is_moving, initial=0))
        self.rewritten = rewritten
        self.largest_nbytes, self.array_nbytes = rewritten.largest_nbytes, rewritten.array_nbytes
        self._constants, self._pick = as_bytes(rewritten.constants), _picker([ranks[spot] for spot in rewritten.spots])
        self._planned: Planned | None = None

    def plan(self, planner: PlanCache, scalars: list[np.generic], numbers: Sequence[int]) -> BlockPlan:
        """`numbers` are those that move."""
        planned, moving = self._planned, self._pick(numbers)
        if planned is None or planned.conditions:
            scalars = [*scalars, *self.rewritten.constants, *np.array(moving, np.int32)]
            if planned is None or not planned.suits(scalars):
                planned = planner.plan(Trace(self.rewritten.key, [], [], scalars))
                slots = dict(planned.stored)
                stored = [(row, slots[twin]) for row, twin in reversed(self.rewritten.twins) if twin in slots]
                self._planned = planned = planned._replace(stored=tuple(stored))
        return BlockPlan(planned, [*self._constants, *map(_as_int32, moving)])


# Each has one item, which is None for a graph that cannot be rewritten.
_generals = Recent[Hashable, list[_General | None]](MAX_PLANS, _MAX_CACHED_ROWS)


class _Parts:
    """Takes the moving numbers out of rows that have all else in common with these, without a look at each row."""

    def __init__(self, rows: Rows, is_moving: Sequence[bool]) -> None:
        names, shapes = rows.column(OP), rows.column(SHAPE)
        moves = iter(is_moving)
        axes = [list(itertools.islice(moves, len(shape))) for shape in shapes]
        offsets = {row: next(moves) for row, op in enumerate(names) if op in PLACED}
        sized = [row for row, each in enumerate(axes) if any(each)]
        placed = [row for row, moved in offsets.items() if moved or (names[row] == ops.VIEW and any(axes[row]))]
        shape_cells, attr_cells = [WIDTH * row + SHAPE for row in sized], [WIDTH * row + ATTR for row in placed]
        self._shapes, self._attrs = _picker(shape_cells), _picker(attr_cells)
        self._others = _picker(sorted(set(range(len(rows.cells))).difference(shape_cells, attr_cells)))
        flags = [*[moved for row in sized for moved in axes[row]], *map(offsets.__getitem__, placed)]
        self._moving, self._fixed = (_picker([at for at, x in enumerate(flags) if x is kind]) for kind in (True, False))
        self.length_count = sum(map(sum, axes))
        self._outline = self._split(rows.cells)[0]

    def _split(self, cells: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        shapes, attrs = self._shapes(cells), self._attrs(cells)
        numbers = moving_parts.numbers_of(shapes, attrs)
        return (self._others(cells), bytes(map(len, shapes)), list(map(_strides, attrs)), self._fixed(numbers)), numbers

    def moving(self, rows: Rows) -> tuple[int, ...] | None:
        """Lengths first. None for other rows of the same count."""
        try:
            outline, numbers = self._split(rows.cells)
        except (AttributeError, IndexError):
            return None
        if outline != self._outline or 1 in (found := self._moving(numbers))[: self.length_count]:
            return None
        return found


class _Family:
    """A loop's blocks that differ only in their numbers."""

    def __init__(self, name: Hashable, rows: Rows, numbers: tuple[int, ...], foreseen: list[bool]) -> None:
        self._name, self._rows, self._first = name, rows, numbers
        self._take(foreseen)

    def _take(self, is_moving: list[bool]) -> None:
        pick_fixed = _picker([spot for spot, moves in enumerate(is_moving) if not moves])
        fixed, parts = pick_fixed(self._first), _Parts(self._rows, is_moving)
        # With no call among these stores, Ctrl-C cannot come between them.
        self._is_moving, self._pick_fixed, self._fixed, self.parts = is_moving, pick_fixed, fixed, parts
        self._by_capacity: dict[int, _General | None] = {}

    def meet(self, numbers: tuple[int, ...]) -> None:
        if self._pick_fixed(numbers) != self._fixed:
            self._take(list(map(operator.or_, self._is_moving, map(operator.ne, numbers, self._first))))

    def general(self, traced: Trace, capacity: int) -> _General | None:
        if capacity not in self._by_capacity:
            if (found := _generals.get(key := (self._name, bytes(self._is_moving), self._fixed, capacity))) is None:
                try:
                    found = [_General(moving_parts.rewritten(traced.key, self._is_moving, capacity), self._is_moving)]
                except Unsuited:
                    found = [None]
                _generals.put(key, found, len(traced.nodes))
            self._by_capacity[capacity] = found[0]
        return self._by_capacity[capacity]


def _foreseen(traced: Trace, motions: Motions | None) -> list[bool]:
    """For each of the block's numbers, whether it moves from round to round."""
    lengths, offsets = list[bool](), list[bool]()
    for node, op in zip(traced.nodes, traced.key[0].column(OP), strict=True):
        axes, offset = motions.of(node) if motions else Motion()
        lengths += [axis in axes and n != 1 for axis, n in enumerate(node.shape)]
        offsets += [offset] * (op in PLACED)
    return lengths + offsets


class LoopPlans:
    def __init__(self) -> None:
        self._families = Recent[Hashable, _Family](_MAX_FAMILIES)
        # By their sizes, the latest family and the latest block that kept its numbers. They spare a search.
        self._latest = Recent[Hashable, _Family](_MAX_FAMILIES)
        self._unmoved = Recent[int, tuple[Key, Planned]](_MAX_FAMILIES)

    def plan(self, planner: PlanCache, traced: Trace, motions: Motions | None, limits: Limits) -> BlockPlan:
        key, planned = self._unmoved.get(len(traced.nodes)) or (None, None)
        if planned is None or key != traced.key or not planned.suits(traced.scalars):
            if (found := self._moving(planner, traced, motions, limits)) is not None:
                return found
            _, planned = self._unmoved.put(len(traced.nodes), (traced.key, planner.plan(traced)))
        return BlockPlan(planned, [])

    def _family(self, traced: Trace, motions: Motions | None) -> _Family:
        rows, roots, _ = traced.key
        names, shapes, attrs = rows.column(OP), rows.column(SHAPE), rows.column(ATTR)
        is_placed = list(map(PLACED.__contains__, names))
        placed, others = list(itertools.compress(attrs, is_placed)), map(operator.not_, is_placed)
        numbers = moving_parts.numbers_of(shapes, placed)
        name = _Name((
            names, rows.column(FIRST), rows.column(SECOND), rows.column(DTYPE), roots, bytes(map(len, shapes)),
            bytes(map(_is_one, numbers[: len(numbers) - len(placed)])), *map(_strides, placed),
            *itertools.compress(attrs, others),
        ))  # fmt: skip
        if (family := self._families.get(name)) is None:
            family = self._families.put(name, _Family(name, rows, numbers, _foreseen(traced, motions)))
        family.meet(numbers)
        return family

    def _moving(self, planner: PlanCache, traced: Trace, motions: Motions | None, limits: Limits) -> BlockPlan | None:
        rows, roots, is_fused = traced.key
        if not (limits.part_nbytes and is_fused) or PLACED.isdisjoint(rows.column(OP)):
            return None
        family = self._latest.get(size := (len(rows), roots))
        if family is None or (numbers := (parts := family.parts).moving(rows)) is None:
            family = self._latest.put(size, self._family(traced, motions))
            numbers = (parts := family.parts).moving(rows)
        if not numbers:
            return None
        lengths = numbers[: parts.length_count]
        longest = max(lengths, default=0)
        general = family.general(traced, capacity := max(_MIN_CAPACITY, 1 << (longest - 1).bit_length()))
        if general is not None and lengths and general.largest_nbytes > _FREE_PADDING_NBYTES:
            if 4 * min(lengths) < capacity:
                return None
            if longest <= capacity * 3 // 4:
                general = family.general(traced, capacity * 3 // 4)
        if general is None or general.largest_nbytes > limits.part_nbytes or general.array_nbytes > limits.array_nbytes:
            return None
        return general.plan(planner, traced.scalars, numbers)

"""Finding a graph's plan among recent ones, or among those of graphs that differ only in offsets and sizes.

The first graph of a skeleton is planned as it is. For the next, the numbers that differ become symbols, and the plan
serves all numbers for which the planner would have gone the same way: a class of sizes.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vkfuse_plan.fusion import skeletons
from vkfuse_plan.fusion.planner import Key, Planned, Trace, make_plan
from vkfuse_plan.limits import MAX_PLANS
from vkfuse_plan.recent import Recent
from vkfuse_plan.symbols import Evaluate, Formulas

_MAX_CACHED_ROWS = 1 << 17
_MAX_VARIANTS = 8
_MAX_CLASSES = 16
# The first case, and the latest that no class took.
_MAX_CASES = 6
# Planning on symbols takes a few times as long. After so many classes in a row that served nothing, it is seldom tried.
_PATIENCE = 8


class _Class(NamedTuple):
    planned: Planned
    evaluate: Evaluate
    # Where each variable first stands among a graph's numbers, the fixed numbers, and how to get all from both.
    places: list[int]
    fixed: list[int]
    spread: Callable[[list[int]], tuple[int, ...]]

    def plan(self, numbers: tuple[int, ...], scalars: Sequence[np.generic]) -> Planned | None:
        values = list(map(numbers.__getitem__, self.places))
        if self.spread(values + self.fixed) != numbers or (results := self.evaluate(*values)) is None:
            return None
        return planned if (planned := self.planned.bound(results)).suits(scalars) else None


def _new_class(traced: Trace, cases: Sequence[tuple[int, ...]]) -> _Class:
    """For the first of `cases`, and as much variety as they show."""
    formulas, columns = Formulas(), list(zip(*cases, strict=True))
    first_at = {column: place for place, column in reversed(list(enumerate(columns)))}
    varying = [column for column in first_at if len(set(column)) > 1]
    fixed = [column for column in first_at if len(set(column)) == 1]
    numbers: list[Any] = [*map(formulas.variable, varying), *[column[0] for column in fixed]]
    index_of = {column: index for index, column in enumerate(varying + fixed)}
    indices = [index_of[column] for column in columns]
    spread = operator.itemgetter(*indices) if len(indices) > 1 else tuple
    rows, *rest = traced.key
    try:
        key: Any = skeletons.with_numbers(rows, spread(numbers)), *rest
        planned = make_plan(traced._replace(key=key))
        evaluate = formulas.compile(planned.numbers)
    finally:
        formulas.close()
    return _Class(planned, evaluate, [first_at[each] for each in varying], numbers[len(varying) :], spread)


@dataclass(slots=True)
class _Family:
    """The graphs of one skeleton."""

    cases: list[tuple[int, ...]]
    classes: list[_Class] = field(default_factory=list)
    # Since a class last served a graph.
    misses: int = 0

    def plan(self, traced: Trace, numbers: tuple[int, ...]) -> Planned:
        for each in self.classes:
            if (planned := each.plan(numbers, traced.scalars)) is not None:
                self.misses = 0
                return planned
        others = [case for case in self.cases if case != numbers]
        if others:
            self.cases = [others[0], *others[1:][2 - _MAX_CASES :], numbers]
            self.misses += 1
        if not others or (self.misses > _PATIENCE and self.misses.bit_count() > 1):
            return make_plan(traced)._replace(is_for_new_size=bool(others))
        made = _new_class(traced, [numbers, *others])
        self.classes = [made, *self.classes[: _MAX_CLASSES - 1]]
        planned = made.plan(numbers, traced.scalars)
        assert planned is not None
        return planned._replace(is_for_new_size=True)


class PlanCache:
    """Within a bound on the number of plans and on their total size."""

    def __init__(self) -> None:
        self._plans = Recent[Key, list[Planned]](MAX_PLANS, _MAX_CACHED_ROWS)
        self._families = Recent[Hashable, _Family](MAX_PLANS, _MAX_CACHED_ROWS)

    def plan(self, traced: Trace) -> Planned:
        rows = traced.key[0]
        if (variants := self._plans.get(traced.key)) is None:
            variants = self._plans.put(traced.key, [], len(rows))
        for planned in variants:
            if planned.suits(traced.scalars):
                return planned
        skeleton, numbers = skeletons.split(rows)
        name = skeleton, traced.key[1:]
        family = self._families.get(name) or self._families.put(name, _Family([numbers]), len(rows))
        variants.insert(0, planned := family.plan(traced, numbers))
        del variants[_MAX_VARIANTS:]
        return planned

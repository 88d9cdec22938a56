"""Finding a graph's plan among recent ones, or among those of graphs that differ only in offsets and sizes."""

from collections.abc import Hashable, Sequence

import numpy as np

from vkfuse_plan.fusion import skeletons
from vkfuse_plan.fusion.planner import Planned, make_plan
from vkfuse_plan.fusion.traces import Key, Trace
from vkfuse_plan.limits import MAX_PLANS
from vkfuse_plan.recent import Recent
from vkfuse_plan.size_classes import SizeClasses

_MAX_CACHED_ROWS = 1 << 17
_MAX_VARIANTS = 8


class PlanCache:
    """Within a bound on the number of plans and on their total size."""

    def __init__(self) -> None:
        self._plans = Recent[Key, list[Planned]](MAX_PLANS, _MAX_CACHED_ROWS)
        self._skeletons = Recent[Hashable, SizeClasses[Planned]](MAX_PLANS, _MAX_CACHED_ROWS)

    def plan(self, traced: Trace) -> Planned:
        if (variants := self._plans.get(traced.key)) is None:
            variants = self._plans.put(traced.key, [], len(traced.key[0]))
        for planned in variants:
            if planned.suits(traced.scalars):
                return planned
        variants.insert(0, planned := self._by_skeleton(traced))
        del variants[_MAX_VARIANTS:]
        return planned

    def in_class(self, split: skeletons.Split, scalars: Sequence[np.generic]) -> Planned | None:
        """From the formulas of a class that has been met, without a look at the graph's rows."""
        if (classes := self._skeletons.get(split.family())) is None:
            return None
        return classes.find(split.numbers, lambda planned: planned.suits(scalars))

    def _by_skeleton(self, traced: Trace) -> Planned:
        if (found := self.in_class(split := skeletons.split(traced.key), traced.scalars)) is not None:
            return found
        skeleton, numbers = split
        if (classes := self._skeletons.get(family := split.family())) is None:
            classes = self._skeletons.put(family, SizeClasses(numbers), skeleton.row_count)
        if (trial := classes.trial(numbers)) is None:
            return make_plan(traced)._replace(is_for_new_size=classes.has_other_than(numbers))
        with trial:
            planned = make_plan(traced._replace(key=skeletons.with_numbers(skeleton, trial.numbers)))
            return trial.conclude(planned)._replace(is_for_new_size=True)

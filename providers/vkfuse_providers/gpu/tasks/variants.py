"""A plan with preparations is joined once for each set of them that is kept. Their results are then further inputs."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.tasks.joined import Joined
from vkfuse_providers.gpu.tasks.keeping import KeepingRoutine, Need
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.spec import Declined
from vkfuse_providers.spec.joining import Flow, Part

MAX_VARIANTS = 8

Join: TypeAlias = Callable[[Flow, Sequence[Routine], Sequence[int]], Joined]
Flows: TypeAlias = weakref.WeakValueDictionary[Hashable, Flow]


class Variants:
    """`needs` are the distinct preparations of inputs that the plan does not write over."""

    def __init__(
        self, flow: Flow, routines: Sequence[Routine], nbytes: Sequence[int], join: Join, flows: Flows
    ) -> None:
        self.outer_count = flow.outer_count
        self._flow, self._routines, self._nbytes, self._join, self._flows = flow, routines, nbytes, join, flows
        written, numbers = {number for part in flow.parts for number in part.outputs}, dict[Need, int]()
        # For each place where a need comes up: its part, its number in that part's routine, and its number here.
        self._places: list[tuple[int, int, int]] = []
        for at, (part, routine) in enumerate(zip(flow.parts, routines, strict=True)):
            if not isinstance(routine, KeepingRoutine):
                continue
            for own, use in enumerate(routine.uses):
                if written.isdisjoint(arrays := tuple([part.inputs[each] for each in use.inputs])):
                    need = Need(routine.preparation(own), arrays, tuple([part.scalars[each] for each in use.scalars]))
                    self._places.append((at, own, numbers.setdefault(need, len(numbers))))
        self.needs = list(numbers)
        self._joined = Recent[tuple[int, ...], Joined | str](MAX_VARIANTS)

    def joined(self, kept: tuple[int, ...]) -> Joined:
        """The results of these needs, in this order, are numbered after the plan's outer buffers. It may decline."""
        if (found := self._joined.get(kept)) is None:
            try:
                found = self._without(kept) if kept else self._join(self._flow, self._routines, self._nbytes)
            except Declined as reason:
                found = str(reason)
            self._joined.put(kept, found)
        if isinstance(found, str):
            raise Declined(found)
        return found

    def _without(self, kept: tuple[int, ...]) -> Joined:
        outer_count, routines = self.outer_count, list(self._routines)
        sizes = [self.needs[number].preparation.result_nbytes for number in kept]
        starts = list(itertools.accumulate(map(len, sizes), initial=outer_count))
        buffers = dict(zip(kept, itertools.starmap(range, itertools.pairwise(starts)), strict=True))
        further: dict[int, tuple[int, ...]] = {}
        for at, group in itertools.groupby([x for x in self._places if x[2] in buffers], lambda place: place[0]):
            places, routine = list(group), routines[at]
            assert isinstance(routine, KeepingRoutine)
            routines[at] = routine.rest(tuple([own for _, own, _ in places]))
            further[at] = tuple([buffer for _, _, number in places for buffer in buffers[number]])
        if (flow := self._flows.get(key := (self._flow, *further.items()))) is None:
            flow = self._flows[key] = _with_inputs(self._flow, further, starts[-1])
        nbytes = [*self._nbytes[:outer_count], *itertools.chain(*sizes), *self._nbytes[outer_count:]]
        return self._join(flow, routines, nbytes)


def _with_inputs(flow: Flow, further: dict[int, tuple[int, ...]], outer_count: int) -> Flow:
    def moved(numbers: Sequence[int]) -> list[int]:
        return [each if each < flow.outer_count else each + outer_count - flow.outer_count for each in numbers]

    parts = [
        Part([*moved(part.inputs), *further.get(at, ())], moved(part.outputs), part.scalars)
        for at, part in enumerate(flow.parts)
    ]
    return Flow(parts, outer_count)

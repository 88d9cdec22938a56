"""All of a joined plan that has no offsets or sizes in it, which its sizes therefore share."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.runtime.stream import GROUP_RANGE
from vkfuse_providers.gpu.tasks.checks import Check
from vkfuse_providers.gpu.tasks.ordering import Touch, steps_of
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.gpu.tasks.segments import Link, Links
from vkfuse_providers.gpu.tasks.temporaries import Temporaries, Turnover
from vkfuse_providers.spec.joining import Flow

T = TypeVar("T")

# A check's records lie this far apart in the block that comes back.
RECORD_NBYTES = 64
# A run gives each scalar room for the widest dtype.
SCALAR_WORDS = 4
_MAX_SPLITS = 8


class _Linked(NamedTuple):
    """A dispatch in the plan. Each of its bindings is a buffer, and an inner array or -1."""

    arrays: list[tuple[int, int]]
    # The place of each word of a scalar among its numbers, and that word's place among the plan's scalars.
    scalars: list[tuple[int, int]]
    parameter_nbytes: int


class Linkage:
    """Dispatches bind the outer buffers, and the workspace and the records, which are numbered after those.

    The arrays inside these two are numbered too: the flow's temporaries, then each routine's scratch, then the records.
    With `overlaps`, dispatches that do not depend on each other go side by side, which may take more room.
    """

    def __init__(self, flow: Flow, routines: Sequence[Routine], buffer_count: int, *, overlaps: bool) -> None:
        parts, outer_count = flow.parts, flow.outer_count
        self.outer_count = outer_count
        self.written = {number for part in parts for number in part.outputs if number < outer_count}
        self.scalar_count = 1 + max([number for part in parts for number in part.scalars], default=-1)
        # For each check, the number of its part and where its records begin.
        self.checks: list[tuple[int, list[int]]] = []
        self.record_starts: list[int] = []
        first_scratch = buffer_count - outer_count
        first_record = first_scratch + sum([len(each.recipe.scratch) for each in routines])
        dispatches = self._bind(flow, routines, first_scratch, first_record)
        steps = _steps(flow, routines) if overlaps else range(len(dispatches))
        # The dispatches as they run, by their numbers in the order of the plan.
        self._order = sorted(range(len(steps)), key=steps.__getitem__)
        self.temporaries = Temporaries(_turnovers(dispatches, steps, first_record))
        links = list[Link]()
        # For each word that a run adds to: its place, its buffer or `~word of the scalars`, and its inner array or -1.
        gaps, first, last_step = list[tuple[int, int, int]](), GROUP_RANGE.size // 4, -1
        for number in self._order:
            arrays, scalars, nbytes = dispatches[number]
            gaps += [(position, *array) for position, array in enumerate(arrays, first)]
            gaps += [(first + len(arrays) + place, ~word, -1) for place, word in scalars]
            links.append(Link([buffer for buffer, _ in arrays], nbytes, steps[number] == last_step))
            first, last_step = first + nbytes // 4, steps[number]
        self.links = Links(links)
        self.positions, self._buffers, self.inner = np.array(gaps, np.intp).T.copy()
        self._sources = Recent[tuple[int, ...], NDArray[np.intp]](_MAX_SPLITS)

    def _bind(self, flow: Flow, routines: Sequence[Routine], first_scratch: int, first_record: int) -> list[_Linked]:
        outer_count, dispatches, next_scratch = flow.outer_count, [], itertools.count(first_scratch)
        for at, (part, routine) in enumerate(zip(flow.parts, routines, strict=True)):
            numbers, wiring = (*part.inputs, *part.outputs), routine.recipe.wiring
            arrays = [(x, -1) if x < outer_count else (outer_count, x - outer_count) for x in numbers]
            if isinstance(routine, Check):
                records = range(len(self.record_starts), len(self.record_starts) + len(routine.record_nbytes))
                self.checks.append((at, starts := [RECORD_NBYTES * each for each in records]))
                self.record_starts += starts
                arrays += [(outer_count + 1, first_record + each) for each in records]
            arrays += [(outer_count, next(next_scratch)) for _ in routine.recipe.scratch]
            for each, row, nbytes in zip(routine.dispatches, wiring.bound, wiring.nbytes, strict=True):
                width = each.number_nbytes // 4
                scalars = [
                    (width * place + word, SCALAR_WORDS * part.scalars[x] + word)
                    for place, x in enumerate(each.numbers)
                    if isinstance(x, int)
                    for word in range(width)
                ]
                dispatches.append(_Linked([arrays[wiring.pages[page][0]] for page in row], scalars, nbytes))
        return dispatches

    def in_order(self, by_routine: Iterable[Sequence[T]]) -> list[T]:
        """Something of each routine's dispatches, as they run."""
        return list(map(list(itertools.chain.from_iterable(by_routine)).__getitem__, self._order))

    def sources(self, lasting: tuple[int, ...]) -> NDArray[np.intp]:
        """For each gap, which of a run's words goes there.

        Those are the starts of its own buffers, of the workspace and the records, its scalars, and the starts of these
        lasting buffers.
        """
        if (sources := self._sources.get(lasting)) is None:
            own = sorted(set(range(self.outer_count + 2)).difference(lasting))
            order = [*own, *(~word for word in range(SCALAR_WORDS * self.scalar_count)), *lasting]
            index = {number: place for place, number in enumerate(order)}
            sources = self._sources.put(lasting, np.array([index[each] for each in self._buffers.tolist()], np.intp))
        return sources


def _steps(flow: Flow, routines: Sequence[Routine]) -> list[int]:
    """For each dispatch. Slots of scratch are told apart even where they share an allocation."""
    touches, numbers = list[Touch](), list[int]()
    for at, (part, routine) in enumerate(zip(flow.parts, routines, strict=True)):
        buffers = dict(enumerate((*part.inputs, *part.outputs)))
        for each in routine.dispatches:
            if not each.is_beside:
                touches.append(Touch([], []))
            touches[-1].reads.extend([buffers.get(slot, (at, slot)) for slot, _ in each.reads])
            touches[-1].writes.extend([buffers.get(slot, (at, slot)) for slot, _ in each.writes])
            numbers.append(len(touches) - 1)
    return list(map(steps_of(touches).__getitem__, numbers))


def _turnovers(dispatches: Sequence[_Linked], steps: Sequence[int], count: int) -> list[Turnover]:
    """For each step. So a temporary's memory is used again only after a barrier."""
    uses: list[list[int]] = [[] for _ in range(count)]
    for each, step in zip(dispatches, steps, strict=True):
        for _, inner in each.arrays:
            if 0 <= inner < count:
                uses[inner].append(step)
    taken, freed = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for inner, own in enumerate(uses):
        taken[min(own, default=0)].append(inner)
        freed[max(own, default=0)].append(inner)
    return [Turnover(taken[step], freed[step]) for step in sorted(taken.keys() | freed.keys())]

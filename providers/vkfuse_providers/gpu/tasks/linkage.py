"""All of a joined plan that has no offsets or sizes in it, which its sizes therefore share."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.runtime.stream import GROUP_RANGE
from vkfuse_providers.gpu.tasks.checks import Check
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.gpu.tasks.segments import Link
from vkfuse_providers.gpu.tasks.temporaries import Temporaries, Turnover
from vkfuse_providers.spec.joining import Flow

# A check's records lie this far apart in the block that comes back.
RECORD_NBYTES = 64
_MAX_SPLITS = 8


class Linkage:
    """Dispatches bind the outer buffers, and the workspace and the records, which are numbered after those.

    The arrays inside these two are numbered too: the flow's temporaries, then each routine's scratch, then the records.
    """

    def __init__(self, flow: Flow, routines: Sequence[Routine], buffer_count: int) -> None:
        parts, outer_count = flow.parts, flow.outer_count
        self.outer_count = outer_count
        self.written = {number for part in parts for number in part.outputs if number < outer_count}
        self.scalar_count = 1 + max([number for part in parts for number in part.scalars], default=-1)
        self.links: list[Link] = []
        # For each check, the number of its part and where its records begin.
        self.checks: list[tuple[int, list[int]]] = []
        self.record_starts: list[int] = []
        # For each word that a run adds to: its place, its buffer or `~word of the scalars`, and its inner array or -1.
        self._gaps: list[tuple[int, int, int]] = []
        self._word_count = 0
        self.temporaries = Temporaries(self._link(flow, routines, buffer_count - outer_count))
        self.positions, self._buffers, self.inner = np.array(self._gaps, np.intp).T.copy()
        del self._gaps
        self._sources = Recent[tuple[int, ...], NDArray[np.intp]](_MAX_SPLITS)

    def _link(self, flow: Flow, routines: Sequence[Routine], first_scratch: int) -> list[Turnover]:
        outer_count, turnovers, live = flow.outer_count, [], set[int]()
        last_use = {number: at for at, part in enumerate(flow.parts) for number in (*part.inputs, *part.outputs)}
        next_scratch = itertools.count(first_scratch)
        first_record = first_scratch + sum([len(each.recipe.scratch) for each in routines])
        for at, (part, routine) in enumerate(zip(flow.parts, routines, strict=True)):
            numbers, scratch = (*part.inputs, *part.outputs), [next(next_scratch) for _ in routine.recipe.scratch]
            inner = [number - outer_count for number in dict.fromkeys(numbers) if number >= outer_count]
            taken, freed = [x for x in inner if x not in live], [x for x in inner if last_use[x + outer_count] == at]
            live.update(taken)
            turnovers.append(Turnover(taken + scratch, scratch + freed))
            arrays = [(x, -1) if x < outer_count else (outer_count, x - outer_count) for x in numbers]
            if isinstance(routine, Check):
                records = range(len(self.record_starts), len(self.record_starts) + len(routine.record_nbytes))
                self.checks.append((at, starts := [RECORD_NBYTES * each for each in records]))
                self.record_starts += starts
                arrays += [(outer_count + 1, first_record + each) for each in records]
            self._append(routine, [*arrays, *[(outer_count, each) for each in scratch]], part.scalars)
        return turnovers

    def _append(self, routine: Routine, arrays: Sequence[tuple[int, int]], scalars: Sequence[int]) -> None:
        """Each of the routine's arrays is a buffer and an inner array."""
        wiring = routine.recipe.wiring
        for each, row, nbytes in zip(routine.dispatches, wiring.bound, wiring.nbytes, strict=True):
            first, bound = self._word_count + GROUP_RANGE.size // 4, [arrays[wiring.pages[page][0]] for page in row]
            self._gaps += [(position, *array) for position, array in enumerate(bound, first)]
            for place, number in enumerate(each.numbers):
                if isinstance(number, int):
                    position, word = first + len(row) + 2 * place, 2 * scalars[number]
                    self._gaps += (position, ~word, -1), (position + 1, ~(word + 1), -1)
            self.links.append(Link([buffer for buffer, _ in bound], nbytes))
            self._word_count += nbytes // 4

    def sources(self, lasting: tuple[int, ...]) -> NDArray[np.intp]:
        """For each gap, which of a run's words goes there.

        Those are the starts of its own buffers, of the workspace and the records, its scalars, and the starts of these
        lasting buffers.
        """
        if (sources := self._sources.get(lasting)) is None:
            own = sorted(set(range(self.outer_count + 2)).difference(lasting))
            order = [*own, *(~word for word in range(2 * self.scalar_count)), *lasting]
            index = {number: place for place, number in enumerate(order)}
            sources = self._sources.put(lasting, np.array([index[each] for each in self._buffers.tolist()], np.intp))
        return sources

"""The routines of a whole plan as one list of dispatches, with gaps in their parameters for addresses and scalars."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import plan
from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.runtime.slabs import Block, Slabs
from vkfuse_providers.gpu.runtime.stream import GROUP_RANGE, Stream
from vkfuse_providers.gpu.tasks.checks import Check
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.gpu.tasks.segments import Cuts, Link
from vkfuse_providers.spec import Declined
from vkfuse_providers.spec.joining import Part
from vkfuse_providers.tuning import settled

# A check's records lie this far apart in the block that comes back.
_RECORD_NBYTES = 64
_MAX_SPLITS = 4
_WORD = np.dtype(np.uint32)
_UNLIMITED_NBYTES = 1 << 60
# Joining holds up the event loop, for about as long as it takes to run the groups one by one.
_MAX_PARTS = 4096


class _Place(NamedTuple):
    """In an outer buffer, or in the workspace or the records, which are numbered after those."""

    buffer: int
    offset: int


class Joined:
    def __init__(
        self, parts: Sequence[Part], nbytes: Sequence[int], outer_count: int, stream: Stream, max_workspace_nbytes: int
    ) -> None:
        if len(parts) > _MAX_PARTS:
            raise Declined("it has too many groups")
        self.outer_count = outer_count
        self.written = {number for part in parts for number in part.outputs if number < outer_count}
        self.scalar_count = 1 + max([number for part in parts for number in part.scalars], default=-1)
        self.workspace_nbytes = self.records_nbytes = 0
        # For each check, its group and where its records begin and end.
        self.checks: list[tuple[plan.CheckGroup, list[slice]]] = []
        self._links: list[Link] = []
        # The parameters, and for each word that a run adds to: its place, and its buffer or `~word of the scalars`.
        self._words = bytearray()
        self._gaps: dict[int, int] = {}
        self._lay_out(parts, nbytes, max_workspace_nbytes)
        self._view, self._positions = np.frombuffer(self._words, _WORD), np.array(list(self._gaps), np.intp)
        self._offsets = self._view[self._positions]
        self.cuts = Cuts(self._links, stream)
        self._sources = Recent[tuple[int, ...], NDArray[np.intp]](_MAX_SPLITS)

    def _lay_out(self, parts: Sequence[Part], nbytes: Sequence[int], max_workspace_nbytes: int) -> None:
        holes, live = Slabs(), dict[int, Block]()
        holes.add(None, _UNLIMITED_NBYTES)
        last_use = {number: part for part in parts for number in (*part.inputs, *part.outputs)}

        def take(size: int) -> Block:
            if (block := holes.take(size)) is None or block.start + block.nbytes > max_workspace_nbytes:
                raise Declined("its temporaries are too large for the workspace")
            self.workspace_nbytes = max(self.workspace_nbytes, block.start + block.nbytes)
            return block

        for part in parts:
            if not isinstance(task := settled(part.task), Routine) or any(x for _, x in task.recipe.wiring.pages):
                raise Declined("a group is still to be timed, is verified, or has arrays of several pages")
            live |= {x: take(nbytes[x]) for x in part.outputs if x >= self.outer_count and x not in live}
            numbers, scratch = (*part.inputs, *part.outputs), list(map(take, task.recipe.scratch))
            places = [
                _Place(x, 0) if x < self.outer_count else _Place(self.outer_count, live[x].start) for x in numbers
            ]
            places += self._records(task) if isinstance(task, Check) else ()
            self._append(task, [*places, *(_Place(self.outer_count, each.start) for each in scratch)], part.scalars)
            for block in (*scratch, *(live.pop(x) for x in set(numbers) if x in live and last_use[x] is part)):
                holes.give_back(block)

    def _records(self, check: Check) -> list[_Place]:
        starts = [self.records_nbytes + _RECORD_NBYTES * number for number in range(len(check.record_nbytes))]
        self.records_nbytes = starts[-1] + _RECORD_NBYTES
        self.checks.append((check.group, [slice(x, x + n) for x, n in zip(starts, check.record_nbytes, strict=True)]))
        return [_Place(self.outer_count + 1, start) for start in starts]

    def _append(self, task: Routine, arrays: Sequence[_Place], scalars: Sequence[int]) -> None:
        recipe, wiring = task.recipe, task.recipe.wiring
        places = [arrays[array] for array, _ in wiring.pages]
        values = [*[places[page].offset + offset for page, offset in recipe.starts], *recipe.fixed]
        values += [b""] * len(scalars)
        for each, row, (pack, pick) in zip(recipe.dispatches, wiring.bound, wiring.packers, strict=True):
            first = (len(self._words) + GROUP_RANGE.size) // 4
            self._words += (parameters := pack(*pick(values)))
            buffers = [places[page].buffer for page in row]
            self._gaps.update(enumerate(buffers, first))
            for place, number in enumerate(each.numbers):
                if isinstance(number, int):
                    position, word = first + len(row) + 2 * place, 2 * scalars[number]
                    self._gaps |= {position: ~word, position + 1: ~(word + 1)}
            self._links.append(Link(each.kernel, buffers, len(parameters), each.groups, each.work))

    def sources(self, lasting: tuple[int, ...]) -> NDArray[np.intp]:
        """For each gap, which of a run's words goes there.

        Those are the starts of its own buffers, of the workspace and the records, its scalars, and the starts of these
        lasting buffers.
        """
        if (sources := self._sources.get(lasting)) is None:
            own = sorted(set(range(self.outer_count + 2)).difference(lasting))
            order = [*own, *(~word for word in range(2 * self.scalar_count)), *lasting]
            index = {number: place for place, number in enumerate(order)}
            sources = self._sources.put(lasting, np.array([index[number] for number in self._gaps.values()], np.intp))
        return sources

    def parameters(self, words: bytes, sources: NDArray[np.intp]) -> bytes:
        self._view[self._positions] = np.frombuffer(words, _WORD)[sources] + self._offsets
        return bytes(self._words)

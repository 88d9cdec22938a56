"""The routines of a whole plan as one list of dispatches, with gaps in their parameters for addresses and scalars."""

import functools
from collections.abc import Callable, Hashable, MutableMapping, Sequence

import numpy as np
from numpy.typing import NDArray

from vkfuse_providers.gpu.runtime.slabs import aligned
from vkfuse_providers.gpu.runtime.stream import Stream
from vkfuse_providers.gpu.tasks.checks import Check, Judge
from vkfuse_providers.gpu.tasks.linkage import RECORD_NBYTES, Linkage
from vkfuse_providers.gpu.tasks.recipe import Recipe
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.gpu.tasks.segments import Cuts
from vkfuse_providers.spec import Declined
from vkfuse_providers.spec.joining import Flow

_WORD = np.dtype(np.uint32)
# So many are filled sooner than NumPy gets started.
_FEW_GAPS = 24


def _blank_parameters(recipe: Recipe, scalars: list[bytes]) -> list[bytes]:
    """For each dispatch, as if each of its arrays began at zero."""
    values = [*[offset for _, offset in recipe.starts], *recipe.fixed, *scalars]
    return [pack(*pick(values)) for pack, pick in recipe.wiring.packers]


class Joined:
    """`linkages` are those of other sizes. It takes one of them if it can, and otherwise adds its own."""

    def __init__(
        self,
        flow: Flow,
        routines: Sequence[Routine],
        nbytes: Sequence[int],
        linkages: MutableMapping[Hashable, Linkage],
        stream: Stream,
        max_workspace_nbytes: int,
    ) -> None:
        keys = [each.recipe.wiring.key for each in routines]
        sizes = [*map(aligned, nbytes[flow.outer_count :]), *[n for each in routines for n in each.recipe.scratch]]
        # Other sizes find them as long as this holds them.
        self._linkages: list[Linkage] = []
        for overlaps in (True, False):
            if (linkage := linkages.get(key := (flow, overlaps, *keys))) is None:
                linkage = linkages[key] = Linkage(flow, routines, len(nbytes), overlaps=overlaps)
            self._linkages.append(linkage)
            if (laid := linkage.temporaries.lay_out(sizes, max_workspace_nbytes)) is not None:
                break
        else:
            raise Declined("its temporaries are too large for the workspace")
        starts, self.workspace_nbytes = laid
        self._sources, self._positions = linkage.sources, linkage.positions
        self.outer_count, self.written, self.scalar_count = flow.outer_count, linkage.written, linkage.scalar_count
        self.records_nbytes = RECORD_NBYTES * len(linkage.record_starts)
        # For each check, its judge and where its records begin and end.
        self.checks = [self._check(routines[part], records) for part, records in linkage.checks]
        no_scalars = [b""] * max([len(part.scalars) for part in flow.parts])
        blanks = {each: _blank_parameters(each.recipe, no_scalars) for each in set(routines)}
        self._words = bytearray().join(linkage.in_order(map(blanks.__getitem__, routines)))
        self._view = np.frombuffer(self._words, _WORD)
        self._offsets = (
            self._view[self._positions] + np.array([*starts, *linkage.record_starts, 0], _WORD)[linkage.inner]
        )
        self.cuts = Cuts(linkage.links, linkage.in_order([each.dispatches for each in routines]), stream)

    @staticmethod
    def _check(check: Routine, starts: Sequence[int]) -> tuple[Judge, list[slice]]:
        assert isinstance(check, Check)
        return check.judge, [slice(start, start + n) for start, n in zip(starts, check.record_nbytes, strict=True)]

    def filler(self, lasting: tuple[int, ...]) -> Callable[[bytes], bytes]:
        """From a run's words, as `Linkage.sources` lists them, its parameters."""
        sources = self._sources(lasting)
        if len(sources) > _FEW_GAPS:
            return functools.partial(self._filled, sources)
        gaps = zip(self._positions.tolist(), sources.tolist(), self._offsets.tolist(), strict=True)
        return functools.partial(self._filled_singly, list(gaps), memoryview(self._words).cast("I"))

    def _filled(self, sources: NDArray[np.intp], words: bytes) -> bytes:
        self._view[self._positions] = np.frombuffer(words, _WORD).take(sources) + self._offsets
        return bytes(self._words)

    def _filled_singly(self, gaps: list[tuple[int, int, int]], view: memoryview, words: bytes) -> bytes:
        given = memoryview(words).cast("I")
        for position, source, offset in gaps:
            view[position] = given[source] + offset
        return bytes(self._words)

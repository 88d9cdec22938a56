"""A joined plan's dispatches as one chain, or as a few where they would take longer than a submission should."""

import itertools
import math
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vkfuse_plan.recent import Recent
from vkfuse_providers.gpu.codegen.program import Dispatch
from vkfuse_providers.gpu.runtime.driver import Chain, Launch, Memory
from vkfuse_providers.gpu.runtime.stream import Stream, grid_classes
from vkfuse_providers.spec import Declined

_MAX_SETS_OF_SLABS, _MAX_CUTS = 8, 4
# A cut is kept while the estimate of the device's speed stays within this factor, so that its recordings are too.
_STEADY = 1.4
# In slices. A segment that is a little longer than one fills its submission.
_SEGMENT_SLICES = 1.25
_kernel, _groups, _work = map(operator.attrgetter, ("kernel", "groups", "work"))


class Link(NamedTuple):
    """What a dispatch has at any size: the numbers of the buffers that it binds, and the room for its parameters."""

    buffers: list[int]
    parameter_nbytes: int
    is_beside: bool


class Links:
    """Those of a plan, and the chains that any of its sizes has made of them."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.all = links
        # Where the parameters of each begin, and where the last end.
        self.starts = [0, *itertools.accumulate([each.parameter_nbytes for each in links])]
        self.chains = weakref.WeakValueDictionary[Hashable, Chain]()


class Segment(NamedTuple):
    # The numbers of its dispatches.
    links: range
    # Its share of a run's.
    parameters: slice
    grids: bytes
    work: float


class Cut:
    """Segments, which end before the dispatches with these numbers."""

    def __init__(self, links: Links, dispatches: Sequence[Dispatch], ends: Sequence[int], stream: Stream) -> None:
        self.segments: list[Segment] = []
        for first, end in itertools.pairwise([0, *ends]):
            own, share = dispatches[first:end], slice(links.starts[first], links.starts[end])
            grids, work = stream.grids(list(map(_groups, own))), sum(map(_work, own))
            self.segments.append(Segment(range(first, end), share, grids, work))
        self._links, self._dispatches, self._stream = links, dispatches, stream
        self._chains = Recent[tuple[Memory, ...], list[Chain]](_MAX_SETS_OF_SLABS)

    def chains(self, memories: tuple[Memory, ...]) -> list[Chain]:
        """One for each segment, for buffers that lie in these slabs."""

        def chain(numbers: range) -> Chain:
            own = self._dispatches[numbers.start : numbers.stop]
            kernels, groups = tuple(map(_kernel, own)), list(map(_groups, own))
            if (found := self._links.chains.get(key := (numbers, memories, kernels, grid_classes(groups)))) is None:
                launches = [
                    Launch(kernel, tuple(map(memories.__getitem__, buffers)), nbytes // 4, is_beside)
                    for kernel, (buffers, nbytes, is_beside) in zip(kernels, self._links.all[numbers.start :])  # noqa: B905
                ]
                found = self._links.chains[key] = self._stream.chain(launches, groups)
            return found

        return self._chains.get(memories) or self._chains.put(memories, [chain(x.links) for x in self.segments])


class Cuts:
    def __init__(self, links: Links, dispatches: Sequence[Dispatch], stream: Stream) -> None:
        self._links, self._dispatches, self._stream = links, dispatches, stream
        if max(map(_groups, dispatches)) > stream.max_groups:
            raise Declined("a dispatch has too many workgroups for one grid")
        works = list(map(_work, dispatches))
        self.work, self._most_work, self.launch_count = sum(works), max(works), len(works)
        is_compact = stream.is_compact(len(works), links.starts[-1])
        self.whole = Cut(links, dispatches, [len(works)], stream) if is_compact else None
        self._cuts = Recent[tuple[float, int], Cut](_MAX_CUTS)

    def current(self) -> Cut:
        """For the device's speed as it is estimated now."""
        stream = self._stream
        if self.whole is not None and stream.could_hold(self.work, self.launch_count):
            return self.whole
        if not stream.could_hold(self._most_work, 1):
            raise Declined("a single dispatch takes longer than a submission should")
        key = stream.slice_s, round(math.log(stream.pace.work_per_s, _STEADY))
        return self._cuts.get(key) or self._cuts.put(key, Cut(self._links, self._dispatches, self._ends(), stream))

    def _ends(self) -> list[int]:
        stream, ends, limit_s = self._stream, [], _SEGMENT_SLICES * self._stream.slice_s
        count, nbytes, work = 0, 0, 0.0
        for number, (link, each) in enumerate(zip(self._links.all, self._dispatches, strict=True)):
            count, nbytes, work = count + 1, nbytes + link.parameter_nbytes, work + each.work
            if count > 1 and (stream.time_s(work, count) > limit_s or not stream.is_compact(count, nbytes)):
                ends.append(number)
                count, nbytes, work = 1, link.parameter_nbytes, each.work
        return [*ends, len(self._dispatches)]

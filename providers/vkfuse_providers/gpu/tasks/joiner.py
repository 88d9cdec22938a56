"""The GPU providers' way of running all groups of a plan in one call."""

import weakref
from collections.abc import Hashable, Mapping, Sequence

from vkfuse_providers.gpu.runtime.slabs import Pages
from vkfuse_providers.gpu.tasks.bound import Bound
from vkfuse_providers.gpu.tasks.joined import Joined
from vkfuse_providers.gpu.tasks.keeping import Keeper
from vkfuse_providers.gpu.tasks.leasing import LeasingBound, Weights
from vkfuse_providers.gpu.tasks.linkage import Linkage
from vkfuse_providers.gpu.tasks.routine import Routine
from vkfuse_providers.gpu.tasks.variants import Flows, Variants
from vkfuse_providers.spec import Declined, Task
from vkfuse_providers.spec.joining import Flow
from vkfuse_providers.tuning import settled

# Joining holds up the event loop, for about as long as it takes to run the groups one by one.
_MAX_PARTS = 4096


class GpuJoiner:
    def __init__(self, keeper: Keeper, page_nbytes: int) -> None:
        self.max_array_nbytes = page_nbytes
        self._keeper, self._stream, self._memory = keeper, keeper.stream, keeper.memory
        self._linkages = weakref.WeakValueDictionary[Hashable, Linkage]()
        self._flows: Flows = weakref.WeakValueDictionary()

    def join(self, flow: Flow, tasks: Sequence[Task[Pages]], nbytes: Sequence[int]) -> Joined | Variants:
        if len(tasks) > _MAX_PARTS:
            raise Declined("it has too many groups")
        routines = [each for task in tasks if isinstance(each := settled(task), Routine)]
        if len(routines) < len(tasks):
            raise Declined("a group is still to be timed, or is verified")
        if any(page for each in set(routines) for _, page in each.recipe.wiring.pages):
            raise Declined("an array has several pages")
        if any(each.recipe.outline.marked for each in routines):
            variants = Variants(flow, routines, nbytes, self._join, self._flows)
            if variants.needs:
                return variants
        return self._join(flow, routines, nbytes)

    def _join(self, flow: Flow, routines: Sequence[Routine], nbytes: Sequence[int]) -> Joined:
        return Joined(flow, routines, nbytes, self._linkages, self._stream, self._memory.max_workspace_nbytes)

    def hold(self, buffers: Mapping[int, Pages]) -> Weights:
        return Weights(buffers)

    def bind(self, joined: Joined | Variants, lasting: Weights) -> Bound | LeasingBound:
        if isinstance(joined, Variants):
            return LeasingBound(joined, lasting, self._keeper)
        return Bound(joined, lasting, self._stream, self._memory)

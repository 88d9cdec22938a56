"""A valid plan, shared by all clients that send the same bytes."""

from collections.abc import Collection, Sequence

from vkfuse_daemon.plans.checking import Checked
from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Resident
from vkfuse_daemon.waiting import Work
from vkfuse_plan.dtypes import ROWS

# Each group takes the host some tens of microseconds whatever its size, and the device a few.
_MAX_SMALL_GROUPS = 16


class ValidPlan:
    def __init__(self, checked: Checked, providers: Providers) -> None:
        self.source, self._work, self.saved_nbytes, self.breaks = checked
        self.input_slots = list(self.source.slots[: self.source.input_count])
        self.scalar_nbytes = [ROWS[dtype].itemsize for dtype in self.source.scalars]
        self.is_small = self._work < providers.small_work and len(self.source.calls) <= _MAX_SMALL_GROUPS
        self._providers = providers
        # As far as they have been needed: placed as usual, and wholly on the host.
        self.placed: list[Placed | None] = [None, None]
        # For `idle_tuning.py`: its runs, those that the provider's trials know of, and their revision at the last look.
        self.run_count = self.noted_count = self.revision = 0
        # The places of the inputs that a client has lately brought to every run.
        self.lasting: Collection[int] = ()

    def stays_on_host(self, inputs: Sequence[Resident]) -> bool:
        host = self._providers.host.name
        return self.is_small and all(host in array.copies or not array.copies for array in inputs)

    def place(self, on_host: bool, other: "ValidPlan | None" = None) -> Work[Placed]:
        """`other` may be the same plan at other sizes."""
        if (placed := self.placed[on_host]) is None:
            placed = Placed(self.source, self._providers, on_host=on_host)
            yield from placed.prepare(None if other is None else other.placed[on_host])
            self.placed[on_host] = placed
        return placed

    def reason(self, on_host: bool) -> str:
        """Why groups run where they do, unless they fall to the CPU."""
        if not (small_work := self._providers.small_work):
            return self._providers.reason
        if self._work < small_work and not self.is_small:
            return f"many groups: {len(self.source.calls)}, where the device pays from {_MAX_SMALL_GROUPS + 1}"
        amount = f"{self._work:,} steps times elements, where the device pays from {small_work:,} on this machine"
        if on_host:
            return f"small work on arrays that are on the host: {amount}"
        return "an input is resident on the device" if self.is_small else f"large work: {amount}"

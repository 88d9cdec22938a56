"""A valid plan, shared by all clients that send the same bytes."""

from collections import Counter
from collections.abc import Sequence

from vkfuse_daemon.plans import savings
from vkfuse_daemon.plans.placement import Placed
from vkfuse_daemon.plugins.calibration import work_of
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.residency import Resident
from vkfuse_daemon.waiting import Work
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.plan import Group
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.validate import validating


class ValidPlan:
    def __init__(self, encoded: bytes, providers: Providers) -> None:
        self.source = source = messages.decode_plan(encoded)
        self.input_slots = list(source.slots[: source.input_count])
        self.scalar_nbytes = [ROWS[dtype].itemsize for dtype in source.scalars]
        self.breaks: list[tuple[str, int]] = []
        self.saved_nbytes = self._work = 0
        self.is_small = False
        self._providers = providers
        # As far as they have been needed: placed as usual, and wholly on the host.
        self.placed: list[Placed | None] = [None, None]

    def prepare(self) -> Work[None]:
        """Nothing else may be called before this has ended."""
        yield from validating(self.source)
        self.breaks, small_work, counts = savings.breaks(self.source), self._providers.small_work, Counter[Group]()
        for call in self.source.calls:
            counts[call.group] += 1
            yield None
        for group, count in counts.items():
            self.saved_nbytes += count * savings.saved_nbytes(group)
            self._work += count * work_of(group) if small_work else 0
            yield None
        self.is_small = self._work < small_work
        if not self.is_small:
            yield from self.place(False)

    def stays_on_host(self, inputs: Sequence[Resident]) -> bool:
        host = self._providers.host.name
        return self.is_small and all(host in array.copies or not array.copies for array in inputs)

    def place(self, on_host: bool) -> Work[Placed]:
        if (placed := self.placed[on_host]) is None:
            placed = Placed(self.source, self._providers, on_host=on_host)
            yield from placed.prepare()
            self.placed[on_host] = placed
        return placed

    def reason(self, on_host: bool) -> str:
        """Why groups run where they do, unless they fall to the CPU."""
        if not (small_work := self._providers.small_work):
            return self._providers.reason
        amount = f"{self._work:,} steps times elements, where the device pays from {small_work:,} on this machine"
        if on_host:
            return f"small work on arrays that are on the host: {amount}"
        return "an input is resident on the device" if self.is_small else f"large work: {amount}"

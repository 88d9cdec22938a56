"""The plans that clients have named, and the cache of recent ones that all clients share."""

import weakref

from vkfuse_daemon.execution import donations
from vkfuse_daemon.memory.transfers import complete
from vkfuse_daemon.plans.checking import Checked, SizeChecks
from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.state.client import Client, Defined
from vkfuse_daemon.state.counters import Counters
from vkfuse_daemon.state.lane import Lane
from vkfuse_daemon.waiting import Work
from vkfuse_plan.errors import LimitExceeded, ProtocolError
from vkfuse_plan.limits import MAX_PLAN_NBYTES
from vkfuse_plan.recent import Recent
from vkfuse_plan.templates import GAP_NBYTES, Gaps, Template
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import MAX_DEFINED_NBYTES, Failure
from vkfuse_providers.spec import Steps

_MAX_CACHED_PLANS = 1024
_MAX_FILLED_PLANS = 4096
_MAX_CACHED_NBYTES = 16 << 20


def defined(client: Client, plan_id: int) -> Defined:
    if (found := client.plans.get(plan_id)) is None:
        raise ProtocolError(f"no plan has id {plan_id}")
    return found


class Definitions:
    def __init__(self, providers: Providers, counters: Counters) -> None:
        self._providers = providers
        self._defined = Recent[tuple[bytes, Gaps], ValidPlan | Template](_MAX_CACHED_PLANS, _MAX_CACHED_NBYTES)
        self._filled = Recent[tuple[Template, tuple[int, ...]], ValidPlan](_MAX_FILLED_PLANS, _MAX_CACHED_NBYTES)
        self._latest = weakref.WeakValueDictionary[Template, ValidPlan]()
        self._size_checks = SizeChecks(counts_work=bool(providers.small_work))
        self._counters = counters
        # With those that only a client still has.
        self.all = weakref.WeakSet[ValidPlan]()

    def __len__(self) -> int:
        return len(self._defined) + len(self._filled)

    def trim(self, share: float) -> None:
        self._defined.trim(share)
        self._filled.trim(share)
        self._size_checks.classes.trim(share)

    def _prepared(self, checking: Work[Checked], other: ValidPlan | None = None) -> Work[ValidPlan]:
        self.all.add(valid := ValidPlan((yield from checking), self._providers))
        if not valid.is_small:
            yield from valid.place(False, other)
        return valid

    def _timed(self, lane: Lane, preparing: Work[ValidPlan]) -> Work[ValidPlan]:
        mark = lane.mark()
        valid = yield from preparing
        self._counters.timeline.add(lane, "compile", mark, "plan")
        return valid

    def fill(self, template: Template, sizes: tuple[int, ...]) -> Work[ValidPlan]:
        """With sizes in its gaps, a plan is checked like any other, so nothing rests on the client."""
        if (valid := self._filled.get(key := (template, sizes))) is None:
            valid = yield from self._prepared(self._size_checks.check(template, sizes), self._latest.get(template))
            self._latest[template] = self._filled.put(key, valid, template.nbytes)
            self._counters.sizes_checked += 1
        return valid

    def define(self, lane: Lane, command: messages.Define) -> Steps:
        self._counters.plans_received += 1
        self._counters.plans_for_new_sizes += command.is_for_new_size
        self.forget(lane, command)
        key, nbytes = (command.plan, command.gaps), len(command.plan) + GAP_NBYTES * len(command.gaps)
        try:
            if sum(lane.client.plan_nbytes.values()) + nbytes > MAX_DEFINED_NBYTES or nbytes > MAX_PLAN_NBYTES:
                raise LimitExceeded(
                    f"a plan may take {MAX_PLAN_NBYTES} bytes, and a client's {MAX_DEFINED_NBYTES} in all: forget some"
                )
            if (known := self._defined.get(key)) is None:
                if command.gaps:
                    known = Template(*key)
                else:
                    checking = self._size_checks.check_plan(messages.decode_plan(command.plan))
                    known = yield from self._timed(lane, self._prepared(checking))
                self._defined.put(key, known, nbytes)
                self._counters.plans_placed += 1
            lane.client.plans[command.plan_id], lane.client.plan_nbytes[command.plan_id] = known, nbytes
        except Exception as error:
            lane.client.plans[command.plan_id] = Failure.of(error)  # for the runs that are already on their way
            raise

    def find(
        self, lane: Lane, command: messages.Run | messages.Explain, template: Defined | None = None
    ) -> Work[ValidPlan | Failure]:
        """`template` is what the id named when the command began, if it has had to wait since."""
        if template is None:
            template = defined(lane.client, command.plan_id)
        if not isinstance(template, Template):
            return template
        try:
            return self._filled.get((template, command.sizes)) or (
                yield from self._timed(lane, self.fill(template, command.sizes))
            )
        except Exception as error:  # noqa: BLE001 - the reads that need the outputs raise it
            return Failure.of(error)

    def known(self, client: Client, command: messages.Run) -> ValidPlan | None:
        """`find`, if there is nothing left to check."""
        found = client.plans.get(command.plan_id)
        if isinstance(found, Template):
            return self._filled.get((found, command.sizes))
        return found if isinstance(found, ValidPlan) else None

    def forget(self, lane: Lane, command: messages.Forget | messages.Define) -> Steps:
        if (habit := lane.client.habits.pop(command.plan_id, None)) is not None:
            habit.end()
        lane.client.plans.pop(command.plan_id, None)
        lane.client.plan_nbytes.pop(command.plan_id, None)
        return ()

    def explain(self, lane: Lane, command: messages.Explain) -> Steps:
        valid = yield from self.find(lane, command)
        if isinstance(valid, Failure):
            raise valid.exception()
        inputs = [complete(lane, array_id) for array_id in command.inputs]
        placed = yield from valid.place(on_host := valid.stays_on_host(inputs))
        schedule = donations.foresee(placed, inputs, command.donated, command.kept)
        lane.answer = placed.explain(schedule, valid.reason(on_host))

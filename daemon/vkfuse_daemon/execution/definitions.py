"""The plans that clients have named, and the cache of recent ones that all clients share."""

from vkfuse_daemon.execution import donations
from vkfuse_daemon.memory.transfers import complete
from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.plugins.opening import Providers
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.counters import Counters
from vkfuse_plan.errors import LimitExceeded, ProtocolError
from vkfuse_plan.recent import Recent
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import MAX_DEFINED_NBYTES, Failure
from vkfuse_providers.spec import Steps

_MAX_CACHED_PLANS = 1024
_MAX_CACHED_NBYTES = 16 << 20


class Definitions:
    def __init__(self, providers: Providers, counters: Counters) -> None:
        self._providers = providers
        self.cache = Recent[bytes, ValidPlan](_MAX_CACHED_PLANS, _MAX_CACHED_NBYTES)
        self._counters = counters

    def define(self, client: Client, command: messages.Define) -> Steps:
        self._counters.plans_received += 1
        client.plan_nbytes.pop(command.plan_id, None)
        try:
            if sum(client.plan_nbytes.values()) + len(command.plan) > MAX_DEFINED_NBYTES:
                raise LimitExceeded(f"a client's plans may take {MAX_DEFINED_NBYTES} bytes together: forget some")
            if (valid := self.cache.get(command.plan)) is None:
                mark = client.mark()
                valid = ValidPlan(command.plan, self._providers)
                yield from valid.prepare()
                self.cache.put(command.plan, valid, len(command.plan))
                self._counters.plans_placed += 1
                self._counters.timeline.add(client, "compile", mark, "plan")
            client.plans[command.plan_id], client.plan_nbytes[command.plan_id] = valid, len(command.plan)
        except Exception as error:
            client.plans[command.plan_id] = Failure.of(error)  # for the runs that are already on their way
            raise

    def forget(self, client: Client, command: messages.Forget) -> Steps:
        client.plans.pop(command.plan_id, None)
        client.plan_nbytes.pop(command.plan_id, None)
        return ()

    def explain(self, client: Client, command: messages.Explain) -> Steps:
        valid = client.plans.get(command.plan_id)
        if valid is None:
            raise ProtocolError(f"no plan has id {command.plan_id}")
        if isinstance(valid, Failure):
            raise valid.exception()
        inputs = [complete(client, array_id) for array_id in command.inputs]
        placed = yield from valid.place(on_host := valid.stays_on_host(inputs))
        schedule = donations.choose(placed, inputs, command.donated, command.kept)
        client.answer = placed.explain(schedule, valid.reason(on_host))

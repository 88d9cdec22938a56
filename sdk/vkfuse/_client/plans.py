"""The plans that one connection has defined."""

import itertools

from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.limits import MAX_PLANS
from vkfuse_plan.recent import Recent
from vkfuse_plan.templates import Template
from vkfuse_plan.wire import messages

# Well below the daemon's limit, which must hold even if Ctrl-C has made this count wrong by a plan.
_MAX_NBYTES = messages.MAX_DEFINED_NBYTES // 8
_MAX_KEPT = MAX_PLANS - 32


class Plans:
    def __init__(self, outbox: list[messages.Command]) -> None:
        self._outbox = outbox
        self._ids = Recent[Template, int](_MAX_KEPT, _MAX_NBYTES, lambda each: outbox.append(messages.Forget(each)))
        # In turn, and with some to spare, so that a signal handler does not get the one that is being given out.
        self._next_ids = itertools.cycle(range(MAX_PLANS))

    def id_of(self, planned: Planned) -> int:
        """The daemon's name for a plan, which is sent if it has none yet."""
        if (plan_id := self._ids.get(template := planned.template)) is not None:
            return plan_id
        self._ids.make_room(template.nbytes)
        plan_id = next(itertools.filterfalse(set(self._ids.values()).__contains__, self._next_ids))
        self._outbox.append(messages.Define(plan_id, template.encoded, template.gaps, planned.is_for_new_size))
        return self._ids.put(template, plan_id, template.nbytes)

"""The plans that one connection has defined."""

import itertools
from collections import OrderedDict
from operator import attrgetter

from vkfuse_plan.fusion.planner import Planned
from vkfuse_plan.limits import MAX_PLANS
from vkfuse_plan.wire import messages

# Well below the daemon's limit, which must hold even if Ctrl-C has made this count wrong by a plan.
_MAX_NBYTES = messages.MAX_DEFINED_NBYTES // 8
_MAX_KEPT = MAX_PLANS - 32


class Plans:
    def __init__(self) -> None:
        # Least recently used first.
        self._ids: OrderedDict[Planned, int] = OrderedDict()
        # In turn, and with some to spare, so that a signal handler does not get the one that is being given out.
        self._next_ids = itertools.cycle(range(MAX_PLANS))

    def id_of(self, planned: Planned, outbox: list[messages.Command]) -> int:
        """The daemon's name for a plan, which is sent if it has none yet."""
        ids = self._ids
        if (plan_id := ids.get(planned)) is not None:
            ids.move_to_end(planned)
            return plan_id
        nbytes = sum(map(len, map(attrgetter("encoded"), [planned, *ids])))
        while ids and (len(ids) >= _MAX_KEPT or nbytes > _MAX_NBYTES):
            oldest, plan_id = ids.popitem(last=False)
            outbox.append(messages.Forget(plan_id))
            nbytes -= len(oldest.encoded)
        plan_id = next(itertools.filterfalse(set(ids.values()).__contains__, self._next_ids))
        outbox.append(messages.Define(plan_id, planned.encoded))
        ids[planned] = plan_id
        return plan_id

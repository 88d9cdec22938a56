"""What the daemon keeps for one connected process."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from msgspec import Raw

from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.residency import Account
from vkfuse_daemon.state.link import Link
from vkfuse_daemon.state.segments import Segments
from vkfuse_plan.templates import Template
from vkfuse_plan.wire.messages import Failure, Request
from vkfuse_providers.spec import Awaited

# What a plan's id stands for.
Defined: TypeAlias = ValidPlan | Template | Failure


@dataclass(eq=False)
class Times:
    # In turns and on threads, and ready but waiting for a turn.
    active_s: float = 0.0
    queued_s: float = 0.0
    # Since when a thread has been working for it, which `active_s` does not have yet.
    threaded_at: float | None = None


@dataclass(eq=False)
class Client:
    token: bytes
    link: Link
    segments: Segments
    uid: int
    # Never used again, as pids are, and no secret, as the token is.
    number: int = field(default_factory=itertools.count().__next__)
    # Told of new requests.
    notice: Callable[[], object] = bool
    # The requests that have not begun.
    requests: deque[Request[Raw]] = field(default_factory=deque)
    # All that have arrived and are not done.
    open_count: int = 0
    open_nbytes: int = 0
    # The serial and the lane of the last to arrive, and whether an open one had another lane then.
    last_serial: int = -1
    last_lane: int = 0
    has_several_lanes: bool = False
    plans: dict[int, Defined] = field(default_factory=dict)
    # What `execution/habits.py` remembers of the last runs of each.
    habits: dict[int, Any] = field(default_factory=dict)
    # The encoded size of each.
    plan_nbytes: dict[int, int] = field(default_factory=dict)
    account: Account = field(default_factory=Account)
    warned: set[str] = field(default_factory=set)
    # For the next reply.
    warnings: tuple[str, ...] = ()
    # Resolves when the device has read the shared memory of all uploads so far. No reply may leave before.
    uploading: Awaited | None = None
    # Its lanes' times, and the sum of those that have ended.
    lanes: set[Times] = field(default_factory=set)
    ended: Times = field(default_factory=Times)
    plans_run: int = 0
    uploaded_nbytes: int = 0
    downloaded_nbytes: int = 0

    def times(self, now: float | None = None) -> Times:
        """With `now`, also the time so far of the threads that are at work."""
        every = [self.ended, *self.lanes]
        running_s = sum(now - x.threaded_at for x in every if now is not None and x.threaded_at is not None)
        return Times(sum(x.active_s for x in every) + running_s, sum(x.queued_s for x in every))

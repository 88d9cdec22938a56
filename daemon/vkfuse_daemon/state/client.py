"""What the daemon keeps for one connected process."""

import itertools
import socket
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

from vkfuse_daemon.plans.valid_plan import ValidPlan
from vkfuse_daemon.residency import Account
from vkfuse_daemon.state.segments import Segments
from vkfuse_plan.templates import Template
from vkfuse_plan.wire.messages import Answer, Failure
from vkfuse_providers.spec import Awaited

# A moment, and the origin of a client's clock then.
Mark: TypeAlias = tuple[float, float]


class Uninterruptible:
    """While it is entered, a client's steps go on even if the client has gone."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


@dataclass(eq=False)
class Client:
    token: bytes
    link: socket.socket
    segments: Segments
    # From the link's credentials, or those of the child that has adopted it.
    uid: int
    pid: int
    # Never used again, as pids are, and no secret, as the token is.
    number: int = field(default_factory=itertools.count().__next__)
    # Requests as they arrived. They are decoded in the client's own turn.
    requests: deque[bytes] = field(default_factory=deque)
    queued_nbytes: int = 0
    plans: dict[int, ValidPlan | Template | Failure] = field(default_factory=dict)
    # The encoded size of each.
    plan_nbytes: dict[int, int] = field(default_factory=dict)
    account: Account = field(default_factory=Account)
    uninterruptible: Uninterruptible = field(default_factory=Uninterruptible)
    warned: set[str] = field(default_factory=set)
    # For the next reply.
    answer: Answer = None
    warnings: tuple[str, ...] = ()
    # Resolves when the device has read the shared memory of all uploads so far. No reply may leave before.
    uploading: Awaited | None = None
    # Time in its own turns and on threads that work for it, and time that it was ready and waited for a turn.
    active_s: float = 0.0
    queued_s: float = 0.0
    # Since when a thread has been working for it, which `active_s` does not have yet.
    threaded_at: float | None = None
    # During a turn, `time.monotonic()` less this is its active time.
    clock_origin: float = 0.0
    plans_run: int = 0
    uploaded_nbytes: int = 0
    downloaded_nbytes: int = 0

    def mark(self) -> Mark:
        return time.monotonic(), self.clock_origin

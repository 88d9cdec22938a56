"""What the daemon keeps for one connected process."""

import socket
from collections import deque
from dataclasses import dataclass, field

from vkfuse_daemon.placement import Placed
from vkfuse_daemon.segments import Segments
from vkfuse_plan.messages import Answer, Failure
from vkfuse_providers.spec import Awaited


@dataclass(eq=False)
class Client:
    token: bytes
    link: socket.socket
    segments: Segments
    # From the link's credentials.
    uid: int
    pid: int
    # Requests as they arrived. They are decoded in the client's own turn.
    requests: deque[bytes] = field(default_factory=deque)
    queued_nbytes: int = 0
    plans: dict[int, Placed | Failure] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    # For the next reply.
    answer: Answer = None
    warnings: tuple[str, ...] = ()
    # Resolves when the device has read the shared memory of all uploads so far. No reply may leave before.
    uploading: Awaited | None = None

"""What the daemon keeps for one connected process."""

import socket
from collections import deque
from dataclasses import dataclass, field

from vkfuse_daemon.placement import Placed
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.messages import Failure, Span


@dataclass(eq=False)
class Client:
    token: bytes
    link: socket.socket
    segment: memoryview
    # Requests as they arrived. They are decoded in the client's own turn.
    requests: deque[bytes] = field(default_factory=deque)
    queued_nbytes: int = 0
    plans: dict[int, Placed | Failure] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def bytes_at(self, span: Span) -> memoryview:
        if span.offset + span.nbytes > len(self.segment):
            raise ProtocolError(f"{span} lies outside the client's segment of {len(self.segment)} bytes")
        return self.segment[span.offset : span.offset + span.nbytes]

"""What the supervisor and the serving process say to each other."""

import contextlib
import socket
from dataclasses import dataclass
from typing import Any

from vkfuse_daemon.process.upgrades import Installation
from vkfuse_settings import Settings

# A message is one of these bytes, and then any text.
PING, PONG = b"?", b"!"
READY, REFUSED = b"R", b"F"
# It may carry a link, which the supervisor keeps open until the daemon has gone.
STOPPING = b"S"
# From the supervisor, each with a descriptor: a link that it has accepted, a new listener, a new log, and the code.
LINK, LISTENER, LOG, CODE = b"K", b"L", b"G", b"C"
MAX_NBYTES = 1 << 14

# The supervisor kills a process that takes longer to stop. The last second is for closing.
STOP_S = 10.0
DRAIN_S = STOP_S - 1


@dataclass(frozen=True)
class Handover:
    """All that a serving process is given."""

    settings: Settings
    # The same, as each new client is told them.
    told_settings: dict[str, Any]
    is_autostarted: bool
    installation: Installation
    listener: socket.socket
    # ZeroMQ's listener, and a descriptor of its file.
    requests: socket.socket
    requests_file: int
    channel: socket.socket
    restarts: int
    # What the first serving process said when it was ready. A later one must find the same provider and device.
    served: str | None

    def say(self, kind: bytes, text: str = "", *links: socket.socket) -> None:
        message = kind + text.encode(errors="replace")
        with contextlib.suppress(ConnectionError):  # without the supervisor, the kernel is about to kill this process
            socket.send_fds(self.channel, [message[:MAX_NBYTES]], [link.fileno() for link in links])

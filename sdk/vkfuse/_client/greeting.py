"""The greeting on the daemon's Unix socket."""

import math
import os
import socket
import time
from collections.abc import Sequence
from typing import Any

from vkfuse_plan.errors import DaemonLost
from vkfuse_plan.wire import greetings, messages
from vkfuse_settings import Settings
from vkfuse_settings.runtime import dial

POLL_S = 0.01
_GREETING_TIMEOUT_S = 60
_LEAST_GREETING_S = 0.2
_STOP_TIMEOUT_S = 30


def greet(
    link: socket.socket,
    greeting: greetings.Greeting,
    fds: Sequence[int] = (),
    by: float = math.inf,
    received: list[int] | None = None,
) -> greetings.Welcome:
    """A descriptor that comes with the answer is added to `received`, for the caller to close."""
    try:
        link.settimeout(max(min(_GREETING_TIMEOUT_S, by - time.monotonic()), _LEAST_GREETING_S))
        socket.send_fds(link, [messages.encode(greeting)], fds)
        if received is None:
            answer = link.recv(greetings.MAX_PACKET_NBYTES)
        else:
            answer, received[:], _, _ = socket.recv_fds(link, greetings.MAX_PACKET_NBYTES, 1)
            for fd in received:
                os.set_inheritable(fd, False)
    except OSError as error:
        raise DaemonLost(f"the daemon did not answer: {error}") from None
    if not answer:
        raise DaemonLost("the daemon closed the connection")
    welcome = greetings.decode_welcome(answer)
    if welcome.failure is not None:
        raise welcome.failure.exception()
    return welcome


def ask_daemon(settings: Settings, *, to_stop: bool = False) -> dict[str, Any] | None:
    """The figures of a daemon of any version, or None if none runs. With `to_stop` it waits until that has gone."""
    if (link := dial(settings)) is None:
        return None
    with link:
        stats = greet(link, greetings.Stop() if to_stop else greetings.Status()).stats
        link.settimeout(_STOP_TIMEOUT_S)
        try:
            link.recv(1)
        except TimeoutError:
            raise DaemonLost(f"the daemon is still there after {_STOP_TIMEOUT_S} s") from None
    return stats

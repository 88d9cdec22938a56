"""The protocols of systemd: an inherited socket, notifications and the watchdog. Without systemd they do nothing."""

import contextlib
import math
import os
import socket

from vkfuse_plan.errors import Error

_FIRST_FD = 3


def is_activated(fd: int) -> bool:
    return fd == _FIRST_FD and os.environ.get("LISTEN_PID") == str(os.getpid())


def inherited_listener() -> socket.socket | None:
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()):
        return None
    listener = socket.socket(fileno=_FIRST_FD)
    if count != "1" or (listener.family, listener.type) != (socket.AF_UNIX, socket.SOCK_SEQPACKET):
        raise Error("socket activation takes one socket: ListenSequentialPacket=, with link.sock in the runtime_dir")
    listener.set_inheritable(False)
    return listener


class Notifier:
    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        # How often to send WATCHDOG=1.
        self.interval_s = int(os.environ.pop("WATCHDOG_USEC", 0)) / 3e6 or math.inf

    def send(self, **state: object) -> None:
        if self._address:
            lines = "\n".join(f"{name}={' '.join(str(value).splitlines())}" for name, value in state.items())
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
                sender.sendto(lines.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)

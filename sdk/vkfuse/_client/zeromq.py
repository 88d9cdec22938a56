"""The ZeroMQ socket, which carries plans and long requests to the daemon. It is opened when the first is sent."""

import contextlib
import os
import struct
import warnings

import zmq

from vkfuse._client.descriptors import require_descriptors
from vkfuse_plan.errors import DaemonLost
from vkfuse_plan.limits import HANDSHAKE_S

_LOOK_MS = 200
_DONTWAIT = int(zmq.DONTWAIT)
# ZeroMQ takes nine while its socket is opened.
_DESCRIPTORS = 11
_UNREACHABLE = "the daemon's socket for requests could not be reached"


def _connected_fd(monitor: "zmq.Socket[bytes]") -> int:
    """The descriptor that ZeroMQ uses, which a child has to close. On musl, no message tells it."""
    # No event comes if another thread has taken the last descriptor meanwhile.
    for _ in range(1000 * HANDSHAKE_S // _LOOK_MS):
        if zmq.zmq_poll([(monitor, zmq.POLLIN)], _LOOK_MS):
            event, fd = struct.unpack("=HI", monitor.recv_multipart()[0])
            if event == zmq.EVENT_CONNECTED:
                return int(fd)
            break
    raise DaemonLost(_UNREACHABLE)


class ZeroMq:
    """A connection that is opened for a child crosses the fork before it has any ZeroMQ state."""

    def __init__(self) -> None:
        # The one descriptor through which the daemon's socket is reached, even if its file has been deleted.
        self.file: list[int] = []
        self._socket: zmq.Socket[bytes] | None = None
        self._is_connected = False
        self._wire: tuple[int, int] | None = None

    def open(self, token: bytes) -> "zmq.Socket[bytes]":
        """A signal handler may come here in the middle of this, long after the process has connected."""
        monitor = None
        if self._socket is None:
            require_descriptors(_DESCRIPTORS)
            made = zmq.Context().socket(zmq.DEALER)
            made.routing_id = token
            made.linger = made.sndhwm = made.rcvhwm = 0
            made.reconnect_ivl = -1
            watcher = made.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED)
            self._socket = self._socket or made
            if self._socket is made:
                monitor = watcher
            else:
                made.context.destroy(linger=0)
        opened = self._socket
        if not self._is_connected:
            opened.connect(f"ipc:///proc/self/fd/{self.file[0]}")  # a DEALER ignores a second call
            self._is_connected = True
        if monitor is not None:
            fd = _connected_fd(monitor)
            opened.disable_monitor()
            monitor.close()
            with contextlib.suppress(OSError):
                self._wire = fd, os.fstat(fd).st_ino
        return opened

    def send(self, token: bytes, raw: bytes) -> None:
        try:
            self.open(token).send(raw, _DONTWAIT)
        except zmq.Again:
            raise DaemonLost(_UNREACHABLE) from None

    def close(self) -> None:
        if self._socket is not None:
            self._socket.context.destroy(linger=0)
        while self.file:
            os.close(self.file.pop())

    def disown(self) -> None:
        """In a child: close the parent's descriptors. Its ZeroMQ state can be neither used nor ended."""
        if self._wire is not None:
            fd, inode = self._wire
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    os.close(fd)
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            self._socket = None
        self.close()

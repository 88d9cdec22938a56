"""A client's Unix socket after the greeting: descriptors come over it and, if the client says so, requests too."""

import array
import os
import socket

from vkfuse_daemon.state.segments import Segments
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.wire import greetings
from vkfuse_plan.wire.greetings import MAX_PACKET_NBYTES
from vkfuse_settings.runtime import credentials

_ONE_DESCRIPTOR = socket.CMSG_LEN(array.array("i").itemsize)
# Plain integers: arithmetic on enums costs more than the calls that take them.
_CLOSE_ON_EXEC, _LOST_DESCRIPTOR = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)


def _maker_of(fds: list[int]) -> int:
    if not fds:
        raise ProtocolError("an adopt comes with a socket")
    with socket.socket(fileno=fds[0]) as proof:
        fds.clear()
        return credentials(proof)[1]


class Link:
    def __init__(self, connected: socket.socket, pid: int, *, carries_requests: bool) -> None:
        self.socket = connected
        # That of the process that connected, or of the child that has taken the link over.
        self.pid = pid
        self.carries_requests = carries_requests

    def receive(self, segments: Segments) -> bytes | None:
        """Takes in one message. Returns it if it is a request, no bytes for any other, and None if none waits.

        Raises OSError or ProtocolError for the link's end or a message that makes no sense.
        """
        try:
            raw, attached, flags, _ = self.socket.recvmsg(MAX_PACKET_NBYTES, _ONE_DESCRIPTOR, _CLOSE_ON_EXEC)
        except BlockingIOError:
            return None
        if raw and self.carries_requests and not (attached or flags & _LOST_DESCRIPTOR):
            return raw
        fds = [fd for _, kind, data in attached if kind == socket.SCM_RIGHTS for fd in array.array("i", data)]
        try:
            if isinstance(message := greetings.decode_share(raw), greetings.Adopt):
                self.pid = _maker_of(fds)
            else:
                segments.add(message.segment, fds)
        finally:
            for fd in fds:
                os.close(fd)
        return b""

"""A client that speaks the protocol in plain msgpack, and so can say what the SDK never would."""

import contextlib
import fcntl
import os
import socket

import msgpack
import zmq

from support.daemons import PATIENCE_S
from vkfuse_plan.limits import SEGMENT_NBYTES
from vkfuse_plan.wire import greetings
from vkfuse_settings import RuntimeDir

HELLO = msgpack.packb(["hello", greetings.PROTOCOL_VERSION, "auto"])
LINK_HELLO = msgpack.packb(["hello", greetings.PROTOCOL_VERSION, "auto", "auto", False, True])


class Peer:
    def __init__(self, runtime_dir, group=None):
        self._open = contextlib.ExitStack()
        self._runtime = self._open.enter_context(contextlib.closing(RuntimeDir(runtime_dir, group)))
        self._serial = 0
        self._uses_link = False

    def memfd(self, nbytes, seals=fcntl.F_SEAL_SHRINK):
        self._open.callback(os.close, fd := os.memfd_create("segment", os.MFD_ALLOW_SEALING))
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return fd

    def greet(self, raw, nbytes=SEGMENT_NBYTES, seals=fcntl.F_SEAL_SHRINK):
        """The token, and the failure if there was one."""
        self.link = self._open.enter_context(self._runtime.dial())
        self.link.settimeout(PATIENCE_S)
        self._uses_link = raw == LINK_HELLO
        self.segment_fd = self.memfd(nbytes, seals)
        socket.send_fds(self.link, [raw], [self.segment_fd])
        token, _, _, failure = msgpack.unpackb(self.link.recv(1 << 16))
        return token, failure and failure[:2]

    def share(self, segment_id, *fds):
        socket.send_fds(self.link, [msgpack.packb(["share", segment_id])], fds)

    def connect(self, token, unread_limit=1000):
        self._open.callback((context := zmq.Context()).destroy, linger=0)
        self._socket = context.socket(zmq.DEALER)
        self._socket.routing_id, self._socket.rcvtimeo = token, 1000 * PATIENCE_S
        self._socket.rcvhwm, self._socket.sndhwm = unread_limit, 0
        self._socket.connect(f"ipc://{self._runtime.requests_path}")

    def send(self, *frames):
        """The answer, and the failure if there was one."""
        self._socket.send_multipart(frames)
        return self.receive()[1:]

    def post(self, *commands, lane=0, over_link=False):
        """Asks without waiting, and returns the request's serial."""
        self._serial += 1
        (self.link if over_link else self._socket).send(msgpack.packb([self._serial, commands, True, False, lane]))
        return self._serial

    def reply(self):
        """All fields of the next reply."""
        return msgpack.unpackb(self.link.recv(greetings.MAX_PACKET_NBYTES) if self._uses_link else self._socket.recv())

    def receive(self):
        """The next reply's serial, answer and failure."""
        serial, answer, failure, *_ = self.reply()
        return serial, answer, failure and failure[:2]

    def ask(self, *commands):
        self.post(*commands)
        return self.receive()[1:]

    def close(self):
        self._open.close()

"""The ZeroMQ socket."""

import os
from collections.abc import Iterator, Mapping
from typing import cast

import zmq

from vkfuse_daemon.process.control import Handover
from vkfuse_daemon.state.client import Client
from vkfuse_plan.limits import HANDSHAKE_S, MAX_QUEUED_NBYTES, MAX_REQUESTS_IN_FLIGHT

_MESSAGES_PER_PASS = 256
# Plain integers: arithmetic on pyzmq's enums costs more than the calls that take them.
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_POLLIN, _EVENTS, _RCVMORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.RCVMORE)


class ZeroMq:
    def __init__(self, handover: Handover, clients: Mapping[bytes, Client]) -> None:
        self._clients = clients
        self._is_shared = handover.settings.group is not None
        self._socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.ROUTER)
        self._socket.router_mandatory = 1
        # ZeroMQ drops a connection without a word at this size, so the stated limit is lower and checked later.
        self._socket.maxmsgsize = MAX_QUEUED_NBYTES
        self._socket.sndhwm = MAX_REQUESTS_IN_FLIGHT
        self._socket.handshake_ivl = 1000 * HANDSHAKE_S
        self._socket.use_fd = os.dup(handover.requests.fileno())
        self._socket.bind("ipc://requests")
        self.fd = cast(int, self._socket.get(zmq.FD))
        # `fd` tells of a message only if the socket was found empty when it was last used.
        self.may_have_more = True

    def _next_from_its_user(self, token: bytes) -> tuple[Client | None, bytes]:
        """Among several users, even a token that has leaked serves only its own."""
        frame, client = self._socket.recv(copy=False), self._clients.get(token)
        try:
            address = str(frame.get("Peer-Address"))  # host:uid:gid:pid, from the kernel
        except zmq.ZMQError:  # libzmq asks getnameinfo for the host first, and gives up where that fails, as on musl
            return client, frame.bytes
        return client if client is not None and address.split(":")[-3:-2] == [str(client.uid)] else None, frame.bytes

    def received(self) -> Iterator[tuple[bytes, Client | None, bytes | None]]:
        """The token, client and bytes of some messages that wait. One of several frames has no bytes."""
        socket, self.may_have_more = self._socket, True
        for _ in range(_MESSAGES_PER_PASS):
            if not cast(int, socket.get(_EVENTS)) & _POLLIN:
                self.may_have_more = False
                return
            token = socket.recv()
            if self._is_shared:
                client, raw = self._next_from_its_user(token)
            else:
                client, raw = self._clients.get(token), socket.recv()
            if has_more := socket.get(_RCVMORE):
                socket.recv_multipart()
            yield token, client, None if has_more else raw

    def send(self, token: bytes, raw: bytes) -> None:
        """Raises BlockingIOError if the peer has no room, and another OSError if it cannot be reached."""
        self.may_have_more = True
        try:
            self._socket.send(token, _MORE)
            self._socket.send(raw, _DONTWAIT)
        except zmq.ZMQError as error:
            raise OSError(error.errno or zmq.EHOSTUNREACH, error.strerror) from None

    def close(self) -> None:
        self._socket.context.destroy(linger=500)

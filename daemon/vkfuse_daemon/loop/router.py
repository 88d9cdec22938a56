"""The ZeroMQ socket: requests into their clients' queues, and replies out."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import cast

import zmq

from vkfuse_daemon.loop.requests import UNKNOWN_SERIAL
from vkfuse_daemon.process.control import Handover
from vkfuse_daemon.state.client import Client
from vkfuse_plan.errors import DaemonLost, Error, LimitExceeded, ProtocolError
from vkfuse_plan.limits import (
    HANDSHAKE_S,
    MAX_MESSAGE_NBYTES,
    MAX_QUEUED_NBYTES,
    MAX_REQUESTS_IN_FLIGHT,
)
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Failure, Reply

_REQUESTS_PER_PASS = 256
_FIRST_RETRY_S, _LAST_RETRY_S = 0.001, 0.25
# Plain integers: arithmetic on pyzmq's enums costs more than the calls that take them.
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_POLLIN, _EVENTS, _RCVMORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.RCVMORE)


@dataclass
class _Backlog:
    """Of a client that is not reading: the replies that found no room, and the requests that wait until they have."""

    requests: deque[bytes]
    replies: deque[bytes] = field(default_factory=deque)
    has_refusal: bool = False


class Router:
    """`notice` is told of a client with new requests, and `part` of one that can no longer be reached."""

    def __init__(
        self,
        handover: Handover,
        clients: Mapping[bytes, Client],
        notice: Callable[[Client], object],
        part: Callable[[Client], None],
    ) -> None:
        self._clients = clients
        self._notice = notice
        self._part = part
        self._is_shared = handover.settings.group is not None
        self._backlogs: dict[bytes, _Backlog] = {}
        self._retry_s = _FIRST_RETRY_S
        # When `retry` is due.
        self.retry_at = math.inf
        self.is_accepting = True

        self.socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.ROUTER)
        self.socket.router_mandatory = 1
        # ZeroMQ drops a connection without a word at this size, so the stated limit is lower and checked here.
        self.socket.maxmsgsize = MAX_QUEUED_NBYTES
        self.socket.sndhwm = MAX_REQUESTS_IN_FLIGHT
        self.socket.handshake_ivl = 1000 * HANDSHAKE_S
        self.socket.use_fd = os.dup(handover.requests.fileno())
        self.socket.bind("ipc://requests")

    @property
    def paused_count(self) -> int:
        return len(self._backlogs)

    def has_request(self) -> int:
        return cast(int, self.socket.get(_EVENTS)) & _POLLIN

    def _next_from_its_user(self, token: bytes) -> tuple[Client | None, bytes]:
        """Among several users, even a token that has leaked serves only its own."""
        frame, client = self.socket.recv(copy=False), self._clients.get(token)
        try:
            address = str(frame.get("Peer-Address"))  # host:uid:gid:pid, from the kernel
        except zmq.ZMQError:  # libzmq asks getnameinfo for the host first, and gives up where that fails, as on musl
            return client, frame.bytes
        return client if client is not None and address.split(":")[-3:-2] == [str(client.uid)] else None, frame.bytes

    def receive(self) -> None:
        socket = self.socket
        for _ in range(_REQUESTS_PER_PASS):
            token = socket.recv()
            if self._is_shared:
                client, raw = self._next_from_its_user(token)
            else:
                client, raw = self._clients.get(token), socket.recv()
            if has_more := socket.get(_RCVMORE):
                socket.recv_multipart()
            if client is None:
                self._refuse_stranger(token)
            elif has_more:
                self._refuse(token, ProtocolError("a request is one frame"))
            elif self.is_accepting:
                self._enqueue(client, raw)
            if not self.has_request():
                return

    def _enqueue(self, client: Client, raw: bytes) -> None:
        backlog = self._backlogs.get(client.token)
        requests = client.requests if backlog is None else backlog.requests
        if len(raw) > MAX_MESSAGE_NBYTES:
            self._refuse(client.token, LimitExceeded(f"a request has at most {MAX_MESSAGE_NBYTES} bytes"))
        elif len(requests) >= MAX_REQUESTS_IN_FLIGHT or client.queued_nbytes + len(raw) > MAX_QUEUED_NBYTES:
            limits = f"{MAX_REQUESTS_IN_FLIGHT} requests and {MAX_QUEUED_NBYTES} bytes"
            self._refuse(client.token, LimitExceeded(f"a client may have at most {limits} in flight"))
        else:
            requests.append(raw)
            client.queued_nbytes += len(raw)
            if backlog is None:
                self._notice(client)

    def _refuse_stranger(self, token: bytes) -> None:
        error = DaemonLost("unknown client: this daemon has had no hello from it")
        self._try_send(token, messages.encode(Reply(UNKNOWN_SERIAL, failure=Failure.of(error))))

    def _refuse(self, token: bytes, error: Error) -> None:
        """One refusal stands for all while the client is not reading, or they would pile up without end."""
        if (backlog := self._backlogs.get(token)) is not None:
            if backlog.has_refusal:
                return
            backlog.has_refusal = True
        self.send(token, Reply(UNKNOWN_SERIAL, failure=Failure.of(error)))

    def _try_send(self, token: bytes, raw: bytes) -> int:
        """Zero, or the error's number."""
        try:
            self.socket.send(token, _MORE)
            self.socket.send(raw, _DONTWAIT)
        except zmq.ZMQError as error:
            return error.errno or zmq.EHOSTUNREACH
        return 0

    def send(self, token: bytes, reply: Reply) -> None:
        raw = messages.encode(reply)
        if token not in self._backlogs:
            if not (error := self._try_send(token, raw)) or (client := self._clients.get(token)) is None:
                return
            if error != zmq.EAGAIN:
                self._part(client)
                return
            self._backlogs[token] = _Backlog(client.requests.copy())
            client.requests.clear()
            self._retry_s, self.retry_at = _FIRST_RETRY_S, time.monotonic() + _FIRST_RETRY_S
        self._backlogs[token].replies.append(raw)

    def retry(self) -> None:
        """Resume the clients that have read again. A ROUTER cannot tell when one of its peers has room."""
        for token, backlog in list(self._backlogs.items()):
            client, error = self._clients[token], 0
            while backlog.replies and not (error := self._try_send(token, backlog.replies[0])):
                backlog.replies.popleft()
            if not error:
                client.requests.extend(self._backlogs.pop(token).requests)
                self._notice(client)
            elif error != zmq.EAGAIN:
                self._part(client)
        self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        self.retry_at = time.monotonic() + self._retry_s if self._backlogs else math.inf

    def forget(self, client: Client) -> None:
        self._backlogs.pop(client.token, None)

    def close(self) -> None:
        self.socket.context.destroy(linger=500)

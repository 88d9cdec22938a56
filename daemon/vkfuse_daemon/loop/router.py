"""Requests into their clients' queues and replies out, over ZeroMQ or a client's link."""

import contextlib
import math
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Raw

from vkfuse_daemon.loop.zeromq import ZeroMq
from vkfuse_daemon.state.client import Client
from vkfuse_daemon.state.counters import Counters
from vkfuse_plan.errors import DaemonLost, Error, LimitExceeded, ProtocolError
from vkfuse_plan.limits import MAX_MESSAGE_NBYTES, MAX_QUEUED_NBYTES, MAX_REQUESTS_IN_FLIGHT
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.greetings import MAX_PACKET_NBYTES
from vkfuse_plan.wire.messages import Failure, Reply, Request

# The serial in the reply to a request that could not be decoded.
_UNKNOWN_SERIAL = -1
_FIRST_RETRY_S, _LAST_RETRY_S = 0.001, 0.25
_PIECE_NBYTES = MAX_PACKET_NBYTES - 256
_QUIETLY = int(socket.MSG_NOSIGNAL)


@dataclass
class _Backlog:
    """The replies that found no room. If the client is paused, also the requests that wait until they have."""

    replies: deque[bytes] = field(default_factory=deque)
    requests: deque[Request[Raw]] | None = None
    has_refusal: bool = False


def _pieces(serial: int, raw: bytes) -> list[bytes]:
    parts = [raw[start : start + _PIECE_NBYTES] for start in range(0, len(raw), _PIECE_NBYTES)]
    return [messages.encode(Reply(serial, part, piece=(number, len(parts)))) for number, part in enumerate(parts)]


class Router:
    """`part` is told of a client that can no longer be reached."""

    def __init__(self, zeromq: ZeroMq, counters: Counters, part: Callable[[Client], None]) -> None:
        self._zeromq = zeromq
        self._counters = counters
        self._part = part
        self._backlogs: dict[Client, _Backlog] = {}
        # Requests that one way has brought before the other has brought an earlier one, by serial.
        self._early: dict[Client, dict[int, Request[Raw]]] = {}
        self._retry_s = _FIRST_RETRY_S
        # When `retry` is due.
        self.retry_at = math.inf
        self.is_accepting = True

    @property
    def paused_count(self) -> int:
        return sum(backlog.requests is not None for backlog in self._backlogs.values())

    @property
    def owes_replies(self) -> bool:
        return bool(self._backlogs)

    def receive(self) -> None:
        """Takes in what ZeroMQ has."""
        for token, client, raw in self._zeromq.received():
            if client is None:
                error = DaemonLost("unknown client: this daemon has had no hello from it")
                with contextlib.suppress(OSError):
                    self._zeromq.send(token, messages.encode(Reply(_UNKNOWN_SERIAL, failure=Failure.of(error))))
            elif raw is None:
                self.refuse(client, ProtocolError("a request is one frame"))
            else:
                self.take(client, raw)

    def take(self, client: Client, raw: bytes) -> None:
        if not self.is_accepting:
            return
        try:
            if len(raw) > MAX_MESSAGE_NBYTES:
                raise LimitExceeded(f"a request has at most {MAX_MESSAGE_NBYTES} bytes")
            if client.open_count >= MAX_REQUESTS_IN_FLIGHT or client.open_nbytes + len(raw) > MAX_QUEUED_NBYTES:
                limits = f"{MAX_REQUESTS_IN_FLIGHT} requests and {MAX_QUEUED_NBYTES} bytes"
                raise LimitExceeded(f"a client may have at most {limits} in flight")
            request = messages.decode_request(raw)
        except Error as error:
            self.refuse(client, error)
            return
        early = self._early.get(client) if self._early else None
        if (request.may_repeat and request.serial <= client.last_serial) or (early and request.serial in early):
            return
        client.open_count += 1
        client.open_nbytes += len(request.commands)
        if client.link.carries_requests and request.serial > client.last_serial + 1:
            self._early.setdefault(client, {})[request.serial] = request
            return
        self._enqueue(client, request)
        while early and client.last_serial + 1 in early:
            self._enqueue(client, early.pop(client.last_serial + 1))
            if not early:
                del self._early[client]
        client.notice()

    def _enqueue(self, client: Client, request: Request[Raw]) -> None:
        client.last_serial = request.serial
        if request.lane != client.last_lane:
            client.last_lane = request.lane
            client.has_several_lanes |= client.open_count > 1
        backlog = self._backlogs.get(client) if self._backlogs else None
        (client.requests if backlog is None or backlog.requests is None else backlog.requests).append(request)
        self._counters.requests += 1

    @staticmethod
    def close_request(client: Client, request: Request[Raw]) -> None:
        client.open_count -= 1
        client.open_nbytes -= len(request.commands)

    def refuse(self, client: Client, error: Error) -> None:
        """One refusal stands for all while the client is not reading, or they would pile up without end."""
        if (backlog := self._backlogs.get(client)) is not None:
            if backlog.has_refusal:
                return
            backlog.has_refusal = True
        self.send(client, Reply(_UNKNOWN_SERIAL, failure=Failure.of(error)))

    def _has_left(self, client: Client, raw: bytes) -> bool:
        """False if there was no room for it. A client that cannot be reached is parted with."""
        try:
            if client.link.carries_requests:
                client.link.socket.send(raw, _QUIETLY)
            else:
                self._zeromq.send(client.token, raw)
        except BlockingIOError:
            return False
        except OSError:
            self._part(client)
        return True

    def send(self, client: Client, reply: Reply) -> None:
        raw = messages.encode(reply)
        is_long = len(raw) > MAX_PACKET_NBYTES and client.link.carries_requests
        for packet in _pieces(reply.serial, raw) if is_long else (raw,):
            if (self._backlogs and client in self._backlogs) or not self._has_left(client, packet):
                self._hold_back(client, packet)

    def _hold_back(self, client: Client, raw: bytes) -> None:
        if client.link.socket.fileno() < 0:  # it has gone
            return
        if (backlog := self._backlogs.get(client)) is None:
            backlog = self._backlogs[client] = _Backlog()
            self._retry_s, self.retry_at = _FIRST_RETRY_S, time.monotonic() + _FIRST_RETRY_S
        backlog.replies.append(raw)
        # ZeroMQ has already taken this many. A link takes only a few.
        is_full = len(backlog.replies) > MAX_REQUESTS_IN_FLIGHT or not client.link.carries_requests
        if is_full and backlog.requests is None:
            backlog.requests = client.requests.copy()
            client.requests.clear()

    def retry(self) -> None:
        """Resume the clients that have read again. A ROUTER cannot tell when one of its peers has room."""
        self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        for client, backlog in list(self._backlogs.items()):
            while backlog.replies and self._has_left(client, backlog.replies[0]):
                backlog.replies.popleft()
                self._retry_s = _FIRST_RETRY_S
            if not backlog.replies and self._backlogs.pop(client, None) is not None and backlog.requests:
                client.requests.extend(backlog.requests)
                client.notice()
        self.retry_at = time.monotonic() + self._retry_s if self._backlogs else math.inf

    def forget(self, client: Client) -> None:
        self._backlogs.pop(client, None)
        self._early.pop(client, None)

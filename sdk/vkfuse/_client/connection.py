"""One connection to the daemon: requests out, replies in, and a bound on what is in flight. Not thread-safe.

Each change of state is one run of plain stores: see `reentry.py`.
"""

import contextlib
import math
import os
import select
import socket
import struct
import sys
import time
import warnings
import weakref
from collections import deque

import zmq

from vkfuse._client import reentry
from vkfuse._client.descriptors import require_descriptors
from vkfuse._client.greeting import greet
from vkfuse._client.lease import Handle, Lease
from vkfuse._client.plans import Plans
from vkfuse._client.ring import Ring
from vkfuse._client.segment import Segment
from vkfuse_plan.errors import DaemonLost, LimitExceeded
from vkfuse_plan.limits import HANDSHAKE_S, MAX_REQUESTS_IN_FLIGHT, MAX_SEGMENTS
from vkfuse_plan.recent import Recent
from vkfuse_plan.wire import greetings, messages
from vkfuse_plan.wire.messages import Answer, Command, Reply, Request
from vkfuse_settings import Settings, SettingsError

# A request weighs 1, and 1 more for each 64 KiB. A receipt is asked for every quarter of the window.
_WINDOW = MAX_REQUESTS_IN_FLIGHT // 2
_WEIGHT_NBYTES = 64 << 10
_LIVENESS_CHECK_MS = 200
_MAX_UNCLAIMED = 64
_DONTWAIT, _POLLIN = int(zmq.DONTWAIT), int(zmq.POLLIN)
# Waking on a core that has gone cold costs more than a small job, so a client that expects a prompt reply spins.
_SPIN_S = 0.006
# ZeroMQ takes nine while its socket is opened.
_ZEROMQ_DESCRIPTORS = 11
_GONE = "the daemon went away, and with it the arrays that were only in its memory"
_NAME_COMMANDS = (messages.Publish, messages.Lookup, messages.Unpublish, messages.Published)


class FallbackWarning(RuntimeWarning):
    """A large group ran on the CPU although the daemon has a GPU."""


def level_of_user() -> int:
    """The `stacklevel`, from the caller, of the first frame outside vkfuse."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "vkfuse":
        level, frame = level + 1, frame.f_back
    return level


def _unshare(shared: "weakref.ref[Segment]") -> None:
    if (segment := shared()) is not None:
        segment.handle = None


class Connection:
    """Owns `link`. The daemon keeps this client's arrays for as long as the link is open."""

    def __init__(self, link: socket.socket, settings: Settings, greet_by: float = math.inf) -> None:
        self._link = link
        # The one descriptor through which the daemon's ZeroMQ socket is reached, even if its file has been deleted.
        self._requests_file: list[int] = []
        self._socket: zmq.Socket[bytes] | None = None
        self._wire: tuple[int, int] | None = None
        try:
            self.ring = Ring()
            hello = greetings.Hello(greetings.PROTOCOL_VERSION, settings.provider, settings.device, settings.autostart)
            welcome = greet(link, hello, [self.ring.segment.fd], greet_by, self._requests_file)
            if not self._requests_file:
                raise LimitExceeded("this process has run out of file descriptors: raise the limit (ulimit -n)")
        except BaseException:
            self.close()
            raise
        self.token, self.memory_limit, self.daemon = welcome.token, welcome.memory_limit, welcome.stats or {}
        # Why this client may not use published names, if it may not.
        self.names_refusal: str | None = None
        # Commands wait here to travel with the next request.
        self.outbox: list[Command] = []
        self.plan_id = Plans(self.outbox).id_of
        # Half the daemon's limit, since a release may arrive after the next share.
        self._shared = Recent[int, weakref.ref[Segment]](MAX_SEGMENTS // 2, discard=_unshare)
        # Whether to watch for a reply before sleeping: only with cores to spare, and while replies come quickly.
        self._is_prompt = False
        # The last request that was made, and the last that is known to be done.
        self.serial = 0
        self.settled = 0
        self._weight = 0
        self._settled_weight = 0
        # Requests that will be answered: (serial, the weight sent up to and with it).
        self._receipts: deque[tuple[int, int]] = deque()
        # Replies that say more than a receipt, until their call takes them. An interrupted one never does.
        self._replies: dict[int, Reply] = {}
        self._warnings: list[str] = []
        # Ctrl-C may strike anywhere. These say that a request may not have left, or that a reply may have been lost.
        self._unsent: bytes | None = None
        self._may_have_lost_reply = False

    @property
    def is_alive(self) -> bool:
        hangup = select.poll()  # a new one, since a signal handler may run inside it
        hangup.register(self._link, select.POLLIN)
        return not hangup.poll(0)

    def _connected_fd(self, monitor: "zmq.Socket[bytes]") -> int:
        """The descriptor that ZeroMQ uses, which a child has to close. On musl, no message tells it."""
        # No event comes if another thread has taken the last descriptor meanwhile.
        for _ in range(1000 * HANDSHAKE_S // _LIVENESS_CHECK_MS):
            if zmq.zmq_poll([(monitor, _POLLIN)], _LIVENESS_CHECK_MS):
                event, fd = struct.unpack("=HI", monitor.recv_multipart()[0])
                if event == zmq.EVENT_CONNECTED:
                    return int(fd)
                break
        self._link.shutdown(socket.SHUT_RDWR)
        raise DaemonLost("the daemon's socket for requests could not be reached")

    def _open(self) -> "zmq.Socket[bytes]":
        # Not made in __init__: a connection that is opened for a child must cross the fork without ZeroMQ state.
        require_descriptors(_ZEROMQ_DESCRIPTORS)
        with reentry.connecting:
            opened = zmq.Context().socket(zmq.DEALER)
            opened.routing_id = self.token
            opened.linger = opened.sndhwm = opened.rcvhwm = 0
            opened.reconnect_ivl = -1
            monitor = opened.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED)
            opened.connect(f"ipc:///proc/self/fd/{self._requests_file[0]}")
            self._socket = opened
            fd = self._connected_fd(monitor)
            opened.disable_monitor()
            monitor.close()
        with contextlib.suppress(OSError):
            self._wire = fd, os.fstat(fd).st_ino
        return opened

    def _check_alive(self) -> None:
        if not self.is_alive:
            raise DaemonLost(_GONE)

    def _receive(self) -> None:
        """Take in one reply, or return after a while: a signal handler may have taken the one that is awaited."""
        assert self._socket is not None
        began, polled = time.monotonic(), [(self._socket, _POLLIN)]
        # Not the socket's own timeout, which starts again at each signal.
        while not zmq.zmq_poll(polled, 0 if self._is_prompt else _LIVENESS_CHECK_MS):
            if not self._is_prompt:
                self._check_alive()
                return
            self._is_prompt = time.monotonic() - began < _SPIN_S
            os.sched_yield()
        self._may_have_lost_reply = True
        try:
            reply = messages.decode_reply(self._socket.recv(_DONTWAIT))
        except zmq.Again:
            return
        self._is_prompt = reply.has_spare_cores and time.monotonic() - began < _SPIN_S
        if reply.serial < 0 and reply.failure is not None:
            # The daemon could not tell which request it refused, so no other answer may ever come.
            self._link.shutdown(socket.SHUT_RDWR)
            raise reply.failure.exception()
        if reply.answer is not None or reply.failure is not None:
            self._replies[reply.serial] = reply
            if len(self._replies) > _MAX_UNCLAIMED:
                del self._replies[min(self._replies)]
        while self._receipts and self._receipts[0][0] <= reply.serial:
            self.settled, self._settled_weight = self._receipts[0]
            del self._receipts[0]
        self._warnings += reply.warnings
        self._may_have_lost_reply = False

    @property
    def _was_interrupted(self) -> bool:
        return self._may_have_lost_reply or self._unsent is not None

    def _send(self, raw: bytes) -> None:
        try:
            (self._socket or self._open()).send(raw, _DONTWAIT)
        except zmq.Again:
            raise DaemonLost(_GONE) from None

    def post(self, *own: Command, wants_reply: bool = False) -> int:
        """Send the outbox and `own` as one request, once there is room for it. Returns its serial."""
        if self._was_interrupted:
            wants_reply = True  # a receipt that is sure to come, in place of any that may not
            if (unsent := self._unsent) is not None:
                self._send(unsent)
        else:
            while self._weight - self._settled_weight > _WINDOW:
                self._receive()
        while True:
            serial, commands = self.serial + 1, self.outbox[:]
            count, request = len(commands), Request(serial, [*commands, *own], wants_reply, True)
            raw = messages.encode(request)
            weight = 1 + len(raw) // _WEIGHT_NBYTES + self._weight
            last_receipt = self._receipts[-1][1] if self._receipts else self._settled_weight
            if not wants_reply and weight - last_receipt >= _WINDOW // 4:
                wants_reply = True
            elif serial > self.serial:
                break
        self.outbox[:count], self.serial, self._weight, self._unsent = (), serial, weight, raw
        if wants_reply:
            self._receipts += ((serial, weight),)
        self._send(raw)
        self._unsent, self._may_have_lost_reply = None, False
        return serial

    def wait(self, serial: int) -> Answer:
        """The answer to a request that asked for one."""
        while self.settled < serial:
            self._receive()
        while self._warnings:
            warnings.warn(self._warnings.pop(), FallbackWarning, stacklevel=level_of_user())
        if (reply := self._replies.pop(serial, None)) is None:
            return None
        if reply.failure is not None:
            raise reply.failure.exception()
        return reply.answer

    def ask(self, *commands: Command) -> Answer:
        if self.names_refusal is not None and any(isinstance(command, _NAME_COMMANDS) for command in commands):
            raise SettingsError(self.names_refusal)
        return self.wait(self.post(*commands, wants_reply=True))

    def advance(self, serial: int) -> None:
        """Take in one reply on the way to request `serial` being settled. A receipt is asked for if none would come."""
        if self._was_interrupted or not self._receipts or self._receipts[-1][0] < serial:
            self.post(wants_reply=True)
        self._receive()

    def release(self, ids: list[int]) -> None:
        """A run that has not left yet, and that nothing follows, may write over those of them that it reads."""
        for last in self.outbox[-1:]:
            if type(last) is messages.Run:
                gone = set(ids)
                last.donated.extend([place for place, each in enumerate(last.inputs) if each in gone])
        self.outbox.append(messages.Release(ids))

    def share(self, segment: Segment, lease: Lease) -> int:
        """The daemon's name for a segment, which it is given if it has none yet."""
        if (handle := segment.handle) is not None and handle.lease is lease and self._shared.get(handle.id):
            return handle.id
        self._shared.make_room()
        segment.handle = handle = Handle(lease)
        try:
            socket.send_fds(self._link, [messages.encode(greetings.Share(handle.id))], [segment.fd])
        except OSError as error:
            raise DaemonLost(f"the daemon did not take a segment: {error}") from None
        self._shared.put(handle.id, weakref.ref(segment))
        return handle.id

    def close(self) -> None:
        if self._socket is not None:
            self._socket.context.destroy(linger=0)
        self._link.close()
        while self._requests_file:
            os.close(self._requests_file.pop())

    def adopt(self) -> None:
        """In a child: have the daemon know this process as the client, and not its parent, who connected."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            proof, _ = map(stack.enter_context, socket.socketpair())
            socket.send_fds(self._link, [messages.encode(greetings.Adopt())], [proof.fileno()])

    def disown(self) -> None:
        """In a child: close the descriptors of the parent's connection, whose ZeroMQ state cannot be used or ended."""
        if self._wire is not None:
            fd, inode = self._wire
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    os.close(fd)
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            self._socket = None
        self.close()

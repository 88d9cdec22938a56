"""The daemon's replies, for any number of threads and event loops that wait at once.

One waiting thread reads the link and wakes the others. That role is no lock, which Ctrl-C could leave taken: it runs
out unless it is renewed. Reading is safe without it, and taking a reply in twice does no harm.
"""

import contextlib
import math
import os
import select
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator

from vkfuse_plan.wire import messages
from vkfuse_plan.wire.greetings import MAX_PACKET_NBYTES
from vkfuse_plan.wire.messages import Answer, Failure, Reply

GONE = Failure("DaemonLost", "the daemon went away, and with it the arrays that were only in its memory")
# The longest sleep on the link. A signal handler may have taken the reply that is awaited.
_LOOK_S = 0.2
# Waking on a core that has gone cold costs more than a small job, so a client that expects a prompt reply spins.
_SPIN_S = 0.006
_ONE_PACKET = (MAX_PACKET_NBYTES,)


class FallbackWarning(RuntimeWarning):
    """A large group ran on the CPU although the daemon has a GPU."""


def level_of_user() -> int:
    """The `stacklevel`, from the caller, of the first frame outside vkfuse."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "vkfuse":
        level, frame = level + 1, frame.f_back
    return level


class Expected:
    """A reply that has been asked for. `yield from` waits for it, and gives its answer."""

    __slots__ = ("pieces", "replies", "reply", "serial", "wakers")

    def __init__(self, replies: "Replies", serial: int) -> None:
        self.replies, self.serial = replies, serial
        self.reply: Reply | None = None
        self.pieces: dict[int, bytes] = {}
        self.wakers: list[Callable[[], object]] = []

    @property
    def is_settled(self) -> bool:
        return self.reply is not None or self.replies.loss is not None

    def __iter__(self) -> Generator["Expected", None, Answer]:
        if self.reply is None:
            yield self
        return self.answer()

    def answer(self) -> Answer:
        """Waits, unless it has come."""
        replies = self.replies
        if self.reply is None:
            replies.wait(self)
        while replies.warnings:
            with contextlib.suppress(IndexError):  # another thread was quicker
                warnings.warn(replies.warnings.pop(), FallbackWarning, stacklevel=level_of_user())
        if self.reply is None or self.reply.failure is not None:
            raise ((self.reply and self.reply.failure) or replies.loss or GONE).exception()
        return self.reply.answer


class Replies:
    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.expected: dict[int, Expected] = {}
        # All requests up to that serial are done, but for those.
        self.progress: tuple[int, tuple[int, ...]] = 0, ()
        self.warnings: list[str] = []
        # Why no more replies will come.
        self.loss: Failure | None = None
        self._inbox: list[bytes] = []
        # The thread that reads the link, until when, and what wakes each of the threads that wait for it.
        self._reader = 0
        self._reading_until = 0.0
        self._sleepers: dict[Callable[[], object], None] = {}
        # Whether to watch for a reply before sleeping: only with cores to spare, and while replies come quickly.
        self._has_spare_cores = self._was_prompt = False

    def is_done(self, serial: float) -> bool:
        settled, unfinished = self.progress
        return serial <= settled and serial not in unfinished

    def failure_of(self, expected: Expected) -> Failure | None:
        """Waits for it."""
        self.wait(expected)
        return self.loss if expected.reply is None else expected.reply.failure

    def lose(self, loss: Failure = GONE) -> None:
        self.loss = self.loss or loss
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)
        for expected in list(self.expected.values()):
            for wake in expected.wakers[:]:
                wake()

    def _note(self, reply: Reply) -> None:
        serial, expected = reply.serial, self.expected.get(reply.serial)
        if reply.piece is not None:
            if expected is not None and isinstance(reply.answer, bytes):
                expected.pieces[reply.piece[0]] = reply.answer
                if len(expected.pieces) == reply.piece[1]:
                    self._note(messages.decode_reply(b"".join([part for _, part in sorted(expected.pieces.items())])))
            return
        if serial < 0 and reply.failure is not None:
            # The daemon could not tell which request it refused, so no other answer may ever come.
            self.lose(reply.failure)
        if serial > self.progress[0]:
            self.progress = serial, reply.unfinished
        self._has_spare_cores = reply.has_spare_cores
        self.warnings += reply.warnings
        if expected is not None:
            expected.reply = reply
            for wake in expected.wakers[:]:
                wake()
            self.expected.pop(serial, None)

    def _take_in(self) -> bool:
        """Returns whether there was a reply."""
        inbox = self._inbox
        if not inbox:
            try:
                inbox.extend(map(self.link.recv, _ONE_PACKET))  # no signal handler can run between the two
            except BlockingIOError:
                return False
            except OSError:
                inbox.append(b"")
        while first := inbox[:1]:
            if first[0]:
                self._note(messages.decode_reply(first[0]))
            else:
                self.lose()
            if inbox[:1] == first:
                del inbox[0]
        return self.loss is None

    def _stop_reading(self, thread: int) -> None:
        if self._reader == thread:
            if self._inbox:  # Ctrl-C has struck, and an event loop would never hear of a reply that has left the link
                self._take_in()
            self._reader, self._reading_until = 0, 0.0
        if self._sleepers and not self._reader:
            for wake in list(self._sleepers)[:1]:
                wake()

    def take_in_all(self) -> None:
        """Those that have come, unless another thread is seeing to that."""
        thread, now = threading.get_ident(), time.monotonic()
        if self._reader == thread or now >= self._reading_until:
            try:
                self._reader, self._reading_until = thread, now + 2 * _LOOK_S
                while self._take_in():
                    pass
            finally:
                self._stop_reading(thread)

    def _receive(self, expected: Expected, began: float, end: float) -> None:
        """Takes in one reply, if one comes by `end`."""
        if not self._inbox and (fd := self.link.fileno()) >= 0:
            arrival, is_there = select.poll(), False
            arrival.register(fd, select.POLLIN)
            if self._has_spare_cores and self._was_prompt and not self._sleepers:
                spin_end = min(end, began + _SPIN_S)
                while not (is_there := bool(arrival.poll(0))) and time.monotonic() < spin_end:
                    os.sched_yield()
            if not (is_there or (expected.reply is None and arrival.poll(max(0, 1000 * (end - time.monotonic()))))):
                return
        self._take_in()

    def _sleep(self, expected: Expected, seconds: float) -> None:
        """Until the reply has come, or nobody reads the link any more."""
        alarm = threading.Lock()
        alarm.acquire()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):
                alarm.release()

        try:
            self._sleepers[wake] = None
            expected.wakers.append(wake)
            if self._reader and not expected.is_settled:
                alarm.acquire(timeout=max(0, seconds))
        finally:
            self._forget(expected, wake)

    def _forget(self, expected: Expected, wake: Callable[[], object]) -> None:
        self._sleepers.pop(wake, None)
        with contextlib.suppress(ValueError):
            expected.wakers.remove(wake)

    def wait(self, expected: Expected, until: float = math.inf) -> None:
        """Until it is settled, or `time.monotonic()` has passed `until`."""
        thread = threading.get_ident()
        now = began = time.monotonic()
        try:
            while expected.reply is None and self.loss is None:
                if self._reader != thread and now < self._reading_until:
                    self._sleep(expected, min(self._reading_until, until) - now)
                else:
                    self._reader, self._reading_until = thread, now + 2 * _LOOK_S
                    if expected.reply is None:
                        self._receive(expected, began, min(now + _LOOK_S, until))
                if (now := time.monotonic()) >= until:
                    self.take_in_all()
                    break
            self._was_prompt = now - began < _SPIN_S
        finally:
            self._stop_reading(thread)

"""This process's connection to the daemon: made when it is first needed, again after a loss, and for a forked child."""

import atexit
import contextlib
import dataclasses
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable

from vkfuse._client import lanes, reentry
from vkfuse._client.connecting import RESTART_TIMEOUT_S, reach_daemon
from vkfuse._client.connection import Connection
from vkfuse._client.lease import Lease
from vkfuse._client.waiting import Waits
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.messages import Answer, Command
from vkfuse_settings import Settings
from vkfuse_settings.settings import load_settings, named_settings, with_defaults

_RELEASE_DELAY_S = 0.1
_CHORE_PERIOD_S = 0.5
_MANY_RELEASES, _MAX_RELEASES = 16, 1 << 16


class _LastLock:
    """The session's lock once the interpreter is exiting, which stops other threads wherever they are."""

    def __init__(self, lock: "threading.RLock | _LastLock") -> None:
        self._lock = lock

    def acquire(self, blocking: bool = True) -> bool:
        if not self._lock.acquire(blocking and not sys.is_finalizing()):
            raise Error("Python is exiting, and has stopped another thread in the middle of its call to the daemon")
        return True

    def release(self, *_: object) -> None:
        self._lock.release()

    __enter__, __exit__ = acquire, release


class Session:
    def __init__(self) -> None:
        self._settings = Settings()
        self._connection: Connection | None = None
        self.lease = Lease()
        self.memory_limit: int | None = None
        self._was_lost = False
        # Calls before then do not wait for a restart, since one has just done so in vain.
        self._impatient_until = 0.0
        # When a run that is held back has to leave, or 0.
        self._held_until = 0.0
        # The connection of the child that is being forked.
        self._child_connection: Connection | None = None
        # Why that child has none, if it should have had one.
        self._child_loss: str | None = None
        os.register_at_fork(before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child)
        atexit.register(self._at_exit)

    @functools.cached_property
    def lock(self) -> "threading.RLock | _LastLock":
        """Made when it is first needed, as is the queue of `_start_releasing`: gevent replaces both after imports."""
        lock: threading.RLock = vars(self).setdefault("lock", threading.RLock())
        return lock

    @property
    def settings(self) -> Settings:
        """Those of the connection, or those that the next would have: a function may be traced before there is one."""
        return load_settings() if self._connection is None else self._settings

    def _at_exit(self) -> None:
        """The connection ends with the process: other exit handlers, queues and destructors may still need arrays."""
        self.lock = _LastLock(self.lock)

    def _notice_loss(self) -> None:
        if self._connection is not None and not self._connection.is_alive:
            self.close()
            self._was_lost = True

    def _connect(self) -> None:
        with reentry.connecting:
            self._settings, now = with_defaults(named := named_settings()), time.monotonic()
            is_patient = self._was_lost and now >= self._impatient_until
            restart_by = now + RESTART_TIMEOUT_S if is_patient else None
            try:
                self._connection = reach_daemon(self._settings, named, restart_by, is_reconnecting=self._was_lost)
            except DaemonLost:
                if is_patient:  # or hundreds of threads and tasks would each have that wait, one after another
                    self._impatient_until = time.monotonic() + RESTART_TIMEOUT_S
                raise
            self._was_lost, self._impatient_until = False, 0.0
            self.memory_limit = self._connection.memory_limit
            self._start_releasing()

    def ready(self) -> Connection:
        """The live connection, in the caller's lane, with pending releases in its outbox. The caller has the lock."""
        self._notice_loss()
        reentry.refuse_while_connecting()
        if self._connection is None:
            self._connect()
            assert self._connection is not None
        connection, lane = self._connection, lanes.current()
        if not connection.outbox:
            connection.lane = lane
        if self.lease.dropped:
            self._queue_releases(connection)
        if self._held_until:
            self._send_outbox(connection)
        if connection.lane is not lane:
            connection.enter(lane)
        return connection

    def current_lease(self) -> Lease:
        """That of the daemon which runs now. It does not connect."""
        with self.lock:
            self._notice_loss()
            return self.lease

    def ask(self, command: Command) -> Answer:
        with self.lock:
            expected = self.ready().request(command)
        return expected.answer()

    def syncing(self) -> Waits[None]:
        """Until all that has been submitted has run. A wait that has timed out is taken up again, not repeated."""
        with self.lock:
            expected = self.ready().last_sync
        yield from expected or ()
        with self.lock:
            connection = self.ready()
            if (
                expected is None
                or expected is not connection.last_sync
                or expected.serial < connection.serial
                or connection.outbox
            ):
                expected = connection.last_sync = connection.request(messages.Sync())
        yield from expected
        connection.last_sync = None

    def send_waiting(self) -> None:
        """The caller holds the lock."""
        if self._connection is not None and self._connection.outbox:
            self.ready().post()

    def release_many(self) -> None:
        """Before a wait, or when the daemon is idle. It then does not free them on the way of the next call."""
        if len(self.lease.dropped) >= _MANY_RELEASES:
            with self.lock, contextlib.suppress(Error):
                if self._connection is not None and not self._connection.is_crowded():
                    self._connection.enter(lanes.current())
                    self._queue_releases(self._connection)
                    self._send_outbox(self._connection)

    def keep_pace(self) -> None:
        """`Connection.keep_pace`, if there is one."""
        if (connection := self._connection) is not None:
            connection.keep_pace()

    def hold_back(self, seconds: float) -> None:
        """Leaves the outbox to the next call, or after `seconds` to the background thread. The caller has the lock."""
        self._held_until = time.monotonic() + seconds
        self.lease.hasten()

    def _send_outbox(self, connection: Connection) -> None:
        self._held_until = 0.0
        if connection.outbox:
            connection.post()

    def when_idle(self, chore: Callable[[], None]) -> None:
        """Has the background thread call `chore` soon. A destructor may call this."""
        self.lease.chore = chore
        self.lease.rouse()

    def _queue_releases(self, connection: Connection) -> None:
        dropped = self.lease.dropped
        while dropped:
            ids = dropped[:_MAX_RELEASES]
            connection.release(ids)
            reentry.remove_first(dropped, ids)
            if len(ids) == _MAX_RELEASES:
                connection.post()

    def _start_releasing(self) -> None:
        self.lease.wake, self.lease.haste = queue.SimpleQueue(), queue.SimpleQueue()
        threading.Thread(target=self._release_when_idle, args=(self.lease,), name="vkfuse", daemon=True).start()

    def _pause(self, lease: Lease) -> int:
        """Until a run that is held back is due, or else long enough for more releases to gather.

        Returns the serial of the last request before that time.
        """
        lease.wake.get()
        end, serial = time.monotonic() + _RELEASE_DELAY_S, getattr(self._connection, "serial", 0)
        while (left := min(self._held_until or end, end) - time.monotonic()) > 0:
            if self._held_until:
                time.sleep(left)
            else:
                with contextlib.suppress(queue.Empty):
                    lease.haste.get(timeout=left)
        while not lease.wake.empty():
            lease.wake.get()
        return serial

    def _release_when_idle(self, lease: Lease) -> None:
        next_look = 0.0
        while lease is self.lease:
            serial = self._pause(lease)
            if lease is self.lease and (chore := lease.chore) is not None and time.monotonic() >= next_look:
                lease.chore = None
                with contextlib.suppress(Error):
                    chore()  # it may find that the daemon has gone
                next_look = time.monotonic() + _CHORE_PERIOD_S
            with self.lock, contextlib.suppress(Error):
                if lease.chore is not None:
                    lease.rouse()
                if lease is self.lease and (connection := self._connection) is not None:
                    self._send_leftovers(connection, is_busy=connection.serial != serial)

    def _send_leftovers(self, connection: Connection, *, is_busy: bool) -> None:
        """A busy process sends them with its next call. A request from here would give the daemon a second lane."""
        if time.monotonic() < self._held_until or (is_busy and not self._held_until):
            self.lease.rouse()
            return
        if not connection.outbox:
            connection.lane = lanes.current()
        self._queue_releases(connection)
        self._send_outbox(connection)

    def close(self) -> None:
        """Leave the daemon. Arrays that were in it are lost, and the next call connects again."""
        with self.lock:
            connection, lease = self._connection, self.lease
            self._connection, self.lease, self._held_until = None, Lease(), 0.0
            lease.wake.put(None)
            if connection is not None:
                connection.close()

    def _before_fork(self) -> None:
        self.lock.acquire()
        self._child_loss = None
        self._notice_loss()
        if self._connection is None or not self.lease.live_count:
            return
        try:
            reentry.refuse_while_connecting()
            self._queue_releases(self._connection)
            self._child_connection = reach_daemon(dataclasses.replace(self._settings, autostart=False))
            self._child_connection.names_refusal = self._connection.names_refusal
            self._connection.ask(messages.Bequeath(self._child_connection.token))
        except BaseException as error:
            self._child_loss = f"could not be inherited at the fork: {error!r}"
            self._close_child_connection()
            if not isinstance(error, Exception):
                raise

    def _close_child_connection(self) -> None:
        if self._child_connection is not None:
            self._child_connection.close(is_shared=True)
            self._child_connection = None

    def _in_parent(self) -> None:
        self._close_child_connection()
        self.lock.release()

    def _in_child(self) -> None:
        del self.lock
        self.lease.loss = self._child_loss or self.lease.loss
        if self._connection is not None:
            self._connection.disown()
        self._connection, self._child_connection = self._child_connection, None
        if self._connection is None:
            self.lease = Lease()
        else:
            with self.lock:
                self._start_releasing()
            self._connection.adopt()


session = Session()

"""`vkfuse serve`: holds the runtime directory and keeps one serving process alive. It imports nothing heavy.

The socket of greetings is the supervisor's, so during a restart new clients wait in its queue.
"""

import contextlib
import ctypes
import fcntl
import gc
import logging
import math
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from vkfuse_daemon import logs, systemd, tether
from vkfuse_plan.errors import Error
from vkfuse_settings import RuntimeDir, Settings, SettingsError

log = logging.getLogger("vkfuse")

# Words by which the owner of a private daemon knows a crash.
FAILED_START = "while starting, the serving process"
RESTARTING = "restarting in"

_LOCK_ATTEMPTS = 750
_LOCK_WAIT_S = 0.02
_START_TIMEOUT_S = 120
_TICKS_TO_SILENCE = 15
_MAX_FAILED_STARTS = 5
# The pause before a restart, by how many processes in a row have failed before they were steady.
_PAUSES_S = (0, 0, 0.1, 0.25, 0.5, 1, 2)
_STEADY_S = 10
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_PR_SET_PDEATHSIG = 1


def describe_ending(returncode: int) -> str:
    if returncode < 0:
        return f"crashed with signal {-returncode} ({signal.strsignal(-returncode)})"
    return f"failed with status {returncode}"


@contextlib.contextmanager
def _locked(runtime: RuntimeDir) -> Iterator[None]:
    """Waits out a daemon that is starting or leaving. A serving process inherits the lock, so it lasts as both do."""
    with runtime.daemon_lock.open("a") as lock:
        for attempt in range(_LOCK_ATTEMPTS):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                # One that was killed a moment ago may still seem to listen.
                if attempt * _LOCK_WAIT_S > 0.3 and (link := runtime.dial()) is not None:
                    link.close()
                    break
                time.sleep(_LOCK_WAIT_S)
            else:
                yield
                return
    raise Error(f"a daemon is already running in {runtime.path}: see `vkfuse status`")


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def _listener(runtime: RuntimeDir) -> Iterator[socket.socket]:
    """The caller holds the lock, so whatever is there already is stale. The first serving process starts listening."""
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, runtime.requests_path)
        if (listener := systemd.inherited_listener()) is None:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            _remove(runtime.link_path)
            listener.bind(runtime.link_path)
            stack.callback(_remove, runtime.link_path)
            runtime.open_socket_to_users(runtime.link_path)
        elif Path(os.fsdecode(listener.getsockname())).resolve() != Path(runtime.link_path).resolve():
            raise Error(f"the activated socket is {listener.getsockname()!r}, not link.sock in {runtime.path}")
        yield listener


def _serve(given: tether.Tether, supervisor_pid: int) -> NoReturn:
    """The whole life of the forked process, which must never return into the supervisor's code."""
    status = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        if os.getppid() == supervisor_pid:
            from vkfuse_daemon.serve import serve

            status = serve(given)
    except BaseException:
        log.exception("the serving process failed")
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)


@dataclass
class _Life:
    """What became of one serving process."""

    pid: int
    ready_at: float | None = None
    returncode: int = 0
    # In its own words, why it could not start or go on.
    refusal: str | None = None
    killed_for: str | None = None

    @property
    def ending(self) -> str:
        if self.refusal is not None:
            return f"ended: {self.refusal}"
        return describe_ending(self.returncode) if self.killed_for is None else f"was killed: {self.killed_for}"


class _Supervisor:
    def __init__(self, settings: Settings, runtime: RuntimeDir, listener: socket.socket) -> None:
        self._settings = settings
        self._runtime = runtime
        self._listener = listener
        self._systemd = systemd.Notifier()
        self._tick_s = min(settings.silence_timeout_s / _TICKS_TO_SILENCE, self._systemd.interval_s, _STEADY_S)
        self._served: str | None = None
        self._restarts = 0
        self._stop_by = math.inf
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)

    @property
    def _is_stopping(self) -> bool:
        return self._stop_by < math.inf

    def _note_stop(self) -> None:
        if not self._is_stopping:
            self._stop_by = time.monotonic() + tether.STOP_S
            self._systemd.send(STOPPING=1)

    def run(self) -> None:
        failed_starts = unsteady = 0
        while True:
            life = self._run_one()
            if self._is_stopping:
                if life.killed_for is not None:
                    log.warning("the serving process %d %s", life.pid, life.ending)
                elif life.returncode not in (0, -signal.SIGTERM):
                    raise Error(f"while stopping, the serving process {life.ending}")
                return
            if self._served is None:  # whoever started the daemon is waiting to hear
                raise Error(life.refusal or f"{FAILED_START} {life.ending}")
            failed_starts = failed_starts + 1 if life.ready_at is None else 0
            if failed_starts == _MAX_FAILED_STARTS:
                raise Error(f"giving up after {failed_starts} failed starts in a row: the last {life.ending}")
            is_steady = life.ready_at is not None and time.monotonic() - life.ready_at > _STEADY_S
            unsteady = 0 if is_steady else unsteady + 1
            pause_s = _PAUSES_S[min(unsteady, len(_PAUSES_S) - 1)]
            log.error("the serving process %d %s; %s %g s", life.pid, life.ending, RESTARTING, pause_s)
            self._systemd.send(STATUS=f"restarting: the serving process {life.ending}", WATCHDOG=1)
            if self._wait(pause_s):
                return
            self._restarts += 1

    def _wait(self, timeout_s: float, *others: socket.socket) -> set[int]:
        """The descriptors that can be read: that of signals, and `others`."""
        waiting = select.poll()
        for source in (self._signals, *(other.fileno() for other in others)):
            waiting.register(source, select.POLLIN)
        return {fd for fd, _ in waiting.poll(1000 * max(timeout_s, 0))}

    def _run_one(self) -> _Life:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        given = tether.Tether(self._settings, self._runtime, self._listener, theirs, self._restarts, self._served)
        own_pid = os.getpid()
        gc.freeze()  # or the child's collector would copy every page that it inherits
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        if not (pid := os.fork()):
            ours.close()
            _serve(given, own_pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        theirs.close()
        life = _Life(pid)
        with ours:
            try:
                life.killed_for = self._watch(life, ours)
            finally:
                os.kill(pid, signal.SIGKILL)  # nothing to one that is already ending
                life.returncode = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return life

    def _watch(self, life: _Life, channel: socket.socket) -> str | None:
        """Returns when the process has ended, or with the reason why it must."""
        # Silence is counted in ticks and not on a clock, so Ctrl-Z, a frozen container or a suspend adds only one.
        silent_s, is_asked, tick_at = 0.0, False, time.monotonic() + self._tick_s
        while True:
            readable = self._wait(min(tick_at, self._stop_by) - time.monotonic(), channel)
            if self._signals in readable:
                os.read(self._signals, 64)
                os.kill(life.pid, signal.SIGTERM)
                self._note_stop()
            if channel.fileno() in readable:
                if not self._hear(life, channel):
                    return None
                silent_s, is_asked = 0.0, False
            elif (now := time.monotonic()) >= self._stop_by:
                return f"it did not stop within {tether.STOP_S:g} s"
            elif now >= tick_at:
                tick_at = now + self._tick_s
                self._systemd.send(WATCHDOG=1)
                limit_s = self._settings.silence_timeout_s
                if life.ready_at is None:
                    limit_s = max(limit_s, _START_TIMEOUT_S)
                if not is_asked:
                    is_asked = True
                    with contextlib.suppress(OSError):
                        channel.send(tether.PING, socket.MSG_DONTWAIT)
                elif (silent_s := silent_s + self._tick_s) >= limit_s - self._tick_s / 2 and not self._is_stopping:
                    return f"it was silent for {limit_s:g} s"

    def _hear(self, life: _Life, channel: socket.socket) -> bool:
        """Returns False at the channel's end. A link that comes along is left for the kernel to close."""
        try:
            message, _, _, _ = socket.recv_fds(channel, tether.MAX_NBYTES, 1)
        except ConnectionResetError:  # it left a ping unread. Its last words follow.
            return True
        kind, text = message[:1], message[1:].decode(errors="replace")
        if kind == tether.READY:
            life.ready_at, self._served = time.monotonic(), text
            self._systemd.send(READY=1, STATUS=f"serving {text}")
        elif kind == tether.REFUSED:
            life.refusal = text
        elif kind == tether.STOPPING:
            self._note_stop()
        return bool(message)


def supervise(settings: Settings) -> None:
    """Returns when the daemon was told to stop or was idle. Raises Error if it cannot serve."""
    logs.set_up()
    os.umask(0o077)
    # Each client takes three descriptors, and libzmq aborts the process when they run out.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Clients learn of a crash only once its core is written, and that would hold all their arrays.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    runtime = RuntimeDir(settings.runtime_dir, settings.group, to_serve=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked(runtime))
            runtime.open_folder_to_users()
            listener = stack.enter_context(_listener(runtime))
        except OSError as error:
            raise SettingsError(f"runtime_dir {runtime.path} cannot be used: {error}") from None
        _Supervisor(settings, runtime, listener).run()

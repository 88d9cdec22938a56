"""`vkfuse serve`: holds the runtime directory and keeps one serving process alive. It imports nothing heavy.

The socket of greetings is the supervisor's, so during a restart new clients wait in its queue.
"""

import array
import contextlib
import gc
import logging
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from vkfuse_daemon.process import control, logs
from vkfuse_daemon.process.upgrades import Installation
from vkfuse_daemon.supervisor import inheritance, runtime_files, systemd
from vkfuse_daemon.supervisor.runtime_files import RuntimeFiles
from vkfuse_plan.errors import Error
from vkfuse_settings import Settings, agreement
from vkfuse_settings.environment import AUTOSTARTED
from vkfuse_settings.processes import describe_ending, end_with
from vkfuse_settings.settings import Named, with_defaults

log = logging.getLogger("vkfuse")

# Words by which the owner of a private daemon knows a crash.
FAILED_START = "while starting, the serving process"
RESTARTING = "restarting in"

_START_TIMEOUT_S = 120
_TICKS_TO_SILENCE = 15
# Deleted files are put back at each tick.
_LONGEST_TICK_S = 1
_MAX_FAILED_STARTS = 5
# The pause before a restart, by how many processes in a row have failed before they were steady.
_PAUSES_S = (0, 0, 0.1, 0.25, 0.5, 1, 2)
_STEADY_S = 10
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def _serve(given: control.Handover, supervisor_pid: int) -> NoReturn:
    """The whole life of the forked process, which must never return into the supervisor's code."""
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        if end_with(supervisor_pid):
            from vkfuse_daemon.loop.serve import serve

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
    # The one that it has been given.
    listener: socket.socket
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


def _hand(channel: socket.socket, kind: bytes, *fds: int) -> bool:
    """Returns False if the serving process hangs or has ended."""
    try:
        channel.sendmsg([kind], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))], socket.MSG_DONTWAIT)
    except OSError:
        return False
    return True


class _Supervisor:
    def __init__(self, settings: Settings, told: dict[str, Any], files: RuntimeFiles, *, is_autostarted: bool) -> None:
        self._settings = settings
        self._told_settings = told
        self._files = files
        self._is_autostarted = is_autostarted
        self._installation = Installation()
        self._systemd = systemd.Notifier()
        self._tick_s = min(settings.silence_timeout_s / _TICKS_TO_SILENCE, self._systemd.interval_s, _LONGEST_TICK_S)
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
            self._stop_by = time.monotonic() + control.STOP_S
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
            if self._installation.has_changed():  # a new process would mix this one's modules with newer ones
                raise Error(f"the serving process {life.ending}, and vkfuse has been upgraded since: start it again")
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
        files = self._files
        given = control.Handover(
            self._settings, self._told_settings, self._is_autostarted, self._installation, files.listener,
            files.requests, files.requests_file, theirs, self._restarts, self._served,
        )  # fmt: skip
        own_pid = os.getpid()
        gc.freeze()  # or the child's collector would copy every page that it inherits
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        if not (pid := os.fork()):
            ours.close()
            _serve(given, own_pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        theirs.close()
        life = _Life(pid, files.listener)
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
            sources = (channel,) if self._served is None else (channel, self._files.spare)
            readable = self._wait(min(tick_at, self._stop_by) - time.monotonic(), *sources)
            if self._files.spare.fileno() in readable and (link := self._files.accept_spare()) is not None:
                with link:
                    self._restore(life, channel)
                    _hand(channel, control.LINK, link.fileno())
            if self._signals in readable:
                os.read(self._signals, 64)
                os.kill(life.pid, signal.SIGTERM)
                self._note_stop()
            if channel.fileno() in readable:
                if not self._hear(life, channel):
                    return None
                silent_s, is_asked = 0.0, False
            elif (now := time.monotonic()) >= self._stop_by:
                return f"it did not stop within {control.STOP_S:g} s"
            elif now >= tick_at:
                tick_at = now + self._tick_s
                self._systemd.send(WATCHDOG=1)
                self._restore(life, channel)
                limit_s = self._settings.silence_timeout_s
                if life.ready_at is None:
                    limit_s = max(limit_s, _START_TIMEOUT_S)
                if not is_asked:
                    is_asked = True
                    _hand(channel, control.PING)
                elif (silent_s := silent_s + self._tick_s) >= limit_s - self._tick_s / 2 and not self._is_stopping:
                    return f"it was silent for {limit_s:g} s"

    def _restore(self, life: _Life, channel: socket.socket) -> None:
        files = self._files
        if not self._is_stopping and files.restore() and files.has_log:
            _hand(channel, control.LOG, sys.stderr.fileno())
        if life.listener is not files.listener and _hand(channel, control.LISTENER, files.listener.fileno()):
            life.listener = files.listener

    def _hear(self, life: _Life, channel: socket.socket) -> bool:
        """Returns False at the channel's end. A link that comes along is left for the kernel to close."""
        try:
            message, _, _, _ = socket.recv_fds(channel, control.MAX_NBYTES, 1)
        except ConnectionResetError:  # it left a ping unread. Its last words follow.
            return True
        kind, text = message[:1], message[1:].decode(errors="replace")
        if kind == control.READY:
            life.ready_at, self._served = time.monotonic(), text
            self._files.open_spare()
            self._systemd.send(READY=1, STATUS=f"serving {text}")
            # Not sooner: the start would wait for it, and its imports have now left their bytecode.
            with contextlib.suppress(OSError), open(self._installation.archive(), "rb") as archive:
                _hand(channel, control.CODE, archive.fileno())
        elif kind == control.REFUSED:
            life.refusal = text
        elif kind == control.STOPPING:
            self._note_stop()
        return bool(message)


def supervise(named: Mapping[str, Named]) -> None:
    """Returns when the daemon was told to stop or was idle. Raises Error if it cannot serve."""
    settings, told = with_defaults(named), agreement.as_data(named)
    logs.set_up()
    inheritance.let_go_of_files()
    if is_autostarted := bool(os.environ.pop(AUTOSTARTED, None)):
        inheritance.reset_scheduling()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with contextlib.closing(runtime_files.claim(settings)) as files:
        _Supervisor(settings, told, files, is_autostarted=is_autostarted).run()

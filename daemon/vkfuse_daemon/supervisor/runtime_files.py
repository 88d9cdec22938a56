"""The daemon's lock, sockets and log. A logout or a clean-up may delete them at any time, so they are put back."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import sys
import time
from pathlib import Path

from vkfuse_daemon.process import logs
from vkfuse_daemon.supervisor import systemd
from vkfuse_plan.errors import Error
from vkfuse_plan.limits import MAX_CLIENTS
from vkfuse_settings import RuntimeDir, Settings, SettingsError
from vkfuse_settings.runtime import LINK, LOCK, LOG, REQUESTS, is_own, spare_address

log = logging.getLogger("vkfuse")

_ATTEMPTS = 750
_WAIT_S = 0.02


def _is_file(path: Path, fd: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(fd))
    except OSError:
        return False


class RuntimeFiles:
    """A serving process inherits the lock and the spare socket, so they last as both processes do."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._path = settings.runtime_dir.resolve()
        # A descriptor of each file that is ours, by name.
        self._held: dict[str, int] = {}
        self._is_locked_out = False
        self.has_log = _is_file(self._path / LOG, sys.stderr.fileno())
        # The first serving process starts listening on `listener`, and the supervisor on `spare` once that is ready.
        self.spare = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self.requests = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._activated = activated = systemd.inherited_listener()
        self.listener = activated or socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.closing(self._wait_for_lock()) as runtime:
            runtime.open_folder_to_users()
            if activated is None:
                self._bind(self.listener, runtime, LINK)
            elif Path(os.fsdecode(activated.getsockname())).resolve() != self._path / LINK:
                raise Error(f"the activated socket is {activated.getsockname()!r}, not {LINK} in {runtime.path}")
            elif os.path.exists(runtime.file(LINK)):
                self._hold(LINK, os.open(runtime.file(LINK), os.O_PATH))
            self._bind(self.requests, runtime, REQUESTS)
        self.requests.listen(MAX_CLIENTS)

    @property
    def requests_file(self) -> int:
        """Through this descriptor, a client can connect even after the socket's file has been deleted."""
        return self._held[REQUESTS]

    def _open(self) -> RuntimeDir:
        return RuntimeDir(self._settings.runtime_dir, self._settings.group, to_serve=True)

    def _hold(self, name: str, fd: int) -> None:
        if name in self._held:
            os.close(self._held[name])
        self._held[name] = fd

    def _is_ours(self, name: str) -> bool:
        return name in self._held and _is_file(self._path / name, self._held[name])

    def _lock(self, runtime: RuntimeDir) -> bool:
        with open(runtime.file(LOCK), "a") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._hold(LOCK, os.dup(lock.fileno()))
            return True
        return False

    def _take_spare(self) -> bool:
        try:
            if not self.spare.getsockname():
                self.spare.bind(spare_address(self._path))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        return bool(self.spare.getsockname())

    def _wait_for_lock(self) -> RuntimeDir:
        """Waits out a daemon that is starting or leaving."""
        for attempt in range(1, _ATTEMPTS + 1):
            runtime = self._open()
            # Any user can take the spare address, so in the end the lock alone decides.
            if (self._take_spare() or attempt == _ATTEMPTS) and self._lock(runtime):
                return runtime
            with contextlib.closing(runtime):
                # One that was killed a moment ago may still seem to listen.
                if attempt * _WAIT_S > 0.3 and (link := runtime.dial()) is not None:
                    link.close()
                    break
            time.sleep(_WAIT_S)
        raise Error(f"a daemon is already running in {self._settings.runtime_dir}: see `vkfuse status`")

    def _bind(self, listener: socket.socket, runtime: RuntimeDir, name: str) -> None:
        """The caller holds the lock, so whatever is there already is stale."""
        Path(path := runtime.file(name)).unlink(missing_ok=True)
        listener.bind(path)
        self._hold(name, os.open(path, os.O_PATH))
        runtime.open_socket_to_users(path)

    def open_spare(self) -> None:
        if not self._take_spare():
            self.spare.bind("")  # an address that nobody knows: `poll` finds a socket that does not listen ever ready
        self.spare.listen(MAX_CLIENTS)

    def accept_spare(self) -> socket.socket | None:
        """A link from this user, who did not find the listener."""
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            link, _ = self.spare.accept()
            if is_own(link):
                return link
            link.close()
        return None

    def _put_back(self, runtime: RuntimeDir) -> None:
        if not self._is_ours(LOCK):
            if not self._lock(runtime):
                raise Error("another daemon has taken it")
            for name in (LINK, REQUESTS):
                if not self._is_ours(name):
                    Path(runtime.file(name)).unlink(missing_ok=True)
        runtime.open_folder_to_users()
        if not os.path.exists(runtime.file(LINK)):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                self._bind(listener, runtime, LINK)
                self.listener.close()
                self.listener = listener.dup()
        if not os.path.lexists(runtime.file(REQUESTS)):  # ZeroMQ cannot leave a listener without dropping its clients
            os.symlink(f"/proc/{os.getpid()}/fd/{self.requests_file}", runtime.file(REQUESTS))
        if self.has_log and not os.path.exists(runtime.file(LOG)):
            with open(runtime.file(LOG), "ab") as file:
                logs.move_to(file.fileno())

    def restore(self) -> bool:
        """Returns whether anything has been put back. `listener` and the log may then be new ones."""
        names = (LINK, REQUESTS, LOG) if self.has_log else (LINK, REQUESTS)
        if self._is_ours(LOCK) and all(os.path.lexists(self._path / name) for name in names):
            return False
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.closing(self._open()) as runtime:
                self._put_back(runtime)
        except (Error, OSError) as error:
            if not self._is_locked_out:
                log.warning("files in %s were deleted, and cannot be put back yet: %s", self._path, error)
            self._is_locked_out = True
        else:
            log.info("files in %s were deleted, and have been put back", self._path)
            self._is_locked_out = False
        return not self._is_locked_out

    def close(self) -> None:
        """The socket that systemd listens on stays, so that the next client starts the service again."""
        for name in (REQUESTS,) if self.listener is self._activated else (LINK, REQUESTS):
            if self._is_ours(name):
                (self._path / name).unlink(missing_ok=True)


def claim(settings: Settings) -> RuntimeFiles:
    try:
        return RuntimeFiles(settings)
    except OSError as error:
        raise SettingsError(f"runtime_dir {settings.runtime_dir} cannot be used: {error}") from None

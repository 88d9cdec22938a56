"""The runtime directory: the daemon's sockets, locks and log."""

import contextlib
import os
import socket
import stat
import struct
from pathlib import Path

from vkfuse_plan.errors import DaemonLost
from vkfuse_settings.settings import Settings, SettingsError

LINK, REQUESTS, LOCK, LOG = "link.sock", "requests.sock", "daemon.lock", "daemon.log"
_OWN_FILES = {LINK, REQUESTS, LOCK, LOG, "start.lock", "previous.log"}


def credentials(link: socket.socket) -> tuple[int, int]:
    """The peer's user and process."""
    pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid, pid


def is_own(link: socket.socket) -> bool:
    return credentials(link)[0] == os.geteuid()


def spare_address(path: Path) -> str:
    """An abstract address, which no clean-up can delete, for this user's daemon in `path`.

    Containers may share such addresses and have folders of their own under one path, so it also names the mounts.
    """
    import hashlib  # it loads OpenSSL, which takes milliseconds that most clients can spare themselves

    root = os.stat("/")
    mounts = os.path.realpath("/proc/self/ns/mnt").rpartition("/")[2]
    place = f"{mounts} {root.st_dev} {root.st_ino} {os.path.realpath(path)}"
    return f"\0vkfuse-{os.geteuid()}-{hashlib.sha256(os.fsencode(place)).hexdigest()}"


def _dial_spare(path: Path) -> socket.socket | None:
    """Anyone can listen at such an address, so only this user is trusted."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.setblocking(False)
    if link.connect_ex(spare_address(path)) == 0 and is_own(link):
        link.settimeout(None)
        return link
    link.close()
    return None


class RuntimeDir:
    """An open runtime directory. Sockets are named through its descriptor, since their paths end at 107 bytes.

    Whoever can write to it can pose as the daemon. So only its owner may, and that must be this user or, with a
    `group`, root or someone who could give it to that group.
    """

    def __init__(self, path: Path, group: int | None = None, *, to_serve: bool = False) -> None:
        self.path = path
        self.group = group
        is_guest = group is not None and not to_serve
        try:
            if not is_guest:
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            if is_guest and isinstance(error, FileNotFoundError):
                raise DaemonLost(f"no daemon of group {group} runs in {path}: start its service") from None
            raise SettingsError(f"runtime_dir {path} cannot be used: {error.strerror}") from None
        self._held = f"/proc/self/fd/{self._fd}"
        try:
            self._check_trust(is_guest)
        except BaseException:
            self.close()
            raise
        self.link_path = self.file(LINK)
        self.requests_path = self.file(REQUESTS)
        self.start_lock = path / "start.lock"
        self.log = path / LOG
        self.previous_log = path / "previous.log"

    def file(self, name: str) -> str:
        return f"{self._held}/{name}"

    def _check_trust(self, is_guest: bool) -> None:
        folder, entry, user = os.fstat(self._fd), self.path.lstat(), os.geteuid()
        is_trusted = folder.st_uid == user or (is_guest and (folder.st_uid == 0 or folder.st_gid == self.group))
        if not is_trusted or entry.st_uid not in (0, user, folder.st_uid):
            owner = entry.st_uid if is_trusted else folder.st_uid
            cure = f"and not to group {self.group}" if is_guest else "name one of your own"
            hint = ", or set `group` to use a shared daemon" if self.group is None else ""
            raise SettingsError(f"runtime_dir {self.path} belongs to user {owner}: {cure}{hint}")
        if folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            if folder.st_uid != user or not self._holds_only_own_files():
                raise SettingsError(
                    f"runtime_dir {self.path} can be written by others: name a folder inside it, or `chmod go-w` it"
                )
            os.chmod(self._held, folder.st_mode & 0o755)

    def _holds_only_own_files(self) -> bool:
        """The mode of a folder that has other uses, such as a home, is not ours to change."""
        with os.scandir(self._held) as entries:
            return all(
                each.name in _OWN_FILES and each.stat(follow_symlinks=False).st_uid == os.geteuid() for each in entries
            )

    def open_folder_to_users(self) -> None:
        """Let those whom the daemon serves, and no others, enter. The caller holds the daemon's lock."""
        if self._holds_only_own_files():
            self._open_to_users(self._held, 0o700, 0o750)
        elif self.group not in (None, os.fstat(self._fd).st_gid):
            raise SettingsError(f"runtime_dir {self.path} holds other files, so it is not opened to group {self.group}")

    def _open_to_users(self, path: str, private_mode: int, shared_mode: int) -> None:
        if self.group is not None:
            try:
                os.chown(path, -1, self.group)
            except PermissionError:
                raise SettingsError(
                    f"user {os.geteuid()} cannot serve group {self.group} without being in it"
                ) from None
        os.chmod(path, private_mode if self.group is None else shared_mode)

    def open_socket_to_users(self, path: str) -> None:
        """Let those whom the daemon serves, and no others, connect."""
        self._open_to_users(path, 0o600, 0o660)

    def dial(self) -> socket.socket | None:
        """A new connection to the daemon's Unix socket, or None if no daemon listens."""
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.settimeout(None)
        try:
            link.connect(self.link_path)
        except (FileNotFoundError, ConnectionRefusedError):
            link.close()
            return _dial_spare(self.path)
        except PermissionError:
            link.close()
            cure = "" if self.group is None else f": join group {self.group}, and log in again"
            raise SettingsError(f"user {os.geteuid()} may not use the daemon in {self.path}{cure}") from None
        return link

    def close(self) -> None:
        os.close(self._fd)


def dial(settings: Settings) -> socket.socket | None:
    """Like `RuntimeDir.dial`, but also after a logout, when the directory cannot be made again."""
    try:
        runtime = RuntimeDir(settings.runtime_dir, settings.group)
    except (SettingsError, DaemonLost):
        if (link := _dial_spare(settings.runtime_dir)) is None:
            raise
        return link
    with contextlib.closing(runtime):
        return runtime.dial()

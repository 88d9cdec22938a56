"""What one process has worked out, kept in `cache_dir` for the same user's others.

A record is typed data. One that is missing, damaged or cannot be written costs only the time to work it out again.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import filelock
import msgspec

from vkfuse._client.session import session
from vkfuse._sharing import code_version
from vkfuse_plan.dtypes import DTYPES, NAMES

T = TypeVar("T")

MAX_COUNT, MAX_NBYTES, MAX_AGE_S = 2048, 128 << 20, 7 * 24 * 3600
_MAX_RECORD_NBYTES = MAX_NBYTES // 4
# A process clears up at its first write, and whenever it has added this share of a bound.
_SLACK = 1 / 32
_LOCK = ".lock"
_CHECKSUM_NBYTES = 32

# The only objects in a record that msgspec does not know are dtypes.
_encode = msgspec.msgpack.Encoder(enc_hook=NAMES.__getitem__).encode


def _dtype(_: type, name: Any) -> Any:
    return DTYPES[name]


def _checksum(file_name: str, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(file_name.encode())
    digest.update(content)
    return digest.digest()


def _is_private(fd: int) -> bool:
    status = os.fstat(fd)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _clear_up(folder: int) -> None:
    """The least recently used go first."""
    found = []
    for entry in os.scandir(folder):
        if not entry.name.endswith(_LOCK):
            with contextlib.suppress(FileNotFoundError):
                found.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
    nbytes, oldest = 0, time.time() - MAX_AGE_S
    for count, (used_at, size, name) in enumerate(sorted(found, reverse=True), 1):
        nbytes += size
        if count > MAX_COUNT or nbytes > MAX_NBYTES or used_at < oldest:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


class Records:
    """Those of this version of vkfuse and of `libraries`."""

    # Since this process last cleared up.
    _added_share = _SLACK

    def __init__(self, *libraries: str) -> None:
        self.version = code_version.code_version(*libraries)
        self._path = session.settings.cache_dir / f"records-{os.geteuid()}"

    def _file_name(self, name: str) -> str:
        return hashlib.sha256(f"{self.version} {name}".encode()).hexdigest()

    @contextlib.contextmanager
    def _folder(self) -> Iterator[int]:
        """Files are named through its descriptor, so nobody can put another folder in the place of the checked one."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd = os.open(self._path, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not _is_private(fd):
                raise PermissionError(f"{self._path} can be written by others")
            yield fd
        finally:
            os.close(fd)

    def read(self, name: str, kind: type[T]) -> T | None:
        file_name = self._file_name(name)
        with contextlib.suppress(OSError, msgspec.DecodeError), self._folder() as folder:
            with open(os.open(file_name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                if not _is_private(file.fileno()) or os.fstat(file.fileno()).st_size > _MAX_RECORD_NBYTES:
                    return None
                checksum, content = file.read(_CHECKSUM_NBYTES), file.read()
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
            if checksum == _checksum(file_name, content or b""):
                return msgspec.msgpack.decode(content, type=kind, dec_hook=_dtype)
        return None

    def write(self, name: str, value: object) -> None:
        file_name, draft = self._file_name(name), os.urandom(8).hex()
        with contextlib.suppress(OSError, OverflowError, UnicodeError), self._folder() as folder:
            content = _encode(value)
            # After an upgrade, what this process has imported late is not of its version.
            if _CHECKSUM_NBYTES + len(content) > _MAX_RECORD_NBYTES or not code_version.is_on_disk():
                return
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
                    file.writelines([_checksum(file_name, content), content])
                os.replace(draft, file_name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise
            Records._added_share += max(1 / MAX_COUNT, len(content) / MAX_NBYTES)
            if Records._added_share >= _SLACK:
                Records._added_share = 0
                _clear_up(folder)

    @contextlib.contextmanager
    def one_at_a_time(self, task: str, name: str, max_wait_s: float) -> Iterator[None]:
        """After that wait the holder may be stuck, and work done twice is better than none. A task must not nest."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                folder = stack.enter_context(self._folder())
                # By two digits, so that the files stay few.
                path = f"/proc/self/fd/{folder}/{task}-{self._file_name(name)[:2]}{_LOCK}"
                stack.enter_context(filelock.FileLock(path, max_wait_s))
            yield

"""A file's SHA-256, without reading it if a record shows that it cannot have changed.

Each write sets a file's ctime, and no program can set that back. But a write within the same tick of the file system's
clock leaves it as it is. So, as in git's index, a digest is recorded only if the file was old when it was read.
"""

import hashlib
import os
import re
import time
from pathlib import Path

from vkfuse._sharing.records import Records

# More than the coarsest timestamps.
SETTLING_S = 3.0
_MAX_WAIT_S = 300
# These have no ctime, take it from another machine or a program, or do not set it for a write through `mmap`.
_UNTRUSTED = re.compile(r"tmpfs|ramfs|hugetlbfs|v?fat|exfat|msdos|ntfs.*|fuse.*|nfs.*|cifs|smb.*|ceph|lustre|vboxsf")


def _stamp(fd: int) -> str:
    status = os.fstat(fd)
    return f"file {status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _file_system(fd: int) -> str | None:
    mount = re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    found = mount and re.search(rf"^{mount[1]} .* - (\S+)", mounts, re.MULTILINE)
    return found[1] if found else None


def _will_show_changes(fd: int) -> bool:
    status = os.fstat(fd)
    if time.time() - max(status.st_ctime, status.st_mtime) < SETTLING_S:
        return False
    try:
        if (kind := _file_system(fd)) is None or _UNTRUSTED.fullmatch(kind):
            return False
        if not os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            os.fdatasync(fd)  # a write through `mmap` sets the times only if it finds its page clean
    except OSError:
        return False
    return True


def file_digest(path: Path, records: Records) -> str:
    with path.open("rb", buffering=0) as file:
        stamp = _stamp(fd := file.fileno())
        if (digest := records.read(stamp, str)) is not None:
            return digest
        if not _will_show_changes(fd):
            return hashlib.file_digest(file, "sha256").hexdigest()
        with records.one_at_a_time("hash", stamp, _MAX_WAIT_S):
            if _stamp(fd) != stamp or (digest := records.read(stamp, str)) is None:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                if _stamp(fd) == stamp:
                    records.write(stamp, digest)
        return digest

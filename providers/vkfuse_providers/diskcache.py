"""Files that can be made again. Each opens with a checksum, since a driver may crash on a damaged one."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger("vkfuse")

_MAX_FILES = 4096
_DIGEST_NBYTES = 32


def load(path: Path) -> bytes:
    """Nothing if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    digest, data = stored[:_DIGEST_NBYTES], stored[_DIGEST_NBYTES:]
    return data if hashlib.sha256(data).digest() == digest else b""


def store(path: Path, data: bytes) -> None:
    """A folder that fills up loses its oldest files."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(partial, path)
        except OSError:
            os.unlink(partial)  # or a full disk would gain a stub for every try
            raise
        if len(os.listdir(path.parent)) > _MAX_FILES:
            for stale in sorted(path.parent.iterdir(), key=os.path.getmtime)[: _MAX_FILES // 4]:
                stale.unlink(missing_ok=True)
    except OSError as error:
        log.warning("%s could not be cached: %s", path.name, error)

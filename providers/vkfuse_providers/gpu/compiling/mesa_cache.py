"""Keeping Mesa's disk cache in a folder that can be written, whatever becomes of the usual one."""

import logging
import os
import shutil
import tempfile
import threading
from pathlib import Path

log = logging.getLogger("vkfuse")

_SUBFOLDER = "mesa_shader_cache"
_PROBE_NBYTES = 4 << 20


def _option(name: str) -> str:
    return os.environ.get(f"MESA_SHADER_CACHE_{name}", os.environ.get(f"MESA_GLSL_CACHE_{name}", ""))


class MesaCache:
    """Mesa reads its variables when an instance is made, so they name a descriptor that can be pointed elsewhere.

    That is the folder that Mesa would choose, or one in memory while that is switched off, full or read-only.
    """

    def __init__(self) -> None:
        self._usual = _option("DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._is_off = _option("DISABLE").lower() in ("1", "y", "yes", "t", "true")
        # The folder in memory, which must not outlast the process.
        self.temporary = ""
        self._lock = threading.Lock()
        self._fd = os.open(os.devnull, os.O_PATH)
        variables = {
            "MESA_SHADER_CACHE_DIR": f"{os.path.realpath('/proc/self')}/fd/{self._fd}",
            "MESA_SHADER_CACHE_DISABLE": "false",
            "MESA_DISK_CACHE_MULTI_FILE": "true",  # the other kinds keep their files open
        }
        self._path = Path(variables["MESA_SHADER_CACHE_DIR"], _SUBFOLDER)
        self._replaced = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        self.mend()

    def _takes_files(self, folder: str | None = None) -> bool:
        """Moves to `folder` first, if one is given."""
        try:
            if folder is not None:
                os.makedirs(folder, 0o700, exist_ok=True)
                os.dup2(opened := os.open(folder, os.O_PATH), self._fd, inheritable=False)
                os.close(opened)
            self._path.mkdir(0o700, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._path) as probe:
                os.posix_fallocate(probe.fileno(), 0, _PROBE_NBYTES)
        except OSError:
            return False
        return True

    def mend(self) -> None:
        """Call it, on any thread, before something is to be cached."""
        with self._lock:
            if self._takes_files() or (not self._is_off and self._takes_files(self._usual)):
                return
            shutil.rmtree(self.temporary, ignore_errors=True)
            try:
                self.temporary = tempfile.mkdtemp(prefix="vkfuse-mesa-", dir="/dev/shm")
            except OSError as error:
                log.warning("lavapipe has no cache, so a new kernel holds up other clients: %s", error)
            else:
                self._takes_files(self.temporary)

    def close(self) -> None:
        shutil.rmtree(self.temporary, ignore_errors=True)
        os.close(self._fd)
        for name, value in self._replaced.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

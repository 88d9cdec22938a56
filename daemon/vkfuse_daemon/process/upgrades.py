"""Noticing that vkfuse has been upgraded or removed under a running daemon, and running the old code all the same."""

import contextlib
import os
import sys
import zipfile
from importlib.util import cache_from_source, find_spec

from vkfuse_settings import system_calls

_PACKAGES = ("vkfuse_daemon", "vkfuse_plan", "vkfuse_providers", "vkfuse_settings", "vkfuse_shaders")
_SOURCES = (".py", ".comp", ".glsl")


class Installation:
    """The daemon's source files, as they were when this was made."""

    def __init__(self) -> None:
        specs = filter(None, map(find_spec, _PACKAGES))
        self._folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
        self._stamps = self._look()

    def _look(self) -> dict[str, tuple[int, int]]:
        stamps, folders = {}, self._folders[:]
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.name.endswith(_SOURCES):
                        stamps[entry.path] = entry.stat().st_size, entry.stat().st_mtime_ns
                    elif entry.name != "__pycache__" and entry.is_dir():
                        folders.append(entry.path)
        return stamps

    def has_changed(self) -> bool:
        return self._look() != self._stamps

    def archive(self) -> int:
        """The descriptor of a zip file in memory that holds the sources, and their bytecode where there is any."""
        fd = system_calls.memory_file("vkfuse-code")
        with open(fd, "wb", closefd=False) as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            for folder in self._folders:
                for path in (path for path in self._stamps if path.startswith(os.path.join(folder, ""))):
                    archive.write(path, name := os.path.relpath(path, os.path.dirname(folder)))
                    if path.endswith(".py") and os.path.exists(bytecode := cache_from_source(path)):
                        archive.write(bytecode, f"{name}c")
        return fd


def import_from(archive: int) -> None:
    """For what this process has yet to import, and for its workers, which are given `sys.path`."""
    sys.path.insert(0, path := f"/proc/{os.getpid()}/fd/{archive}")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PACKAGES and hasattr(module, "__path__"):
            module.__path__ = [os.path.join(path, *name.split("."))]

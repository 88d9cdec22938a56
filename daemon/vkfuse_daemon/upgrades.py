"""Noticing that vkfuse has been upgraded or removed under a running daemon."""

import contextlib
import os
from importlib.util import find_spec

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

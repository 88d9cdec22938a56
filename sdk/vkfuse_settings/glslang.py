"""Finding the newest glslang on this machine, which the GPU providers compile their kernels with."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import platformdirs

# From here on, it compiles every kernel.
WANTED = (15, 1)
INSTALL = "vkfuse install-glslang"
# A folder of conda packages gets this file last, so one without it is not whole.
READY = ".ready"
_NAMES = ("glslangValidator", "glslang")
_TIMEOUT_S = 30


class Glslang(NamedTuple):
    path: str
    # None if it does not run, and zeros if it is too old to say it in today's words.
    version: tuple[int, int] | None

    @property
    def is_new_enough(self) -> bool:
        return (self.version or (0, 0)) >= WANTED

    def __str__(self) -> str:
        return "glslang {}.{} at {}".format(*self.version or (0, 0), self.path)


def own_folders() -> tuple[Path, Path]:
    """Where `INSTALL` puts one: in this Python environment, for any account that runs it, or else for this user."""
    return Path(sysconfig.get_path("data"), "share/vkfuse/glslang"), platformdirs.user_data_path("vkfuse") / "glslang"


def at(path: str | Path) -> Glslang:
    try:
        printed = subprocess.check_output(
            [path, "--version"], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return Glslang(str(path), None)
    found = re.search(rb"Glslang Version: \d+:(\d+)\.(\d+)", printed)
    return Glslang(str(path), (int(found[1]), int(found[2])) if found else (0, 0))


def find(named: Path | None = None) -> Glslang | None:
    """The one that is named, or else the newest of vkfuse's own and those on the PATH. One that runs comes first."""
    if named is not None:
        return at(named)
    own = [f"{folder}/bin" for folder in own_folders() if os.path.exists(folder / READY)]
    paths = [os.path.abspath(Path(folder, name)) for folder in (*own, *os.get_exec_path()) for name in _NAMES]
    distinct: dict[str, str] = {}
    for path in filter(os.path.isfile, paths):
        distinct.setdefault(os.path.realpath(path), path)
    return max(map(at, distinct.values()), key=lambda each: each.version or (), default=None)

"""`vkfuse install-glslang`."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from vkfuse_daemon.commands.downloads import conda
from vkfuse_plan.errors import Error
from vkfuse_settings import glslang

_PACKAGE = "glslang >={}.{}".format(*glslang.WANTED)


def _can_write(folder: Path) -> bool:
    return os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK)


def install(channel: str) -> None:
    """Prints the path of one that is new enough, and nothing else, on the standard output."""
    if (found := glslang.find()) is None or not found.is_new_enough:
        shared, users = glslang.own_folders()
        folder = shared if _can_write(shared) else users
        if os.path.exists(ready := folder / glslang.READY) and glslang.at(folder / "bin/glslang").version is None:
            with contextlib.suppress(OSError):  # the installer says what is wrong with the folder
                ready.unlink()  # it has been damaged
        done = subprocess.run([sys.executable, "-P", "-m", conda.__name__, channel, folder, _PACKAGE])
        if (found := glslang.find()) is None or not found.is_new_enough:
            cause = "was not installed" if done.returncode else f"was installed in {folder}, but does not run here"
            if found is None or found.version is None:
                raise Error(f"{_PACKAGE} {cause}, and there is no other: all work runs on the CPU")
            raise Error(f"{_PACKAGE} {cause}: kernels are compiled with {found}, too old for some tensor cores")
        print("vkfuse: a daemon that is running keeps its old glslang until `vkfuse stop`", file=sys.stderr)
    print(found.path)

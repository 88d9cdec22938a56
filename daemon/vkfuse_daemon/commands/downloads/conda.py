"""A program that installs conda packages, unless that has been done. Its arguments: a channel, a folder, the packages.

It is a process of its own because rattler's threads can crash an interpreter that is shutting down.
"""

import asyncio
import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

from vkfuse_settings.glslang import READY

# A network that drops packets would otherwise hold its caller for ever.
_SOLVE_TIMEOUT_S, _DOWNLOAD_TIMEOUT_S = 90, 900
_LOCK = ".lock"


def _say(text: str) -> None:
    print(f"vkfuse: {text}", file=sys.stderr, flush=True)


async def _fetch(channel: str, folder: Path, packages: list[str]) -> None:
    import rattler

    solving = rattler.solve([channel], packages, virtual_packages=rattler.VirtualPackage.detect())
    records = await asyncio.wait_for(solving, _SOLVE_TIMEOUT_S)
    # What is there is of other versions, or was interrupted.
    (folder / READY).unlink(missing_ok=True)
    for each in folder.iterdir():
        if each.is_dir():
            shutil.rmtree(each)
    await asyncio.wait_for(rattler.install(records, folder, show_progress=False), _DOWNLOAD_TIMEOUT_S)


def _install(channel: str, folder: Path, packages: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Packages have their folder's path written into them.
    ready, contents = folder / READY, os.fsencode(" ".join([str(folder), *packages]) + "\n")
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(f"waiting for another process that is installing in {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not ready.exists() or ready.read_bytes() != contents:
            _say(f"installing {', '.join(packages)} from {channel} in {folder}")
            asyncio.run(_fetch(channel, folder, packages))
            ready.write_bytes(contents)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _install(sys.argv[1], Path(sys.argv[2]).absolute(), sys.argv[3:])
    except Exception as error:  # noqa: BLE001 - rattler's errors have no common class
        why = "it did not answer in time" if isinstance(error, TimeoutError) else " ".join(str(error).split())
        _say(f"installing from {sys.argv[1]} failed: {why}")
        os._exit(1)
    os._exit(0)

"""Installs packages from conda-forge. The arguments are a folder and the packages. It needs py-rattler."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def fetch(prefix: Path, packages: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(fetch(Path(sys.argv[1]).resolve(), sys.argv[2:]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down

"""Installs conda-forge's lavapipe, glslang and validation layer in the folder given. It needs py-rattler."""

import asyncio
import sys
from pathlib import Path

import rattler

PACKAGES = ["mesa-lavapipe >=26", "glslang >=16", "vulkan-validation-layers >=1.4"]


async def fetch(prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(fetch(Path(sys.argv[1]).resolve()))

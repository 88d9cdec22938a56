"""The command that installs a missing part, on this machine's distribution."""

import contextlib
import os
import platform
import shutil
from pathlib import Path
from typing import Literal, TypeAlias

Part: TypeAlias = Literal["loader", "mesa", "nvidia", "glslang"]

_PACKAGES: dict[str, dict[Part, str]] = {
    "apt-get install": {
        "loader": "libvulkan1",
        "mesa": "mesa-vulkan-drivers",
        "nvidia": "nvidia-vulkan-icd",
        "glslang": "glslang-tools",
    },
    "dnf install": {
        "loader": "vulkan-loader",
        "mesa": "mesa-vulkan-drivers",
        "nvidia": "xorg-x11-drv-nvidia-libs",
        "glslang": "glslang",
    },
    "pacman -S": {
        "loader": "vulkan-icd-loader",
        "mesa": "vulkan-radeon vulkan-intel",
        "nvidia": "nvidia-utils",
        "glslang": "glslang",
    },
}


def as_root(command: str) -> str:
    return f"sudo {command}" if os.geteuid() else command


def install(part: Part) -> str:
    """Debian's command, where the package manager is none that is known."""
    command = next((each for each in _PACKAGES if shutil.which(each.split()[0])), "apt-get install")
    package = _PACKAGES[command][part]
    with contextlib.suppress(OSError):
        if part == "nvidia" and platform.freedesktop_os_release()["ID"] == "ubuntu":
            # There the name holds the release, which must be that of the kernel's module.
            package = f"libnvidia-gl-{Path('/sys/module/nvidia/version').read_text().partition('.')[0]}"
    return as_root(f"{command} {package}")

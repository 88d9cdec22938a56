"""The checks of what the GPU providers stand on: loader, driver, device files, glslang and kp."""

import contextlib
import grp
import importlib.util
import os
import shlex
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vkfuse_daemon.commands.doctor import probe
from vkfuse_daemon.commands.doctor.findings import Finding
from vkfuse_daemon.commands.doctor.packages import as_root, install
from vkfuse_daemon.commands.doctor.probe import Survey
from vkfuse_settings import glslang
from vkfuse_settings.processes import describe_ending

_TIMEOUT_S = 60
_DEVICE_FILES = ("dri/renderD*", "nvidia[0-9]*", "nvidiactl", "nvidia-modeset")
_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")
_GROUP_MAY_USE = stat.S_IRGRP | stat.S_IWGRP
BUILD_KP = "scripts/run  # in vkfuse's source; it builds kp"


class Broken(Exception):
    """A program that is installed crashed, hung or failed."""


@dataclass(frozen=True)
class DeviceFile:
    path: Path
    is_usable: bool
    # A group whose members may use it, unless that is root's.
    group: str | None = None


def _output(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise Broken(f"gave no answer in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise Broken(f"cannot be run: {error.strerror}") from None
    if done.returncode:
        raise Broken(": ".join([describe_ending(done.returncode), *done.stderr.strip().splitlines()[-1:]]))
    return done.stdout


def survey() -> Survey:
    """Raises Broken if a driver crashes or hangs."""
    return msgspec.json.decode(_output([sys.executable, "-P", "-m", probe.__name__]), type=Survey)


def device_files(folder: Path) -> list[DeviceFile]:
    files = []
    for path in sorted(path for pattern in _DEVICE_FILES for path in folder.glob(pattern)):
        group = None
        with contextlib.suppress(KeyError, OSError):
            status = path.stat()
            if status.st_gid and status.st_mode & _GROUP_MAY_USE == _GROUP_MAY_USE:
                group = grp.getgrgid(status.st_gid).gr_name
        files.append(DeviceFile(path, os.access(path, os.R_OK | os.W_OK), group))
    return files


def check_device_files(files: Sequence[DeviceFile], *, has_gpu: bool) -> Iterator[Finding]:
    """A file that is closed to this user is a fault only while no GPU can be reached."""
    if not files:
        yield Finding("ok" if has_gpu else "advice", "permissions", "there is no /dev/dri/render* or /dev/nvidia*")
    if usable := [str(each.path) for each in files if each.is_usable]:
        yield Finding("ok", "permissions", f"this user may use {', '.join(usable)}")
    for each in files:
        if not each.is_usable:
            cure = (
                f'usermod -aG {shlex.quote(each.group)} "$USER"  # then log in again'
                if each.group
                else f'setfacl -m "u:$USER:rw" {each.path}'
            )
            text = f"this user may not read and write {each.path}"
            yield Finding("advice" if has_gpu else "FAULT", "permissions", text, as_root(cure))


def driver_cure(files: Sequence[DeviceFile]) -> str:
    if overriding := [name for name in _DRIVER_VARIABLES if os.environ.get(name)]:
        return f"unset {' '.join(overriding)}  # while set, the loader sees no other driver"
    if any(each.path.name.startswith("nvidia") for each in files):
        return f"{install('nvidia')}  # or start the container with NVIDIA_DRIVER_CAPABILITIES=all"
    return f"{install('mesa')}  # for AMD and Intel GPUs"


def check_vulkan(found: Survey, files: Sequence[DeviceFile]) -> Iterator[Finding]:
    if not found.has_loader:
        text = "libvulkan.so.1 does not load, so all work runs on the CPU"
        yield Finding("advice", "loader", text, install("loader"))
        return
    yield Finding("ok", "loader", "libvulkan.so.1 loads")
    for index, device in enumerate(found.devices):
        version = ".".join(map(str, device.version))
        yield Finding("ok", "driver", f"device {index}: {device.name}, {device.kind}, Vulkan {version}")
    if not found.devices:
        text = f"no Vulkan driver works ({found.refusal}), so all work runs on the CPU"
        yield Finding("advice", "driver", text, driver_cure(files))
    elif not any(device.is_hardware for device in found.devices):
        text = "the only Vulkan device is a software one: it shows the answers, not a GPU's speed"
        yield Finding("advice", "driver", text, driver_cure(files) if files else None)


def check_glslang(named: Path | None, *, has_gpu: bool) -> Iterator[Finding]:
    """The first says whether there is one that runs."""
    cure = "correct or remove the setting glslang" if named else glslang.INSTALL
    if (found := glslang.find(named)) is None:
        text = "there is none, and the GPU providers compile their kernels with it"
        yield Finding("FAULT" if has_gpu else "advice", "glslang", text, f"{cure}  # or {install('glslang')}")
        return
    try:
        _output([found.path, "--version"])
    except Broken as error:
        yield Finding("FAULT", "glslang", f"{found.path} {error}", cure)
        return
    yield Finding("ok", "glslang", str(found))
    if not found.is_new_enough:
        text = "to use a GPU's tensor cores fully, vkfuse needs glslang {}.{}".format(*glslang.WANTED)
        yield Finding("advice", "glslang", text, cure)


def check_kp() -> Finding:
    """Whether it loads shows when `kompute` is tried."""
    if (found := importlib.util.find_spec("kp")) is None:
        text = "it is not installed. Only `kompute` needs it: `vulkan` runs the same kernels"
        return Finding("advice", "kp", text, BUILD_KP)
    return Finding("ok", "kp", str(found.origin))

"""Which of its machine's daemons a worker uses."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from vkfuse._client.greeting import ask_daemon
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_settings import Settings
from vkfuse_settings.runtime import dial, spare_address

_PROBE_TIMEOUT_S = 60

# Environment variables that point a process at one daemon, and start it on the right device if none runs.
Choice = dict[str, str]


def _gpus() -> list[int]:
    """The indices of the discrete GPUs, or without any, of the other hardware. A client loads no driver itself."""
    command = [sys.executable, "-P", "-m", "vkfuse_daemon.commands.doctor.probe"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_TIMEOUT_S)
    if done.returncode:
        raise Error(f"Daemons: listing this machine's GPUs ended with status {done.returncode}: run `vkfuse doctor`")
    return gpus_among([each["kind"] for each in json.loads(done.stdout)["devices"]])


def gpus_among(kinds: Sequence[str]) -> list[int]:
    hardware = [index for index, kind in enumerate(kinds) if kind != "software"]
    return [index for index in hardware if kinds[index] == "discrete GPU"] or hardware


def _of_device(settings: Settings, index: int) -> Choice:
    """The folders are those of the unit `vkfuse@INDEX`."""
    return {
        "VKFUSE_DEVICE": str(index),
        "VKFUSE_RUNTIME_DIR": f"{settings.runtime_dir}-{index}",
        "VKFUSE_STATE_DIR": f"{settings.state_dir}-{index}",
    }


def choices(settings: Settings, runtime_dirs: Sequence[str] | None, devices: Sequence[int] | None) -> list[Choice]:
    if runtime_dirs is not None:
        return [{"VKFUSE_RUNTIME_DIR": each} for each in runtime_dirs]
    if devices is not None:
        return [_of_device(settings, index) for index in devices]
    if settings.provider == "cpu" or settings.device != "auto":
        return [{}]
    found = [_of_device(settings, index) for index in _gpus()]
    has_unit = len(found) == 1 and os.path.exists(os.path.join(found[0]["VKFUSE_RUNTIME_DIR"], "link.sock"))
    return found if len(found) > 1 or has_unit else [{}]


def as_it_runs(settings: Settings, choice: Choice) -> Choice:
    """A unit has a state directory of its own choosing, which a worker takes unless a variable names another."""
    if "VKFUSE_STATE_DIR" in choice and not os.environ.get("VKFUSE_STATE_DIR"):
        with contextlib.suppress(Error):  # the worker's first call raises it again
            stats = ask_daemon(dataclasses.replace(settings, runtime_dir=Path(choice["VKFUSE_RUNTIME_DIR"])))
            if stats is not None and stats.get("autostarted") is False:
                return choice | {"VKFUSE_STATE_DIR": stats["state_dir"]}
    return choice


def boot_id() -> str:
    """The same in all of a machine's containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def identity(settings: Settings) -> str:
    """The same for two processes only if they use one daemon."""
    try:
        folder = os.stat(settings.runtime_dir)
    except OSError:  # as after a logout
        return f"{boot_id()} {spare_address(settings.runtime_dir)}"
    return f"{boot_id()} {folder.st_dev} {folder.st_ino}"


def is_listening(settings: Settings) -> bool:
    with contextlib.suppress(DaemonLost):
        if (link := dial(settings)) is not None:
            link.close()
            return True
    return False

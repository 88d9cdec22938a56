"""The environment variables of a daemon, which outlives its starter's working directory and temporary files."""

import contextlib
import os
import re
from collections.abc import Mapping

# Tells `vkfuse serve` that a client, and no person or service, has started it.
AUTOSTARTED = "_VKFUSE_AUTOSTARTED"
# Pools and schedulers set these for a worker that shares the machine with many others.
THREAD_VARIABLES = re.compile(r"(?!LP_)\w+_(NUM|MAXIMUM|MAX)_THREADS|(OMP|GOMP|KMP)_\w+")

_SHORT_LIVED = ("TMPDIR", "TMP", "TEMP", "TEMPDIR", "PWD", "OLDPWD", "SSH_AUTH_SOCK", "DBUS_SESSION_BUS_ADDRESS")
_PATH_LISTS = (
    "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX",
    "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LAYER_PATH", "VK_ADD_LAYER_PATH",
    "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH",
)  # fmt: skip


def _absolute(name: str, value: str) -> str:
    entries = []
    for entry in re.split("[: ]" if name == "LD_PRELOAD" else ":", value):
        # The loader searches for a library that has no folder, and fills in $ORIGIN.
        is_settled = entry.startswith(("/", "$")) or (name == "LD_PRELOAD" and "/" not in entry)
        with contextlib.suppress(FileNotFoundError):  # the working directory has gone already
            if entry or name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):  # where nothing means "."
                entries.append(entry if is_settled else os.path.abspath(entry))
    return ":".join(entries)


def lasting(variables: Mapping[str, str]) -> dict[str, str]:
    """Without those that name short-lived things, and with relative paths made absolute."""
    return {
        name: _absolute(name, value) if name in _PATH_LISTS and value else value
        for name, value in variables.items()
        if name not in _SHORT_LIVED
    }

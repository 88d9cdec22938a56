"""Whose code a frame runs, which decides whether it is followed."""

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any


class Role(enum.Enum):
    USER = enum.auto()
    # Followed like the user's code, but not blamed for reading a clock.
    LIBRARY = enum.auto()
    # Followed only if followed code calls it, since vkfuse uses it too.
    STANDARD = enum.auto()
    # Depends only on what it is given. It may call back into the user's code.
    VKFUSE = enum.auto()
    NUMPY = enum.auto()
    # Reports, or keeps caches that change no result. Nothing that it calls is followed, but for generators.
    QUIET = enum.auto()
    # Talks to files, other threads or other processes.
    EXTERNAL = enum.auto()


FOLLOWED = frozenset({Role.USER, Role.LIBRARY, Role.STANDARD})

_QUIET = (
    "vkfuse._client", "vkfuse._core.runs", "vkfuse._jit.reads", "logging", "warnings", "_py_warnings", "traceback",
    "pprint", "tqdm", "rich", "loguru", "structlog", "importlib", "_frozen_importlib", "_frozen_importlib_external",
    "abc", "typing", "bdb", "pdb", "_pytest", "vkfuse._core.untraced",
)  # fmt: skip
_EXTERNAL = "concurrent", "multiprocessing", "subprocess", "socket", "numpy.lib._npyio_impl"
_ROLES = {
    **dict.fromkeys(_QUIET, Role.QUIET),
    **dict.fromkeys(_EXTERNAL, Role.EXTERNAL),
    **dict.fromkeys(("vkfuse", "vkfuse_plan", "vkfuse_settings"), Role.VKFUSE),
    **dict.fromkeys(("numpy", "re"), Role.NUMPY),
}


def role_of(module_globals: Mapping[str, Any]) -> Role:
    return _role(str(module_globals.get("__name__")), str(module_globals.get("__file__")))


def role_of_class(kind: type) -> Role:
    name = str(kind.__module__)
    if name in ("builtins", "abc", "typing"):  # bases that hold nothing
        return Role.STANDARD
    return _role(name, str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")))


@functools.lru_cache(maxsize=4096)
def _role(name: str, path: str) -> Role:
    prefix = name
    while prefix and prefix not in _ROLES:
        prefix = prefix.rpartition(".")[0]
    if prefix:
        return _ROLES[prefix]
    if {"site-packages", "dist-packages"} & set(path.split(os.sep)):
        return Role.LIBRARY
    is_standard = path.startswith(sysconfig.get_path("stdlib") + os.sep) or name.startswith("namedtuple_")
    return Role.STANDARD if is_standard else Role.USER

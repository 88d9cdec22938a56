"""Each setting has one name as a flag, an environment variable and a key in the TOML file. They win in that order."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import platformdirs

from vkfuse_plan.errors import Error


class SettingsError(Error, ValueError):
    """A setting has a value that cannot be used."""


def _default_runtime_dir() -> Path:
    # Not platformdirs' choice: without the variable it warns, and names a folder under one that anyone could own.
    base = os.environ.get("XDG_RUNTIME_DIR")
    return Path(base, "vkfuse") if base else Path(f"/tmp/vkfuse-{os.geteuid()}")


@dataclass(frozen=True)
class Settings:
    provider: str = "auto"
    device: str = "auto"
    runtime_dir: Path = field(default_factory=_default_runtime_dir)
    state_dir: Path = field(default_factory=lambda: platformdirs.user_state_path("vkfuse"))
    cache_dir: Path = field(default_factory=lambda: platformdirs.user_cache_path("vkfuse"))
    memory_limit: int | None = None
    host_memory_limit: int | None = None
    client_memory_limit: int | None = None
    device_limits: Mapping[str, int] = field(default_factory=dict)
    disabled_features: tuple[str, ...] = ()
    idle_timeout_s: float | None = None
    autostart: bool = True
    fusion: bool = True


_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError("expected true or false")
    return _SWITCHES[text.lower()]


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b?)|b)?", text.lower())
    if found is not None:
        power = "kmgt".index(found[2]) + 1 if found[2] else 0
        if size := int(Decimal(found[1]) * (1000 if found[3] == "b" else 1024) ** power):
            return size
    raise ValueError("expected a size above zero, such as 512MiB, 2G or 1.5GB")


def _limits(text: str) -> dict[str, int]:
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("expected name=size pairs with commas between them")
    return {name.strip(): _size(size.strip()) for name, _, size in pairs}


def _seconds(text: str) -> float:
    if re.fullmatch(r"\d+(\.\d*)?", text) is None or float(text) == 0:
        raise ValueError("expected a number of seconds above zero")
    return float(text)


def _path(given: object, folder: Path) -> Path:
    if not isinstance(given, str | Path) or "\0" in str(given):
        raise ValueError("expected a path")
    return (folder / os.path.expanduser(given)).absolute()


_PARSERS: dict[str, Callable[[str], Any]] = {
    "provider": str.lower,
    "device": str,
    "runtime_dir": Path,
    "state_dir": Path,
    "cache_dir": Path,
    "memory_limit": _size,
    "host_memory_limit": _size,
    "client_memory_limit": _size,
    "device_limits": _limits,
    "disabled_features": lambda text: tuple(text.lower().replace(",", " ").split()),
    "idle_timeout_s": _seconds,
    "autostart": _switch,
    "fusion": _switch,
}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path} cannot be read as UTF-8 TOML: {error}") from None
    for key, value in table.items():
        if key not in _PARSERS:
            close = difflib.get_close_matches(key.lower(), _PARSERS, 1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_PARSERS)}"
            raise SettingsError(f"{path}: unknown setting {key!r}: {hint}")
        if not isinstance(value, str | int | float):
            raise SettingsError(f"{path}: {key} takes one string, number or boolean, not {value!r}")
    return table


def load_settings(flags: Mapping[str, object] = {}) -> Settings:
    """`flags` holds command-line values by setting name, None where not given, and may name a `config` file."""
    named = flags.get("config") or os.environ.get("VKFUSE_CONFIG")
    config = Path(os.path.expanduser(str(named))) if named else platformdirs.user_config_path("vkfuse") / "config.toml"
    table = _read_config(config) if named or config.exists() else {}
    values: dict[str, Any] = {}
    for name, parse in _PARSERS.items():
        variable = f"VKFUSE_{name.upper()}"
        sources = (
            (flags.get(name), f"--{name.replace('_', '-')}", Path()),
            (os.environ.get(variable), variable, Path()),
            (table.get(name), f"{name} in {config}", config.parent),
        )
        for given, source, folder in sources:
            if given is None or not str(given).strip():
                continue
            try:
                value = _path(given, folder) if parse is Path else parse(str(given).strip())
            except ValueError as error:
                raise SettingsError(f"{source} is {given!r}: {error}") from None
            values[name] = value
            break
    return Settings(**values)

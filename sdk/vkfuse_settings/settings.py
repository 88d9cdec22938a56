"""Each setting has one name as a flag, an environment variable and a key in the TOML file. They win in that order."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from vkfuse_plan.errors import Error
from vkfuse_settings import values

# Where the daemon of a group is, unless `runtime_dir` says otherwise.
SYSTEM_RUNTIME_DIR = Path("/run/vkfuse")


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
    selection: str = "auto"
    variants: Mapping[str, str] = field(default_factory=dict)
    workgroup_size: int = 256
    dump_shaders: Path | None = None
    idle_timeout_s: float | None = None
    silence_timeout_s: float = 30.0
    group: int | None = None
    metrics_port: int | None = None
    verify: bool = False
    autostart: bool = True
    fusion: bool = True


def _path(given: object, folder: Path) -> Path:
    if not isinstance(given, str | Path) or "\0" in str(given):
        raise ValueError("expected a path")
    return (folder / os.path.expanduser(given)).absolute()


_PARSERS: dict[str, Callable[[str], Any]] = {
    "provider": str.lower,
    "device": lambda text: " ".join(text.split()),
    "runtime_dir": Path,
    "state_dir": Path,
    "cache_dir": Path,
    "memory_limit": values.optional(values.size),
    "host_memory_limit": values.optional(values.size),
    "client_memory_limit": values.optional(values.size),
    "device_limits": values.limits,
    "disabled_features": values.names,
    "selection": values.one_of("auto", "profile"),
    "variants": values.pairs,
    "workgroup_size": values.workgroup_size,
    "dump_shaders": Path,
    "idle_timeout_s": values.optional(values.seconds),
    "silence_timeout_s": values.seconds,
    "group": values.optional(values.group),
    "metrics_port": values.optional(values.port),
    "verify": values.switch,
    "autostart": values.switch,
    "fusion": values.switch,
}
_VARIABLES = {name: f"VKFUSE_{name.upper()}" for name in (*_PARSERS, "config")}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else text.rstrip().rpartition("\n")[2]
        raise SettingsError(f'{path}: {error}: {line[:80]!r}: a setting is one line, name = "value"') from None
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path} cannot be read as UTF-8 TOML: {error}") from None
    for key, value in table.items():
        if key not in _PARSERS:
            if close := difflib.get_close_matches(key.lower(), _PARSERS, 1):
                hint = f"did you mean {close[0]}?"
            elif isinstance(value, dict):
                hint = f"settings stand at the top of the file, under no [{key}]"
            else:
                hint = f"the settings are {', '.join(_PARSERS)}"
            raise SettingsError(f"{path}: unknown setting {key!r}: {hint}")
        if key == "disabled_features" and isinstance(value, list):
            table[key] = ",".join(map(str, value))
        elif key in ("device_limits", "variants") and isinstance(value, dict):
            table[key] = ",".join(f"{name}={amount}" for name, amount in value.items())
        elif not isinstance(value, str | int | float):
            raise SettingsError(f"{path}: {key} takes one string, number or boolean, not {value!r}")
    return table


def _config_files(named: object) -> list[Path]:
    if named:
        return [Path(os.path.expanduser(str(named)))]
    folders = platformdirs.user_config_path("vkfuse"), platformdirs.site_config_path("vkfuse")
    return [folder / "config.toml" for folder in folders if os.path.exists(folder / "config.toml")]


def _check_variables() -> None:
    """Only a near miss is refused: other programs, such as Kubernetes, also make variables with this prefix."""
    for variable in os.environ.keys() - _VARIABLES.values():
        if variable.startswith("VKFUSE_"):
            name = variable.removeprefix("VKFUSE_").lower()
            if close := difflib.get_close_matches(name, _VARIABLES, 1, cutoff=0.82):
                raise SettingsError(f"unknown variable {variable}: did you mean {_VARIABLES[close[0]]}?")


def load_settings(flags: Mapping[str, object] = {}) -> Settings:
    """`flags` holds command-line values by setting name, None where not given, and may name a `config` file."""
    _check_variables()
    files = {path: _read_config(path) for path in _config_files(flags.get("config") or os.environ.get("VKFUSE_CONFIG"))}
    chosen: dict[str, Any] = {}
    for name, parse in _PARSERS.items():
        sources = (
            (flags.get(name), f"--{name.replace('_', '-')}", Path()),
            (os.environ.get(_VARIABLES[name]), _VARIABLES[name], Path()),
            *((table.get(name), f"{name} in {path}", path.parent) for path, table in files.items()),
        )
        for given, source, folder in sources:
            if given is None or not str(given).strip():
                continue
            try:
                chosen[name] = _path(given, folder) if parse is Path else parse(str(given).strip())
            except ValueError as error:
                raise SettingsError(f"{source} is {given!r}: {error}") from None
            break
    if chosen.get("group") is not None:
        # A daemon that one user happened to start would hold the others' arrays, and end with that user's session.
        chosen = {"runtime_dir": SYSTEM_RUNTIME_DIR, **chosen, "autostart": False}
    return Settings(**chosen)

"""Each setting has one name as a flag, an environment variable and a key in the TOML file. They win in that order."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from vkfuse_plan.errors import Error
from vkfuse_settings import paths, values
from vkfuse_settings.environment import AUTOSTARTED

# Where the daemon of a group is, unless `runtime_dir` says otherwise.
SYSTEM_RUNTIME_DIR = Path("/run/vkfuse")
# The `idle_timeout_s` of a daemon that a client starts, unless one is set.
AUTOSTART_IDLE_S = 300.0


class SettingsError(Error, ValueError):
    """A setting has a value that cannot be used."""


def _default_runtime_dir() -> Path:
    # Not platformdirs' choice: without the variable it warns, and names a folder under one that anyone could own.
    base = values.bare(os.environ.get("XDG_RUNTIME_DIR", ""))
    return Path(base, "vkfuse").absolute() if base else Path(f"/tmp/vkfuse-{os.geteuid()}")


@dataclass(frozen=True)
class Settings:
    provider: str = "auto"
    device: str = "auto"
    runtime_dir: Path = field(default_factory=_default_runtime_dir)
    state_dir: Path = field(default_factory=lambda: platformdirs.user_state_path("vkfuse").absolute())
    cache_dir: Path = field(default_factory=lambda: platformdirs.user_cache_path("vkfuse").absolute())
    memory_limit: int | None = None
    host_memory_limit: int | None = None
    client_memory_limit: int | None = None
    device_limits: Mapping[str, int] = field(default_factory=dict)
    disabled_features: tuple[str, ...] = ()
    selection: str = "auto"
    variants: Mapping[str, str] = field(default_factory=dict)
    workgroup_size: int = 256
    dump_shaders: Path | None = None
    glslang: Path | None = None
    idle_timeout_s: float | None = None
    silence_timeout_s: float = 30.0
    group: int | None = None
    metrics_port: int | None = None
    verify: bool = False
    autostart: bool = True
    fusion: bool = True


class Named(NamedTuple):
    """A setting that was not left to its default."""

    value: Any
    text: str
    # The flag, the variable, or the key and its file.
    source: str
    is_from_file: bool
    is_machine_wide: bool
    # For a flag, the source and text of each line in a file that it wins over.
    overrides: list[list[str]]


_PATHS: dict[str, Callable[[object, Path], Path | None]] = {
    "runtime_dir": paths.path,
    "state_dir": paths.path,
    "cache_dir": paths.path,
    "dump_shaders": paths.optional_path,
    "glslang": paths.optional_path,
}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "provider": str.lower,
    "device": lambda text: " ".join(text.split()),
    "memory_limit": values.optional(values.memory),
    "host_memory_limit": values.optional(values.memory),
    "client_memory_limit": values.optional(values.memory),
    "device_limits": values.limits,
    "disabled_features": values.names,
    "selection": values.one_of("auto", "estimate", "idle", "profile"),
    "variants": values.pairs,
    "workgroup_size": values.workgroup_size,
    "idle_timeout_s": values.optional(values.seconds),
    "silence_timeout_s": values.seconds,
    "group": values.optional(values.group),
    "metrics_port": values.optional(values.port),
    "verify": values.switch,
    "autostart": values.switch,
    "fusion": values.switch,
}
_NAMES = [each.name for each in fields(Settings)]
_VARIABLES = {name: f"VKFUSE_{name.upper()}" for name in (*_NAMES, "config")}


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
        if key not in _NAMES:
            if close := difflib.get_close_matches(key.lower(), _NAMES, 1):
                hint = f"did you mean {close[0]}?"
            elif isinstance(value, dict):
                hint = f"settings stand at the top of the file, under no [{key}]"
            else:
                hint = f"the settings are {', '.join(_NAMES)}"
            raise SettingsError(f"{path}: unknown setting {key!r}: {hint}")
        if key in ("disabled_features", "device_limits", "variants") and isinstance(value, list):
            table[key] = ",".join(map(str, value)) or "none"
        elif key in ("device_limits", "variants") and isinstance(value, dict):
            table[key] = ",".join(f"{name}={amount}" for name, amount in value.items()) or "none"
        elif not isinstance(value, str | int | float):
            raise SettingsError(f"{path}: {key} takes one string, number or boolean, not {value!r}")
    return table


def _is_given(given: object) -> bool:
    return given is not None and values.bare(str(given)) != ""


def named_config(flags: Mapping[str, object] = {}) -> Path | None:
    """The file that takes the place of the user's and the machine's."""
    for given, source in ((flags.get("config"), "--config"), (os.environ.get("VKFUSE_CONFIG"), "VKFUSE_CONFIG")):
        if _is_given(given):
            try:
                return paths.path(given, Path())
            except ValueError as error:
                raise SettingsError(f"{source} is {given!r}: {error}") from None
    return None


def _check_variables() -> None:
    """Only a near miss is refused: other programs, such as Kubernetes, also make variables with this prefix."""
    for variable in os.environ.keys() - _VARIABLES.values():
        before, prefix, name = variable.partition("VKFUSE_")
        if not prefix or values.bare(before) not in ("", "export"):
            continue
        if close := difflib.get_close_matches(name.lower(), _VARIABLES, 1, cutoff=0.82):
            shown = variable if variable.isidentifier() else repr(variable)
            raise SettingsError(f"unknown variable {shown}: did you mean {_VARIABLES[close[0]]}?")


def named_settings(flags: Mapping[str, object] = {}) -> dict[str, Named]:
    """`flags` holds command-line values by setting name, None where not given, and may name a `config` file."""
    _check_variables()
    users = platformdirs.user_config_path("vkfuse") / "config.toml"
    machines = platformdirs.site_config_path("vkfuse") / "config.toml"
    config = named_config(flags)
    files = {path: _read_config(path) for path in ([config] if config else filter(os.path.exists, (users, machines)))}
    named = {}
    for name in _NAMES:
        lines = [(table[name], f"{name} in {path}", path) for path, table in files.items() if name in table]
        sources = (
            (flags.get(name), f"--{name.replace('_', '-')}", None),
            (os.environ.get(_VARIABLES[name]), _VARIABLES[name], None),
            *lines,
        )
        for given, source, file in sources:
            if not _is_given(given):
                continue
            try:
                if name not in _PATHS:
                    value = _PARSERS[name](values.bare(str(given)))
                elif os.environ.get(AUTOSTARTED):  # the client has worked the path out, so a `$` in it is plain text
                    value = Path(str(given))
                else:
                    value = _PATHS[name](given, file.parent if file else Path())
            except ValueError as error:
                raise SettingsError(f"{source} is {given!r}: {error}") from None
            overrides = [[where, str(text)] for text, where, _ in lines] if _is_given(flags.get(name)) else []
            named[name] = Named(value, str(given), source, file is not None, file == machines, overrides)
            break
    return named


def with_defaults(named: Mapping[str, Named]) -> Settings:
    chosen = {name: each.value for name, each in named.items()}
    if chosen.get("group") is not None:
        # A daemon that one user happened to start would hold the others' arrays, and end with that user's session.
        chosen = {"runtime_dir": SYSTEM_RUNTIME_DIR, **chosen, "autostart": False}
    return Settings(**chosen)


def load_settings(flags: Mapping[str, object] = {}) -> Settings:
    return with_defaults(named_settings(flags))

"""`vkfuse service install`: the units of systemd/, with this installation's paths in them."""

import grp
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from vkfuse_plan.errors import Error
from vkfuse_settings import Settings, glslang, load_settings
from vkfuse_settings.environment import lasting
from vkfuse_settings.settings import named_config

_PACKAGE = Path(__file__).parents[1]
# The first is in a wheel, and the second in a checkout.
_UNITS = _PACKAGE / "units" if (_PACKAGE / "units").is_dir() else _PACKAGE.parents[1] / "systemd"
_ACCOUNT = "vkfuse"
_MAX_SOCKET_PATH_NBYTES = 107
# A service starts with none of the shell's variables, and these may be how the installation finds its parts.
_CARRIED = ("PYTHONPATH", "LD_LIBRARY_PATH", "VK_DRIVER_FILES", "VK_ICD_FILENAMES")
# Without these, the service would look for settings, arrays and glslang in other places than its clients expect.
_CARRIED_FOR_USER = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")
_SERVICE_PATH = "/usr/local/bin:/usr/bin:/bin"


def _literal(text: str) -> str:
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
        raise Error(f"a unit file cannot hold {text!r}: it has a control character, or is not UTF-8")
    return text.replace("%", "%%")


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", _literal(text)) + '"'


def _environment(*, system: bool) -> list[str]:
    variables, names = lasting(os.environ), _CARRIED if system else _CARRIED + _CARRIED_FOR_USER
    carried = {name: variables[name] for name in names if variables.get(name)}
    if (tool := glslang.find()) is not None and (folder := os.path.dirname(tool.path)) not in _SERVICE_PATH.split(":"):
        carried["PATH"] = f"{folder}:{_SERVICE_PATH}"
    return [f"Environment={_quoted(f'{name}={value}')}" for name, value in carried.items()]


def _start_lines(arguments: str, config: Path | None, *, system: bool) -> str:
    if re.search("""["'\\\\]""", sys.executable):
        raise Error(f"systemd starts no program with a quote or backslash in its path: move {sys.executable}")
    if config is not None:
        arguments += f" --config {_quoted(str(config))}"
    # After a colon, $ is plain text. $$ would not do: it stays doubled in the program's own path.
    colon = ":" if "$" in sys.executable + arguments else ""
    start = f"ExecStart={_quoted(colon + sys.executable)} -P -m vkfuse_daemon serve {arguments}"
    return "\n".join([start, *_environment(system=system)])


def _filled(unit: Path, group: str, runtime_dir: Path | None, config: Path | None) -> str:
    groups = {each.gr_name for each in grp.getgrall()}
    lines = []
    for line in unit.read_text().splitlines():
        key, _, value = line.partition("=")
        if key == "ExecStart":
            arguments = value.partition(" serve ")[2].replace(f"--group {_ACCOUNT}", f"--group {group}")
            if runtime_dir is not None:
                arguments = arguments.replace("%t/vkfuse", _quoted(str(runtime_dir)))
            line = _start_lines(arguments, config, system=unit.parent.name == "system")
        elif key == "ListenSequentialPacket" and runtime_dir is not None:
            if len(os.fsencode(path := str(runtime_dir / "link.sock"))) > _MAX_SOCKET_PATH_NBYTES:
                raise Error(f"systemd cannot listen on {path}: it is longer than {_MAX_SOCKET_PATH_NBYTES} bytes")
            line = f"{key}={_literal(path)}"
        elif key in ("Group", "SocketGroup"):
            line = f"{key}={group}"
        elif key == "SupplementaryGroups":  # a unit that names a missing one does not start
            line = f"{key}={' '.join(name for name in value.split() if name in groups)}"
        lines.append(line)
    return "\n".join([*lines, ""])


def _next_steps(group: str, *, system: bool) -> list[str]:
    if not system:
        return ["systemctl --user daemon-reload", "systemctl --user enable --now vkfuse.socket"]
    return [
        f"groupadd --system --force {group}",
        f"id {_ACCOUNT} || useradd --system --gid {group} --shell /usr/sbin/nologin {_ACCOUNT}",
        "systemctl daemon-reload",
        "systemctl enable --now vkfuse.socket",
        f"usermod -aG {group} USER  # for each user, who then sets VKFUSE_GROUP={group}",
    ]


def _closed_folder() -> Path | None:
    """A folder on the way to this installation that the service's account could not enter."""
    paths = [Path(sys.executable), Path(sys.executable).resolve(), _PACKAGE]
    paths += [Path(tool.path)] if (tool := glslang.find()) is not None else []
    return next((each for path in paths for each in path.parents if not each.stat().st_mode & 0o001), None)


def install(flags: Mapping[str, object], folder: Path | None, group: str | None, *, system: bool) -> None:
    """`flags` may name a `config` file and a `runtime_dir`. Nothing is written unless all units can be."""
    if system and flags["runtime_dir"]:
        raise Error("the system's daemon lives in /run/vkfuse: leave out --runtime-dir")
    if group is not None and not system:
        raise Error("only the system's daemon serves a group: add --system")
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,30}", group := group or _ACCOUNT, re.ASCII):
        raise Error(f"--group is {group!r}: expected a name of letters, digits, _ and -")
    settings = load_settings({**flags, "group": "none"})
    config = named_config(flags)
    runtime_dir = None if system or settings.runtime_dir == Settings().runtime_dir else settings.runtime_dir
    texts = {
        unit.name: _filled(unit, group, None if "@" in unit.name else runtime_dir, config)
        for unit in sorted((_UNITS / ("system" if system else "user")).glob("vkfuse*"))
    }
    folder = folder or (Path("/etc/systemd/system") if system else platformdirs.user_config_path("systemd") / "user")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
            print(f"wrote {shlex.quote(str(folder / name))}")
    except OSError as error:
        raise Error(f"{error.filename} cannot be written: {error.strerror}") from None
    print("\nTo start it with its first client:", *_next_steps(group, system=system), sep="\n  ")
    if system and (closed := _closed_folder()) is not None:
        print(
            f"\nUser {_ACCOUNT} cannot enter {closed}: put Python, vkfuse and glslang where all can read, as in /opt."
        )

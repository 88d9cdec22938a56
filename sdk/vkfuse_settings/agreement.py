"""Whether a running daemon has the settings that a client names."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vkfuse_settings.settings import AUTOSTART_IDLE_S, Named, Settings, SettingsError, with_defaults

# The daemon itself compares the first two, the third is where the client has found it, and the rest are a client's.
_NOT_COMPARED = ("provider", "device", "runtime_dir", "autostart", "fusion")
_PRIVATE_CURE = "end the daemon with `vkfuse stop`, or name another runtime_dir"
_SHARED_CURE = "have the shared daemon's settings changed, or set group to none for a daemon of your own"


def _plain(value: object) -> Any:
    if isinstance(value, Path):
        return os.fsencode(value)
    return sorted(set(value)) if isinstance(value, tuple) else value


def as_data(named: Mapping[str, Named]) -> dict[str, Any]:
    """What a daemon tells each new client."""
    settings = with_defaults(named)
    data = {name: _plain(value) for name, value in dataclasses.asdict(settings).items() if name not in _NOT_COMPARED}
    return data | {
        "has_default_state_dir": settings.state_dir == Settings().state_dir,
        "overridden": [line for each in named.values() for line in each.overrides],
    }


def _is_same(ours: Any, theirs: Any) -> bool:
    if ours == theirs or not (isinstance(ours, bytes) and isinstance(theirs, bytes)):
        return bool(ours == theirs)
    try:
        return os.path.samefile(ours, theirs)
    except OSError:  # not made yet
        return os.path.realpath(ours) == os.path.realpath(theirs)


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return repr(os.fsdecode(value))
    if isinstance(value, dict):
        value = [f"{name}={each}" for name, each in value.items()]
    return (",".join(value) or "none") if isinstance(value, list) else str(value).lower()


def _binds(name: str, named: Named, daemon: Mapping[str, Any], *, is_reconnecting: bool) -> bool:
    """A file speaks to daemons as well as clients, so not every line of it is this client's demand."""
    return not (
        name in _NOT_COMPARED
        # The daemon has read this very line, and was started with a flag in its place.
        or [named.source, named.text] in daemon["overridden"]
        # No user can help what a shared daemon makes of the machine's file.
        or (named.is_machine_wide and daemon["group"] is not None)
        # The file may have been edited since this program began, which must not cost it its stored arrays.
        or (named.is_from_file and is_reconnecting and name != "state_dir")
    )


def check_named(named: Mapping[str, Named], daemon: Mapping[str, Any], *, is_reconnecting: bool = False) -> None:
    differences = []
    for name, each in named.items():
        ours, theirs = _plain(each.value), daemon.get(name)
        if not _binds(name, each, daemon, is_reconnecting=is_reconnecting):
            continue
        if not _is_same(ours, theirs) and (name, ours, theirs) != ("idle_timeout_s", None, AUTOSTART_IDLE_S):
            differences.append(f"{name} {_shown(ours)} ({each.source}), but the running daemon uses {_shown(theirs)}")
    if differences:
        cure = _PRIVATE_CURE if daemon["group"] is None else _SHARED_CURE
        raise SettingsError(f"this client asks for {'; and for '.join(differences)}: unset that, {cure}")


def other_state_dir(settings: Settings, daemon: Mapping[str, Any]) -> str | None:
    """Why this client must keep away from published names, if nobody has named a state_dir and the defaults differ."""
    ours, theirs = _plain(settings.state_dir), daemon["state_dir"]
    if daemon["group"] is not None or not daemon["has_default_state_dir"] or _is_same(ours, theirs):
        return None
    return (
        f"by its HOME or XDG_STATE_HOME, this client's state_dir is {_shown(ours)}, but the running daemon uses "
        f"{_shown(theirs)}: set VKFUSE_STATE_DIR to that to share its names, {_PRIVATE_CURE}"
    )

"""Whether a running daemon has the settings that a client names."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vkfuse_settings.settings import AUTOSTART_IDLE_S, Named, Settings, SettingsError

# The daemon itself compares the first two, the third is where the client has found it, and the rest are a client's.
_NOT_COMPARED = ("provider", "device", "runtime_dir", "autostart", "fusion")
_PRIVATE_CURE = "end the daemon with `vkfuse stop`, or name another runtime_dir"
_SHARED_CURE = "have the shared daemon's settings changed, or set group to none for a daemon of your own"


def _plain(value: object) -> Any:
    if isinstance(value, Path):
        return os.fsencode(value)
    return sorted(set(value)) if isinstance(value, tuple) else value


def as_data(settings: Settings) -> dict[str, Any]:
    """What a daemon tells each new client."""
    data = {name: _plain(value) for name, value in dataclasses.asdict(settings).items() if name not in _NOT_COMPARED}
    return data | {"has_default_state_dir": settings.state_dir == Settings().state_dir}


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


def check_named(named: Mapping[str, Named], daemon: Mapping[str, Any]) -> None:
    is_shared, differences = daemon["group"] is not None, []
    for name, each in named.items():
        ours, theirs = _plain(each.value), daemon.get(name)
        # A shared daemon has read the machine's file too, and no user can help what its unit overrides.
        if name in _NOT_COMPARED or (is_shared and each.is_machine_wide):
            continue
        if not _is_same(ours, theirs) and (name, ours, theirs) != ("idle_timeout_s", None, AUTOSTART_IDLE_S):
            differences.append(f"{name} {_shown(ours)} ({each.source}), but the running daemon uses {_shown(theirs)}")
    if differences:
        cure = _SHARED_CURE if is_shared else _PRIVATE_CURE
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

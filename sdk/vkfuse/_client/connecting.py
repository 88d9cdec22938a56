"""From the settings to a connection with a daemon that has them."""

import math
import socket
import time
import warnings
from collections.abc import Mapping

from vkfuse._client.connection import Connection
from vkfuse._client.descriptors import require_descriptors
from vkfuse._client.greeting import POLL_S, ask_daemon
from vkfuse._client.replies import level_of_user
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_plan.wire.greetings import PROTOCOL_VERSION, other_version, protocol_of
from vkfuse_settings import Settings, agreement
from vkfuse_settings.runtime import dial
from vkfuse_settings.settings import Named

OUTDATED = "vkfuse has been upgraded or changed since the daemon started, and the daemon still runs the old code"
RESTART_TIMEOUT_S = 10
_RETRY_S = 0.02
# A connection keeps eleven, and needs a few more while it starts a daemon or opens its socket.
_DESCRIPTORS = 16


def _link(settings: Settings, named: Mapping[str, Named], restart_by: float | None) -> tuple[socket.socket, float]:
    """A link, and when its greeting must have been answered."""
    while (link := dial(settings)) is None:
        if settings.autostart:
            from vkfuse._client import autostart  # slow to import, and most clients find a daemon running

            return autostart.start_daemon(settings, named), math.inf
        if restart_by is None or time.monotonic() >= restart_by:
            cure = "start one with `vkfuse serve`" if settings.group is None else "start its service"
            raise DaemonLost(f"no daemon runs in {settings.runtime_dir} and autostart is off: {cure}")
        time.sleep(POLL_S)
    return link, restart_by or math.inf


def _connect(settings: Settings, named: Mapping[str, Named], restart_by: float | None) -> Connection:
    may_replace = settings.autostart
    while True:
        link, greet_by = _link(settings, named, restart_by)
        try:
            return Connection(link, settings, greet_by)
        except DaemonLost:
            raise
        except Error:
            if not may_replace:
                # A daemon of another version may not even understand the Hello, but it answers a Status.
                if (stats := ask_daemon(settings)) is not None and protocol_of(stats) != PROTOCOL_VERSION:
                    raise Error(other_version(protocol_of(stats), PROTOCOL_VERSION)) from None
                raise
        from vkfuse._client import autostart

        autostart.end_idle_daemon_of_another_version(settings)
        may_replace = False


def _check(connection: Connection, settings: Settings, named: Mapping[str, Named], *, is_reconnecting: bool) -> None:
    agreement.check_named(named, daemon := connection.daemon["settings"], is_reconnecting=is_reconnecting)
    connection.names_refusal = agreement.other_state_dir(settings, daemon)
    if connection.daemon["outdated"]:
        cure = "`vkfuse stop` ends it, with the arrays that are only in its memory"
        warnings.warn(f"{OUTDATED}: {cure}", RuntimeWarning, stacklevel=level_of_user())


def reach_daemon(
    settings: Settings,
    named: Mapping[str, Named] | None = None,
    restart_by: float | None = None,
    *,
    is_reconnecting: bool = False,
) -> Connection:
    """Without `named`, a daemon with any settings will do. `restart_by` is for a daemon that was lost."""
    require_descriptors(_DESCRIPTORS)
    retry_by = restart_by
    while True:
        try:
            connection = _connect(settings, named or {}, restart_by)
            break
        except DaemonLost:  # the daemon that we reached may just have been leaving
            if retry_by is None and settings.autostart:
                retry_by = time.monotonic() + RESTART_TIMEOUT_S
            if retry_by is None or time.monotonic() >= retry_by:
                raise
            time.sleep(_RETRY_S)
    try:
        if named is not None:
            _check(connection, settings, named, is_reconnecting=is_reconnecting)
    except BaseException:
        connection.close()
        raise
    return connection

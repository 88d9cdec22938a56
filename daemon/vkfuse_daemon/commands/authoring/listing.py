"""`vkfuse providers`."""

import contextlib
import logging
import multiprocessing
import os
import textwrap
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from vkfuse_daemon.plugins.discovery import Installed, Plugin, find_plugins
from vkfuse_daemon.plugins.opening import open_provider
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.errors import Error
from vkfuse_plan.plan import Slot
from vkfuse_providers.spec import API_VERSION, Declined, ProviderInfo, Unavailable
from vkfuse_providers.spec.provider import check_slot
from vkfuse_settings import Settings
from vkfuse_settings.processes import describe_ending

_START_TIMEOUT_S = 60
_LABEL_WIDTH = 14

_Rows = list[tuple[str, str]]


def _examine(info: ProviderInfo, settings: Settings, answers: Connection) -> None:
    os.dup2(2, 1)  # drivers print too
    logging.disable()
    try:
        provider = open_provider(info, settings)
    except (Unavailable, Error) as error:
        answers.send([("cannot start", str(error))])
        return
    dtypes: list[str] = []
    try:
        for dtype in ROWS:
            with contextlib.suppress(Declined):
                check_slot(provider, Slot(dtype, 1))
                dtypes.append(dtype)
    except Exception as error:  # noqa: BLE001 - it is the finding
        dtypes = [f"check_array raised {error!r}, and may raise only Declined"]
    entry_points = ", ".join(provider.entry_points()) or "none"
    answers.send([("device", provider.device), ("entry points", entry_points), ("dtypes", ", ".join(dtypes) or "none")])


def _examine_all(installed: Installed, settings: Settings) -> dict[str, _Rows]:
    """Each in a process of its own, since a driver can crash or hang as it loads."""
    context, started, found = multiprocessing.get_context("fork"), [], {}
    for name, info in installed.providers.items():
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_examine, args=(info, settings, theirs))
        with theirs:
            process.start()
        started.append((name, process, ours))
    deadline = time.monotonic() + _START_TIMEOUT_S
    for name, process, answers in started:
        try:
            is_on_time = answers.poll(max(0, deadline - time.monotonic()))
            found[name] = answers.recv() if is_on_time else [("cannot start", f"no answer in {_START_TIMEOUT_S} s")]
        except EOFError:
            process.join()
            found[name] = [("cannot start", f"it {describe_ending(process.exitcode or 0)}")]
        process.kill()
        process.join()
    return found


def _rows(plugin: Plugin, installed: Installed, examined: dict[str, _Rows]) -> Iterator[tuple[str, str]]:
    if plugin.fault is not None:
        yield "SKIPPED", plugin.fault
    if (info := plugin.provider) is not None:
        yield "provider", f"{info.name}, priority {info.priority}{': only when it is named' * (info.priority < 0)}"
        yield from examined[info.name]
    for each in plugin.replacements:
        names = [name if name in installed.providers else f"{name} (not installed)" for name in each.providers]
        yield "replaces", f"{each.entry_point} on {', '.join(names)}"
    if plugin.operations:
        yield "operations", ", ".join(each.name for each in plugin.operations)


def show(settings: Settings) -> None:
    installed = find_plugins()
    examined = _examine_all(installed, settings)
    for plugin in installed.plugins:
        print(f"{plugin.name} ({plugin.package} {plugin.version})")
        for label, text in _rows(plugin, installed, examined):
            first, rest = f"  {label:<{_LABEL_WIDTH}}", " " * (2 + _LABEL_WIDTH)
            is_list = label in ("entry points", "dtypes")
            print(textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest) if is_list else first + text)
    print(
        f"\nThis vkfuse has VKFUSE_API_VERSION {API_VERSION}. A running daemon keeps the plugins that it started with."
    )

"""The checks of this user's own setup: folders, plugins and the daemon that is running."""

import dataclasses
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vkfuse._client.connecting import OUTDATED, reach_daemon
from vkfuse._client.greeting import greet
from vkfuse_daemon.commands.doctor.findings import Finding
from vkfuse_daemon.plugins.discovery import find_plugins
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_plan.wire import greetings
from vkfuse_settings import RuntimeDir, Settings, SettingsError, agreement
from vkfuse_settings.runtime import credentials, dial
from vkfuse_settings.settings import Named


def _unusable(name: str, text: str) -> Finding:
    cure = f'export VKFUSE_{name.upper()}="$HOME/.vkfuse/{name.removesuffix("_dir")}"  # or any folder of your own'
    return Finding("FAULT", name, text, cure)


def check_folder(name: str, path: Path) -> Finding:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return _unusable(name, f"{path} cannot be written: {error.strerror}")
    return Finding("ok", name, str(path))


def check_runtime_dir(settings: Settings) -> Finding:
    path = settings.runtime_dir
    try:
        RuntimeDir(path, settings.group).close()
    except DaemonLost as error:
        return Finding("FAULT", "runtime_dir", str(error), "sudo systemctl enable --now vkfuse.socket")
    except SettingsError as error:
        return _unusable("runtime_dir", str(error))
    return check_folder("runtime_dir", path) if settings.group is None else Finding("ok", "runtime_dir", str(path))


def check_choice(settings: Settings, providers: Sequence[str]) -> Finding:
    if settings.provider not in ("auto", *providers):
        text = f"unknown provider {settings.provider!r}: choose from auto, {', '.join(providers)}"
        return Finding("FAULT", "settings", text, "export VKFUSE_PROVIDER=auto")
    return Finding("ok", "settings", f"provider {settings.provider}, device {settings.device}")


def check_plugins() -> Iterator[Finding]:
    for plugin in find_plugins().skipped:
        cure = f"pip install --force-reinstall {shlex.quote(plugin.package)}  # or uninstall it"
        yield Finding("FAULT", plugin.name, f"the plugin is skipped: {plugin.fault}", cure)


def _check_limits(limits: Mapping[str, str], stop: str) -> Iterator[Finding]:
    if limits:
        text = "the daemon is bound by " + ", ".join(f"{name}: {value}" for name, value in limits.items())
        yield Finding("advice", "limits", text, f"{stop}; then run `vkfuse serve` where these do not apply")


def _refusal(settings: Settings, named: Mapping[str, Named]) -> str | None:
    """What a client with these settings would be told."""
    try:
        connection = reach_daemon(dataclasses.replace(settings, autostart=False))
        connection.close()
        agreement.check_named(named, connection.daemon["settings"])
    except Error as error:
        return str(error)
    return agreement.other_state_dir(settings, connection.daemon["settings"])


def check_daemon(settings: Settings, named: Mapping[str, Named], automatic: str | None) -> Iterator[Finding]:
    """`automatic` is the provider that `auto` would pick now."""
    try:
        link = dial(settings)
    except SettingsError as error:
        yield Finding("FAULT", "daemon", str(error), f'sudo usermod -aG {settings.group} "$USER"')
        return
    if link is None:
        if settings.autostart:
            yield Finding("ok", "daemon", "none is running: the first client will start one")
        else:
            yield Finding("advice", "daemon", "none is running, and autostart is off", "vkfuse serve")
        return
    with link:
        _, pid = credentials(link)
        try:
            stats = greet(link, greetings.Status()).stats
        except Error as error:
            cure = f"kill -KILL {pid}  # or restart its service" if pid > 1 else "sudo systemctl restart vkfuse"
            yield Finding("FAULT", "daemon", f"pid {pid}: {error}", cure)
            return
    assert stats is not None
    text = "pid {pid} runs {provider} on {device}; clients: {clients}, arrays: {arrays}".format_map(stats)
    stop = f"vkfuse stop --runtime-dir {shlex.quote(str(settings.runtime_dir))}  # its arrays go with it"
    if settings.provider not in ("auto", stats["provider"]):
        yield Finding("FAULT", "daemon", f"{text}\nit refuses clients that ask for {settings.provider}", stop)
    elif (refusal := _refusal(settings, named)) is not None:
        yield Finding("FAULT", "daemon", f"{text}\n{refusal}", stop)
    elif stats["outdated"]:
        yield Finding("advice", "daemon", f"{text}\n{OUTDATED}", stop)
    elif settings.provider == "auto" and automatic not in (None, "cpu") and stats["provider"] == "cpu":
        yield Finding("advice", "daemon", f"{text}\na new one would run {automatic}", stop)
    else:
        yield Finding("ok", "daemon", text)
    yield from _check_limits(stats.get("limits", {}), stop)

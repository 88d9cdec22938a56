"""Starting a daemon that owes nothing to this process, and ending one that is in its way."""

import contextlib
import glob
import os
import re
import select
import site
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import filelock

from vkfuse._client.greeting import POLL_S, ask_daemon
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_plan.wire.greetings import PROTOCOL_VERSION, protocol_of
from vkfuse_settings import RuntimeDir, Settings
from vkfuse_settings.environment import AUTOSTARTED, THREAD_VARIABLES, lasting
from vkfuse_settings.settings import AUTOSTART_IDLE_S, Named

_START_TIMEOUT_S = 120
_PATHS = ("runtime_dir", "state_dir", "cache_dir", "dump_shaders", "glslang")
# These speak of the client's own service, allocator and debugging. Of Python's, those stay that say where files are.
_CLIENTS_OWN = re.compile(
    r"NOTIFY_SOCKET|LISTEN_(PID|FD)\w*|WATCHDOG_(USEC|PID)|JOURNAL_STREAM|MALLOC_\w+|COVERAGE_PROCESS_\w+|COV_CORE_\w+"
    r"|PYTHON(?!PATH|HOME|PLATLIBDIR|USERBASE|NOUSERSITE|PYCACHEPREFIX|DONTWRITEBYTECODE|UTF8|TZPATH)\w+"
)
# The shell exits at once, so the daemon is nobody's child. It would give a background job no standard input.
_DETACH = 'exec 3<&0; "$@" <&3 3<&- &'


def python() -> str:
    """This Python, as a program. In uWSGI, mod_wsgi and other hosts, `sys.executable` is the host or another Python."""
    name = f"bin/python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    programs = [os.path.join(prefix, name) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    if re.fullmatch(r"python[\d.]*t?", os.path.basename(sys.executable or "")):
        programs.insert(0 if sys.executable.startswith(os.path.join(sys.exec_prefix, "")) else 2, sys.executable)
    for program in programs:
        if os.access(program, os.X_OK):
            return program
    raise Error(f"the daemon could not start: there is no Python at {programs[0]}: start one with `vkfuse serve`")


def _module_path() -> list[str]:
    """Where this process finds packages, if a new Python would not. The folder of a script is left out."""
    libraries = [
        os.path.abspath(entry)
        for entry in map(str, sys.path)
        if any(glob.glob(pattern, root_dir=entry) for pattern in ("*.dist-info", "vkfuse_*/__init__.py"))
    ]
    is_usual = python() == sys.executable and {*libraries} <= {*site.getsitepackages(), site.getusersitepackages()}
    # The standard library goes first, as it does before site-packages.
    return [] if is_usual else [os.path.dirname(os.__file__), *libraries]


def _environment(settings: Settings, named: Mapping[str, Named]) -> dict[str, str]:
    variables = {
        name: value
        for name, value in lasting(os.environ).items()
        if not (_CLIENTS_OWN.fullmatch(name) or THREAD_VARIABLES.fullmatch(name))
    }
    for name, further in (
        ("PYTHONPATH", _module_path()),
        ("PATH", [os.path.dirname(python()), "/usr/local/bin", "/usr/bin", "/bin"]),
    ):
        variables[name] = ":".join(dict.fromkeys(filter(None, [*variables.get(name, "").split(":"), *further])))
    # The settings as this process has read them: from elsewhere, or a moment later, its files may not be the same.
    texts = {name: each.text for name, each in named.items()} | {
        "config": os.devnull,
        "idle_timeout_s": repr(settings.idle_timeout_s or AUTOSTART_IDLE_S),
        **{name: str(getattr(settings, name) or "") for name in _PATHS},
    }
    return variables | {f"VKFUSE_{name.upper()}": text for name, text in texts.items()} | {AUTOSTARTED: "1"}


@contextlib.contextmanager
def _turn_to_start(settings: Settings) -> Iterator[RuntimeDir]:
    with contextlib.closing(RuntimeDir(settings.runtime_dir)) as runtime, filelock.FileLock(runtime.start_lock):
        yield runtime


def start_daemon(settings: Settings, named: Mapping[str, Named]) -> socket.socket:
    with _turn_to_start(settings) as runtime:
        if (link := runtime.dial()) is not None:
            return link
        if runtime.log.exists():  # it may tell why the last daemon gave up
            runtime.log.replace(runtime.previous_log)
        with (
            runtime.log.open("a+", errors="replace") as log,
            subprocess.Popen(
                ["/bin/sh", "-c", _DETACH, "sh", python(), "-P", "-m", "vkfuse_daemon", "serve"],
                stdin=subprocess.PIPE,  # which closes if it dies
                stdout=log,
                stderr=log,
                cwd="/",
                env=_environment(settings, named),
                start_new_session=True,
            ) as shell,
        ):
            assert shell.stdin is not None
            ending = select.poll()
            ending.register(shell.stdin, select.POLLERR)
            deadline = time.monotonic() + _START_TIMEOUT_S
            while time.monotonic() < deadline:
                died = ending.poll(1000 * POLL_S)
                if (link := runtime.dial()) is not None:
                    return link
                if died:
                    log.seek(0)
                    raise Error(f"the daemon could not start: {log.read()[-2000:].strip()}")
        raise DaemonLost(f"the daemon did not start within {_START_TIMEOUT_S} s: see {runtime.log}")


def _has_started_itself(stats: Mapping[str, Any], runtime: RuntimeDir) -> bool:
    if "autostarted" in stats:
        return bool(stats["autostarted"])
    with contextlib.suppress(OSError):  # protocol 1 does not say, but no other daemon logs there
        return runtime.log.samefile(f"/proc/{stats['supervisor_pid']}/fd/2")
    return False


def end_idle_daemon_of_another_version(settings: Settings) -> None:
    with _turn_to_start(settings) as runtime:
        stats = ask_daemon(settings)
        if stats is None or protocol_of(stats) == PROTOCOL_VERSION or not _has_started_itself(stats, runtime):
            return
        if not any(stats.get(name) for name in ("clients", "arrays", "published", "tickets")):
            ask_daemon(settings, to_stop=True)

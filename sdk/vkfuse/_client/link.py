"""Finding or starting the daemon, and the greeting on its Unix socket."""

import math
import os
import select
import socket
import sys
import time
from collections.abc import Sequence

from vkfuse_plan import greetings, messages
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_settings import RuntimeDir, Settings

_GREETING_TIMEOUT_S = 60
_START_TIMEOUT_S = 120
_LEAST_GREETING_S = 0.2
RESTART_TIMEOUT_S = 10
_AUTOSTART_IDLE_S = 300
_POLL_S = 0.01
# These speak of the client's own service.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FD", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM")


def greet(
    link: socket.socket, greeting: greetings.Greeting, fds: Sequence[int] = (), by: float = math.inf
) -> greetings.Welcome:
    try:
        link.settimeout(max(min(_GREETING_TIMEOUT_S, by - time.monotonic()), _LEAST_GREETING_S))
        socket.send_fds(link, [messages.encode(greeting)], fds)
        answer = link.recv(greetings.MAX_GREETING_NBYTES)
    except OSError as error:
        raise DaemonLost(f"the daemon did not answer: {error}") from None
    if not answer:
        raise DaemonLost("the daemon closed the connection")
    welcome = greetings.decode_welcome(answer)
    if welcome.failure is not None:
        raise welcome.failure.exception()
    return welcome


def _daemon_environment(settings: Settings) -> dict[str, str]:
    """This process's environment, with whatever is relative to its working directory made absolute."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_SYSTEMD_VARIABLES)}
    for name in ("runtime_dir", "state_dir", "cache_dir", "dump_shaders"):
        environment[f"VKFUSE_{name.upper()}"] = str(getattr(settings, name) or "")
    environment["VKFUSE_PROVIDER"] = settings.provider
    environment["VKFUSE_IDLE_TIMEOUT_S"] = f"{settings.idle_timeout_s or _AUTOSTART_IDLE_S:f}"
    if config := environment.get("VKFUSE_CONFIG"):
        environment["VKFUSE_CONFIG"] = os.path.abspath(os.path.expanduser(config))
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return environment


def _start_daemon(runtime: RuntimeDir, settings: Settings) -> socket.socket:
    import subprocess  # most clients find a daemon running, and these two are slow to import

    import filelock

    with filelock.FileLock(runtime.start_lock):
        if (link := runtime.dial()) is not None:
            return link
        if runtime.log.exists():  # it may tell why the last daemon gave up
            runtime.log.replace(runtime.previous_log)
        # The shell exits at once, so the daemon is nobody's child. Its standard output closes if it dies.
        command = ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-m", "vkfuse_daemon", "serve"]
        with (
            runtime.log.open("wb") as log,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env=_daemon_environment(settings),
                start_new_session=True,
            ) as shell,
        ):
            assert shell.stdout is not None
            output = select.poll()
            output.register(shell.stdout, select.POLLHUP)
            deadline = time.monotonic() + _START_TIMEOUT_S
            while time.monotonic() < deadline:
                died = output.poll(1000 * _POLL_S)
                if (link := runtime.dial()) is not None:
                    return link
                if died:
                    raise Error(
                        f"the daemon could not start: {runtime.log.read_text(errors='replace')[-2000:].strip()}"
                    )
        raise DaemonLost(f"the daemon did not start within {_START_TIMEOUT_S} s: see {runtime.log}")


def reach_daemon(runtime: RuntimeDir, settings: Settings, restart_by: float | None) -> tuple[socket.socket, float]:
    """A link, and when its greeting must have been answered. `restart_by` is for a daemon that was lost."""
    while (link := runtime.dial()) is None:
        if settings.autostart:
            return _start_daemon(runtime, settings), math.inf
        if restart_by is None or time.monotonic() >= restart_by:
            cure = "start one with `vkfuse serve`" if settings.group is None else "start its service"
            raise DaemonLost(f"no daemon runs in {runtime.path} and autostart is off: {cure}")
        time.sleep(_POLL_S)
    return link, restart_by or math.inf

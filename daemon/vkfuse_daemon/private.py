"""A daemon of this process's own, for trying one provider without disturbing a daemon that is running."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from vkfuse._client.session import session
from vkfuse_daemon.supervisor.restarts import FAILED_START, RESTARTING
from vkfuse_providers.spec import Unavailable
from vkfuse_settings import RuntimeDir
from vkfuse_settings.processes import describe_ending

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 30
# Ends the daemon if its owner is killed.
_IDLE_TIMEOUT_S = 600
_POLL_S = 0.01
_SOFTWARE_DEVICES = ("llvmpipe", "lavapipe", "swiftshader")


class Crashed(Unavailable):
    """The daemon did not refuse to start: it died or hung."""


def describe_device(device: str) -> str:
    if any(name in device.lower() for name in _SOFTWARE_DEVICES):
        return f"{device}, a software device: it shows the answers, not a GPU's speed"
    return device


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _wait_until_serving(daemon: subprocess.Popen[bytes], runtime: RuntimeDir, log: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while (link := runtime.dial()) is None:
        if daemon.poll() is not None:
            said = log.read_text(errors="replace").strip()
            # Drivers and the log may have had their say before the command's own last words.
            if daemon.returncode == 1 and (refusal := re.search(r"^vkfuse: (.*)", said, re.MULTILINE | re.DOTALL)):
                if refusal[1].startswith(FAILED_START):
                    raise Crashed(": ".join([refusal[1], *said[: refusal.start()].strip().splitlines()[-1:]]))
                raise Unavailable(refusal[1])
            raise Crashed(": ".join([f"the daemon {describe_ending(daemon.returncode)}", *said.splitlines()[-1:]]))
        if time.monotonic() > deadline:
            raise Crashed(f"the daemon did not start within {_START_TIMEOUT_S} s")
        time.sleep(_POLL_S)
    link.close()


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    daemon.terminate()
    try:
        daemon.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()


@contextlib.contextmanager
def private_daemon(provider: str, variables: Mapping[str, str] = {}) -> Iterator[subprocess.Popen[bytes]]:
    """Inside the block, this process and its new children use a new daemon that runs `provider`.

    Arrays do not cross the block's edges. Raises Unavailable, in the daemon's words, if it cannot start.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="vkfuse-"))
        runtime = stack.enter_context(contextlib.closing(RuntimeDir(Path(folder, "run"))))
        settings = {
            "VKFUSE_PROVIDER": provider,
            "VKFUSE_RUNTIME_DIR": str(runtime.path),
            "VKFUSE_STATE_DIR": folder,
            "VKFUSE_AUTOSTART": "false",
            "VKFUSE_GROUP": "none",
            "VKFUSE_METRICS_PORT": "none",
            "VKFUSE_IDLE_TIMEOUT_S": str(_IDLE_TIMEOUT_S),
        }
        stack.enter_context(with_variables({**settings, **variables}))
        with (log := Path(folder, "output.log")).open("wb") as output:
            command = [sys.executable, "-P", "-m", "vkfuse_daemon", "serve"]
            daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        stack.callback(_stop, daemon)
        _wait_until_serving(daemon, runtime, log)
        session.close()
        stack.callback(session.close)
        try:
            yield daemon
        finally:
            said = log.read_text(errors="replace")  # it is about to be deleted
            if daemon.poll() or RESTARTING in said:
                print(f"the {provider} daemon failed:\n{said}", file=sys.stderr)

"""examples/plain_client.py, as a process of its own."""

import os
import subprocess
import sys

import pytest
from support.daemons import PATIENCE_S, ROOT, run_python

EXAMPLE = ROOT / "examples" / "plain_client.py"
LOADED = f"import os, signal, sys; sys.path.insert(0, {str(EXAMPLE.parent)!r}); import plain_client as plain\n"


def plain_client(*arguments, options=(), **variables):
    environment = {name: value for name, value in os.environ.items() if name != "VKFUSE_RUNTIME_DIR"} | variables
    command = [sys.executable, *options, EXAMPLE, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)


def sums(length):
    return "".join(f"sum(x * {scale} + 1) = {sum(x * scale + 1 for x in range(length)):g}\n" for scale in (2, -0.5))


def test_one_plan_runs_with_two_scalars_without_vkfuse_or_numpy(provider):
    done = plain_client(os.environ["VKFUSE_RUNTIME_DIR"], "--length", "37", options=["-X", "importtime"])
    assert (done.returncode, done.stdout) == (0, sums(37)), done.stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert {"zmq", "msgpack"} <= imported
    assert not [name for name in imported if name.startswith(("vkfuse", "numpy", "msgspec"))]


def test_it_finds_the_default_daemon(start_daemon, tmp_path):
    daemon = start_daemon(runtime_dir=tmp_path / "vkfuse")
    assert plain_client(XDG_RUNTIME_DIR=str(tmp_path)).stdout == sums(100)
    assert plain_client(VKFUSE_RUNTIME_DIR=str(daemon.runtime_dir)).stdout == sums(100)
    assert (daemon.status()["plans_received"], daemon.status()["plans_run"]) == (2, 4)


def test_its_arrays_are_released_while_it_is_still_connected(start_daemon):
    script = """
with plain.connect(sys.argv[1]) as client:
    plain.print_sums(client, [1, 2], [3])
    print(client.ask(["stats"])["arrays"])
"""
    assert run_python(LOADED + script, os.environ, start_daemon().runtime_dir) == "sum(x * 3 + 1) = 11\n0"


@pytest.mark.parametrize(
    ("before", "command", "said"),
    [
        ("plain.PROTOCOL_VERSION -= 1", ["sync"], "Error: the daemon is a newer version"),
        ("", ["read", 7, 0, 4], "ProtocolError: "),
    ],
)
def test_a_failure_is_raised(start_daemon, before, command, said):
    script = f"""
{before}
try:
    with plain.connect(sys.argv[1]) as client:
        client.ask({command})
except plain.DaemonError as error:
    print(error)
"""
    assert run_python(LOADED + script, os.environ, start_daemon().runtime_dir).startswith(said)


def test_it_does_not_wait_for_a_daemon_that_has_gone(start_daemon):
    script = """
with plain.connect(sys.argv[1]) as client:
    os.kill(int(sys.argv[2]), signal.SIGTERM)
    try:
        while True:
            client.ask(["sync"])
    except plain.DaemonError as error:
        print(error)
"""
    daemon = start_daemon()
    assert run_python(LOADED + script, os.environ, daemon.runtime_dir, daemon.process.pid) == "the daemon has gone"
    assert daemon.process.wait(PATIENCE_S) == 0


def test_it_says_when_no_daemon_runs(tmp_path):
    done = plain_client(tmp_path)
    assert (done.returncode, done.stderr) == (1, f"no daemon runs in {tmp_path}: start one with `vkfuse serve`\n")

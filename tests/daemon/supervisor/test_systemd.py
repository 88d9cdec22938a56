"""The units, as systemd reads them, and the daemon under systemd's own tool for socket activation."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.daemons import COMMAND, PATIENCE_S, ROOT, status_in, vkfuse, wait_until

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_daemon.commands import service
from vkfuse_plan.errors import Error

AWKWARD = "my 100%h $HOME ${X} é;"
NAMES = ["vkfuse.service", "vkfuse.socket", "vkfuse@.service", "vkfuse@.socket"]


def verify(folder, scope, scratch, **variables):
    """What systemd says of the units in `folder`. It looks for the rest of the user's in `scratch` only."""
    units = [str(folder / name.replace("@", "@1")) for name in NAMES]
    environment = {"PATH": os.environ["PATH"], "HOME": str(scratch), "XDG_RUNTIME_DIR": str(scratch), **variables}
    command = ["systemd-analyze", f"--{scope}", "--man=no", "verify", *units]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("scope", ["user", "system"])
def test_the_units_pass_as_they_are_and_as_installed(scope, tmp_path):
    assert "vkfuse" not in verify(ROOT / "systemd" / scope, scope, tmp_path)
    where = ["--system", "--group", "gpu-users", "--directory", tmp_path / "systemd/user"] if scope == "system" else []
    done = vkfuse("service", "install", *where, XDG_CONFIG_HOME=str(tmp_path), VKFUSE_RUNTIME_DIR="")
    assert "enable --now vkfuse.socket" in done.stdout, done.stderr
    folder = tmp_path / "systemd" / "user"
    assert sorted(os.listdir(folder)) == NAMES
    assert "vkfuse" not in verify(folder, scope, tmp_path)
    read = verify(folder, scope, tmp_path, SYSTEMD_LOG_LEVEL="debug")
    base = "/run" if scope == "system" else tmp_path
    for name in ("vkfuse", "vkfuse-1"):
        assert f"ListenSequentialPacket: {base}/{name}/link.sock" in read
        assert f"{sys.executable} -P -m vkfuse_daemon serve --runtime-dir {base}/{name} " in read
    assert ("DevicePolicy: auto" in read, "DeviceAllow" in read, "PrivateDevices: yes" in read) == (True, False, False)
    assert len(re.findall("(?:Group:|--group) gpu-users", read)) == (6 if scope == "system" else 0)


def test_paths_stay_text(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("s") / AWKWARD
    home.mkdir()
    (home / "python").symlink_to(sys.executable)
    (config := home / 'a "b" \\n.toml').touch()
    monkeypatch.setattr(sys, "executable", str(home / "python"))
    monkeypatch.setenv("VK_DRIVER_FILES", str(config))
    runtime_dir = Path("/tmp", AWKWARD)  # only named: a path under the tests' own could be too long for a socket
    service.install({"config": config, "runtime_dir": runtime_dir}, home.parent / "units", None, system=False)
    read = verify(home.parent / "units", "user", home.parent, SYSTEMD_LOG_LEVEL="debug")
    assert f"ListenSequentialPacket: {runtime_dir}/link.sock".replace("é", r"\303\251") in read
    assert f"Environment: VK_DRIVER_FILES={config}\n" in read
    (line,) = [
        line for line in read.splitlines() if "Command Line" in line and "--device" not in line and "vkfuse" in line
    ]
    # systemd shows the words quoted for a shell.
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line.partition(': ')[2]}"], text=True).splitlines()
    assert words == [
        sys.executable,
        "-P",
        *COMMAND[1:],
        "serve",
        "--runtime-dir",
        str(runtime_dir),
        "--config",
        str(config),
    ]
    assert 'ExecStart=":/' in (home.parent / "units" / "vkfuse.service").read_text()


@pytest.mark.parametrize(
    ("runtime_dir", "group", "system", "said"),
    [
        ("/tmp/a\nExecStartPre=b", None, False, "control character"),
        ("/tmp/" + "a" * 100, None, False, "longer than 107 bytes"),
        (None, "a b", True, "expected a name"),
        (None, "users", False, "add --system"),
        ("/tmp/a", None, True, "leave out --runtime-dir"),
    ],
)
def test_what_a_unit_cannot_say_is_refused(tmp_path, runtime_dir, group, system, said):
    with pytest.raises(Error, match=said):
        service.install({"config": None, "runtime_dir": runtime_dir}, tmp_path, group, system=system)
    assert not os.listdir(tmp_path)


@contextlib.contextmanager
def activated(path, *options, **variables):
    """systemd-socket-activate, once it listens on `path`. It becomes `vkfuse serve` at the first connection."""
    environment = os.environ | variables
    passed = [f"--setenv={name}" for name in environment if name.startswith(("VK", "PYTHON", "LD_", "NOTIFY", "WATCH"))]
    command = ["systemd-socket-activate", *options, f"--listen={path}", *passed, *COMMAND, "serve", "--provider=cpu"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Listening" in process.stderr.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VKFUSE_RUNTIME_DIR", str(folder := tmp_path_factory.mktemp("a")))
    return folder


def test_activation_readiness_the_watchdog_and_a_restart(folder):
    def hear(word):
        while word not in (said := manager.recv(1000).decode()):
            pass
        return said

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0vkfuse-test-{os.getpid()}")
        manager.settimeout(PATIENCE_S)
        told = {"NOTIFY_SOCKET": f"@vkfuse-test-{os.getpid()}", "WATCHDOG_USEC": "900000"}
        with activated(folder / "link.sock", "--seqpacket", **told) as daemon:
            # Only ten messages can wait, so during a slow start the watchdog's would crowd out the next.
            with ThreadPoolExecutor(1) as pool:
                first_call = pool.submit(lambda: vf.ones(3).sum().item())
                assert hear("READY=1").startswith("READY=1\nSTATUS=serving cpu on")
            assert first_call.result() == 3
            hear("WATCHDOG=1")
            os.kill(vf.stats()["pid"], signal.SIGKILL)
            assert "crashed with signal 9" in hear("STATUS=restarting")
            hear("READY=1")
            assert vf.ones(4).sum().item() == 4
            assert wait_until(lambda: status_in(folder), "it answers")["supervisor_pid"] == daemon.pid
            daemon.terminate()
            hear("STOPPING=1")
            assert daemon.wait(PATIENCE_S) == 0
    assert [path.name for path in folder.glob("*.sock")] == ["link.sock"]  # which is systemd's


@pytest.mark.parametrize(
    ("name", "kind", "said"),
    [
        ("link.sock", socket.SOCK_STREAM, "ListenSequentialPacket="),
        ("other", socket.SOCK_SEQPACKET, "not link.sock in"),
    ],
)
def test_a_wrong_socket_is_named(folder, name, kind, said):
    options = ["--seqpacket"] if kind == socket.SOCK_SEQPACKET else []
    with activated(folder / name, *options) as daemon, socket.socket(socket.AF_UNIX, kind) as client:
        client.connect(str(folder / name))
        assert said in daemon.stderr.read()
        assert daemon.wait(PATIENCE_S) == 1


def test_the_activated_socket_outlasts_a_deleted_lock_and_the_daemon(folder):
    with activated(link := folder / "link.sock", "--seqpacket") as daemon:
        os.link(link, folder / "same")
        assert vf.ones(3).sum().item() == 3
        (folder / "daemon.lock").unlink()
        while "have been put back" not in daemon.stderr.readline():
            assert daemon.poll() is None
        daemon.terminate()
        assert daemon.wait(PATIENCE_S) == 0
    assert link.samefile(folder / "same")


def test_a_daemon_stays_while_anything_is_published(folder, monkeypatch):
    """Its first client is waiting when it starts, and so cannot miss the idle timeout."""
    monkeypatch.setenv("VKFUSE_STATE_DIR", str(folder / "state"))
    with activated(folder / "link.sock", "--seqpacket", VKFUSE_IDLE_TIMEOUT_S="0.5") as daemon:
        vf.publish("m", vf.ones(3))
        session.close()
        time.sleep(1)
        vf.unpublish("m")
        session.close()
        assert daemon.wait(PATIENCE_S) == 0

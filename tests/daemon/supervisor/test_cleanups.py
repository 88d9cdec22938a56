"""Whatever is deleted from the runtime directory, the daemon stays within reach and no other takes its place."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from support.daemons import PATIENCE_S, ROOT, autostarting, run_python, status_in, supervisor_frozen, vkfuse, wait_until

import vkfuse as vf
from vkfuse_settings.runtime import spare_address

_PUBLISH = "import vkfuse as vf; vf.publish('w', vf.arange(4)); print(vf.stats()['pid'])"
_LOOKUP = "import vkfuse as vf; print(vf.stats()['pid'], vf.lookup('w').tolist())"


def delete(folder, pattern):
    with supervisor_frozen(folder / "user" / "run"):
        for path in folder.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_clients_and_commands_find_the_daemon_at_once(tmp_path):
    with autostarting(tmp_path / "user") as environment:
        pid = run_python(_PUBLISH, environment)
        for pattern in ("user/run/*.sock", "user/run/requests.sock", "user/run/*.lock", "user/run", "user"):
            delete(tmp_path, pattern)
            assert run_python(_LOOKUP, environment) == f"{pid} [0, 1, 2, 3]", pattern
        delete(tmp_path, "user")
        assert "already running" in vkfuse("serve", **environment).stderr
        delete(tmp_path, "user")
        assert vkfuse("stop", **environment).stdout == f"stopped daemon {pid}\n"
    assert "stopping" in (tmp_path / "user/run/daemon.log").read_text()
    assert not list(tmp_path.glob("user/run/*.sock"))


def test_the_files_come_back_unasked_and_serve_a_restart(start_daemon):
    daemon = start_daemon()
    x = vf.arange(3)
    vf.eval(x)
    for _ in range(2):
        with supervisor_frozen(daemon.runtime_dir):
            shutil.rmtree(daemon.runtime_dir)
        wait_until(lambda: len(list(daemon.runtime_dir.glob("*.sock"))) == 2, "the sockets are back")
        with socket.socket(socket.AF_UNIX) as wire:
            wire.connect(str(daemon.runtime_dir / "requests.sock"))
        assert (x.tolist(), daemon.status()["pid"]) == ([0, 1, 2], daemon.pid)
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: (status := daemon.status()) and status["restarts"], "it has restarted")
    assert vf.ones(3).sum().item() == 3
    assert "crashed with signal 9" in daemon.read_output()


_FORKS = """
import os, shutil, sys, vkfuse as vf
from support.daemons import supervisor_frozen
def child():
    read, write = os.pipe()
    if not (pid := os.fork()):
        os.read(read, 1)
        print(x.sum().item(), flush=True)
        os._exit(0)
    return lambda: (os.write(write, b"!"), os.waitpid(pid, 0))
x = vf.arange(4)
vf.eval(x)
early = child()
with supervisor_frozen(os.environ["VKFUSE_RUNTIME_DIR"]):
    shutil.rmtree(sys.argv[1])
    open(sys.argv[1], "w").close()
early()
child()()
"""


def test_after_a_logout_the_folder_cannot_be_made_until_the_next_login(tmp_path):
    """A file in the place of the parent folder stands for /run/user, to which only root may write."""
    with autostarting(home := tmp_path / "user") as environment:
        pid = run_python(_PUBLISH, environment)
        assert run_python(_FORKS, environment, home, cwd=ROOT / "tests").split() == ["6", "6"]
        assert run_python(_LOOKUP, environment) == f"{pid} [0, 1, 2, 3]"
        assert vkfuse("status", **environment).returncode == 0
        home.unlink()
        wait_until((home / "run" / "link.sock").exists, "the socket is back")
        assert status_in(home / "run")["pid"] == int(pid)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_another_user_at_the_spare_address_is_not_taken_for_the_daemon(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(spare_address(tmp_path))
        os.seteuid(61003)
        try:
            other.listen()
        finally:
            os.seteuid(0)
        assert "no daemon is running" in vkfuse("status", "--runtime-dir", tmp_path).stderr


_FEW_DESCRIPTORS = """
import os, resource, vkfuse as vf
from vkfuse._client.session import session
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
x = vf.ones(2) * 2
def attempt(free):
    taken = []
    try:
        while True:
            taken.append(os.dup(0))
    except OSError:
        for _ in range(free):
            os.close(taken.pop())
    try:
        print((x * 1).sum().item(), flush=True)
    except vf.Error as error:
        print("descriptors" in str(error) or "open files" in str(error), flush=True)
    for fd in taken:
        os.close(fd)
for free in range(24):
    session.close()
    attempt(free)
vf.eval(x)
for free in range(14):
    if not os.fork():
        attempt(free)
        attempt(20)
        os._exit(0)
    os.wait()
"""


def test_a_connection_with_few_descriptors_left_gets_an_error_and_the_next_works(tmp_path):
    with autostarting(tmp_path) as environment:
        command = [sys.executable, "-c", _FEW_DESCRIPTORS]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    said = done.stdout.split()
    assert (done.stderr, len(said), set(said)) == ("", 24 + 2 * 14, {"True", "4.0"})
    assert (said[0], said[23], said[24], set(said[25::2])) == ("True", "4.0", "True", {"4.0"})

"""The supervisor keeps one serving process alive, and never leaves one behind."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support.daemons import COMMAND, PATIENCE_S, freeze, process_state, run_python, status_in, vkfuse, wait_until
from support.peer import HELLO, Peer

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_plan.limits import HANDSHAKE_S
from vkfuse_settings import RuntimeDir


def spelling(fault):
    return vf.asarray(np.frombuffer(fault.ljust(16).encode(), np.uint8))


CRASHES = {"segfault": ["crashed with signal 11", "fragile_provider.py"], "lose device": ["ended: the card fell out"]}
HANGS = {fault: ["was killed: it was silent for 2 s"] for fault in ("hold gil", "hang device")}


@pytest.mark.parametrize(("faults", "silence_s"), [(CRASHES, 3600), (HANGS, 2)], ids=["crashes", "hangs"])
def test_after_each_kind_of_fault_the_waiting_call_raises_and_the_next_is_served(start_fragile, faults, silence_s):
    """A crash is noticed without the watchdog."""
    daemon = start_fragile(silence_timeout_s=silence_s)
    pids = [daemon.pid]
    for fault, words in faults.items():
        with session.lock:  # or the background thread might send the fault before the call waits
            old = spelling(fault)
            with pytest.raises(vf.DaemonLost):
                vf.sync()
        assert (vf.ones(2) * 3).tolist() == [3, 3]
        with pytest.raises(vf.ArrayLost):
            old.numpy()
        assert not process_state(pids[-1])
        said = daemon.read_output()
        assert all(each in said for each in words), said
        pids.append(vf.stats()["pid"])
    status = daemon.status()
    assert (status["restarts"], status["supervisor_pid"], len(set(pids))) == (2, daemon.process.pid, 3)


def test_a_provider_that_raises_fails_only_that_request(start_fragile):
    daemon = start_fragile()
    x = vf.asarray(np.float32([[1, 2], [3, 4]]))
    calls = {
        "no upload today": lambda: spelling("raise"),
        "no preparing today": x.sum,
        "AttributeError": lambda: x @ x,
        "no download today": lambda: vf.asarray(np.zeros(13, np.uint8)),
    }
    for words, call in calls.items():
        with pytest.raises(vf.Error, match=words):
            call().numpy()
        assert (x + 1).tolist() == [[2, 3], [4, 5]]
    assert vf.stats()["pid"] == daemon.pid
    assert "no preparing today" in daemon.read_output()


def test_requests_queued_for_a_dead_process_never_reach_the_next(start_daemon):
    daemon = start_daemon()
    with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(HELLO)[0])  # unlike the SDK's, this socket reconnects
        assert peer.ask(["sync"]) == (None, None)
        os.kill(daemon.pid, signal.SIGKILL)
        assert peer.link.recv(1) == b""
        peer.post(["upload", 0, ["uint8", 4], 0, b"abcd"])
        wait_until(daemon.status, "it has restarted")
        assert peer.ask(["sync"])[1][0] == "DaemonLost"
    assert daemon.status()["uploaded_bytes"] == 0
    assert "crashed with signal 9" in daemon.read_output()


def test_a_failed_restart_is_tried_again_but_not_for_ever_nor_on_another_device(start_fragile, start_fault):
    daemon = start_fragile()
    start_fault.write_text("refuse once")
    os.kill(daemon.pid, signal.SIGKILL)
    status = wait_until(lambda: (now := daemon.status()) and now["pid"] != daemon.pid and now, "it has restarted")
    assert status["restarts"] == 2
    assert "its card is unplugged; restarting in 0.1 s" in daemon.read_output()
    start_fault.write_text("move")
    os.kill(status["pid"], signal.SIGKILL)
    assert daemon.process.wait(PATIENCE_S) == 1
    *restarts, last_words = daemon.read_output().splitlines()
    assert [line.rpartition(" in ")[2] for line in restarts] == ["0.25 s", "0.5 s", "1 s", "2 s", "2 s"]
    assert last_words.startswith("vkfuse: giving up after 5 failed starts in a row")
    assert "would now serve fragile on a pocket calculator" in last_words
    assert not list(daemon.runtime_dir.glob("*.sock"))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_during_the_start_leaves_no_process(fragile_variables, start_fault, number, status):
    start_fault.write_text("dawdle")
    with subprocess.Popen([*COMMAND, "serve"], env=os.environ | fragile_variables, stderr=subprocess.PIPE) as daemon:
        pid = wait_until(lambda: (text := start_fault.read_text()).isdecimal() and text, "the provider is opening")
        daemon.send_signal(number)
        assert (daemon.communicate(timeout=PATIENCE_S)[1], daemon.returncode) == (b"", status)
    wait_until(lambda: not process_state(pid), "the serving process has gone")


def test_what_a_killed_supervisor_leaves_is_cleared_by_the_next(start_daemon):
    daemon = start_daemon()
    freeze(daemon.pid)
    daemon.kill()
    assert len(list(daemon.runtime_dir.glob("*.sock"))) == 2
    (daemon.runtime_dir / "requests.sock").unlink()
    (daemon.runtime_dir / "requests.sock").write_text("no socket")
    (daemon.runtime_dir / "daemon.lock").write_bytes(b"\xff" * 100)
    daemon.start()
    assert vf.ones(3).sum().item() == 3


def test_sigterm_finishes_accepted_work(start_fragile):
    daemon = start_fragile()
    with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(HELLO)[0])
        work = b"work 1".ljust(16)
        peer.post(["upload", 0, ["uint8", 16], 0, work], ["read", 0, 0, 16])
        wait_until(lambda: daemon.status()["arrays"], "the work has begun")
        daemon.process.terminate()
        assert peer.receive() == (1, work, None)
    assert daemon.process.wait(PATIENCE_S) == 0


def test_nothing_waits_much_longer_than_ten_seconds(start_fragile):
    """Three daemons, so that the ten seconds pass only once."""
    greeted, busy, hung = start_fragile(), start_fragile(), start_fragile()
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(contextlib.closing(RuntimeDir(greeted.runtime_dir)))
        mute_link, mute_wire = stack.enter_context(runtime.dial()), stack.enter_context(socket.socket(socket.AF_UNIX))
        mute_wire.connect(runtime.requests_path)
        busy.use()
        work = spelling("work 1000")
        vf.eval(work)
        wait_until(lambda: busy.status()["arrays"], "the work has begun")
        freeze(hung.pid)
        for daemon in (busy, hung):
            daemon.process.terminate()
        ticks = [cpu_ticks(pid) for pid in (greeted.pid, greeted.process.pid)]
        assert [daemon.process.wait(2 * HANDSHAKE_S) for daemon in (busy, hung)] == [0, 0]
        assert [cpu_ticks(pid) for pid in (greeted.pid, greeted.process.pid)] == pytest.approx(ticks, abs=5)
        for mute in (mute_link, mute_wire):
            mute.settimeout(HANDSHAKE_S)
        assert b"a greeting must come within 10 s" in mute_link.recv(1000)
        while mute_wire.recv(1000):
            pass
    assert "work unfinished" in busy.read_output()
    assert "did not stop within 10 s" in hung.read_output()
    assert not process_state(busy.pid) and not process_state(hung.pid)


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def test_ctrl_z_is_not_silence_and_ctrl_c_is_a_clean_stop(start_daemon):
    daemon = start_daemon(silence_timeout_s=1.5)
    daemon.stop()
    daemon.start(process_group=0)
    x = vf.asarray([1, 2])
    vf.sync()
    freeze(daemon.pid)
    time.sleep(0.2)  # so that a ping is unanswered
    os.killpg(daemon.process.pid, signal.SIGSTOP)
    time.sleep(2)
    os.kill(daemon.process.pid, signal.SIGCONT)
    time.sleep(0.1)
    os.killpg(daemon.process.pid, signal.SIGCONT)
    assert (x.sum().item(), vf.stats()["pid"]) == (3, daemon.pid)
    os.killpg(daemon.process.pid, signal.SIGINT)
    assert daemon.process.wait(PATIENCE_S) == 0


def test_the_supervisor_loads_nothing_heavy_and_has_gone_when_stop_returns(start_daemon):
    daemon = start_daemon()
    mapped = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert [name for name in ("numpy", "zmq", "vulkan") if name in mapped] == []
    assert vkfuse("stop").returncode == 0
    assert (process_state(daemon.pid), status_in(daemon.runtime_dir)) == (None, None)
    assert not list(daemon.runtime_dir.glob("*.sock"))


_CRASH = """
import os, signal, vkfuse as vf
first = vf.stats()["pid"]
os.kill(first, signal.SIGSEGV)
try:
    while True:
        vf.sync()
        if vf.stats()["pid"] != first:
            break
except vf.DaemonLost:
    pass
print(vf.ones(3).sum().item())
"""


def test_a_daemon_that_a_client_started_is_supervised_too(tmp_path):
    notified = tmp_path / "notify"
    own = {"VKFUSE_RUNTIME_DIR": str(tmp_path / "run"), "VKFUSE_AUTOSTART": "true", "VKFUSE_PROVIDER": "cpu"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.bind(str(notified))
        try:
            assert run_python(_CRASH, os.environ | own | {"NOTIFY_SOCKET": str(notified)}) == "3.0"
            assert status_in(tmp_path / "run")["restarts"] == 1
        finally:
            vkfuse("stop", **own)
        with pytest.raises(BlockingIOError):  # the client's own service must hear nothing from the daemon
            manager.recv(1000)
    assert "crashed with signal 11" in (tmp_path / "run" / "daemon.log").read_text()

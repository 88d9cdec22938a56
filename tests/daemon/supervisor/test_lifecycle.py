"""`vkfuse serve`, `status` and `stop`."""

import json
import signal

import pytest
from support.daemons import PATIENCE_S, vkfuse

import vkfuse as vf


def test_status_reports_and_stop_ends_the_daemon(start_daemon):
    daemon = start_daemon()
    x = vf.asarray([1.0, 2.0])
    vf.sync()
    status = json.loads(vkfuse("status", "--json").stdout)
    wanted = {"pid": daemon.pid, "provider": "cpu", "clients": 1, "arrays": 1, "resident_bytes": x.nbytes}
    assert {name: status[name] for name in wanted} == wanted
    assert vkfuse("stop").stdout == f"stopped daemon {daemon.pid}\n"
    assert daemon.process.wait(PATIENCE_S) == 0
    assert not list(daemon.runtime_dir.glob("*.sock"))


def test_without_a_daemon_status_fails_and_stop_does_not():
    status, stop = vkfuse("status"), vkfuse("stop")
    assert (status.returncode, stop.returncode) == (1, 0)
    assert "no daemon is running" in status.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_daemon_cleanly(start_daemon, number):
    daemon = start_daemon()
    vf.eval(vf.sin(vf.ones(1 << 22)))
    daemon.process.send_signal(number)
    assert daemon.process.wait(PATIENCE_S) == 0
    assert not list(daemon.runtime_dir.glob("*.sock"))


def test_a_second_daemon_leaves_the_first_alone(start_daemon):
    start_daemon()
    x = vf.asarray([1.0, 2.0])
    second = vkfuse("serve")
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    assert x.sum().item() == 3


def test_a_runtime_dir_longer_than_a_socket_path(start_daemon, tmp_path):
    start_daemon(runtime_dir=tmp_path / ("long name " * 20) / ("é" * 100))
    assert vf.ones(3).sum().item() == 3


def test_a_daemon_with_an_idle_timeout_exits_without_clients():
    served = vkfuse("serve", "--provider", "cpu", "--idle-timeout-s", "0.05")
    assert (served.returncode, "no clients" in served.stderr) == (0, True)


def test_a_daemon_with_a_bad_setting_says_why():
    served = vkfuse("serve", "--memory-limit", "lots")
    assert served.returncode == 1
    assert served.stderr.startswith("vkfuse: --memory-limit is 'lots'")

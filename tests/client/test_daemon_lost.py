"""When the daemon dies no call hangs, and later calls reach the next one."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support.daemons import freeze, process_state, wait_until
from support.oracle import equal

import vkfuse as vf
from vkfuse._client import session as session_module


@pytest.mark.parametrize(
    "call", [lambda x: (x + 1).numpy(), lambda _: vf.asarray(np.zeros(80 << 20, np.uint8))], ids=["read", "upload"]
)
def test_a_waiting_call_raises_and_its_plan_is_not_sent_again(start_daemon, call):
    daemon = start_daemon()
    x = vf.asarray([1.0, 2.0])
    vf.sync()
    freeze(daemon.pid)
    killer = threading.Timer(1, daemon.kill)
    killer.start()
    with pytest.raises(vf.DaemonLost):
        call(x)
    killer.join()
    daemon.start()
    after = vf.stats()
    assert (after["pid"], after["plans_received"], after["uploaded_bytes"]) == (daemon.pid, 0, 0)


def test_old_arrays_are_lost_and_never_mistaken_for_new_ones(start_daemon):
    daemon = start_daemon()
    old = vf.asarray([1.0, 2.0])
    lazy, generated = old * 2, vf.ones(2) * 5
    vf.sync()
    daemon.kill()
    restart = threading.Thread(target=daemon.start)
    restart.start()
    try:
        new = vf.asarray([7.0, 8.0])  # waits for the restart
    finally:
        restart.join()
    for lost in (old, lazy, old + new):
        with pytest.raises(vf.ArrayLost):
            lost.numpy()
    del old, lazy, lost
    assert ((new * 2).tolist(), generated.tolist()) == ([14, 16], [5, 5])


def test_a_call_that_is_interrupted_leaves_the_connection_usable(start_daemon):
    daemon = start_daemon()
    x = vf.asarray(np.arange(100_000, dtype=np.int32))
    vf.sync()
    freeze(daemon.pid)
    interrupt = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            (x * 2).numpy()
    finally:
        signal.signal(signal.SIGUSR1, before)
        os.kill(daemon.pid, signal.SIGCONT)
    assert equal((x + 1).numpy(), np.arange(100_000) + 1)
    wait_until(lambda: vf.stats()["arrays"] == 1, "the interrupted result is released")


def test_a_call_waits_only_so_long_for_a_restart(start_daemon, monkeypatch):
    monkeypatch.setattr(session_module, "RESTART_TIMEOUT_S", 0.3)
    monkeypatch.setenv("VKFUSE_AUTOSTART", "true")
    daemon = start_daemon()
    vf.sync()
    freeze(daemon.process.pid)
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: not process_state(daemon.pid), "it has gone")
    began = time.monotonic()
    try:
        with pytest.raises(vf.DaemonLost, match="did not answer"):
            vf.sync()
        assert time.monotonic() - began < 30  # a first greeting may take a minute
    finally:
        daemon.kill()

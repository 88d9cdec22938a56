"""A client's arrays go when it drops them, exits or is killed."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.daemons import wait_until

import vkfuse as vf


def holding(daemon, **wanted):
    """Waits for these figures, without a call by the client that could carry its releases."""
    return wait_until(lambda: wanted.items() <= daemon.status().items(), f"the daemon reports {wanted}")


def test_temporaries_and_dropped_inputs_are_freed(empty_daemon):
    x = vf.asarray(np.ones((100, 100), np.float32))
    y = (x @ x @ x).sum(axis=0)
    vf.eval(y)
    assert vf.stats()["resident_bytes"] == x.nbytes + y.nbytes
    del x
    assert (vf.stats()["arrays"], vf.stats()["resident_bytes"]) == (1, y.nbytes)


def test_a_lazy_array_keeps_its_inputs(empty_daemon):
    y = vf.asarray(np.ones(100, np.float32)).sum()
    assert vf.stats()["resident_bytes"] == 400
    assert (y.item(), vf.stats()["resident_bytes"]) == (100, 4)


def test_an_evaluated_slice_lets_go_of_its_dropped_base(empty_daemon):
    part = vf.asarray(np.ones(100, np.float32))[:3]
    vf.eval(part)
    assert vf.stats()["resident_bytes"] == 12


def test_an_idle_client_sends_its_releases(empty_daemon):
    for _ in range(2):
        x = vf.asarray(np.ones(100, np.float32))
        assert vf.stats()["arrays"] == 1
        del x
        holding(empty_daemon, arrays=0, resident_bytes=0)


_HOLDER = """
import os, sys, numpy as np, vkfuse as vf
x = vf.asarray(np.ones(1000, np.float32))
vf.sync()
print(flush=True)
exec(input())
"""


@pytest.fixture
def holder(empty_daemon):
    command = [sys.executable, "-c", _HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        try:
            process.stdout.readline()
            assert empty_daemon.status()["resident_bytes"] == 4000
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit()",
        "os.kill(os.getpid(), 9)",
        "y = x[:, None] * x; [vf.eval(y @ y) for _ in range(200)]; os.kill(os.getpid(), 9)",
    ],
    ids=["exit", "killed", "killed with work queued"],
)
def test_the_arrays_of_a_departed_client_are_freed(empty_daemon, holder, ending):
    holder.stdin.write(ending + "\n")
    holding(empty_daemon, clients=0, arrays=0, resident_bytes=0)


def test_a_child_does_not_keep_its_killed_parent_connected(empty_daemon, holder):
    holder.stdin.write("y = x[:9] + 0; vf.eval(y); os.fork() and os.kill(os.getpid(), 9); del x; input()\n")
    holder.wait()
    holding(empty_daemon, clients=1, resident_bytes=36)


def test_a_stopped_client_keeps_its_arrays_and_holds_nobody_up(empty_daemon, holder):
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    assert vf.ones(3).sum().item() == 3
    holder.send_signal(signal.SIGCONT)
    assert holder.communicate("print(x.sum().item())\n")[0] == "1000.0\n"


def test_many_releases_go_while_a_jitted_call_is_awaited(empty_daemon, monkeypatch):
    """They would otherwise hold up the next call."""
    monkeypatch.setattr("vkfuse._client.session._RELEASE_DELAY_S", 1000)
    empty_daemon.use()
    step, cache = vf.jit(lambda cache: (cache[0].sum(), [x + 1 for x in cache])), [vf.zeros(3) + n for n in range(20)]
    for n in range(5):
        total, cache = step(cache)
        assert total.item() == 3 * n
    wait_until(lambda: empty_daemon.status()["arrays"] == 21, "the cache before the last is freed")

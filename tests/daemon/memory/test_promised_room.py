"""A run that has written over an array keeps the room for its remaining groups, whatever other clients ask for."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.daemons import PATIENCE_S, freeze, run_python, wait_until
from support.oracle import equal

import vkfuse as vf

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")

MEBIBYTE = 1 << 20
# Beside a GPU, the host has room for the decomposition, but none to spill to or to fall back on.
LIMITS = {"cpu": {"host_memory_limit": "64MiB"}, "vulkan": {"memory_limit": "64MiB", "host_memory_limit": "12MiB"}}

PROGRAM = """
def program(xp, x):
    x[0] += 1
    # The decomposition runs in a worker process, and the running sums that come after it take 40 MiB.
    zero = (xp.linalg.eigvalsh(x[:400, :400] + 0)[0] * 0).astype("int32")
    sums = xp.cumsum(x.astype("int32").reshape(-1) + xp.arange(40, dtype="int32")[:, None] + zero, 1, "int32")
    x[1] += sums[::7, -1].max().astype("float32")
"""
exec(PROGRAM, scope := {})
program = scope["program"]

WRITER = f"""
import numpy as np, vkfuse as vf
{PROGRAM}
x = vf.asarray(host := np.eye(512, dtype="float32"))
program(vf, x), program(np, host)
print(np.array_equal(x.numpy(), host))
"""
SMALL = "import vkfuse as vf; x = vf.asarray([1, 2, 3]); x[0] = 4; print(int((x - x.max()).sum()))"
HOG = """
import sys, numpy as np, vkfuse as vf
x = vf.asarray(np.ones(int(sys.argv[1]), np.uint8))
print(int(x[-1]), flush=True)
sys.stdin.read()
"""


def worker_of(daemon):
    def is_worker(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            family = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            return int(family[1]) == daemon.pid and b"cpu.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()

    (pid,) = filter(is_worker, filter(str.isdecimal, os.listdir("/proc")))
    return int(pid)


@pytest.fixture(scope="module", params=["cpu", "vulkan"])  # the GPU providers share this code
def shared(request, start_module_daemon):
    return start_module_daemon(request.param, disabled_features="warmup", **LIMITS[request.param])


@pytest.fixture
def daemon(shared):
    shared.use()
    wait_until(lambda: not shared.status()["arrays"], "the daemon is empty")
    return shared


@contextlib.contextmanager
def halting(daemon):
    """Gives a function that waits until a run of `program` has written. That run goes on afterwards."""
    vf.linalg.eigvalsh(np.eye(400, dtype="float32")).numpy()  # which leaves a worker
    before = daemon.status()["writes_in_place"]
    freeze(worker := worker_of(daemon))
    try:
        yield lambda: wait_until(lambda: daemon.status()["writes_in_place"] > before, "the run has written")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGCONT)


@contextlib.contextmanager
def halted_after_its_first_write(daemon):
    x = vf.asarray(host := np.eye(512, dtype="float32"))
    program(vf, x), program(np, host)
    with halting(daemon) as wait_for_write:
        vf.eval(x)
        wait_for_write()
        yield
    assert equal(x, host)


@contextlib.contextmanager
def client(daemon, script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=daemon.environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_client_that_wants_the_last_memory_waits_and_small_calls_do_not(daemon):
    with contextlib.ExitStack() as clients:
        with halted_after_its_first_write(daemon):
            before = daemon.status()["resident_bytes"]
            hog = clients.enter_context(client(daemon, HOG, 50 * MEBIBYTE))
            wait_until(lambda: daemon.status()["resident_bytes"] >= before + 50 * MEBIBYTE, "it has asked")
            assert run_python(SMALL, daemon.environment) == "-3"
        assert hog.communicate(timeout=PATIENCE_S)[0] == "1\n"


def test_runs_that_do_not_fit_together_take_turns(daemon):
    copies = daemon.status()["write_copies"]
    with contextlib.ExitStack() as clients:
        with halted_after_its_first_write(daemon):
            before = daemon.status()["plans_received"]
            others = [clients.enter_context(client(daemon, WRITER)) for _ in range(3)]
            wait_until(lambda: daemon.status()["plans_received"] >= before + 3, "they have sent their plans")
        assert [each.communicate(timeout=PATIENCE_S)[0] for each in others] == ["True\n"] * 3
    assert daemon.status()["write_copies"] == copies


def test_arrays_that_were_there_first_make_the_write_copy(daemon):
    x, hog = vf.asarray(host := np.eye(512, dtype="float32")), vf.asarray(np.ones(50 * MEBIBYTE, np.uint8))
    program(vf, x), program(np, host)
    assert "might not have fitted" in " ".join(group.reason for group in vf.explain(x).groups)
    with pytest.raises(vf.OutOfMemory):
        x.numpy()
    del hog
    assert equal(x, host)


def test_a_client_that_is_killed_gives_its_room_back(daemon):
    with halting(daemon) as wait_for_write, client(daemon, WRITER):
        wait_for_write()
    wait_until(lambda: not daemon.status()["arrays"], "it has gone")
    assert daemon.status()["scratch_bytes"] == 0
    assert int(vf.asarray(np.ones(58 * MEBIBYTE, np.uint8))[-1]) == 1


def test_what_the_run_holds_before_it_writes_counts_too(daemon):
    def program(xp, x):
        sums = xp.cumsum(x.reshape(-1) + xp.arange(35, dtype="int32")[:, None], axis=1, dtype="int32")
        x[0] += sums[-1, -1]
        x[1] += xp.cumsum(sums + x[0, 0], axis=1, dtype="int32")[-1, -1]

    program(vf, x := vf.asarray(np.eye(512, dtype="int32")))
    for _ in range(2):  # the second would raise ArrayLost
        with pytest.raises(vf.OutOfMemory):
            x.numpy()


def test_idle_arrays_spill_for_a_run_and_its_own_come_back(start_daemon):
    start_daemon("kompute", disabled_features="warmup", memory_limit="64MiB")
    x = vf.asarray(host := np.eye(512, dtype="float32"))
    idle = [vf.full(5 * MEBIBYTE, number, "int32") for number in range(4)]
    for each in idle:
        vf.eval(each)
    before = vf.stats()
    program(vf, x), program(np, host)
    assert equal(x, host) and [int(each[-1]) for each in idle] == [0, 1, 2, 3]
    after = vf.stats()
    assert 0 < before["spilled_bytes"] < after["spilled_bytes"] and not after["write_copies"]


def test_results_that_are_kept_do_not_each_keep_the_memory_of_their_run(start_daemon):
    start_daemon("vulkan", disabled_features="warmup", memory_limit="256MiB")
    x, results, taken = vf.asarray(np.eye(512, dtype="int32")), [], []
    for _ in range(5):
        x[0] += 1
        results.append(2 * vf.cumsum(x.reshape(-1) + vf.arange(20, dtype="int32")[:, None], 1, "int32")[:2])
        vf.eval(x, results[-1])
        taken.append(vf.stats()["device_bytes"])
    assert vf.stats()["writes_in_place"] == 5 and max(taken) < 80 * MEBIBYTE
    assert [int(each[0, 0]) for each in results] == [4, 6, 8, 10, 12]


def test_nothing_spills_for_a_run_that_lacks_room_on_the_host(start_daemon):
    start_daemon("vulkan", disabled_features="warmup", host_memory_limit="12MiB")
    x = vf.asarray(np.eye(1024, dtype="float32"))
    vf.eval(_idle := vf.full(MEBIBYTE // 2, 1, "int32"))
    x[0] += 1
    x[1] += vf.linalg.eigvalsh(x)
    with pytest.raises(vf.OutOfMemory):
        x.numpy()
    assert vf.stats()["spilled_bytes"] == 0

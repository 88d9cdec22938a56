"""One client's work on the CPU cannot stop the daemon, outlast its client, pass the memory limit or crash others."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rough_operations import rough
from support.daemons import PROVIDERS, freeze, process_state, wait_until, with_plugins
from support.oracle import equal

import vkfuse as vf

# None of these could end while a test waits. Each is a view of few numbers, so it takes little memory.
ENDLESS = {
    "decompositions": "vf.linalg.slogdet(vf.broadcast_to(x[:500, :500], (1 << 20, 500, 500)))[1]",
    "a reduction": "vf.sin(x[:, :, None, None] - x).sum()",
    "integer products": "(row := vf.broadcast_to(n[:, :1], (1000, 1 << 24))) @ row.T",
    "a plugin": "rough(x, does='hold the gil')",
}


def workers_of(daemon):
    """Its workers. A GPU provider has other children too."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if named := re.match(rb"(\d+) \(vkfuse-worker\) [^Z] %d " % daemon.pid, path.read_bytes()):
                found.append(int(named[1]))
    return found


def memory_mib(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@pytest.fixture
def start(start_daemon, tmp_path):
    plugin = with_plugins(tmp_path, Path(__file__).parent, rough="rough_operations")
    return lambda provider="cpu", **settings: start_daemon(provider, further_variables=plugin, **settings)


@pytest.fixture
def client():
    """Starts a process that prints the sum of an expression, or the name of its error."""
    with contextlib.ExitStack() as stack:

        def run(daemon, expression):
            script = (
                "import numpy as np, vkfuse as vf; from rough_operations import rough\n"
                "x = vf.asarray(np.eye(1000, dtype='f4')); n = x.astype('i4'); vf.eval(n)\n"
                f"try: print(float(({expression}).sum()))\n"
                "except vf.Error as error: print(repr(error))"
            )
            command = [sys.executable, "-W", "ignore", "-c", script]
            process = stack.enter_context(subprocess.Popen(command, env=daemon.environment, stdout=-1, text=True))
            stack.callback(process.kill)
            return process

        yield run


def is_level():
    stats = vf.stats()
    return (stats["clients"], stats["host_bytes"], stats["scratch_bytes"]) == (1, 0, 0)


def test_long_work_of_every_kind_lets_others_through_and_ends_with_its_client(start, client):
    daemon = start(silence_timeout_s=5)
    clients = [client(daemon, expression) for expression in ENDLESS.values()]
    wait_until(lambda: len(workers_of(daemon)) == len(ENDLESS), "all are at work")
    workers, host = workers_of(daemon), np.random.default_rng(0).integers(-3, 4, (400, 400)).astype(np.float64)
    x = vf.asarray(host)
    assert equal(x @ x, host @ host) and np.allclose(vf.linalg.inv(x) @ x, np.eye(400))
    assert all(each.poll() is None for each in clients)
    del x
    for each in clients:
        each.kill()
    wait_until(is_level, "nothing is left")
    assert len(workers) == len(ENDLESS) and not any(map(process_state, workers))


def test_work_on_threads_takes_turns_and_stops_between_blocks(start, client):
    """Without room for a worker's copies, work in blocks stays on threads."""
    daemon, count = start(host_memory_limit="600MiB"), 5
    ballast = vf.zeros(100 << 20, dtype=vf.float32) + 1
    vf.publish("ballast", ballast)
    long = "vf.sin(vf.lookup('ballast')[:, None] - x[0])"
    clients = [client(daemon, long) for _ in range(count)]
    wait_until(lambda: vf.stats()["plans_received"] >= 1 + 2 * count, "all are at work")
    assert float(ballast.sum(dtype=vf.float64)) == 100 << 20
    assert vf.stats()["workers"] == 0 and all(each.poll() is None for each in clients)
    for each in clients:
        each.kill()
    vf.unpublish("ballast")
    del ballast
    wait_until(is_level, "nothing is left")


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
@pytest.mark.parametrize("name", PROVIDERS)
def test_a_killed_worker_fails_one_request(start, client, name):
    daemon = start(name)
    vf.publish("kept", np.arange(5))
    victim = client(daemon, ENDLESS["decompositions"])
    (worker,) = wait_until(lambda: workers_of(daemon), "it is at work")
    os.kill(worker, signal.SIGKILL)
    assert "worker process that ran this was killed" in victim.stdout.read()
    assert float(vf.linalg.slogdet(vf.eye(500) * np.e)[1]) == pytest.approx(500)
    assert equal(vf.lookup("kept"), np.arange(5)) and vf.stats()["pid"] == daemon.pid
    assert "was killed" in daemon.read_output()


def test_a_plugins_crash_fails_what_depends_on_it(start):
    daemon, x = start(), vf.arange(4)
    for crashed, words in [
        (rough(x, does="segfault"), "signal 11"),
        (rough(x, does="exit"), "failed with status 3"),
        (vf.cumsum(x), "signal 6"),
    ]:
        vf.eval(crashed, fine := rough(x, does="nothing"))
        with pytest.raises(vf.Error, match=words):
            crashed.numpy()
        assert equal(fine, np.arange(1, 5))
    assert vf.stats()["pid"] == daemon.pid and "rough_operations.py" in daemon.read_output()


def test_an_idle_worker_that_died_is_replaced_and_none_outlives_the_daemon(start, client):
    daemon = start()
    assert int(rough(vf.asarray(1), does="nothing")) == 2
    os.kill(idle := workers_of(daemon)[0], signal.SIGKILL)
    wait_until(lambda: not process_state(idle), "it has died")
    assert int(rough(vf.asarray(2), does="nothing")) == 3
    freeze(worker := workers_of(daemon)[0])
    daemon.kill()
    wait_until(lambda: not process_state(worker), "the worker has gone too")


def test_scratch_that_cannot_fit_is_refused_and_a_stack_is_taken_in_parts(start):
    daemon, host = start(host_memory_limit="96MiB"), np.random.default_rng(0).random((2048, 2048), np.float32)
    x = vf.asarray(host)
    vf.sync()
    before_mib = memory_mib(daemon.pid, "VmHWM")
    for refused in (vf.fft.fft(x.ravel()), vf.linalg.inv(x), vf.argsort(x.ravel())):
        with pytest.raises(vf.OutOfMemory, match=r"working memory.*host_memory_limit"):
            refused.numpy()
    spectrum = vf.fft.fft(x)
    assert np.allclose(spectrum[::100].numpy(), np.fft.fft(host[::100]), atol=1e-3)
    assert memory_mib(daemon.pid, "VmHWM") - before_mib < 96 - 16 and vf.stats()["scratch_bytes"] == 0


def test_a_worker_that_outgrows_the_limit_is_ended(start, tmp_path):
    start(host_memory_limit="64MiB")
    assert int(rough(vf.asarray(1), does="take memory", mib=30)) == 31
    with pytest.raises(vf.OutOfMemory, match="host_memory_limit"):
        rough(vf.asarray(1), does="take memory", mib=300, until=str(tmp_path / "never")).numpy()
    assert vf.stats()["scratch_bytes"] == 0


def test_work_waits_for_the_scratch_of_others_and_does_not_fail(start, client, tmp_path):
    daemon, signal_file = start(host_memory_limit="160MiB"), tmp_path / "go"
    first = client(daemon, f"rough(x[0, 0], does='take memory', mib=100, until={str(signal_file)!r})")
    wait_until(lambda: vf.stats()["scratch_bytes"] >= 100 << 20, "the first has its memory")
    (worker,) = workers_of(daemon)
    files = f"begun={str(begun := tmp_path / 'begun')!r}, until={str(signal_file)!r}"
    grower = client(daemon, f"rough(x[0, 0], does='take memory', mib=90, {files})")
    wait_until(begun.exists, "the second has started")
    wait_until(lambda: workers_of(daemon) == [worker], "it has been put back")
    assert float((vf.ones(1 << 20) * 2).sum()) == 2 << 20 and grower.poll() is None
    signal_file.touch()
    assert [float(each.stdout.read()) for each in (first, grower)] == [101, 91]


def test_a_worker_is_sent_only_what_a_view_reads(start):
    start(host_memory_limit="80MiB")
    host = np.random.default_rng(0).standard_normal((8000, 1000))
    x = vf.asarray(host)
    for view in (np.s_[::-20, 3:403], np.s_[7000:7400, :400], np.s_[:400, :-801:-2]):
        assert np.allclose(vf.linalg.solve(x[view].T, x[5, :400]).numpy(), np.linalg.solve(host[view].T, host[5, :400]))
    repeated = vf.broadcast_to(x[-1, ::-1], (3, 1000))
    assert equal(rough(repeated, does="nothing"), np.broadcast_to(host[-1, ::-1], (3, 1000)) + 1)


def test_decompositions_that_use_all_cores_take_turns(start, client):
    daemon = start()
    clients = [client(daemon, "vf.linalg.eigvalsh(vf.broadcast_to(x + 1, (1 << 12, 1000, 1000)))") for _ in range(2)]
    wait_until(lambda: len(workers_of(daemon)) == 2, "both are at work")
    for worker in workers_of(daemon) * 2:
        wait_until(lambda: process_state(worker) == "T", "it waits for its turn")  # noqa: B023
        wait_until(lambda: process_state(worker) != "T", "it has its turn")  # noqa: B023
    assert float(vf.linalg.eigvalsh(vf.ones((700, 700), dtype=vf.float64))[-1]) == pytest.approx(700)
    for each in clients:
        each.kill()
    wait_until(is_level, "nothing is left")


def test_a_failure_in_a_worker_keeps_its_type(start):
    start()
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        vf.linalg.inv(vf.zeros((600, 600))).numpy()
    assert vf.stats()["workers"] == 1


def test_short_decompositions_wait_for_no_worker_and_stacks_need_no_copy(start):
    start(host_memory_limit="64MiB")
    rng = np.random.default_rng(0)
    host, stack = rng.standard_normal((128, 128)), rng.standard_normal((500_000, 3, 3))
    host = host @ host.T + np.eye(128)
    x = vf.asarray(host)
    for name in ("inv", "cholesky", "svdvals", "eigvalsh"):
        assert np.allclose(getattr(vf.linalg, name)(x).numpy(), getattr(np.linalg, name)(host))
    assert np.allclose(vf.linalg.eigh(x)[0].numpy(), np.linalg.eigvalsh(host))
    assert np.allclose(vf.linalg.det(stack).numpy(), np.linalg.det(stack))
    assert vf.stats()["workers"] == 0


def test_a_wide_covariance_needs_twice_its_result(start):
    start(host_memory_limit="64MiB")
    host = np.random.default_rng(0).standard_normal((30, 2000), np.float32)
    assert np.allclose(vf.cov(host).numpy(), np.cov(host.T), atol=1e-5)


def test_arrays_wait_for_the_scratch_of_others_and_do_not_fail(start, client, tmp_path):
    daemon, signal_file = start(host_memory_limit="200MiB"), tmp_path / "go"
    first = client(daemon, f"rough(x[0, 0], does='take memory', mib=160, until={str(signal_file)!r})")
    wait_until(lambda: vf.stats()["scratch_bytes"] >= 160 << 20, "the first has its memory")
    made, uploaded = "vf.eval(y := vf.ones(15 << 20, dtype='i4')) or y", "vf.asarray(np.ones(15 << 20, 'i4'))"
    waiting = [client(daemon, each) for each in (made, uploaded, uploaded)]
    for each in waiting:
        with pytest.raises(subprocess.TimeoutExpired):
            each.wait(1)
    waiting.pop().kill()
    wait_until(lambda: vf.stats()["clients"] == 4, "one has left the queue")
    signal_file.touch()
    assert [float(each.stdout.read()) for each in (first, *waiting)] == [161, 15 << 20, 15 << 20]
    wait_until(is_level, "nothing is left")

"""Forked workers, spawned workers and threads."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.daemons import run_python, wait_until
from support.oracle import assert_same, whole

import vkfuse as vf

_POOL = """
import multiprocessing, sys, numpy as np, vkfuse as vf

def work(number):
    own = vf.asarray(np.full(10_000, number, np.float32))
    return (arrays["lazy"] + arrays["resident"] + own).sum().item()

arrays = {"resident": vf.asarray(np.ones(10_000, np.float32))}
arrays["lazy"] = arrays["resident"] * 2
with multiprocessing.get_context("fork").Pool(3) as pool:
    if sys.argv[1] == "dropped":
        arrays.clear()
    vf.sync()
    assert pool.map(work, range(12), chunksize=1) == [10_000 * (3 + number) for number in range(12)]
    print(vf.stats()["clients"], vf.stats()["uploaded_bytes"])
"""


@pytest.mark.one_gpu
@pytest.mark.parametrize("in_parent", ["kept", "dropped"])
def test_pool_workers_use_inherited_arrays_without_a_new_upload(empty_daemon, in_parent):
    uploaded = empty_daemon.status()["uploaded_bytes"] + 13 * 40_000
    assert run_python(_POOL, os.environ, in_parent) == f"4 {uploaded}"
    wait_until(lambda: empty_daemon.status()["arrays"] == 0, "the arrays have gone with the pool")


_GENERATIONS = """
import os, numpy as np, vkfuse as vf
x = vf.asarray(np.float32([0, 0]))
for generation in range(2):
    if child := os.fork():
        os.waitpid(child, 0)
        break
    x += 1
print(x.tolist(), flush=True)
"""


@pytest.mark.one_gpu
def test_a_write_never_reaches_another_process(provider):
    assert run_python(_GENERATIONS, os.environ).splitlines() == ["[2.0, 2.0]", "[1.0, 1.0]", "[0.0, 0.0]"]


_BUSY_FORK = """
import os, threading, numpy as np, vkfuse as vf
x, done = vf.asarray(np.ones(100_000, np.float32)), threading.Event()
def read():
    while not done.is_set():
        assert (x + 1).numpy().min() == 2
reader = threading.Thread(target=read)
reader.start()
for _ in range(10):
    if not (child := os.fork()):
        os._exit(int((x + 2).numpy().min()))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
print(reader.is_alive())
done.set()
"""


@pytest.mark.one_gpu
def test_forking_while_another_thread_reads(provider):
    assert run_python(_BUSY_FORK, os.environ).split() == ["3"] * 10 + ["True"]


@pytest.mark.one_gpu
def test_arrays_pass_to_and_from_spawned_workers(provider):
    script = """
import multiprocessing, vkfuse as vf
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.apply(abs, [vf.asarray([-1.0, 2.0]) * 2]).tolist())
"""
    assert run_python(script, os.environ) == "[2.0, 4.0]"


_SAME_PLAN = """
import multiprocessing, numpy as np, vkfuse as vf

def work(number):
    random, wrong = np.random.default_rng(number), 0
    for step in range(40):
        host = random.integers(-9, 10, (16 if step % 2 else 80, 64)).astype(np.float32)
        if step % 10 == 0:
            together.wait()
        x = vf.asarray(host)
        wrong += not np.array_equal(x * number - x.sum(axis=1)[:, None], host * number - host.sum(axis=1)[:, None])
    return wrong

context = multiprocessing.get_context("fork")
together = context.Barrier(8)
with context.Pool(8) as pool:
    print(*pool.map(work, range(2, 10), chunksize=1))
"""


def test_clients_that_run_the_same_plan_at_once_get_their_own_answers(provider):
    before = vf.stats()["plans_run"]
    assert run_python(_SAME_PLAN, os.environ).split() == ["0"] * 8
    assert vf.stats()["plans_run"] == before + 8 * 40


def test_threads_share_resident_and_lazy_arrays(empty_daemon):
    host = whole(30_000)
    x = vf.asarray(host)
    shared = [x * number for number in range(30)]

    def work(thread):
        for number, each in enumerate(shared):
            assert_same(each + np.full(30_000, thread, np.float32), host * number + thread)
            assert_same(each, host * number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert vf.stats()["arrays"] == 31

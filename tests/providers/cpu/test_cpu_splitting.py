"""The `cpu` provider cuts work for any number of threads, and this machine may have few."""

import threading
import time

import numpy as np
import pytest
from support.daemons import PATIENCE_S, wait_until

import vkfuse as vf
from vkfuse_providers.cpu.memory import HostMemory
from vkfuse_providers.cpu.running.scratch import Scratch
from vkfuse_providers.cpu.turns import TURN_S, Turns, checkpoint
from vkfuse_settings import Settings


def whole(shape, dtype):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32"])
def test_products(run, dtype):
    for shape, function in [
        ((301, 301), lambda x: x @ x),
        ((301, 333), lambda x: x.T @ x),
        ((301, 333), lambda x: x @ x.T + x[:, 1:302]),
        ((301, 333), lambda x: x[:-1] @ x[1:].T),
        ((23, 777), lambda x: x @ x[::-1].T),
        ((5, 3, 70, 70), lambda x: x @ x[::-1]),
        ((7, 45, 301), lambda x: x[..., :45] @ x[0] + x[1]),
        ((5, 3, 131, 401), lambda x: x[:, :, :1, :131] @ x[0, 0]),
        ((5, 3, 131, 401), lambda x: x[:, :, :7, :131] @ x[:, :1]),
        ((5, 3, 67, 301), lambda x: x[::-1, :, :, :67] @ x[:, :1]),
        ((3, 5, 4099), lambda x: x @ x[0].T),
        ((40_001, 9), lambda x: x.T @ x[::-1]),
        ((1, 1_500_001), lambda x: x @ x[:, ::-1].T),
    ]:
        x = whole(shape, dtype)
        exact = function(x.real.astype(np.float64))
        assert np.array_equal(run(function, x), exact.astype(dtype).ravel()), shape


@pytest.mark.parametrize("shape", [(5003, 37), (300, 1100), (1500, 1025)])
def test_covariance(run, shape):
    x = whole(shape, np.float64)
    assert np.allclose(run(vf.cov, x), np.cov(x.T).ravel(), rtol=0, atol=1e-12)


def test_stacks_of_routines(run):
    x = np.random.default_rng(0).standard_normal((7, 9001, 3, 3))
    assert np.array_equal(
        run(lambda x: vf.linalg.solve(x[:, ::2], x[0, :1]), x), np.linalg.solve(x[:, ::2], x[0, :1]).ravel()
    )
    assert np.allclose(run(vf.fft.rfft, x := x.reshape(63, 9001)), np.fft.rfft(x).ravel(), rtol=0, atol=1e-10)


def test_sorted_zeros_keep_their_signs_in_order(run):
    x = whole((3, 70_000), np.float32) * whole((70_000, 3), np.float32).T
    x[:, ::1000] = np.nan
    for descending in (False, True):
        order = np.argsort(-x if descending else x, kind="stable")
        found = run(lambda x: vf.sort(x, descending=descending), x).reshape(x.shape)  # noqa: B023
        wanted = np.take_along_axis(x, order, 1)
        assert np.array_equal(found, wanted, equal_nan=True)
        assert np.array_equal(np.signbit(found[found == 0]), np.signbit(wanted[wanted == 0]))


def test_more_long_groups_than_cores_all_get_turns_and_all_stop():
    turns, lock, running, started = Turns(1), threading.Lock(), [], threading.Semaphore(0)

    def spin(work):
        with turns.taken_by(work, is_long=True):
            started.release()
            while True:
                if not lock.acquire(blocking=False):
                    running.append("two at once")
                    return
                threading.Event().wait(0.001)
                lock.release()
                checkpoint()

    works = [turns.start(spin) for _ in range(6)]
    assert all(started.acquire(timeout=60) for _ in works)
    turns.close()
    assert not running and {type(work.exception()).__name__ for work in works} == {"CancelledError"}


def test_a_stream_of_groups_of_one_turn_does_not_starve_a_longer_one():
    turns, is_over = Turns(1), threading.Event()

    def stream(work):
        while not is_over.is_set():
            with turns.taken_by(work, is_long=True):
                time.sleep(TURN_S)

    def longer(work):
        with turns.taken_by(work, is_long=True):
            for _ in range(3):
                time.sleep(1.5 * TURN_S)
                checkpoint()

    for _ in range(3):
        turns.start(stream)
    try:
        turns.start(longer).result(timeout=PATIENCE_S)
    finally:
        is_over.set()
        turns.close()


def test_small_groups_pass_one_that_waits_for_scratch_but_do_not_starve_it():
    scratch, turns = Scratch(HostMemory(Settings(host_memory_limit=100 << 20))), Turns(1)
    order, may_end = [], {name: threading.Event() for name in ("earlier", "passing", "large", "late")}

    def arrive(name, mib):
        def run(work):
            with scratch.reserved(mib << 20, work):
                order.append(name)
                may_end[name].wait(PATIENCE_S)

        work = turns.start(run)
        wait_until(lambda: name in order or work in scratch._queue, "it has asked")
        return work

    earlier = arrive("earlier", 50)
    arrive("large", 90)
    arrive("passing", 20)
    wait_until(lambda: "passing" in order, "it has passed")
    may_end["earlier"].set()
    earlier.result()
    late = arrive("late", 20)
    for each in may_end.values():
        each.set()
    late.result()
    turns.close()
    assert order == list(may_end)

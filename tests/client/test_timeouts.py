"""A wait that has timed out loses nothing, and the work goes on."""

import contextlib
import math

import numpy as np
import pytest
from support.daemons import PATIENCE_S, wait_until
from support.gates import Gate
from support.oracle import equal
from support.waiters import Waiter

import vkfuse as vf

FOUR = np.arange(4, dtype=np.int32)
MIB = 1 << 18


def time_out(wait, timeout_s=0):
    with pytest.raises(TimeoutError, match="the work goes on"):
        wait(timeout_s=timeout_s)


def poll(wait):
    def has_finished():
        with contextlib.suppress(TimeoutError):
            return [wait(timeout_s=0)]

    return wait_until(has_finished, "the work is done")[0]


@pytest.mark.parametrize("size", [4, MIB])
@pytest.mark.parametrize("timeout_s", [0, 0.01])
def test_the_work_goes_on_and_the_threads_next_call_overtakes_it(gated_daemon, gate, size, timeout_s):
    held = gate(values := np.arange(size))
    time_out(held.numpy, timeout_s)
    wait_until(gate.is_reached, "the work has begun")
    assert vf.asarray(FOUR).sum().numpy(timeout_s=PATIENCE_S) == 6
    gate.open()
    assert equal(held, values + 1)


@pytest.mark.parametrize("kind", ["small", "large", "sync"])
def test_polling_asks_the_daemon_once(gated_daemon, gate, kind):
    vf.eval(held := gate(values := np.arange(MIB if kind == "large" else 4)))
    wait, before = vf.sync if kind == "sync" else held.numpy, gated_daemon.status()["requests"]
    for _ in range(3000):
        time_out(wait)
    assert gated_daemon.status()["requests"] - before < 10
    gate.open()
    found = poll(wait)
    assert equal(held if kind == "sync" else found, values + 1)


def test_a_read_that_is_taken_up_again_does_not_queue_behind_later_work(gated_daemon, gate, tmp_path):
    def read_after_further_work():
        time_out((held := gate(np.arange(MIB))).numpy)
        vf.eval(further := later(FOUR))
        gate.open()
        return held.numpy(timeout_s=PATIENCE_S), further

    later = Gate(tmp_path / "later")
    try:
        assert equal(Waiter(read_after_further_work).result()[0], np.arange(MIB) + 1)
    finally:
        later.open()


def test_sync_waits_for_other_threads_and_for_work_after_its_timeout(gated_daemon, gate, tmp_path):
    later = Gate(tmp_path / "later")
    Waiter(vf.eval, first := gate(FOUR)).result()
    time_out(vf.sync, 0.01)
    vf.eval(second := later(first))
    gate.open()
    wait_until(later.is_reached, "the later work has begun")
    time_out(vf.sync, 0.01)
    later.open()
    vf.sync(timeout_s=PATIENCE_S)
    assert second.tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("timeout_s", "error"),
    [(-1, ValueError), (math.nan, ValueError), ("1", TypeError), (True, TypeError), ([1], TypeError)],
)
def test_bad_timeouts(timeout_s, error):
    for wait in (vf.ones(3).numpy, vf.sync):
        with pytest.raises(error, match=f"{wait.__name__}: timeout_s"):
            wait(timeout_s=timeout_s)


@pytest.mark.parametrize("timeout_s", [None, math.inf, 1e300, np.float32(PATIENCE_S), np.int64(PATIENCE_S)])
@pytest.mark.parametrize("size", [0, 4, MIB])
def test_long_timeouts(gated_daemon, timeout_s, size):
    assert equal((vf.arange(size) + 1).numpy(timeout_s=timeout_s), np.arange(size) + 1)


def test_a_failure_is_raised_by_each_later_read(gated_daemon, gate):
    time_out((held := vf.asarray(FOUR)[gate(FOUR)]).numpy)
    gate.open()
    for _ in range(2):
        with pytest.raises(IndexError):
            held.numpy(timeout_s=PATIENCE_S)


def test_out_of_memory_after_a_timeout_can_be_tried_again(start_gated, gate):
    start_gated(client_memory_limit="10MiB")
    ballast = vf.asarray(np.ones(6 * MIB, np.int32))
    vf.eval(held := gate(FOUR))
    large = held[1] + vf.zeros(6 * MIB, np.int32)
    for _ in range(3):
        time_out(large.numpy)
    gate.open()
    with pytest.raises(vf.OutOfMemory):
        large.numpy(timeout_s=PATIENCE_S)
    del ballast
    assert equal(large, np.full(6 * MIB, 2))


def test_a_result_that_is_never_read_again_lets_go_of_its_inputs(gated_daemon, gate):
    before = vf.stats()["arrays"]
    time_out((held := gate(FOUR) + vf.asarray(FOUR)).numpy)
    gate.open()
    vf.sync()
    assert vf.stats()["arrays"] <= before + 1
    assert held.tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("size", [4, MIB])
@pytest.mark.parametrize("empty", [np.empty, vf.host_empty])
def test_out_is_not_written_after_the_timeout(gated_daemon, gate, empty, size):
    held, out = gate(np.ones(size, np.int32)), empty(size, np.int32)
    out.fill(-1)
    with pytest.raises(TimeoutError):
        held.numpy(out, timeout_s=0.01)
    gate.open()
    assert equal(held, np.full(size, 2))
    vf.sync()
    assert (out == -1).all()
    assert held.numpy(out, timeout_s=PATIENCE_S) is out
    assert (out == 2).all()

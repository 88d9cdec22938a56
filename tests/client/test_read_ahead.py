"""A jitted call takes its read along once that is a habit. The values are the same whatever the caller then does."""

import asyncio
import os

import numpy as np
import pytest
from support.daemons import PATIENCE_S, run_python
from support.oracle import equal
from support.waiters import Waiter

import vkfuse as vf
from vkfuse._client import lanes
from vkfuse._client.session import session
from vkfuse_plan.limits import SEGMENT_NBYTES

MIB = 1 << 18
sizes = pytest.mark.parametrize("size", [4, MIB])


def with_habit(size):
    """A function whose next call takes the read of its first result along, and an argument."""
    function, x = vf.jit(lambda x: (x + 1, x * 2)), vf.arange(size, dtype=np.int32)
    vf.eval(x)
    for _ in range(4):
        assert equal(function(x)[0].numpy(), np.arange(size) + 1)
    return function, x


@sizes
@pytest.mark.parametrize("how", ["blocking", "timeout", "awaited"])
def test_a_call_and_its_read_are_one_request(gated_daemon, size, how):
    async def main():
        with session.lock:  # or the background thread might send releases in between
            before, y = session.ready().serial, function(x)[0]
            timeout_s = PATIENCE_S if how == "timeout" else None
            found = await y.numpy_async() if how == "awaited" else y.numpy(timeout_s=timeout_s)
            assert session.ready().serial == before + 1
        return found

    function, x = with_habit(size)
    assert equal(asyncio.run(main()), np.arange(size) + 1)


def other_result(function, x):
    first, second = function(x)
    return second.numpy() - x.numpy() + first.numpy() - x.numpy()


def earlier_call(function, x):
    first, _ = function(x)
    function(x + 5)
    return first


def written(function, x):
    first, _ = function(x)
    first[0] = 100
    found = first.numpy()
    found[0] -= 99
    return found


def twice(function, x):
    first, _ = function(x)
    first.numpy().fill(0)
    return first


def after_a_transfer(function, x):
    first, _ = function(x)
    Waiter(lambda: vf.asarray(np.zeros(MIB, np.int32)).numpy()).result()
    return first


CHANGES = {
    "the other result is read": other_result,
    "an earlier call's is read": earlier_call,
    "it is written to": written,
    "it is read twice": twice,
    "another thread uses the ring": after_a_transfer,
    "another thread reads": lambda function, x: Waiter(function(x)[0].numpy).result(),
    "it is reshaped": lambda function, x: function(x)[0].reshape(2, -1).numpy().ravel(),
    "it is reversed": lambda function, x: function(x)[0][::-1].numpy()[::-1],
    "it goes to host_empty": lambda function, x: function(x)[0].numpy(vf.host_empty(x.shape, x.dtype)),
}


@sizes
@pytest.mark.parametrize("change", CHANGES)
def test_the_habit_changes(gated_daemon, change, size):
    assert equal(CHANGES[change](*with_habit(size)), np.arange(size) + 1)


@sizes
def test_a_failure_reaches_only_the_reads_of_that_call(gated_daemon, size):
    pick, x = vf.jit(lambda x, rows: x[rows]), vf.arange(4)
    good, bad = (vf.asarray(np.full(size, row)) for row in (3, 4))
    for is_read in (True, False):
        for _ in range(4):
            assert equal(pick(x, good), np.full(size, 3))
        failed = pick(x, bad)
        for _ in range(2 * is_read):
            with pytest.raises(IndexError):
                failed.numpy()
    assert equal(pick(x, good), np.full(size, 3))


@sizes
def test_a_timeout(gated_daemon, gate, size):
    function, x = with_habit(size)
    first, _ = function(gate(x))
    with pytest.raises(TimeoutError):
        first.numpy(timeout_s=0)
    assert equal(function(x)[0].numpy(timeout_s=PATIENCE_S), np.arange(size) + 1)
    gate.open()
    assert equal(first, np.arange(size) + 2)


def test_a_thread_that_ends_without_reading_gives_its_room_back(gated_daemon):
    function, x = with_habit(MIB)
    with session.lock:
        ring = session.ready().ring
    thread = Waiter(function, x)
    thread.result()
    thread.thread.join()
    del thread
    vf.sync()
    assert ring.take(SEGMENT_NBYTES, lanes.current()) is not None


FORK = """
import os, numpy as np, vkfuse as vf
function = vf.jit(lambda x: x + 1)
for size in (4, 100_000):
    for number in range(4):
        function(vf.asarray(np.full(size, number))).numpy()
    y = function(vf.asarray(np.full(size, 8)))
    if not (pid := os.fork()):
        os._exit(int(y.numpy().min()))
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), y.numpy().min())
"""


def test_a_fork_between_the_call_and_its_read(gated_daemon):
    assert run_python(FORK, os.environ) == "9 9\n9 9"

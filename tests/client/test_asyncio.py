"""`numpy_async`: any number of tasks wait at once, in any number of loops, and may be cancelled."""

import asyncio
import gc
import os

import numpy as np
import pytest
from support.daemons import PATIENCE_S, run_python, wait_until
from support.oracle import equal
from support.waiters import Waiter, descriptors, unanswered, wait_for_unanswered

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_plan.wire import messages

FOUR = np.arange(4, dtype=np.int32)
MIB = 1 << 18
double = vf.jit(lambda x: x * 2)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_S))


async def started(*coroutines):
    """Their tasks, each at its first wait."""
    tasks = list(map(asyncio.create_task, coroutines))
    await asyncio.sleep(0)
    return tasks


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 2), (512, 512)])
def test_values(gated_daemon, shape):
    values = np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)
    assert equal(run((vf.asarray(values) + 1).T.numpy_async()), (values + 1).T)
    assert run(vf.asarray(values).numpy_async(out := vf.host_empty(shape, np.float32))) is out
    assert equal(out, values)


def test_it_reads_the_values_at_the_call(gated_daemon):
    reading = (x := vf.asarray(FOUR)).numpy_async()
    x[0] = 9
    assert (run(reading).tolist(), x.tolist()) == ([0, 1, 2, 3], [9, 1, 2, 3])


def test_tasks_and_blocking_calls_overtake_a_task_that_waits(gated_daemon, gate):
    async def main():
        (waiter,) = await started(gate(FOUR).numpy_async())
        assert equal(await double(vf.asarray(FOUR)).numpy_async(), FOUR * 2)
        assert int(vf.arange(MIB).max()) == MIB - 1
        assert await asyncio.to_thread(int, vf.arange(5).sum()) == 10
        assert not waiter.done()
        gate.open()
        return await waiter

    assert run(main()).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("size", [4, MIB])
def test_a_cancelled_read_loses_nothing(gated_daemon, gate, size):
    async def main():
        for _ in range(3):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.001):
                    await held.numpy_async(out)
        assert await vf.asarray(FOUR).sum().numpy_async() == 6
        gate.open()
        return await held.numpy_async()

    held, out = gate(np.ones(size, np.int32)), vf.host_empty(size, np.int32)
    out.fill(-1)
    assert equal(run(main()), np.full(size, 2))
    vf.sync()
    assert (out == -1).all()


@pytest.mark.parametrize("empty", [np.empty, vf.host_empty])
def test_cancelling_at_each_step_of_a_transfer(gated_daemon, empty):
    async def is_cancelled_after(steps):
        (task,) = await started(x.numpy_async(out))
        for _ in range(steps):
            await asyncio.sleep(0)
            vf.sync()
        task.cancel()
        await asyncio.wait([task])
        out.fill(-1)
        vf.sync()
        assert (out == -1).all()
        return task.cancelled()

    x, out, steps = vf.arange(4 * MIB, dtype=np.int32), empty(4 * MIB, np.int32), 0
    while run(is_cancelled_after(steps)):
        steps += 1
    assert equal(run(x.numpy_async(out)), np.arange(4 * MIB))


def test_out_of_memory_after_cancelled_reads_can_be_tried_again(start_gated, gate):
    async def cancel_two():
        tasks = await started(large.numpy_async(), large.numpy_async())
        assert all(each.cancel() for each in tasks)

    start_gated(client_memory_limit="10MiB")
    ballast = vf.asarray(np.ones(6 * MIB, np.int32))
    vf.eval(held := gate(FOUR))
    large = held[1] + vf.zeros(6 * MIB, np.int32)
    run(cancel_two())
    gate.open()
    with pytest.raises(vf.OutOfMemory):
        run(large.numpy_async())
    del ballast
    assert equal(run(large.numpy_async()), np.full(6 * MIB, 2))


@pytest.mark.parametrize("function", [double, lambda x: x * 2], ids=["jitted", "lazy"])
def test_5000_tasks_at_once(gated_daemon, function):
    async def one(number):
        return (await function(vf.asarray(FOUR + number)).numpy_async())[0]

    async def main():
        return await asyncio.gather(*map(one, range(5000)))

    assert run(main()) == [*range(0, 10_000, 2)]


LARGE_READS = """
import asyncio, resource, numpy as np, vkfuse as vf
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
x = vf.arange(1 << 18, dtype=np.int32)
out = np.empty(x.shape, x.dtype)
async def main():
    await asyncio.gather(*[x.numpy_async(out) for _ in range(700)])
asyncio.run(main())
print(out[-1])
"""


def test_more_large_reads_at_once_than_the_ring_holds_or_there_are_descriptors(gated_daemon):
    assert run_python(LARGE_READS, os.environ) == str(MIB - 1)


def test_loops_in_two_threads_beside_a_thread_that_blocks(gated_daemon, gate):
    async def main(first):
        reads = await started(*[(held[0] * number).numpy_async() for number in range(first, first + 50)])
        return list(map(int, await asyncio.gather(*reads)))

    vf.eval(held := gate(FOUR))
    waiters = [Waiter(run, main(0)), Waiter(run, main(50)), Waiter(held.tolist)]
    wait_for_unanswered(101)
    gate.open()
    assert [each.result() for each in waiters] == [[*range(50)], [*range(50, 100)], [1, 2, 3, 4]]


def test_loops_that_end_with_reads_pending_leave_no_descriptor(gated_daemon, gate):
    vf.eval(held := gate(FOUR))
    gc.collect()
    before = descriptors()
    for number in range(5):
        run(started((held + number).numpy_async()))
    assert descriptors() <= before
    gate.open()
    assert run(held.numpy_async()).tolist() == [1, 2, 3, 4]
    wait_until(lambda: vf.sync() or not unanswered(), "all replies have come")


def test_every_waiting_task_learns_that_the_daemon_is_lost(start_gated, gate, monkeypatch):
    """Some have yet to send. If each of those waited for a restart in turn, they would take minutes."""

    async def main():
        tasks = await started(*[(held + number).numpy_async() for number in range(2000)])
        daemon.kill()
        return await asyncio.gather(*tasks, return_exceptions=True)

    monkeypatch.setattr("vkfuse._client.session.RESTART_TIMEOUT_S", 0.5)
    daemon = start_gated()
    vf.eval(held := gate(FOUR))
    wait_until(gate.is_reached, "the work has begun")
    assert all(isinstance(each, vf.DaemonLost | vf.ArrayLost) for each in run(main()))


def test_a_task_gets_the_reply_that_an_interrupted_call_had_taken_from_the_link(gated_daemon, gate, monkeypatch):
    decode = messages.decode_reply

    def interrupt(_):
        monkeypatch.setattr(messages, "decode_reply", decode)
        raise KeyboardInterrupt

    async def main():
        (waiter,) = await started(gate(FOUR).numpy_async())
        monkeypatch.setattr(messages, "decode_reply", interrupt)
        gate.open()
        with pytest.raises(KeyboardInterrupt):
            wait_until(lambda: session.current_lease() is None, "the reply has been taken in")
        return await waiter

    assert run(main()).tolist() == [1, 2, 3, 4]

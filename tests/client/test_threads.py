"""A thread that waits for the daemon holds up no other thread's independent work, and changes none of its values."""

import asyncio
import collections
import contextlib
import functools
import gc
import itertools
import pickle
import random
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support.daemons import PATIENCE_S, run_python, wait_until
from support.oracle import equal
from support.waiters import Waiter, descriptors, unanswered, wait_for_unanswered

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_plan.limits import MAX_PLANS, MAX_SEGMENTS, SEGMENT_NBYTES

FOUR = np.arange(4, dtype=np.int32)
MIB = 1 << 18
increment = vf.jit(lambda x: x + 1)


def spread(held, size):
    """That many times the first of `held`."""
    return held[0] + vf.zeros(size, np.int32)


def read_large(held):
    return int(spread(held, SEGMENT_NBYTES // 4).numpy().max())


def read_in_place(held):
    return int(spread(held, MIB).numpy(out=vf.host_empty(MIB, np.int32))[-1])


def upload_in_place(held):
    vf.eval(held)
    (values := vf.host_empty(MIB, np.int32)).fill(1)
    return int(vf.asarray(values)[-1])


def upload_large(held):
    vf.eval(held)
    return int(vf.asarray(np.ones(SEGMENT_NBYTES // 4 + MIB, np.int32))[-1])


def explain(held):
    vf.eval(held)
    return len(vf.explain(held * 2).groups)


def publish(held):
    vf.publish("held", held)
    return int(vf.lookup("held")[0])


def sync(held):
    vf.eval(held)
    vf.sync()
    return int(held[0])


def queue_calls(held):
    for _ in range(600):
        held = increment(held)
    return int(held[0]) - 600


def unpickle_many(held):
    pickles = [ForkingPickler.dumps(vf.asarray(FOUR)) for _ in range(600)]
    vf.eval(held)
    return int([pickle.loads(each) for each in pickles][-1][1])


# Each gives 1, and waits once it has asked for that many replies.
WAITS = {
    "a read": (lambda held: int(held[0]), 1),
    "a read that holds the ring": (read_large, 2),
    "an upload that holds the ring": (upload_large, 2),
    "a read into host_empty": (read_in_place, 1),
    "an upload from host_empty": (upload_in_place, 1),
    "explain": (explain, 1),
    "publish": (publish, 1),
    "pickling": (lambda held: int(pickle.loads(ForkingPickler.dumps(held))[0]), 1),
    "sync": (sync, 1),
    "queued calls": (queue_calls, 4),
    "queued unpickling": (unpickle_many, 4),
}


def independent_work():
    assert int(vf.asarray(FOUR).sum()) == 6
    assert increment(vf.asarray(FOUR)).tolist() == [1, 2, 3, 4]
    large = np.arange(MIB, dtype=np.int32)
    assert equal(vf.asarray(large), large)
    (shared := vf.host_empty(MIB, np.int32))[:] = large
    assert equal((vf.asarray(shared) + 1).numpy(out=shared), large + 1)
    vf.publish("free", FOUR)
    assert vf.lookup("free").tolist() == FOUR.tolist()
    return True


@pytest.mark.parametrize("kind", WAITS)
def test_independent_work_overtakes(gated_daemon, gate, kind):
    wait, count = WAITS[kind]
    waiter = Waiter(wait, gate(FOUR))
    wait_until(gate.is_reached, "the work has begun")
    wait_for_unanswered(count)
    assert Waiter(independent_work).result()
    assert not waiter.done()
    gate.open()
    assert waiter.result() == 1


def test_transfers_overtake_more_waiting_transfers_than_segments_can_be_shared(gated_daemon, gate):
    vf.eval(held := gate(FOUR))
    waiters = [Waiter(each, held) for each in [read_in_place] * (MAX_SEGMENTS // 2)]
    wait_for_unanswered(MAX_SEGMENTS // 4)
    assert Waiter(independent_work).result()
    gate.open()
    assert {each.result() for each in waiters} == {1}


def test_many_threads_with_segments_of_their_own_stay_within_the_daemons_limit(gated_daemon, gate):
    vf.eval(held := spread(gate(FOUR), 5000))
    waiters = [Waiter(held.numpy, vf.host_empty(5000, np.int32)) for _ in range(3 * MAX_SEGMENTS)]
    wait_for_unanswered(MAX_SEGMENTS // 4)
    gate.open()
    assert all(each.result().sum() == 5000 for each in waiters)


@pytest.mark.parametrize("wrap", [lambda f: f, vf.jit], ids=["uploaded", "given"])
def test_new_plans_overtake_until_every_plan_id_has_been_used_again(gated_daemon, gate, wrap):
    def new_plans():
        x = vf.asarray(FOUR)
        for steps in itertools.islice(itertools.product([vf.negative, vf.abs, vf.sign], repeat=6), MAX_PLANS + 20):
            y, expected = x - 2, FOUR - 2
            for step in steps:
                y, expected = step(y), getattr(np, step.__name__)(expected)
            assert y.tolist() == expected.tolist()

    waiter = Waiter(lambda: wrap(gate)(FOUR).tolist())
    wait_until(gate.is_reached, "the work has begun")
    before = gated_daemon.status()["plans_received"]
    Waiter(new_plans).result()
    assert gated_daemon.status()["plans_received"] - before > MAX_PLANS
    gate.open()
    assert waiter.result() == [1, 2, 3, 4]


def test_dependent_work_keeps_its_order_across_threads(gated_daemon, gate):
    def step(x, number):
        vf.eval(x := x * 2 + number)
        return x

    x, expected = gate(FOUR), FOUR + 1
    for number in range(20):
        x, expected = Waiter(step, x, number).result(), expected * 2 + number
    waiter = Waiter(x.numpy)
    wait_for_unanswered(1)
    gate.open()
    assert equal(waiter.result(), expected)


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_a_write_or_a_release_changes_nothing_for_a_thread_that_waits(start_gated, gate, name):
    start_gated(name)
    written, dropped = (vf.asarray(np.ones(2 * MIB, np.int32)) for _ in range(2))
    vf.eval(held := gate(FOUR))
    Waiter(vf.eval, total := (written + dropped + held[0]).sum()).result()
    waiter = Waiter(int, total)

    def write(x):
        x[:5] = 7
        return int(x.sum())

    del dropped
    assert Waiter(write, written).result() == 2 * MIB + 30
    gate.open()
    assert waiter.result() == 6 * MIB
    assert vf.stats()["arrays"] == 3


def test_threads_cannot_pass_the_memory_limit_together(start_gated, gate):
    daemon = start_gated(client_memory_limit="10MiB")
    vf.eval(held := gate(FOUR))

    def make(x):
        with contextlib.suppress(vf.OutOfMemory):
            assert equal(x, np.ones(3 * MIB))
            return x
        return None

    waiters = [Waiter(make, spread(held, 3 * MIB)) for _ in range(12)]
    wait_for_unanswered(12)
    gate.open()
    assert sum(each.result() is not None for each in waiters) == 3
    assert daemon.status()["resident_bytes"] <= 10 << 20


BUSY = """
import sys, threading, numpy as np, vkfuse as vf
from support.gates import Gate
from support.waiters import wait_for_unanswered
vf.eval(held := Gate(sys.argv[1])(np.arange(4)))
for size in [4, 100_000] * 20:
    x = held[0] + vf.asarray(np.arange(size))
    threading.Thread(target=x.numpy, args=(vf.host_empty(size, x.dtype) if size == 100_000 else None,)).start()
threading.Thread(target=vf.publish, args=("never", held)).start()
threading.Thread(target=vf.sync).start()
wait_for_unanswered(30)
print(flush=True)
"""


def test_a_client_that_is_killed_with_many_lanes_busy_leaves_nothing(start_gated, gate):
    daemon = start_gated()
    with subprocess.Popen([sys.executable, "-c", BUSY, gate.folder], env=daemon.environment, stdout=-1) as client:
        try:
            assert client.stdout.readline() == b"\n"
            wait_until(gate.is_reached, "the work has begun")
        finally:
            client.kill()
    figures = ("clients", "arrays", "resident_bytes", "published")
    wait_until(lambda: not any(map(daemon.status().get, figures)), "all of the client's has gone")
    with open(f"/proc/{daemon.pid}/maps") as maps:
        wait_until(lambda: maps.seek(0) == 0 and "memfd:vkfuse " not in maps.read(), "its segments are unmapped")


FORK = """
import asyncio, os, sys, numpy as np, vkfuse as vf
from support.gates import Gate
from support.waiters import Waiter, wait_for_unanswered
gate = Gate(sys.argv[1])
vf.eval(held := gate(np.arange(4)))
large = held[1] + vf.zeros(100_000, int)
waiters = [Waiter(held.numpy), Waiter(large.numpy), Waiter(asyncio.run, held.numpy_async())]
wait_for_unanswered(3)
Waiter(lambda: (wait_for_unanswered(4), gate.open()))
if not (pid := os.fork()):
    print(held.tolist(), asyncio.run(large.numpy_async()).sum(), flush=True)
    os._exit(0)
print(os.waitpid(pid, 0)[1], [int(each.result().sum()) for each in waiters])
"""


def test_a_fork_while_threads_and_tasks_wait(gated_daemon, gate):
    assert run_python(FORK, gated_daemon.environment, gate.folder) == "[1, 2, 3, 4] 200000\n0 [10, 200000, 10]"


def test_every_waiting_thread_learns_that_the_daemon_is_lost(start_gated, gate, monkeypatch):
    monkeypatch.setattr("vkfuse._client.session.RESTART_TIMEOUT_S", 0.3)
    daemon = start_gated()
    vf.eval(held := gate(FOUR))
    waits = [read_large, read_in_place, explain, publish, queue_calls, vf.Array.tolist]
    waiters = [Waiter(each, held) for each in waits * 2]
    wait_for_unanswered(len(waiters))
    wait_until(gate.is_reached, "the work has begun")
    daemon.kill()
    for each in waiters:
        with pytest.raises((vf.DaemonLost, vf.ArrayLost)):
            each.result()


@pytest.mark.parametrize("is_jitted", [False, True])
def test_ctrl_c_loses_no_other_threads_reply_and_frees_its_own_thread(gated_daemon, gate, request, is_jitted):
    def interrupt():
        wait_for_unanswered(1)
        waiters = [Waiter(int, held[0] + number) for number in range(8)]
        wait_for_unanswered(9)
        wait_until(lambda: sys._current_frames()[main].f_code.co_name in ("_receive", "_sleep"), "it sleeps")
        signal.pthread_kill(main, signal.SIGINT)
        return waiters

    # A shell has its background jobs ignore the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, handler))
    for _ in range(3):
        increment(vf.asarray(FOUR)).numpy()
    vf.eval(held := gate(FOUR))
    main, interrupter = threading.get_ident(), Waiter(interrupt)
    with pytest.raises(KeyboardInterrupt):
        (own := increment(held) if is_jitted else held + 1).numpy()
    assert vf.asarray(FOUR).numpy(timeout_s=PATIENCE_S).tolist() == FOUR.tolist()
    gate.open()
    assert [each.result() for each in interrupter.result()] == [*range(1, 9)]
    assert own.tolist() == [2, 3, 4, 5]


def test_changes_of_one_name_keep_their_order(gated_daemon, gate):
    first = Waiter(vf.publish, "contested", gate(FOUR))
    wait_for_unanswered(1)
    second = Waiter(vf.publish, "contested", FOUR * 10)
    wait_until(lambda: second.done() or unanswered() == 2, "the second has been sent")
    assert Waiter(independent_work).result()
    gate.open()
    first.result(), second.result()
    assert vf.lookup("contested").tolist() == [0, 10, 20, 30]


GREENLETS = """
import gevent.monkey
gevent.monkey.patch_all()
import sys, numpy as np, vkfuse as vf
from support.gates import Gate
gate = Gate(sys.argv[1])
held = gate(np.arange(4))
waiters = [gevent.spawn(lambda n: int((held[0] * n + vf.zeros(9000, int)).numpy()[-1]), n) for n in range(5)]
with gevent.Timeout(0.05, False):
    held.numpy()
free = [gevent.spawn(lambda n: int(vf.asarray(np.full(9000, n)).sum()), n) for n in range(3)]
print(int(vf.arange(4).sum()), [each.get() for each in free], any(each.ready() for each in waiters))
gate.open()
print([each.get() for each in waiters])
"""


def test_greenlets_overtake_each_other(gated_daemon, gate):
    said = run_python(GREENLETS, gated_daemon.environment, gate.folder)
    assert said == "6 [0, 9000, 18000] False\n[0, 1, 2, 3, 4]"


def test_replies_longer_than_a_packet_reach_their_own_threads(gated_daemon):
    def round_trip(number):
        tree = {f"{number} {key} {'k' * 1000}": FOUR + number for key in range(100)}
        vf.publish(f"long {number}", tree)
        found = vf.lookup(f"long {number}")
        vf.unpublish(f"long {number}")
        return list(found) == list(tree) and equal(found[next(iter(tree))], FOUR + number)

    assert all(each.result() for each in [Waiter(round_trip, number) for number in range(8)])


def test_threads_that_come_and_go_leave_nothing(gated_daemon):
    def level():
        return descriptors(), descriptors(gated_daemon.pid), threading.active_count(), vf.stats()["arrays"]

    def work(number):
        values = np.full(MIB if number % 8 else 4, number, np.int32)
        return equal(increment(vf.asarray(values)), values + 1)

    assert work(0)
    before = level()
    for _ in range(5):
        assert all(each.result() for each in [Waiter(work, number) for number in range(24)])
    wait_until(lambda: all(np.less_equal(level(), before)), "all is as before")
    assert not session._connection.replies.expected


def mixed_work(seed, shared, rounds):
    """Calls of every kind, each checked. Some waits are given up and taken up again."""

    async def awaited(x):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(x.numpy_async(), rng.random() / 1000)
        return await x.numpy_async()

    def impatient(x):
        with contextlib.suppress(TimeoutError):
            return x.numpy(timeout_s=rng.random() / 1000)
        return x.numpy()

    rng = random.Random(seed)
    reads = [
        np.asarray,
        impatient,
        lambda x: asyncio.run(awaited(x)),
        lambda x: x.numpy(vf.host_empty(x.shape, x.dtype)),
    ]
    for _ in range(rounds):
        size, number = rng.choice([4, 4, 5000, MIB, 5 * MIB]), rng.randrange(1000)
        x = vf.asarray(np.full(size, number, np.int32))
        for _ in range(rng.randrange(3)):
            x, number = increment(x), number + 1
        if rng.random() < 0.3:
            x[:2] = number
        if rng.random() < 0.5:  # to whichever thread comes next, evaluated or not
            shared.append((x + 1, number + 1))
            x, number = shared[-rng.randint(1, len(shared))]
        assert (rng.choice(reads)(x) == number).all()
    return True


@pytest.mark.parametrize(("name", "rounds"), [("cpu", 25), ("vulkan", 8)])
def test_threads_that_are_switched_often_all_get_their_own_values(start_daemon, request, name, rounds):
    start_daemon(name)
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    shared, rounds = collections.deque(maxlen=4), rounds * request.config.getoption("--examples-times")
    assert all(each.result() for each in [Waiter(mixed_work, seed, shared, rounds) for seed in range(8)])
    shared.clear()
    wait_until(lambda: gc.collect() >= 0 and not vf.stats()["arrays"], "all arrays have gone")

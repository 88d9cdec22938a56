"""NumPy's small arrays travel with the run of a jitted call. Nothing else shows that they were never uploaded."""

import pickle

import numpy as np
import pytest
from support.oracle import equal, whole
from support.replays import counted

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse._sharing.by_value import parked_values
from vkfuse_plan.limits import INLINE_NBYTES


def test_a_served_request_is_one_message_and_leaves_only_its_result(provider):
    table = vf.asarray(host := whole(50, 8))
    function = vf.jit(lambda rows, mask: table[rows] * mask[:, None])
    for seed in range(8):
        rows, mask = np.random.default_rng(seed).integers(0, 50, 9), whole(9, seed=seed) > 0
        with session.lock:
            serial, held = session.ready().serial, session.lease.live_count
            result = function(rows, mask)
            assert equal(result.numpy(), host[rows] * mask[:, None])
            assert seed < 4 or (session.ready().serial, session.lease.live_count) == (serial + 1, held + 1)
        del result


ARGUMENTS = {
    "the largest that travels": np.arange(INLINE_NBYTES // 4, dtype=np.int32),
    "one more": np.arange(INLINE_NBYTES // 4 + 1, dtype=np.int32),
    "one byte": np.array([7], np.int8),
    "0-d": np.array(3, np.int32),
    "empty": np.zeros((0, 3), np.float32),
    "strided": np.arange(12, dtype=np.int32)[::2],
    "in Fortran's order": np.arange(12, dtype=np.int32).reshape(3, 4).T,
    "big-endian": np.arange(5, dtype=">i4"),
    "long long": np.arange(5, dtype=np.longlong),
    "bools of other bits": np.array([0, 2, 255], np.uint8).view(bool),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_they_are_what_asarray_makes_of_them(provider, name):
    def body(x):
        return x.astype(np.int32) + 1

    function, x = vf.jit(body), ARGUMENTS[name]
    for _ in range(3):
        assert equal(function(x), body(vf.asarray(x)).numpy())


def test_an_argument_that_is_returned_is_a_snapshot_like_any_other(provider):
    function = vf.jit(lambda x: (x, x[1:], x + 1))
    for _ in range(3):
        same, rest, _ = function(host := np.arange(4))
        host[:] = 9
        assert parked_values(same) is None and equal(pickle.loads(pickle.dumps(same)), [0, 1, 2, 3])
        assert equal(function(same)[2], [1, 2, 3, 4]) and equal(same, [0, 1, 2, 3])
        rest += 10
        assert equal(same * 2, [0, 22, 24, 26])


def test_an_argument_that_is_written_to(provider):
    @vf.jit
    def add(total, step):
        total += step

    on_host, resident = np.zeros(4, np.int32), vf.zeros(4, dtype=np.int32)
    for step in range(4):
        add(on_host, np.full(4, step, np.int32))
        add(resident, on_host)
    assert equal(on_host, [6] * 4) and equal(resident, [10] * 4)


def test_beside_a_lazy_argument_and_beside_itself(provider):
    function, x = vf.jit(lambda a, b, c: a * b - c), np.arange(5)
    for step in range(3):
        assert equal(function(x, vf.arange(5) + step, x), x * (x + step) - x)


def test_more_than_one_request_should_carry(provider):
    parts = [whole(INLINE_NBYTES // 4, seed=seed) for seed in range(80)]
    function = vf.jit(sum)
    with counted() as change:
        for _ in range(3):
            assert equal(function(parts), sum(parts))
    assert change["uploaded_bytes"] == 3 * len(parts) * INLINE_NBYTES


def test_a_first_call_is_traced_with_the_settings_that_it_will_connect_with(start_daemon, monkeypatch):
    start_daemon("cpu")
    for fusion, group_count in (("off", 3), ("on", 1)):
        before = vf.stats()["groups_run"].get("cpu", 0)
        session.close()
        monkeypatch.setenv("VKFUSE_FUSION", fusion)
        assert equal(vf.jit(lambda x: (x * 2 + 1) * 3)(np.arange(4)), [3, 9, 15, 21])
        assert vf.stats()["groups_run"]["cpu"] == before + group_count

"""A long loop runs as equal blocks that share a plan, and its steps can be read in any order in linear time."""

import random

import numpy as np
import pytest
from support.oracle import assert_same

import vkfuse as vf
from vkfuse._core import history, runs
from vkfuse._core.history import MAX_NODES
from vkfuse._core.rounds import BLOCK_LENGTH
from vkfuse_plan.graph import toposort

_START = """
x, v = xp.asarray(np.arange(8, dtype="int32")), xp.asarray(np.ones(8, "int32"))
a = xp.asarray(np.arange(64 * 64, dtype="int32").reshape(64, 64) % 5)
total, out, lazy = xp.zeros((), dtype="int32"), xp.zeros((4096, 8), dtype="int32"), v * 3 + 1
inner, before = a[1:-1, 1:-1], x
"""
# Each with a number of rounds that makes its graph long.
ROUNDS = {
    "x = x + 1": 6000,
    "x = (i - x) * 3": 3000,
    "v = v - x; x = x + 3 * v": 2000,
    "x, before = x + 2 * before, x": 3000,
    "x = x * lazy + v": 3000,
    "x += 1; v *= 3": 3000,
    "x = x * 3 + 1; total += x.max(); out[i] = x": 1200,
    "x = a[:8, :8] @ x + x.max()": 1200,
    "x = x + xp.asarray(np.full(8, i, 'int32'))": 6000,
    "inner += a[2:, 1:-1] - a[1:-1, :-2]": 1200,
    "out[i + 1] = out[i] * 2 + v": 1500,
    "k = 9 + i % 7; a[k, k] -= a[k, :k] @ a[:k, k]": 1000,
    "x = x + 1 if i % 5 else x * 3": 6000,
    "x = x + 1\n for _ in range(40): v = v * 3 + x": 75,
}


@pytest.fixture
def planned(monkeypatch):
    """The number of nodes in each graph that is run from now on."""
    counts, mark = [], history.mark
    monkeypatch.setattr(history, "mark", lambda nodes: counts.append(len(nodes)) or mark(nodes))
    return counts


def _on_the_cpu(body):
    """Most of these make long kernels, which take lavapipe seconds to compile."""
    return pytest.param(body, marks=pytest.mark.providers("cpu"))


def _loop(xp, body, count):
    scope = {"xp": xp, "np": np}
    with np.errstate(over="ignore"):
        exec(f"{_START}for i in range({count}):\n {body}", scope)
    return [scope[name] for name in ("x", "v", "a", "total", "out")]


@pytest.mark.one_gpu
@pytest.mark.parametrize("body", [x if "out[i + 1]" in x or "inner" in x else _on_the_cpu(x) for x in ROUNDS])
def test_a_loop_is_cut_into_blocks_with_few_plans(provider, planned, body):
    count, before = ROUNDS[body], vf.stats()["plans_received"]
    arrays = _loop(vf, body, count)
    assert len(planned) > 10
    vf.eval(*arrays)
    assert max(planned) < 6 * BLOCK_LENGTH and vf.stats()["plans_received"] - before <= 6
    for ours, numpys in zip(arrays, _loop(np, body, count), strict=True):
        assert_same(ours, numpys)


@pytest.mark.providers("cpu")
def test_a_short_loop_stays_lazy_however_often_it_is_recorded(provider, planned):
    for _ in range(20):
        _loop(vf, "x = x + 1", 1000)
    assert not planned


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(
    "body",
    [
        "x = x + 1 if (i * i * i // 1000) % 3 else x * 3",
        "kept = [x + k for k in range(3000)]\n for each in kept: v = v * 3 + each",
    ],
    ids=["no period", "every round is read later"],
)
def test_other_long_graphs_are_cut_seldom(provider, planned, body):
    count = 1 if "kept" in body else 3 * MAX_NODES
    arrays = _loop(vf, body, count)
    assert 0 < len(planned) <= 4
    for ours, numpys in zip(arrays, _loop(np, body, count), strict=True):
        assert_same(ours, numpys)


@pytest.mark.providers("cpu")
def test_floats_do_not_depend_on_where_the_cuts_fall(provider):
    def walk(evaluates):
        rng, s = vf.random.default_rng(0), vf.full(16, 100.0)
        for number in range(1500):
            s *= vf.exp(0.01 * rng.standard_normal(16))
            if evaluates and number % 7 == 0:
                vf.eval(s)
        return s.numpy()

    assert np.array_equal(walk(False), walk(True))


@pytest.mark.providers("cpu")
def test_blocks_write_in_place(provider):
    a, before = vf.asarray(np.ones((3000, 64), np.int32)), vf.stats()
    for i in range(1, len(a)):
        a[i] = a[i - 1] + 1
    assert a[:, 0].tolist() == list(range(1, 3001))
    assert vf.stats()["write_copies"] == before["write_copies"]


@pytest.mark.providers("cpu")
def test_a_failure_in_one_variable_leaves_the_others(provider):
    x, y = vf.zeros(4)[vf.asarray([0, 1, 2, 9])], vf.zeros(4)
    for _ in range(MAX_NODES):
        x, y = x + 1, y + 1
    assert y.tolist() == [MAX_NODES] * 4
    with pytest.raises(IndexError):
        x.numpy()


@pytest.mark.providers("cpu")
def test_a_gradient_goes_back_through_the_blocks_with_few_plans(provider):
    def grown(rate, count=2 * MAX_NODES):
        x = vf.ones(2, dtype="float64")
        for _ in range(count):
            x = x * rate
        return x.sum()

    rate, before = np.float64([1.0001, 0.9999]), vf.stats()["plans_received"]
    gradient = vf.grad(grown)(vf.asarray(rate)).numpy()
    np.testing.assert_allclose(gradient, 2 * MAX_NODES * rate ** (2 * MAX_NODES - 1), rtol=1e-9)
    assert vf.stats()["plans_received"] - before <= 6


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("kept", "count"), [("x", 2100), ("x.max()", 300), ("x[1:]", 300)])
@pytest.mark.parametrize("order", ["last first", "backwards", "shuffled"])
def test_reading_a_history_computes_each_step_only_a_few_times(provider, planned, order, kept, count):
    def steps(x):
        for _ in range(count):
            x = x * 3 + 1
            yield eval(kept)

    ours, numpys = (list(steps(xp.arange(4, dtype="int32"))) for xp in (vf, np))
    numbers = {"last first": [-1, *range(count)], "backwards": range(count)[::-1]}
    for number in numbers.get(order) or random.Random(0).sample(range(count), count):
        assert_same(ours[number], numpys[number])
    assert sum(planned) < 50 * count


def test_heavy_steps_are_not_all_stored_for_one_read(start_daemon, monkeypatch):
    start_daemon("cpu")
    monkeypatch.setattr(runs, "free_inputs", lambda: None)  # which would evaluate the sums and free the steps
    x, sums = vf.asarray(np.zeros(1 << 19, np.float32)), []
    for _ in range(200):
        x = x + 1
        sums.append(x.max())
    assert [float(sums[-1]), float(sums[-2])] == [200, 199]
    assert vf.stats()["resident_bytes"] < 40 * x.nbytes
    assert len(toposort([sums[150].node])) < 20
    assert [float(each) for each in sums] == list(range(1, 201))

"""Slices that start at a live integer, and masks whose number of true elements is not known."""

import numpy as np
import pytest
from support.oracle import assert_same

import vkfuse as vf

on_cpu = pytest.mark.providers("cpu")
VALUES = np.arange(7 * 6 * 5, dtype=np.float32).reshape(7, 6, 5)

KEYS = {
    "one": lambda p: np.s_[p : p + 1],
    "around": lambda p: np.s_[p - 1 : p + 2],
    "inner": lambda p: np.s_[:, 1:, p : 2 + p],
    "last": lambda p: np.s_[..., None, p - 2 : p],
    "stepped": lambda p: np.s_[2, p : p + 4 : 3],
    "backwards": lambda p: np.s_[::-1, p + 3 : p : -2],
    "blocks": lambda p: np.s_[2 * p : (p + 1) * 2],
    "mirrored": lambda p: np.s_[-p : 2 - p],
    "two": lambda p: np.s_[p : p + 2, :, abs(p) : abs(p) + 1],
    "whole": lambda p: np.s_[p : p + 7],
    "beside an integer": lambda p: np.s_[p % 3, p : p + 2],
    "beside an array": lambda p: np.s_[p : p + 2, [4, 0, 2]],
    "between arrays": lambda p: np.s_[[1, 3], p : p + 2, [0, 4]],
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_slice_gives_numpys_elements_or_fails_if_numpy_would_cut_it_short(provider, key):
    def function(x, p):
        traces.append(None)
        before = x[key(p)] * 2
        x[key(p)] = -before
        x[key(p)] += 1
        return before

    traces, jitted, starts = [], vf.jit(function), range(-9, 10)
    size = max(VALUES[key(p)].size for p in starts)
    for p in starts:
        x, expected = vf.asarray(VALUES), VALUES.copy()
        found = jitted(x, vf.asarray(p))
        if expected[key(p)].size == size:
            assert_same(found, expected[key(p)] * 2)
            expected[key(p)] = 1 - 2 * expected[key(p)]
            assert_same(x, expected)
        else:
            for each in (found, x):
                with pytest.raises(IndexError, match=r"cuts it short|out of bounds"):
                    each.numpy()
    assert len(traces) == 1


@on_cpu
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_a_bound_that_wraps_round_gives_no_other_elements(provider, dtype):
    x, jitted = vf.arange(300), vf.jit(lambda x, p: x[p : p + 3] + 0)
    assert jitted(x, vf.asarray(100, dtype)).tolist() == [100, 101, 102]
    for below in range(1 if dtype == "uint64" else 0, 5 if dtype in ("int32", "uint64") else 3):
        with pytest.raises(IndexError, match="cuts it short"):
            jitted(x, vf.asarray(np.iinfo(dtype).max - below, dtype)).numpy()


@on_cpu
def test_it_is_a_view_inside_and_as_a_result(provider):
    def function(x, scores):
        start = scores.argmax()
        rows = x.T[start : start + 2]
        rows[0] = -1
        x[...] += 1
        return rows, x[scores.argmin() : scores.argmin() + 1].copy(), x[start:start]

    jitted = vf.jit(function)
    for scores in ([0, 3, 1], [1, 0, 3]):
        x, expected = vf.asarray(VALUES), VALUES.copy()
        found, wanted = jitted(x, vf.asarray(scores)), function(expected, np.array(scores))
        for rows in (found[0], wanted[0]):
            rows[1] = 5
        for ours, numpys in zip((x, *found), (expected, *wanted), strict=True):
            assert_same(ours, numpys)


@on_cpu
def test_a_slice_without_a_fixed_length_is_refused_unless_it_is_captured(provider):
    x, p = vf.arange(5), vf.asarray([3]).sum()
    for key in (lambda p: np.s_[p:], lambda p: np.s_[1:p], lambda p: np.s_[p : 2 * p], lambda p: np.s_[p : p - 1]):
        with pytest.raises(vf.TracingError, match="length of this slice"):
            vf.jit(lambda x, p, key=key: x[key(p)])(x, p)
    with pytest.raises(IndexError, match="axis 0 has size 5"):
        vf.jit(lambda x, p: x[p : p + 6])(x, p)
    assert vf.jit(lambda x: x[p : p + 6])(x).tolist() == [3, 4]


def test_a_decoding_loop_is_one_plan_and_writes_in_place(provider):
    @vf.jit
    def step(cache, position, row):
        cache[:, :, position : position + 1] = row
        return position + 1, cache[:, :, position - 1 : position + 1].sum()

    vf.eval(cache := vf.zeros((2, 4, 512, 64)))
    position, _ = step(cache, vf.asarray([1]).sum(), 1.0)
    before = vf.stats()
    for turn in range(2, 6):
        position, total = step(cache, position, float(turn))
        assert float(total) == (2 * turn - 1) * 512
    after = vf.stats()
    assert [after[name] - before[name] for name in ("plans_received", "writes_in_place")] == [0, 4]
    assert after["write_copies"] == before["write_copies"]
    assert cache[1, 2, :7, 9].tolist() == [0, 1, 2, 3, 4, 5, 0]


MASKED = [
    "x[x > 0] = v", "x[x > 0] += v", "x[x > v] *= 2", "x[y > 0] = y[y > 0]", "m = y > v; x[m] -= x[m] * y[m] - 1",
    "x[y > 0] = np.sqrt(y[y > 0])", "m = x < y; x[m] = v / (1 + abs(y[m]))", "m = x < y; x[m] = y.max() - x[m]",
    "x[y[:, 0, 0] > 0] += y[0]", "x[:, y[0, :, 0] > 0] *= y[:, :1]", "m = y[0] > 0; x[::2, m] = -y[1::2, m]",
    "m = y[..., 0] > 0; x.T[0].T[m] = y[..., 1][m].astype('int32') % 2", "m = y > 99; x[m] = np.float32(2) ** y[m]",
    "m = y > 0; old = x[m]; x[m] = 0; y[m] = old", "x[v > 0] += 1", "m = y > 0; x[m] = x[m] < y[m]",
    "x[x > 0] = x[x > 0].sum() - y[y < v].mean()", "m = y[0] > v; x[:, m] = np.add.reduce(y[:, m], 1).sum()",
]  # fmt: skip


@pytest.mark.parametrize("line", MASKED)
def test_what_a_mask_picks_can_be_computed_with_and_assigned_back(provider, line):
    exec(f"def function(x, y, v):\n traces.append(None)\n {line}", names := {"np": np, "traces": []})
    rng, jitted = np.random.default_rng(0), vf.jit(names["function"])
    cases = [(*rng.normal(size=(2, 4, 3, 2)).astype(np.float32), v) for v in (0.5, -0.25)]
    results = [(vf.asarray(x), vf.asarray(y), v) for x, y, v in cases]
    for each in results:
        jitted(*each)
    assert len(names["traces"]) == 1
    for ours, numpys in zip(results, cases, strict=True):
        names["function"](*numpys)
        np.testing.assert_allclose([ours[0].numpy(), ours[1].numpy()], numpys[:2], rtol=1e-5)


@on_cpu
@pytest.mark.parametrize(
    "line",
    [
        "x[x > 0] = x[x > 1]", "x[x > 0] += x[x >= 0]", "x[x > 0] += x", "x[x > 0].max()", "x[:] = x[x > 0]",
        "len(x[x > 0])", "x[x > 0] = x[x > 0][::-1]", "x[x > 0] += [1, 2, 3]", "x[x > 0].cumsum()",
        "m = x > 0; old = x[m]; m[0] = True; x[m] = old",
    ],
)  # fmt: skip
def test_what_needs_the_number_of_true_elements_is_refused(provider, line):
    exec(f"def function(x):\n {line}", names := {"np": np})
    with pytest.raises(vf.TracingError, match=r"length of x\[mask\]"):
        vf.jit(names["function"])(vf.arange(3.0))


@on_cpu
def test_the_elements_that_a_mask_leaves_out_cause_no_error_and_no_gradient(provider):
    def powers(x, y):
        x[y >= 0] **= y[y >= 0]
        return x

    def loss(x, p):
        x[x > 0] = np.log(x[x > 0])
        return x[p : p + 2].sum()

    assert vf.jit(powers)(vf.asarray([2, 3]), vf.asarray([-1, 2])).tolist() == [2, 9]
    assert vf.jit(vf.grad(loss))(vf.asarray([1.0, 0.0, 4.0]), vf.asarray(1)).tolist() == [0, 1, 0.25]

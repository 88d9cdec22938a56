"""Blocks whose offsets and lengths move share a plan that has no sizes to check, and give NumPy's values."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
from support.effort import pick

import vkfuse as vf
import vkfuse.numpy as vnp
from vkfuse._core import history, loop_plans, runs, views
from vkfuse._core.loop_plans import Limits, LoopPlans
from vkfuse_plan.graph import toposort

_N = 150
# `i` and `j` are below _N - 9, and `k` is at least 2. What lies outside a slice must not reach a result.
MOVING = [
    "a[i] = a[j] + b[:, i]",
    "a[:, i] = a[:, i + 1]",
    "a[i, j] = b[j, i]",
    "a[i, j] -= a[i, :k] @ b[:k, j]",
    "a[i : i + 3, j : j + 4] = a[j : j + 3, i : i + 4] * 2",
    "a[i, 8::-2] = x[j]",
    "x[:k] += x[:k][::-1]",
    "x[:k] = x[1 : k + 1]",
    "x[k:] = 3",
    "x[j] = b[i, :k].max() - b[:k, j].min() + (b[i, :k] % 2 * 2 - 1).prod()",
    "x[:k] = x[:5] @ b[:5, :k]",
    "x[:k] = b[:k, j : j + 5] @ x[i : i + 5]",
    "x[:3] = b[:k, :3].sum(0) + b[:3, :k].sum(1)",
    "x[i] = (b[i, :k] > 7).any() + (b[i, :k] >= 0).all() * 2",
    "a[:k, :k] -= np.outer(b[i, :k], b[:k, j])",
    "a[:2, :3] = b[:2, :k] @ b[:k, j : j + 3]",
    "a[:k, 0] = (b[:k, 1] * 2)[::-1]",
    "a[:k, :2] = (b[i, :k] + 1)[:, None]",
    "a[i, : k - 1] = (x[:k] + 1)[1:]",
    "row[j : j + 2] = a[i, :2]; x[i] = row[j]",
    "x[:k] = x[(b[i, :k] > 2) * 1]",
    "x[i] = np.arange(k).sum()",
    "kept.append(a[i, j]); kept.append(x[:k].copy()); a[i] += 1",
]
# These keep their offsets and lengths.
UNSUITED = ["x[i] = b[i, :k].argmax()", "a[:k, :2] = (b[:2, :k] + 1).T", "x[:k] = np.cumsum(b[i, :k])"]


@pytest.fixture(autouse=True)
def _moves_any_size(monkeypatch, provider):
    """On `cpu` it would not pay, but no kernel has to be compiled there."""
    if provider == "cpu":
        monkeypatch.setattr(runs, "_moving_limits", lambda _: Limits(1 << 28, 1 << 28))


def _scope(xp, dtype):
    values = np.arange(_N * _N).reshape(_N, _N) * 7 % 11
    b = values.astype(dtype)
    if b.dtype.kind == "f":
        b[-9:, :], b[:, -9:] = np.nan, np.inf
        b[-9:, :5] = b[:5, -9:] = 1
    scope = {"np": xp, "a": xp.array(values.T, dtype, order="C"), "b": xp.array(b), "x": xp.array(values[3], dtype)}
    return scope | {"row": scope["a"][4], "kept": []}


def _check(statements, dtype, rounds):
    """Each two rounds are a block."""
    ours, numpys, plans = _scope(vnp, dtype), _scope(np, dtype), LoopPlans()
    code = compile("\n".join(statements), "round", "exec")
    for number, numbers in enumerate(rounds):
        with np.errstate(all="ignore"):
            for scope in (ours, numpys):
                exec(code, scope, dict(zip("ijk", numbers, strict=True)))
        if number % 2:
            roots = [node for name in "ax" if (node := views.whole_graph(ours[name])).args]
            runs.run_blocks([history.Block(roots, plans)])
    _compare(ours, numpys, str(statements))


def _compare(ours, numpys, source):
    pairs = [(ours[name], numpys[name]) for name in ("a", "x", "row")]
    kept = list(zip(ours["kept"], numpys["kept"], strict=True))
    for found, expected in pairs + kept[:: 1 + len(kept) // 40]:
        if found.dtype.kind == "i":
            np.testing.assert_array_equal(found.numpy(), expected, err_msg=source)
        else:
            np.testing.assert_allclose(found.numpy(), expected, rtol=1e-12, err_msg=source)


def _steady(count):
    return [(3 + 5 * n, 90 - 7 * n, 20 + 3 * n) for n in range(count)]


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("statement", MOVING)
def test_later_blocks_bring_no_new_plan_or_size(provider, monkeypatch, statement):
    moved, plan = [], LoopPlans.plan
    monkeypatch.setattr(LoopPlans, "plan", lambda *args: moved.append(plan(*args)) or moved[-1])
    _check([statement], "float64", _steady(10))
    assert moved[-1].scalars and moved[-1].planned is moved[-2].planned
    groups = [call.group for call in moved[-1].planned.plan.calls]
    assert not any(each.kind == "rowwise" for each in groups)


@pytest.mark.one_gpu
@pytest.mark.parametrize("dtype", pick(quick=["float64"], thorough=["float64", "int32", "complex128"]))
def test_the_device_replays_them(provider, dtype):
    statements = pick(quick=[MOVING[number] for number in (1, 3, 6)], thorough=MOVING[:9] + MOVING[10:13])
    before = vf.stats()
    _check(statements, dtype, _steady(10))
    after = vf.stats()
    assert after["fallbacks"] == before["fallbacks"]
    assert provider == "cpu" or after["plans_replayed"] >= before["plans_replayed"] + 2


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("seed", range(12))
def test_random_rounds_give_numpys_values(provider, request, seed):
    for repeat in range(request.config.getoption("--examples-times")):
        rng = random.Random(f"{seed} {repeat}")
        statements = rng.sample(MOVING + UNSUITED, 3)
        lengths = rng.choice([range(2, 6), range(60, 70), range(2, _N - 9)])
        rounds = [(rng.randrange(_N - 9), rng.choice([0, 0, 1, 77]), rng.choice(lengths)) for _ in range(14)]
        _check(statements, "int64", rounds)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("seed", range(3))
def test_random_nested_loops_give_numpys_values(provider, request, seed):
    for repeat in range(request.config.getoption("--examples-times")):
        rng = random.Random(f"nested {seed} {repeat}")
        outer, *inner = rng.sample(MOVING, 3)
        count, length = rng.choice(["40", "3 * i", "60 - i"]), rng.choice(["i + j", "90 - j", "i + 2"])
        source = f"for i in range(2, 28):\n j, k = 0, i\n {outer}\n for j in range({count}):\n  k = {length}\n  "
        scopes, before = [_scope(xp, "int64") for xp in (vnp, np)], vf.stats()["plans_run"]
        for scope in scopes:
            with np.errstate(all="ignore"):
                exec(source + "; ".join(inner), scope)
        assert vf.stats()["plans_run"] > before
        _compare(*scopes, source + "; ".join(inner))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("dtype", ["uint8", "float16", "complex64"])
def test_narrow_and_complex_numbers_move_too(provider, dtype):
    _check(["x[:k] = b[:k, :2] @ b[i, :2]", "a[i, j] = b[i, :k] @ (b[:k, j] * 0) + x[:k].sum() * 0"], dtype, _steady(6))


@pytest.mark.providers("cpu")
def test_a_gradient_goes_back_through_blocks_that_move(provider):
    def total(x, rate):
        for i in range(1, 1200):
            x = x.copy()
            x[i] = x[i - 1] * rate
        return x[-1]

    gradient = vf.grad(total, argnums=1)(vf.ones(1200, dtype="float64"), vf.asarray(1.001, "float64"))
    assert float(gradient) == pytest.approx(1199 * 1.001**1198, rel=1e-9)


@pytest.mark.providers("cpu")
def test_a_block_that_moves_can_be_tried_again_after_out_of_memory(provider, start_daemon):
    start_daemon("cpu", client_memory_limit="4MiB")
    x = vnp.asarray(np.zeros((1500, 80), "float32"))
    for i in range(1, 1500):
        x[i] = x[i - 1] + 1
    held = [node for node in toposort([x.node]) if node.op == "input"]  # so that no block writes over it
    hog = vf.asarray(np.zeros((1 << 20) - x.size - 1000, "float32"))
    with pytest.raises(vf.OutOfMemory):
        x.numpy()
    del hog, held
    assert x[:, 7].tolist() == list(range(1500))


@pytest.mark.providers("cpu")
def test_a_mean_divides_by_the_true_length(provider):
    _check(["x[i] = b[i, :k].mean() + b[:k, : k + 1].mean()"], "f8", _steady(8))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("value", "least"), [(2.0**-1074, 3), (np.float32(2**127), 4), (7.0, 1_100_000)])
def test_padding_neither_shrinks_nor_rounds_a_mean(provider, value, least):
    x, means, plans = vnp.asarray(np.full(least + 40, value)), vnp.asarray(np.zeros(5)), LoopPlans()
    for i in range(5):
        means[i] = x[: least + 7 * i].mean()
        runs.run_blocks([history.Block([views.whole_graph(means)], plans)])
    assert means.tolist() == [value] * 5


@pytest.mark.providers("cpu")
def test_ctrl_c_while_a_loop_learns_what_moves_changes_no_value(provider, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    source, x, expected, plans = vnp.asarray(np.arange(20.0)), vnp.asarray(np.zeros(20)), np.zeros(20), LoopPlans()
    for i, j in [(1, 5), (2, 5), (3, 6), (4, 5), (5, 7)]:
        x[i], expected[i] = source[j] + 1, j + 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) if j == 6 else nullcontext():
            if j == 6:
                patch.setattr(loop_plans, "_Parts", interrupted)
            runs.run_blocks([history.Block([views.whole_graph(x)], plans)])
        np.testing.assert_array_equal(x.numpy(), expected)


def _factorised(xp, n):
    a = xp.array(np.random.default_rng(0).random((n, n)) + n * np.eye(n))
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return np.asarray(a)


@pytest.mark.providers("cpu")
def test_nested_loops_are_cut_along_the_inner_one_and_give_the_same_bits_each_time(provider):
    before, first = vf.stats(), _factorised(vnp, 36)
    between, second = vf.stats(), _factorised(vnp, 36)
    np.testing.assert_allclose(first, _factorised(np, 36), rtol=1e-12)
    assert np.array_equal(first, second)
    assert between["plans_run"] - before["plans_run"] > 2 * (between["plans_received"] - before["plans_received"])
    assert vf.stats()["plans_received"] == between["plans_received"]


@pytest.mark.providers("cpu")
def test_a_lazy_array_whose_rows_a_loop_reads_is_computed_once(provider):
    source, out = vnp.arange(1400.0 * 50).reshape(1400, 50) * 2, vnp.zeros((1400, 50))
    for i in range(1, 1400):
        out[i] = out[i - 1] + source[i]
    assert not source.node.args
    np.testing.assert_array_equal(out.numpy()[1:], np.cumsum(source.numpy()[1:], 0))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("is_read_by_loop", [False, True])
def test_a_loop_stores_no_large_array_for_having_been_written_to_before(provider, start_daemon, is_read_by_loop):
    start_daemon("cpu", client_memory_limit="4MiB")
    ones = vf.asarray(np.ones(1500, "float32"))
    large = ones[:, None] + ones
    large[:] = 2 * large
    x = large.max() * ones if is_read_by_loop else 4 * ones
    for i in range(1, 1500):
        x[i] = x[i - 1] + 1
    assert x.tolist() == list(range(4, 1504))
    assert float(large.min()) == 4

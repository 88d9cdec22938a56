"""One trace serves many lengths and ints, and each call still gives what the plain function does."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import numbers
import sys
import threading
import types

import numpy as np
import pytest

import vkfuse as vf
from vkfuse import nn
from vkfuse._core.trees import Dataclasses, flatten
from vkfuse._jit.captures import signature_of

on_cpu = pytest.mark.providers("cpu")
TABLE = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)

# x and y are (n, m) and z is the same in int8. w is (n, 4), and i has n indices below 2. k is an int, and p the same
# as NumPy's. `table` is captured, and `at` is a 0-d array.
FOLLOWED = [
    "x * k + y", "k - x / n", "z + k", "z > k", "vf.clip(z, -k, k)", "x * p", "z * np.int8(2) + (p + 1)", "x * (k * t)",
    "n, x.shape, x.size // 2, k % 3, -k, p * 2, p > 1, k == n", "vf.asarray(k), vf.full((n, 2), k), vf.full(m, k, 'f')",
    "x.reshape(-1), x.T.reshape(n, -1), x.T, x.ravel('F'), x[None, ::-1]", "x[k], x[:, k], x[p, p], x[-k]",
    "x[k : k + 1], x[k - 1 : k + 2], x[:k], x[k:], x[:, p : p + 2], x[n // 2 :, ::2], x[k::-1], x[-k:]",
    "table[:n] + w", "table[k : k + n].sum(axis=0)", "(table @ table.T)[:n, :m] * x", "table[at : at + n] * w",
    "put(x, np.s_[k : k + 1], y[0])", "put(x, np.s_[:, p - 1 : p + 2], k)", "put(x, k, x[0])", "put(x, x > y, k)",
    "put(x.T, np.s_[1:, :k], 0)", "put(x, np.s_[at : at + 1], 0)", "put(x, (vf.arange(n), i), 1)",
    "x[vf.arange(n), i], x[i], x[i, :k], vf.take_along_axis(x, i[:, None], 1), x[at]",
    "x.sum(), x.mean(axis=0), x.var(axis=1), x.std(ddof=1), x.cumsum(axis=0), (x > 0).all(axis=1)",
    "x.max(axis=0), x.argmin(), vf.sort(x), vf.argsort(y, axis=0)", "x @ y.T, x.T @ w, x[0] @ y[0]",
    "vf.einsum('ab,cb->ac', x, y)", "vf.concat([x, y[:k], x]), vf.stack([x, y], 1), vf.hstack([x, w])",
    "vf.arange(n), vf.arange(k, k + m), vf.arange(n, 0, -2) * t", "vf.tril(x), vf.eye(n, m, k), vf.zeros_like(x)",
    "vf.broadcast_to(x[:1], (k + 9, m))", "vf.roll(x, k, 0)", "vf.pad(x, ((0, 2), (1, 1)))", "vf.diff(x), vf.flip(x)",
    "vf.split(w, 2, axis=1), vf.tile(x, 2), vf.repeat(x, 2, 0), vf.outer(x[0], w)",
    "np.where(x > 0, np.exp(y), k), np.sum(x, axis=0) / n, np.reshape(x, (m, n)), np.add(x, k)",
    "x + 1 if k > 3 else x - 1", "x * 2 if n % 2 else y", "x[: min(n, 4), : max(k, 1)]", "x * isinstance(k + 1, int)",
    "x * isinstance(n, numbers.Integral) + isinstance(p, np.integer) - isinstance(p, int)", "x * (k or 5)",
    "x * math.prod(np.shape(x))", "x + vf.random.default_rng([1, abs(k)]).random(x.shape)",
    "vf.asarray(p), put(z, 0, p)", "vf.topk(x, 2), vf.linalg.norm(x), vf.image_normalize(x), nn.mse_loss(x, y)",
    "nn.conv2d(x[None, None], table[None, None, :2, :2])", "vf.fft.rfft(w), vf.linalg.det(w.reshape(n, 2, 2))",
    "nn.layer_norm(w, 4), nn.softmax(x, -1), nn.gelu(x), nn.linear(w, table), nn.embedding(i, table)",
    "nn.scaled_dot_product_attention(w, table[:m], table[:m], x > 0)", "nn.cross_entropy(w, i)",
    "nn.scaled_dot_product_attention(w[None], w[None], x[None], is_causal=True)",
    "vf.grad(lambda x: (x[1:] * y[:-1]).mean())(x)", "vf.grad(lambda w: nn.cross_entropy(w @ table.T, i))(w)",
    "vf.grad(lambda w: nn.layer_norm(w, 4).var(axis=0).sum())(w)", "vf.grad(lambda x: x[i, k : k + 2].sum())(x)",
]  # fmt: skip
PINNED = [
    "x.sum(axis=k % 2)", "sum(x[j] for j in range(n))", "x / len(x)", "x * [1, 2, 3][k % 3]", "x ** k", "x / n**0.5",
    "x * {2: 5, 7: 6}.get(k, 1)", "x * (n in {5, 8})", "x + np.arange(m)", "x * np.float32(2) * (np.float32(3) * k)",
    "x * (2 if type(k) is int else 3)", "x * (k if type(k + 0) is int else 2)", "x * len(json.dumps(x.shape))",
    "x * ([*map(type, x.shape)] == [int, int])", "f'{n} by {m}', str(p)", "(lambda: n), slice(k)", "[x] * k", "z / k",
    "x * float(vf.arange(n).sum())", "x * float(table[:n].max())", "x[vf.arange(n) % 2 == 0]", "TABLE[:n] + w",
    "vf.asarray([n, m])", "x * k.bit_length() * k.real", "vf.fft.rfft(x)", "vf.median(x)", "vf.linspace(0, 1, n)",
    "x * (p * 2**62)", "z + np.int8(k) * np.int8(50)", "x * (k << 1 | 1)", "x * cached(n)", "nn.avg_pool2d(x[None], 2)",
]  # fmt: skip


def put(x, key, value):
    x[key] = value
    return x


@functools.cache
def cached(n):
    return n + 1


def arguments(n, m, k):
    rng = np.random.default_rng([n, m])
    x, y, w = (vf.asarray(rng.normal(size=shape), vf.float32) for shape in ((n, m), (n, m), (n, 4)))
    z, i = vf.asarray(rng.integers(-9, 9, (n, m)), vf.int8), vf.asarray(rng.integers(0, 2, n))
    return x, y, z, w, i, k, np.int64(k), 0.5 + n, vf.asarray(m % 2)


def outcome(function, *given):
    """All that a caller can tell of the results and the arguments, or the class of the error."""
    try:
        with np.errstate(all="ignore"):
            outline = flatten((function(*given), given), leaves := [], Dataclasses())
        leaves = [each() if isinstance(each, types.FunctionType) else each for each in leaves]
        values = [each.numpy() for each in leaves if type(each) is vf.Array]
    except (ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
        return type(error), []
    kinds = [signature_of(x) if type(x) is vf.Array else (type(x), x) for x in leaves]
    return (outline, kinds), values


def assert_same_outcome(actual, expected, case):
    assert actual[0] == expected[0], case
    for ours, theirs in zip(actual[1], expected[1], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=str(case))


def counting(function):
    traces = []
    return traces, vf.jit(lambda *given: traces.append(None) or function(*given))


def compiled(expression):
    names = {**globals(), "math": math, "numbers": numbers, "table": vf.asarray(TABLE)}
    exec(f"def function(x, y, z, w, i, k, p, t, at):\n n, m = x.shape\n return {expression}", names)
    return names["function"]


@on_cpu
@pytest.mark.parametrize("expression", FOLLOWED + PINNED)
def test_any_sizes_in_any_order_give_what_the_plain_function_does(provider, expression):
    function, rng = compiled(expression), np.random.default_rng(list(expression.encode()))
    jitted = vf.jit(function)
    cases = [(*rng.integers(5, 12, 2).tolist(), int(rng.integers(2, 5))) for _ in range(3)]
    cases += [(*rng.choice([0, 1, 2, 3, 4, 4, 7, 7, 9], 2).tolist(), int(rng.integers(-4, 9))) for _ in range(14)]
    for case in [*cases, (7, 7, 7), (4, 4, 0), (6, 5, 200), (6, 5, -200), *cases[:2]]:
        if "at :" not in expression or case[0] > 1:  # or NumPy would cut the slice short
            assert_same_outcome(outcome(jitted, *arguments(*case)), outcome(function, *arguments(*case)), case)


STEPS = [
    "a = a.T", "a = a[{0} : {1}]", "a = a[:, {0} : {1} : 2]", "a = a[{0} :: -1]", "a = a.reshape(a.shape[::-1])",
    "a = a.reshape(1, -1)", "a = a * {0}", "a = a.copy('F')", "a[{0} : {1}] = {1}", "a[:, : {0}] += a[:, : {0}] * 2",
    "a, b = b, a", "b = a[:, {0} :]", "a = vf.concat([a, a[: {0}]])", "a = a @ a.T / 50", "a = a - a.sum(0)",
    "a = a[:, ::-1] if {0} < {1} else a", "a[...] = a[::-1]", "a[a > {0}] -= 1", "a = vf.roll(a, {0}, 1)",
]  # fmt: skip
BOUNDS = ["k", "-k", "k + 1", "p", "n - k", "m // 2", "1", "-1", "a.shape[0] - 1", "n % 3"]


@on_cpu
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_of_views_and_writes(provider, seed):
    rng = np.random.default_rng(seed)
    lines = [rng.choice(STEPS).format(*rng.choice(BOUNDS, 2)) for _ in range(7)]
    body = "\n ".join(["(n, m), a, b = x.shape, x, y", *lines, "return a, b"])
    exec(f"def function(x, y, z, w, i, k, p, t, at):\n {body}", names := {"vf": vf})

    def written_through(function, *given):
        for number, each in enumerate(results := function(*given)):
            each[-1:] = number
        return results

    plain = names["function"]
    calls = [functools.partial(written_through, each) for each in (vf.jit(plain), plain)]
    for _ in range(16):
        case = *rng.choice([0, 1, 4, 5, 6, 7, 8, 8, 9, 10], 2).tolist(), int(rng.integers(0, 5))
        assert_same_outcome(*(outcome(call, *arguments(*case)) for call in calls), (case, body))


@on_cpu
@pytest.mark.parametrize("expression", FOLLOWED)
def test_a_second_trace_serves_the_sizes_that_go_the_same_way(provider, expression):
    traces, jitted = counting(compiled(expression))
    for case in [(15, 22, 5), (17, 26, 7), (19, 24, 9), (21, 30, 6), (13, 32, 7)]:
        jitted(*arguments(*case))
    assert len(traces) == 2


@pytest.mark.parametrize("integer", [int, np.int64, np.uint8])
def test_a_decoding_loop_over_an_int_needs_no_more_traces_plans_or_copies(provider, integer):
    def step(cache, position, row):
        cache[:, :, position : position + 1] = row * position
        return cache[:, :, : position + 1].sum(), position + 1

    (traces, jitted), position = counting(step), integer(20)
    vf.eval(cache := vf.zeros((2, 4, 512, 64)))
    for turn in range(20, 30):
        if turn == 23:
            before = vf.stats()
        total, position = jitted(cache, position, vf.ones(64))
        assert (float(total), position, type(position)) == (512 * sum(range(20, turn + 1)), turn + 1, integer)
    after = vf.stats()
    assert [after[name] - before[name] for name in ("plans_received", "writes_in_place")] == [0, 7]
    assert (len(traces), after["write_copies"]) == (2, before["write_copies"])


def test_an_encoder_at_new_lengths_needs_no_more_traces(provider):
    rng = np.random.default_rng(0)
    words, places, mixing, out = (vf.asarray(rng.normal(size=(n, 8)), vf.float32) for n in (50, 64, 24, 8))

    def encode(tokens, lengths):
        x = nn.embedding(tokens, words) + places[: tokens.shape[1]]
        batch, length, width = x.shape
        mask = (vf.arange(length) < lengths[:, None])[:, None, None]
        for _ in range(2):
            parts = vf.split(nn.linear(nn.layer_norm(x, width), mixing), 3, axis=-1)
            heads = [each.reshape(batch, length, 2, width // 2).transpose(0, 2, 1, 3) for each in parts]
            mixed = nn.scaled_dot_product_attention(*heads, mask).transpose(0, 2, 1, 3).reshape(x.shape)
            x = x + nn.gelu(nn.linear(mixed, out))
        return x.sum(axis=1) / length

    (traces, jitted), padded = counting(encode), vf.asarray(rng.integers(0, 50, (3, 64)))
    for length in (20, 23, 27, 21, 30):
        given = padded[:, :length], vf.asarray([length, 3, 9])
        np.testing.assert_allclose(jitted(*given).numpy(), encode(*given).numpy(), rtol=1e-3, atol=1e-3)
    assert len(traces) == 2


@on_cpu
def test_a_number_that_python_needs_leaves_the_others_free(provider):
    def function(x, count, axis):
        for _ in range(count):
            x = x * 2
        return x.sum(axis)

    traces, jitted = counting(function)
    for turn in range(24):
        if turn == 16:
            traces.clear()
        n, count, axis = 10 + turn, 2 + turn % 2, turn // 2 % 2
        assert jitted(vf.ones((n, n)), count, axis).tolist() == [n * 2**count] * n
    assert not traces


@on_cpu
def test_lengths_that_were_equal_may_differ(provider):
    jitted = vf.jit(lambda a, b: vf.concat([a, 2 * b])[a.shape[0] - 1 :])
    for n, m in [(3, 3), (5, 5), (6, 6), (6, 4), (2, 7), (8, 3), (4, 4)]:
        assert jitted(vf.ones(n), vf.ones(m)).tolist() == [1] + [2] * m


@on_cpu
def test_what_is_captured_is_looked_at_for_each_size(provider):
    model = types.SimpleNamespace(weights=vf.arange(20.0), power=1)
    traces, jitted = counting(lambda x: (x * (model.weights * 2)[: x.shape[0]]) ** model.power)
    for n in range(3, 12):
        model.weights, model.power = vf.arange(20.0) + n, 1 + (n > 6)
        assert jitted(vf.ones(n)).tolist() == [(2 * (n + each)) ** model.power for each in range(n)]
    assert len(traces) == 4


@on_cpu
def test_an_int_in_a_dataclass_moves_on(provider):
    @dataclasses.dataclass(frozen=True)
    class State:
        position: int
        rows: vf.Array

    traces, jitted = counting(lambda state: State(state.position + 1, put(state.rows, state.position, 1)))
    state = State(2, vf.zeros(8))
    for _ in range(5):
        state = jitted(state)
    assert (state.position, state.rows.tolist(), len(traces)) == (7, [0, 0, 1, 1, 1, 1, 1, 0], 2)


KEEPING = [
    "kept.append(x.shape)", "kept.append(n + 1)", "held.last = n", "store['last'] = [n]", "store[n] = 1",
    "store.setdefault('all', []).append(n)", "held.last = vf.ones(n)", "kept.extend(x.shape)",
    "heapq.heappush(kept, n)", "held.last = lambda: n", "kept.append(ones(n))", "ones(n)", "global last; last = n",
    "(held if n else None).last = n", "max([held], key=id).last = n",
]  # fmt: skip


@on_cpu
@pytest.mark.parametrize("line", KEEPING)
def test_what_the_function_keeps_outside_has_plain_integers(provider, line):
    def state_after(wrapper):
        names = {"vf": vf, "kept": [], "store": {}, "held": types.SimpleNamespace(last=0), "last": 0}
        names["ones"] = ones = functools.cache(vf.ones)
        exec(f"import heapq\ndef function(x):\n n = x.shape[0]\n {line}\n return x + 1", names)
        function, found = wrapper(names["function"]), []
        for n in range(3, 8):
            assert function(vf.zeros(n)).tolist() == [1] * n
            state = names["kept"], names["store"], names["held"].last, names["last"], ones(n)
            found.append(json.dumps(state, default=lambda each: each() if callable(each) else each.tolist()))
        return found, ones.cache_info().currsize

    assert state_after(vf.jit) == state_after(lambda function: function)


@on_cpu
def test_a_log_shows_plain_integers(provider, caplog):
    jitted = vf.jit(lambda x, p: logging.getLogger("user").warning("%d %s %r", x.shape[0], p, p) or x + 1)
    for n in (2, 3):
        jitted(vf.ones(n), np.int8(n))
    assert {each.getMessage() for each in caplog.records} == {"2 2 np.int8(2)", "3 3 np.int8(3)"}


@on_cpu
def test_an_effect_that_only_some_sizes_have_happens_once(provider):
    model = types.SimpleNamespace(step=0, queue=[1, 2, 3])

    def function(x, k):
        if x.shape[0] > 3:
            model.step += 1
            x = x * model.step
        return x * model.queue.pop() if k > 3 else x

    jitted = vf.jit(function)
    found = [jitted(vf.ones(n), k)[0].item() for n, k in [(3, 2), (4, 2), (5, 2), (2, 3), (2, 4), (3, 5)]]
    assert (found, model.step, model.queue) == ([1, 1, 2, 1, 3, 2], 2, [1])


@on_cpu
@pytest.mark.parametrize("is_paired", [False, True])
def test_a_trace_that_is_given_up_leaves_nothing_half_done(provider, is_paired):
    model, lock, earlier = types.SimpleNamespace(mode="train", last=None), threading.Lock(), sys.gettrace()

    def function(x):
        if is_paired:
            mode, model.mode = model.mode, "test"
        with lock, contextlib.suppress(Exception):
            model.last = x.shape
        if is_paired:
            model.mode = mode
        return x + 1

    jitted = vf.jit(function)
    for n in range(2, 6):
        assert jitted(vf.zeros(n)).tolist() == [1] * n
        assert (model.mode, model.last, lock.locked(), sys.gettrace()) == ("train", (n,), False, earlier)


@on_cpu
def test_draws_go_on_as_in_the_plain_function(provider):
    def draws(wrapper):
        rng = vf.random.default_rng(0)
        function = wrapper(lambda x: nn.dropout(x, 0.5, rng=rng) + rng.normal(size=x.shape))
        return np.concatenate([function(vf.ones(n)).numpy() for n in (3, 4, 5, 1, 6, 3)])

    np.testing.assert_allclose(draws(vf.jit), draws(lambda function: function), rtol=1e-5)


@on_cpu
def test_a_bad_size_gets_the_plain_error_and_spoils_nothing(provider):
    traces, jitted = counting(lambda x, k: x[k] + x)
    jitted(vf.arange(5), 2)
    with pytest.raises(IndexError, match="index 9 is out of bounds for axis 0 with size 6"):
        jitted(vf.arange(6), 9)
    assert [jitted(vf.arange(n), n - 2)[0].item() for n in range(7, 12)] == [5, 6, 7, 8, 9]
    count = len(traces)
    assert jitted(vf.arange(20), 4)[0].item() == 4 and len(traces) == count
    with pytest.raises(IndexError, match="index 20 is out of bounds for axis 0 with size 20"):
        jitted(vf.arange(20), 20)

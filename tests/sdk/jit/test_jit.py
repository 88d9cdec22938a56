"""A jitted function gives what the plain one does."""

import collections
import gc
import math

import numpy as np
import pytest
from support.oracle import assert_same

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse._core.trees import Dataclasses, flatten

VALUES = np.arange(12).reshape(3, 4) / 7
Pair = collections.namedtuple("Pair", "first second")
on_cpu = pytest.mark.providers("cpu")


def counting(function):
    def counted(*args, **kwargs):
        counted.traces += 1
        return function(*args, **kwargs)

    counted.traces = 0
    return counted, vf.jit(counted)


def assert_same_trees(actual, expected):
    leaves, wanted = [], []
    assert flatten(actual, leaves, Dataclasses()) == flatten(expected, wanted, Dataclasses())
    for leaf, each in zip(leaves, wanted, strict=True):
        assert type(leaf) is type(each)
        assert_same(leaf, each)


def test_a_step_over_nested_parameters_is_traced_once_and_sent_as_one_message(provider):
    def step(params, batch, *, rate):
        error = batch.first @ params["w"][0] + params["b"] - batch.second
        slopes = {"w": [batch.first.T @ error], "b": error.sum(axis=0)}
        return {"w": [params["w"][0] - rate * slopes["w"][0]], "b": params["b"] - rate * slopes["b"]}, (error**2).mean()

    counted, jitted = counting(step)
    data = vf.asarray(VALUES, vf.float32)
    batch, ours = Pair(data, data[:, :2]), {"w": [vf.ones((4, 2))], "b": vf.zeros(2)}
    theirs = ours
    for turn in range(4):
        with session.lock:  # or the background thread might add a request of its own
            before = vf.stats()
            ours, loss = jitted(ours, batch, rate=0.01 / (1 + turn))
            after = vf.stats()
        theirs, expected = step(theirs, batch, rate=0.01 / (1 + turn))
        np.testing.assert_allclose(ours["w"][0].numpy(), theirs["w"][0].numpy(), rtol=1e-5)
        assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    changes = [after[name] - before[name] for name in ("requests", "plans_run", "plans_received")]
    assert (counted.traces, changes) == (1, [2, 1, 0])  # the other request is for the figures


def assign(x, v):
    (y := x.copy())[1] = v
    return y


def halve(x, v):
    v *= 0.5
    return x * v, v


WITH_A_FLOAT = [
    lambda x, v: (x * v, v - x, x / (1 - v**2), -v + abs(v) * x, 2**v * x, x**v, x > v, v >= x, VALUES * v * x),
    lambda x, v: (vf.where(x > 1, x, v), vf.clip(x, 0, v), vf.maximum(v, x), vf.where(v > 0.2, x, 0)),
    lambda x, v: (vf.full(3, v, x.dtype), vf.full_like(x, v), vf.asarray(v), vf.asarray(v, vf.float64)),
    lambda x, v: (vf.asarray(v) * x, vf.pad(x, 1, constant_values=v), vf.stack([x[0, 0], v])),
    lambda x, v: (vf.sqrt(v) * x, np.sqrt(v) * x, np.float32(3) * v * x, np.add(x, v), v + 1),
    lambda x, v: (vf.image_normalize(x, gain=v, eps=v / 10), vf.asarray([v, 1.0]), vf.isclose(x, v), vf.dot(x, v)),
    lambda x, v: (np.clip(v, 0, 1) * x, np.where(v > 0.2, v, 0) * x, round(v, 2) * x, divmod(v, 0.3)[1] * x),
    lambda x, v: (x * [v, 0.1, 2, v], np.linspace(0, v, 4) * x, vf.clip(v, x, None), vf.clip(v, 0, 1)),
    lambda x, v: (x * ((v < 0.2) * v), x * (v > 0.2), vf.where((v > 0) & (v < 0.2), x, v)),
    lambda x, v: (v > 0.2, vf.asarray([v > 0.2]), (x > 1) | (v > 0.2), (v > 0.2) ^ (x > 1)),
    lambda x, v: (VALUES * x * ((v > 0) + (v > 0.2)), (1 - (v > 0.2)) * VALUES * x),
    lambda x, v: x.astype(np.result_type(x, v)),
    assign,
    halve,
]  # fmt: skip


@on_cpu
@pytest.mark.parametrize("function", WITH_A_FLOAT)
@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8"])
def test_a_float_stays_live_with_its_precision_and_its_weak_dtype(provider, function, dtype):
    x, (counted, jitted) = vf.asarray(VALUES, dtype), counting(function)
    for value in (0.1, 1 / 3):
        assert_same_trees(jitted(x, value), function(x, value))
    assert counted.traces == 1


@on_cpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x + t, lambda x, t: vf.asarray(t), lambda x, t: vf.asarray([[t, t + 30], [1 + t, t]]),
        lambda x, t: vf.where(x > 0, t, t + 1), lambda x, t: vf.full(2, t), lambda x, t: vf.linspace(t, t + 10, 3),
        lambda x, t: x * [t, t + 1, t], lambda x, t: vf.maximum(x, t), lambda x, t: np.where(x > 0, t, 0.0) + (x - t),
        lambda x, t: vf.random.default_rng(0).uniform(t, t + 10, 3), lambda x, t: vf.stack([t, t + 1]) + x[:2],
        lambda x, t: vf.searchsorted(vf.asarray([1767000064], vf.float32), t + 60) + vf.asarray(t),
    ],
)  # fmt: skip
def test_a_float_that_float32_would_lose_gets_a_trace_of_its_own(provider, function):
    x, (counted, jitted) = vf.asarray([0, 1, 2], vf.int16), counting(function)
    for t in (0.5, 1767000030.0, 1.5, 1767000031.0, 2.5):
        assert_same_trees(jitted(x, t), function(x, t))
    assert counted.traces == 2


@on_cpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: x * (1 - (v > 1)),
        lambda x, v: x * ((v > 1) + (v > 0)) * -(v > 1),
        lambda x, v: vf.maximum(x, (v > 1) * 3 * 0.5),
        lambda x, v: x * (v == "auto") + (v not in (None, "auto")),
    ],
)
def test_what_python_makes_of_a_float_by_comparing_it_widens_nothing(provider, function):
    x, (counted, jitted) = vf.asarray(VALUES, vf.float32), counting(function)
    for value in (0.5, 2.0, -1.0, 3.0):
        assert_same(jitted(x, value), function(x, value))
    assert counted.traces == 1


def test_a_negative_power_of_an_int_is_a_float(provider):
    jitted = vf.jit(lambda x, v: x * 2 ** -(v > 1))
    assert [jitted(vf.ones(()), value).item() for value in (0.5, 2.0, 0.0)] == [1, 0.5, 1]


@on_cpu
def test_a_float_that_needs_another_trace_costs_no_draw(provider):
    def draws(wrapper):
        rng = vf.random.default_rng(0)
        function = wrapper(lambda t: rng.random(2) + rng.uniform(t, t + 1, 2))
        return [function(t) for t in (0.5, 1e9, 1.5, 2e9)]

    assert_same_trees(draws(vf.jit), draws(lambda function: function))


@on_cpu
@pytest.mark.parametrize("is_captured", [False, True])
def test_arrays_keep_their_order_in_memory(provider, is_captured):
    def results(wrapper):
        found, held = [], []

        @wrapper
        def function(x):
            x = held[-1] if is_captured else x
            y = x * 2
            y.ravel()[1] = 9
            return x[1:, ::2], x.T, x.ravel("K"), y, (z := x + 1), z[1]

        for order in "CFC":
            held.append(vf.asarray(np.array(VALUES, order=order)))
            parts = function(held[-1])
            for number, each in enumerate(parts):
                each.ravel()[1] = number
            found += [*parts, held[-1]]
        return found

    assert_same_trees(results(vf.jit), results(lambda function: function))


@on_cpu
def test_a_float_that_a_pattern_looked_at_is_looked_at_again(provider):
    jitted = vf.jit(lambda x, power: ((x - x.mean()) ** power).mean())
    for power in (2.0, 4.0, 2.0):
        assert float(jitted(VALUES, power)) == pytest.approx(((VALUES - VALUES.mean()) ** power).mean())


@on_cpu
def test_the_signature_is_shapes_dtypes_nesting_and_all_that_is_not_live(provider):
    counted, jitted = counting(lambda x, other=None: other)
    x = vf.asarray(VALUES)
    others = [None, 1, True, 2, "1", 1.5, [1.5], (1.5,), {"a": 1.5}, {"b": 1.5}, np.int64(1), len]
    for _ in range(2):
        for other in others:
            assert jitted(x, other) == other and type(jitted(x + 1, other)) is type(other)
        jitted(x.T), jitted(x.astype(vf.float32)), jitted(VALUES, None)
    assert counted.traces == len(others) + 2
    with pytest.raises(TypeError, match="a set is neither"):
        jitted(x, {1})


@on_cpu
def test_results_that_no_kernel_makes(provider):
    captured = vf.asarray(VALUES)

    def function(x, empty, scalar):
        y = x + 1
        return (
            x,
            x.reshape(-1),
            x.T,
            y,
            y,
            y.ravel(),
            captured,
            empty * 2,
            x[:0],
            vf.ones(2),
            vf.asarray(3),
            scalar,
            "text",
        )

    jitted = vf.jit(function)
    for factor in (1, 2):
        arguments = (captured * factor).T, vf.zeros((0, 3)), captured.sum() * factor
        assert_same_trees(jitted(*arguments), function(*arguments))


@on_cpu
def test_captured_arrays_are_computed_once(provider):
    weights = vf.asarray(VALUES)
    gram = weights.T @ weights
    jitted = vf.jit(lambda x: x + gram[0] + weights[0, 1] + float(weights.max()))
    first = jitted(x := vf.asarray(VALUES)).numpy()
    before = vf.stats()["groups_run"]["cpu"]
    assert_same(jitted(x), first)
    assert vf.stats()["groups_run"]["cpu"] == before + 1


@on_cpu
def test_what_needs_only_captured_arrays_is_computed_again_only_when_they_change(provider):
    def function(x):
        gram = held["weights"].T @ held["weights"]
        return x * vf.sqrt(held["scale"]) + gram[0], gram

    def groups_of_a_call():
        before = vf.stats()["groups_run"]["cpu"]
        found = jitted(x)
        count = vf.stats()["groups_run"]["cpu"] - before
        assert_same_trees(found, function(x))
        found[1][...] = 0
        return count

    x, held = vf.asarray(VALUES), {"weights": vf.asarray(VALUES), "scale": vf.asarray([4.0], vf.float64)}
    counted, jitted = counting(function)
    groups_of_a_call()
    assert groups_of_a_call() == 1
    held["weights"] *= 2
    assert groups_of_a_call() > 1 == groups_of_a_call()
    held["scale"] = vf.asarray([9.0], vf.float64)
    assert groups_of_a_call() > 1 == groups_of_a_call()
    assert counted.traces == 1
    gc.collect()  # earlier tests' arrays
    before = vf.stats()["arrays"]
    held.clear()
    assert vf.stats()["arrays"] == before - 4  # the two, and the two that were made of them


@on_cpu
def test_writes_to_an_argument_reach_the_caller(provider):
    @vf.jit
    def scatter(state, index, step):
        state["x"][index] = -1
        state["x"] += step

    x, expected = vf.asarray(VALUES), VALUES.copy()
    for row in (0, 2):
        scatter({"x": x[:, 1:]}, vf.asarray([row]), 0.5)
        scatter.__wrapped__({"x": expected[:, 1:]}, [row], 0.5)
    assert_same(x, expected)


@on_cpu
@pytest.mark.parametrize("convert", [vf.asarray, np.array])
def test_results_share_memory_as_those_of_the_plain_function_do(provider, convert):
    def function(x):
        x[0] += 1
        y = x * 2
        z = y + 1j
        return x, x[1:].T, y, y, y[1], z, z.imag[::-1], np.ones(2)

    def writing(function):
        function(convert(VALUES))[-1][0] = 5
        results = function(vf.asarray(VALUES))
        for number, each in enumerate(results):
            each[0] += number
        return results

    assert_same_trees(writing(vf.jit(function)), writing(function))
    assert_same(vf.jit(function)(convert(VALUES))[1], function(VALUES.copy())[1])
    assert vf.jit(function)(x := vf.asarray(VALUES))[0] is x


@on_cpu
@pytest.mark.parametrize("convert", [vf.asarray, np.array])
def test_a_write_that_a_replay_would_miss_is_refused_and_changes_nothing(provider, convert):
    @vf.jit
    def exchange(a, b):
        a += b
        b += a

    x, total = convert(VALUES), vf.zeros(4)
    exchange(x[:2].copy(), x[1:])
    before = np.array(x)
    for a, b in [(x, x), (x[:2], x[1:])]:
        with pytest.raises(vf.TracingError, match="shares memory"):
            exchange(a, b)
    for write in [
        lambda y: total.fill(1),
        lambda y: np.add.at(total[1:], [0], y[0, 0]),
        lambda y: total[None][y.argmin()].fill(1),
    ]:
        with pytest.raises(vf.TracingError, match="captured"):
            vf.jit(write)(x)
    assert_same(x, before)
    assert total.tolist() == [0] * 4
    exchange(x[:, ::2], x[:, 1::2])
    assert_same(x[:, ::2], before[:, ::2] + before[:, 1::2])


@on_cpu
def test_one_of_numpys_floats_is_a_scalar(provider):
    x = vf.asarray(VALUES)
    assert_same(vf.jit(halve)(x, np.float64(0.1))[0], VALUES * 0.05)


@on_cpu
def test_an_object_is_traced_again_when_what_it_holds_has_changed(provider):
    class Layer:
        __slots__ = ("weights",)

    class Model:
        def __init__(self):
            self.layers, self.rate, self.bias, self.whole = [Layer()], 0.5, np.zeros(4), self
            self.layers[0].weights = vf.ones(4)

    counted, jitted = counting(lambda model, x: x * model.layers[0].weights * model.rate + model.bias)
    model, x = Model(), vf.asarray(VALUES)
    changes = [
        lambda: setattr(model, "rate", 2), lambda: model.bias.fill(1), lambda: model.layers[0].weights[1:].fill(3),
        lambda: setattr(model.layers[0], "weights", vf.zeros(4)),
    ]  # fmt: skip
    for change in changes:
        change()
        for _ in range(2):
            assert_same(jitted(model, x), VALUES * model.layers[0].weights.numpy() * model.rate + model.bias)
    assert counted.traces == 2  # its own arrays are live


def test_arguments_whose_values_a_trace_would_freeze_are_refused():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return VALUES

    for value, cure in [
        (np.random.default_rng(0), "vf.random"),
        (np.random.RandomState(0), "vf.random"),
        (Tensor(), "vf.asarray"),
        (iter([1]), "its items"),
    ]:
        with pytest.raises(TypeError, match=cure):
            vf.jit(lambda each: 0)(value)


def test_random_state_stays_live_and_follows_the_plain_stream(provider):
    def draws(wrapper):
        captured, given = vf.random.default_rng(1), [vf.random.default_rng(seed) for seed in (2, 3)]

        @wrapper
        def function(rng, scale):
            return captured.random(5) * scale, rng.random(5), captured.random(5), vf.random.default_rng(4).random(5)

        return [function(given[turn % 2], 1.0 + turn) for turn in range(3)], captured.random(5)

    assert_same_trees(draws(vf.jit), draws(lambda function: function))
    unseeded = vf.jit(lambda scale: vf.random.default_rng().normal(0, scale, 5))
    assert unseeded(1.0).tolist() != unseeded(1.0).tolist()


@on_cpu
@pytest.mark.parametrize(
    "read",
    [
        lambda x, v: float(x.sum()), lambda x, v: np.asarray(x), lambda x, v: x[x > 0], lambda x, v: print(x),
        lambda x, v: 1 if v > 0 else 2, lambda x, v: math.sqrt(v), lambda x, v: vf.publish("x", x),
    ],
)  # fmt: skip
def test_reading_a_value_inside_is_a_clear_error(provider, read):
    with pytest.raises(vf.TracingError, match="jit"):
        vf.jit(read)(vf.asarray(VALUES), 1.0)


@on_cpu
def test_a_function_that_only_numpy_has_is_named(provider):
    with pytest.raises(vf.TracingError, match=r"no numpy\.i0"):
        vf.jit(np.i0)(VALUES)


@on_cpu
def test_what_leaks_from_a_trace_is_an_error_and_never_a_stale_value(provider):
    leaked, x = [], vf.asarray(VALUES)
    vf.jit(lambda x, v: leaked.extend([x.sum(), v, x * v]))(x, 1.0)
    for each in leaked:
        for use in (vf.eval, float, vf.jit(lambda y: y + 1), lambda y: vf.jit(lambda: x + y)()):
            with pytest.raises(vf.TracingError):
                use((each + 1).sum())
    with pytest.raises(vf.TracingError, match="changed a list or dict"):
        vf.jit(lambda state: state.update(x=state["x"] + 1))({"x": x})


@on_cpu
def test_long_loops_eval_and_other_jitted_functions_are_traced_through(provider):
    increment = vf.jit(lambda x, step: x + step)

    @vf.jit
    def many(x, step):
        for _ in range(5000):
            x = increment(x, step)
        vf.eval(x)
        return x

    assert [many(vf.zeros(2), step).tolist() for step in (1.0, 2.0)] == [[5000] * 2, [10_000] * 2]


def test_it_is_traced_again_for_a_new_daemon(start_daemon):
    daemon, jitted = start_daemon(), vf.jit(lambda x: x + VALUES)
    jitted(VALUES)
    daemon.kill()
    daemon.start()
    assert_same(jitted(VALUES), 2 * VALUES)


@on_cpu
@pytest.mark.parametrize(
    "function",
    [lambda x, t: x * (2 if isinstance(t * 2, float) else 3), lambda x, t: x.astype(vf.result_type(x, t))],
)
def test_a_live_float_passes_for_a_float(provider, function):
    x = vf.ones(2, vf.float16)
    assert_same(vf.jit(function)(x, 0.5), function(x, 0.5))

"""What `grad` takes and gives, and how it gets on with reads, long loops, threads and `jit`."""

import gc
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.oracle import assert_same, assert_within, normal, whole

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse._core import tape
from vkfuse._core.history import MAX_NODES
from vkfuse._core.tape import with_gradient
from vkfuse_plan import graph
from vkfuse_plan.graph import Node

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]

X = np.float32([1, -2, 3])
NAN, INF = np.nan, np.inf
Layer = namedtuple("Layer", "weight bias")


def squares(x):
    return (x * x).sum()


def test_a_gradient_has_the_nesting_shapes_and_dtypes_of_its_argument():
    params = {
        "layers": [Layer(vf.asarray(X, np.float16), None)],
        "pair": (2.0, X.astype(float)),
        "idle": vf.ones((2, 0)),
    }
    found = vf.grad(lambda p: p["pair"][0] * (p["layers"][0].weight * p["pair"][1]).sum())(params)
    assert (list(found), type(found["layers"]), type(found["pair"])) == (list(params), list, tuple)
    assert found["layers"][0].bias is None
    assert_same(found["layers"][0].weight, np.float16(2 * X))
    assert_same(found["pair"][0], np.float32(14))
    assert_same(found["pair"][1], 2 * X.astype(float))
    assert_same(found["idle"], np.zeros((2, 0), np.float32))


def test_argnums_aux_and_keywords():
    def f(x, count, y, *, scale):
        return scale * count * (x * y).sum(), {"product": x * y, "name": "kept"}

    (value, aux), (by_y, by_x) = vf.value_and_grad(f, (-1, 0), has_aux=True)(X, 2, X + 1, scale=3)
    assert (float(value), aux["name"]) == (96, "kept")
    assert_same(aux["product"], X * (X + 1))
    assert_same(by_x, 6 * (X + 1))
    assert_same(by_y, 6 * X)
    gradient, aux = vf.grad(f, 2, True)(X, 1, X, scale=1)
    assert_same(gradient, X)
    assert vf.grad(f).__name__ == "f"


@pytest.mark.parametrize("make", [vf.asarray, lambda x: vf.asarray(x) * 1, lambda x: vf.asarray(x[::-1])[::-1]])
def test_only_the_argument_counts_where_its_array_is_also_used_in_another_way(make):
    x = make(X)
    assert_same(vf.grad(lambda a, b: (a * b * x).sum())(x, x), X * X)
    first, second = vf.grad(lambda pair: (pair[0] + 2 * pair[1]).sum())([x, x])
    assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)


@pytest.mark.parametrize("make", [vf.asarray, lambda x: vf.asarray(x) * 1])
def test_writes_to_an_argument_count_and_stay_inside(make):
    def f(x):
        x[[0]] = 5
        x[1:] *= 2
        return squares(x)

    x = make(X)
    gradient = vf.grad(f)(x)
    gradient[0] += 1
    assert (gradient.tolist(), x.tolist()) == ([1, -16, 24], X.tolist())


def test_a_result_that_ignores_the_argument_has_a_gradient_of_zero():
    for f in (lambda x: vf.asarray(1.0), lambda x: 0.0, lambda x: (x > 0).mean(), lambda x: x.argmax() * 0.5):
        assert_same(vf.grad(f)(X), np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vf.grad(lambda x: x * 2)(X), ValueError, r"a scalar, not shape \(3,\)"),
        (lambda: vf.grad(lambda x: x[:1])(X), ValueError, r"a scalar, not shape \(1,\)"),
        (lambda: vf.grad(lambda x: (x.sum(), 1))(X), ValueError, "not a tuple: has_aux"),
        (lambda: vf.grad(lambda x: None)(X), TypeError, "not a NoneType"),
        (lambda: vf.grad(squares, has_aux=True)(X), TypeError, r"must return \(value, aux\)"),
        (lambda: vf.grad(lambda x: x.argmax())(X), TypeError, "a real float, not int64"),
        (lambda: vf.grad(lambda x: x.sum() * 1j)(X), TypeError, "a real float, not complex64"),
        (lambda: vf.grad(squares)(vf.arange(3)), TypeError, "not by int64"),
        (lambda: vf.grad(squares)(3), TypeError, "not by int64"),
        (lambda: vf.grad(squares)({"name": "x"}), TypeError, "not by a str"),
        (lambda: vf.grad(squares, 1)(X), TypeError, "has 1 positional"),
        (lambda: vf.grad(squares, (0, -1))(X), ValueError, "twice"),
        (lambda: vf.grad(X), TypeError, "takes a function"),
        (lambda: vf.stop_gradient([SimpleNamespace(weight=X)]), TypeError, "not a SimpleNamespace"),
    ],
)
def test_bad_calls_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not tape.tapes


def _into_numpy(x):
    y = x.copy()
    np.copyto(y[:1], np.i0(x[:1]))
    return y


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: x + np.i0(x), "numpy.i0"),
        (lambda x: x + np.spacing(x), "spacing"),
        (_into_numpy, "numpy.(i0|copyto)"),
        (lambda x: np.histogram(x, 2)[1], "numpy.histogram"),
        (lambda x: vf.quantile(x, x[0] / 2), "q of quantile"),
        (lambda x: vf.arange(x[0], 3), "arange"),
        (lambda x: vf.pad(x, 1, constant_values=(x[0], 0)), "pad"),
        (lambda x: vf.linalg.svd(x[:, None]).U, "svd"),
        (lambda x: vf.linalg.qr(x[:, None], "complete").Q, "qr"),
        (lambda x: vf.linalg.eigvalsh(vf.diag(x + 0j)), "eigvalsh"),
        (lambda x: wrap(Node("novelty", (x.node,), x.shape, x.dtype)), "novelty"),
    ],
)
def test_a_missing_rule_is_an_error_that_names_the_operation(f, name):
    with pytest.raises(TypeError, match=f"grad: .*{name}"):
        vf.grad(lambda x: f(x).sum())(X)


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
def test_host_values_are_welcome_where_no_gradient_reaches_them():
    def f(x):
        scale, mask = float(vf.stop_gradient(x).max()), x > x.mean()
        return (x * scale * mask + vf.stop_gradient(np.i0(x))).sum(), np.i0(x)

    assert vf.grad(f, has_aux=True)(X)[0].tolist() == [3, 0, 3]


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (abs, [0, -1], [0, -1]),
        (lambda x: x**2 + x**3 + x**1 + x**0, [0, -2], [1, 9]),
        (lambda x: x ** vf.asarray([0.0, 4.0]), [0, -1], [0, -4]),
        (lambda x: vf.asarray([0.0, 0.0]) ** x, [0, 2], [0, 0]),
        (vf.sqrt, [0, 4], [INF, 0.25]),
        (lambda x: vf.maximum(x, 1), [0, 1, 2, NAN], [0, 0.5, 1, 1]),
        (lambda x: vf.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (vf.max, [3, 1, 3], [0.5, 0, 0.5]),
        (vf.min, [1, NAN], [0, 1]),
        (np.maximum.accumulate, [2, 2, 1], [1, 2, 0]),
        (lambda x: vf.sort(x) * X, [5, 5, 0], [-2, 3, 1]),
        (vf.prod, [0, 2, 3], [6, 0, 0]),
        (vf.prod, [1e-30, 1e-30, 1], np.float32([1e-30, 1e-30, 0])),
        (vf.std, [2, 2], [0, 0]),
        (vf.linalg.norm, [0, 0], [0, 0]),
        (lambda x: vf.linalg.norm(x, 3), [0, 0], [0, 0]),
        (lambda x: vf.hypot(x[0], x[1]) + vf.atan2(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: vf.where(x > 0, vf.log(x), 0), [-1, 2], [0, 0.5]),
        (lambda x: vf.nansum(x) + vf.nanmax(x) + vf.nanvar(x), [NAN, 1, 3], [0, 0, 3]),
        (lambda x: vf.logaddexp(x, 0), [-200, 0, INF], [0, 0.5, 1]),
        (lambda x: vf.linalg.det(vf.diag(x)), [0, 2, 4], [8, 0, 0]),
        (lambda x: vf.linalg.pinv(vf.diag(x)), [2, 2], [-0.25, -0.25]),
        (lambda x: vf.linalg.eigh(vf.diag(x))[0], [1, 1], [1, 1]),
        (lambda x: vf.linalg.eigh(vf.diag(x))[1][:, -1] ** 2, [1, 1, 2], [0, 0, 0]),
        (lambda x: x.var(), [5000, 5001, 5002, 5001], [-0.5, 0, 0.5, 0]),
    ],
)
def test_ties_kinks_and_masked_branches(f, x, expected):
    assert_same(vf.grad(lambda x: f(x).sum())(np.float32(x)), np.float32(expected))


def test_a_complex_argument_gets_the_direction_of_steepest_ascent():
    assert vf.grad(lambda z: 2 * z.real + 3 * z.imag)(1j).item() == 2 + 3j


def test_stop_gradient():
    def f(x):
        held = vf.stop_gradient({"x": x[::-1], "count": 2})
        return (held["count"] * held["x"][::-1] * x).sum()

    assert_same(vf.grad(f)(X), 2 * X)
    assert_same(vf.grad(lambda x: vf.grad(f)(x).sum())(X), 0 * X)
    assert_same(vf.stop_gradient(vf.asarray(X)), X)


def test_nested_gradients_keep_their_variables_apart():
    assert float(vf.grad(lambda x: x * vf.grad(lambda y: x + y)(x))(2.0)) == 1
    assert float(vf.grad(lambda x: x * vf.grad(lambda y: x * y * y)(x))(2.0)) == 24
    assert float(vf.grad(vf.grad(vf.grad(lambda x: x**4)))(2.0)) == 48
    assert float(vf.grad(lambda x: vf.value_and_grad(lambda y: y * x)(3.0)[0])(2.0)) == 3


def test_what_an_inner_gradient_stopped_stays_stopped_for_the_outer_one():
    def f(x):
        _, held = vf.grad(lambda y: (y.sum(), vf.stop_gradient(x * y)), has_aux=True)(x)
        held[[0]] = x[0]
        return held.sum()

    assert vf.grad(f)(X).tolist() == [1, 0, 0]


def _doubled_slope(x):
    return wrap(with_gradient(x.node, [x.node], lambda grad, out, _: [graph.apply("multiply", grad, 2)]), x)


def test_a_rule_of_its_own_survives_views_scatters_and_reads():
    def f(x):
        y, z = _doubled_slope(x[::-1]), _doubled_slope(x * 1)
        str(y)
        z[[0]] = 0
        return y[::2].sum() + z.sum()

    assert vf.grad(f)(X).tolist() == [2, 2, 4]
    x = vf.asarray(X)
    assert _doubled_slope(x).node is x.node
    with pytest.raises(ValueError, match=r"gave float32 \(\) for an input of float32 \(3,\)"):
        vf.grad(lambda x: wrap(with_gradient(x.sum().node, [x.node], lambda grad, *_: [grad])))(X)


def test_values_can_be_read_inside(capsys):
    def f(x):
        y = x * x
        vf.eval(y, view := y[1:])
        print(y, f"{y.sum():.0f}")
        while y.sum() < 50:
            y = y * 2
        return (y * x).sum() + view.sum()

    assert_same(vf.grad(f)(X), np.float32([12, 44, 114]))
    assert capsys.readouterr().out == "[1. 4. 9.] 14\n"
    assert_same(vf.grad(lambda x: vf.grad(f)(x).sum())(X), np.float32([24, -46, 74]))


def test_a_long_loop_flushes_both_ways_and_leaves_nothing_behind():
    steps, start, rate = 2 * MAX_NODES, vf.asarray(np.float64([1, 2])), vf.asarray(np.float64([1.0001, 0.9999]))

    def f(x, rate):
        for _ in range(steps):
            x = x * rate
        return x.sum()

    gc.collect()
    before = vf.stats()
    gc.disable()
    try:
        value, (by_x, by_rate) = vf.value_and_grad(f, (0, 1))(start, rate)
        assert max(len(graph.toposort([each.node])) for each in (value, by_x, by_rate)) < 2 * MAX_NODES
        vf.eval(value, by_x, by_rate)
        assert vf.stats()["arrays"] == before["arrays"] + 3
    finally:
        gc.enable()
    np.testing.assert_allclose(by_x.numpy(), rate.numpy() ** steps, 1e-11)
    np.testing.assert_allclose(by_rate.numpy(), steps * rate.numpy() ** (steps - 1) * [1, 2], 1e-11)


def test_a_loop_with_its_own_update_reuses_its_plans():
    x, weight, received = vf.asarray(normal(8, 4)), vf.asarray(normal(4, 4)), []
    for _ in range(20):
        loss, gradient = vf.value_and_grad(lambda weight: squares(vf.tanh(x @ weight)))(weight)
        weight -= 0.01 * gradient
        float(loss)
        received.append(vf.stats()["plans_received"])
    assert received[-1] == received[5]


def test_what_no_gradient_can_reach_is_freed_inside():
    def f(x):
        counts, guess = [], x
        for _ in range(12):
            guess = vf.stop_gradient(guess * 0.5 + x)
            vf.eval(guess)
            counts.append(vf.stats()["arrays"])
        assert counts[-1] == counts[2]
        return (guess * x).sum()

    gc.collect()  # earlier tests' arrays
    assert_within(vf.grad(f)(X), 2 * X, 1e-2)


def test_ten_times_the_steps_cost_ten_times_the_calls():
    def calls(rows):
        count, x = 0, vf.asarray(whole(rows, 2))

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            gradient = vf.grad(lambda x: sum(squares(row) for row in x))(x)
        finally:
            sys.setprofile(None)
        nodes = graph.toposort([gradient.node])
        return count, sum(node.size for node in nodes)

    few, many = calls(20), calls(200)
    assert many[0] < 12 * few[0]
    assert many[1] < 15 * few[1]  # one more level of concatenation


def test_other_threads_may_work_for_the_function_or_differentiate_their_own():
    doubled = vf.jit(lambda x: x * 2)

    def part(x):
        y = doubled(x * x)
        str(y)
        return y.sum() + vf.grad(lambda z: (z * x).sum())(x).sum()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: vf.grad(lambda x: pool.submit(part, x).result())(X * n), range(3)))
    for n, gradient in enumerate(found):
        assert_same(gradient, 4 * n * X + 1)


def test_jit_of_grad_is_traced_once_and_floats_stay_live():
    traces = []

    def f(x, scale):
        traces.append(x)
        return scale * squares(x)

    step = vf.jit(vf.value_and_grad(f, (0, 1)))
    for n in (1.0, 2.0, 3.0):
        value, (by_x, by_scale) = step(X * n, n)
        assert (float(value), float(by_scale)) == (14 * n**3, 14 * n**2)
        assert_same(by_x, 2 * n * n * X)
    assert len(traces) == 1


def test_grad_of_jit_reaches_arguments_and_captured_arrays():
    jitted = vf.jit(squares)
    assert float(jitted(X)) == 14
    for _ in range(2):
        assert_same(vf.grad(jitted)(X), 2 * X)
        assert_same(vf.grad(lambda x: vf.jit(lambda y: (x * y).sum())(vf.asarray(X)))(X), X)
    assert_same(vf.jit(vf.grad(lambda x: vf.jit(vf.grad(jitted))(x * x).sum()))(X), 4 * X)


def test_a_random_draw_is_the_same_in_both_passes():
    rng = vf.random.default_rng(0)

    def f(scale):
        noise = rng.normal(0, scale, 3)
        return noise.sum(), noise

    gradient, noise = vf.grad(f, has_aux=True)(2.0)
    assert float(gradient) == pytest.approx(noise.numpy().sum() / 2)


def test_a_bad_index_fails_the_gradient_too():
    gradient = vf.grad(lambda x: x[vf.asarray([0, 7])].sum())(X)
    with pytest.raises(IndexError, match="index 7"):
        gradient.numpy()


def test_float16_sums_of_gradients_are_taken_in_float32():
    x = vf.asarray(normal(5000), np.float16)
    assert_same(vf.grad(lambda bias: (x + bias).sum())(np.float16(0)), np.float16(5000))


def test_a_jitted_function_in_another_thread_may_capture_a_variable():
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(vf.jit(lambda y: (x * y).sum()), X).result()

    assert_same(vf.grad(f)(X), X)


@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x[:1]])
def test_the_uses_of_a_float16_add_up_in_float32(pick):
    def f(x):
        return sum((pick(x) * weight).sum() for weight in (1, 1, 2048, 1, 1))

    assert_same(vf.grad(f)(np.float16([1, 1]))[0], np.float16(2052))

"""Arrays that a jitted function captures are live inputs of its plan."""

import functools
import gc
import types
import weakref

import numpy as np
import pytest
from support.oracle import assert_same

import vkfuse as vf
import vkfuse.numpy as vnp

X = np.arange(6.0).reshape(2, 3)
on_cpu = pytest.mark.providers("cpu")


def test_writes_and_new_arrays_need_no_new_trace(provider):
    w, traces = vf.asarray(X, vf.float32), []
    model = types.SimpleNamespace(copy=w.copy(), row=w[1], turned=w.T, scale=vf.asarray(2.0), all={"b": [vf.ones(3)]})

    def function(x):
        traces.append(1)
        return x * w + model.copy + model.row + model.turned.T[::-1] * model.scale + model.all["b"][0], w * 2

    def scale():
        nonlocal w
        w *= 5

    def rebind():
        nonlocal w
        w = w + 1

    jitted, x = vf.jit(function), vf.asarray(X, vf.float32)
    changes = [
        lambda: None, scale, lambda: model.row.fill(3), lambda: model.copy.fill(1), rebind, lambda: model.scale.fill(4),
        lambda: setattr(model, "all", {"b": [vf.zeros(3)]}), lambda: setattr(model, "row", w[0]),
    ]  # fmt: skip
    for change in changes:
        change()
        for ours, plain in zip(jitted(x), function(x), strict=True):
            assert_same(ours, plain)
    assert len(traces) == 1 + len(changes)


@on_cpu
def test_another_shape_dtype_or_kind_is_traced_again(provider):
    model = types.SimpleNamespace()
    jitted = vf.jit(function := lambda x: x * model.w + model.tied)
    for model.w in (vf.ones(3), vf.ones((2, 1)), vf.ones(3, vf.float64), 2.0, np.ones(3), vf.ones((0, 1, 1))):
        for tied in (model.w, model.w + 1):
            model.tied = tied
            assert_same(jitted(x := vf.asarray(X, vf.float32)), function(x))


@on_cpu
@pytest.mark.parametrize(
    "read", [lambda w: float(w.max()), lambda w: np.asarray(w), lambda w: 1 if w[0, 0] else 2, lambda w: w[w > 2].size]
)
def test_one_whose_values_are_read_is_traced_again_when_it_changes(provider, read):
    w, traces = vf.asarray(X) * 2, []
    jitted = vf.jit(lambda x: traces.append(1) or x * read(w))
    for _ in range(2):
        for _ in range(2):
            assert_same(jitted(X), X * read(w))
        w += 3
    assert len(traces) == 2


@on_cpu
def test_a_huge_broadcast_is_not_stored(provider):
    w = vf.ones(3)
    wide = vf.broadcast_to(w, (1 << 36, 3))
    jitted = vf.jit(lambda x: x + wide[5])
    for _ in range(2):
        w += 1
        assert_same(jitted(X), X + w.numpy())


@on_cpu
def test_they_are_live_inside_and_outside_grad(provider):
    w = vf.asarray(X)
    inside = vf.jit(vf.grad(lambda x: ((x * w).sum(), w), has_aux=True))
    outside = vf.grad(vf.jit(lambda x: (x * w).sum()))
    by_captured = vf.jit(lambda x: vf.grad(lambda v: (x * v * v).sum())(w))
    for _ in range(2):
        assert_same(inside(X)[0], w), assert_same(outside(X), w), assert_same(by_captured(X), 2 * X * w)
        assert inside(X)[1] is w
        w *= 5


@on_cpu
def test_a_name_is_looked_up_at_each_call(provider):
    traces = []

    @vf.jit
    def function(x):
        traces.append(1)
        try:
            return x * vf.lookup("weights of jit") + vf.lookup("weights of jit")
        except KeyError:
            return -x

    listed = vf.jit(lambda: "weights of jit" in vf.published())
    assert_same(function(X), -X)
    assert not listed()
    for factor in (2, 3):
        vf.publish("weights of jit", X * factor)
        assert_same(function(X), (X + 1) * X * factor)
    assert listed()
    vf.unpublish("weights of jit")
    assert_same(function(X), -X)
    assert len(traces) == 2


@on_cpu
@pytest.mark.parametrize("convert", [vf.asarray, np.array])
@pytest.mark.parametrize("part", [lambda w: w, lambda w: w[::-1]])
def test_a_write_to_an_argument_shows_in_the_same_array_that_is_captured(provider, convert, part):
    def results(wrapper):
        w = convert(X)

        @wrapper
        def function(x):
            x += 1
            return (x * w).sum()

        return [float(function(x)) for x in (convert(X), part(w), part(w), convert(X))], w.tolist()

    assert results(vf.jit) == results(lambda function: function)


@on_cpu
def test_results_share_memory_with_what_they_were_taken_from(provider):
    def results(wrapper):
        w, x = vf.asarray(X), vf.asarray(X)

        @wrapper
        def function(x, y):
            z = x * 2
            return w, w.T[1:], x[y.argmax()], w[y.argmin()][1:], z, z[y.argmax()]

        for y in ([0, 1], [1, 0]):
            found = function(x, vf.asarray(y))
            for number, each in enumerate(found):
                each += number + 1
        return [each.tolist() for each in (w, x, *found)]

    assert results(vf.jit) == results(lambda function: function)


@on_cpu
def test_what_the_function_keeps_of_them_is_what_the_plain_function_would_keep(provider):
    class Model:
        def __init__(self):
            self.w = vf.asarray(X)

        turned = functools.cached_property(lambda self: self.w.T)
        doubled = functools.cached_property(lambda self: self.w * 2)
        rng = functools.cached_property(lambda self: vf.random.default_rng(7))

        def __call__(self, x):
            return x + self.turned.T + self.doubled + self.rng.integers(100, size=3)

    ours, plain = Model(), Model()
    jitted = vf.jit(ours)
    for _ in range(3):
        assert_same(jitted(X), plain(X))
        ours.w *= 5
        plain.w *= 5


@on_cpu
def test_a_trace_keeps_no_array_or_object_alive(provider):
    class Model:
        def __init__(self):
            self.w, self.layers, self.host = vf.asarray(X), [{"b": vf.asarray(X)}], X.copy()

        def __call__(self, x):
            return x * self.w.T.T + sum(each["b"] for each in self.layers) * self.host

    def references(m):
        arrays = m.w, m.layers[0]["b"]
        return [weakref.ref(each) for each in (m.host, *arrays, *(each.node for each in arrays))]

    captured, given, x = Model(), Model(), vf.asarray(X)
    functions = vf.jit(captured), vf.jit(lambda m, x: m(x))
    gc.disable()
    try:
        for _ in range(2):
            functions[0](x).numpy(), functions[1](given, x).numpy()
        held = [*references(captured), *references(given), weakref.ref(given), weakref.ref(x), weakref.ref(x.node)]
        vars(captured).clear()
        del given, x
        assert [each() is None for each in held] == [True] * len(held)
    finally:
        gc.enable()


def test_a_scalar_and_an_array_of_vkfuse_numpy_can_be_captured(provider):
    scalar, vector = vf.arange(4.0).sum(), vnp.arange(3.0)
    assert vf.jit(lambda x: x * scalar + vector)(vf.ones(3)).tolist() == [6, 7, 8]


@pytest.mark.providers("cpu")
def test_a_long_loop_captures_no_array_that_was_only_written_before_it(provider):
    traces, unrelated = [], vf.zeros(3)
    unrelated[0] = 1

    @vf.jit
    def counted(x):
        traces.append(None)
        for _ in range(2200):
            x = x + 1
        return x

    assert counted(vf.zeros(2)).tolist() == [2200] * 2
    del unrelated
    assert counted(vf.ones(2)).tolist() == [2201] * 2 and len(traces) == 1

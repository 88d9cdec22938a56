"""Dataclasses as arguments and results of jit, grad and the optimisers."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from support.oracle import assert_same

import vkfuse as vf

on_cpu = pytest.mark.providers("cpu")
OPTIONS = [{}, {"frozen": True}, {"slots": True}, {"frozen": True, "slots": True, "kw_only": True}, {"eq": False}]


def counting(function):
    def counted(*args):
        counted.traces += 1
        return function(*args)

    counted.traces = 0
    return counted, vf.jit(counted)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_loop_over_a_nested_state_is_traced_once(provider, options):
    @dataclass(**options)
    class Body:
        x: vf.Array
        speeds: list

    @dataclass(**options)
    class State:
        energy: vf.Array
        body: Body
        name: str = "orbit"
        limit: object = None

        def moved(self, dt):
            return Body(x=self.body.x + dt * self.body.speeds[0], speeds=[self.body.speeds[0] / len(self.name)])

    def step(state, dt):
        return dataclasses.replace(state, body=(body := state.moved(dt)), energy=body.x.sum())

    counted, jitted = counting(step)
    ours = theirs = State(energy=vf.ones(3).sum(), body=Body(x=vf.ones(3), speeds=[vf.arange(3.0)]))
    for turn in range(4):
        ours, theirs = jitted(ours, 0.5 + turn), step(theirs, 0.5 + turn)
        assert (type(ours), type(ours.body), ours.name, ours.limit) == (State, Body, "orbit", None)
        np.testing.assert_allclose(ours.body.x.numpy(), theirs.body.x.numpy(), rtol=1e-6)
        assert float(ours.energy) == pytest.approx(float(theirs.energy))
    assert counted.traces == 1 + ("eq" in options)  # which is an object until the function has returned one
    renamed = dataclasses.replace(ours, name="no")
    assert_same(jitted(renamed, 1.0).body.speeds[0], step(renamed, 1.0).body.speeds[0])


@on_cpu
def test_floats_are_live_and_writes_reach_the_caller(provider):
    @dataclass(frozen=True)
    class Cache:
        rows: np.ndarray
        scale: float

    def fill(cache):
        cache.rows[0] += cache.scale
        return Cache(cache.rows, cache.scale * 2)

    (counted, jitted), cache = counting(fill), Cache(rows := vf.zeros(2), 1.0)
    for _ in range(3):
        cache = jitted(cache)
    assert (rows.tolist(), cache.rows is rows, cache.scale, counted.traces) == ([7, 0], True, 8.0, 1)


@on_cpu
def test_what_the_class_works_out_for_itself_is_not_done_twice(provider):
    @dataclass
    class Scaled:
        x: vf.Array
        factor: dataclasses.InitVar[int]
        total: vf.Array = field(init=False)

        def __post_init__(self, factor):
            self.x = self.x * factor
            self.total, self.extra = self.x.sum(), self.x + 1

        @functools.cached_property
        def doubled(self):
            return self.x * 2

    counted, jitted = counting(lambda given: Scaled(given.doubled + given.extra + given.total, 10))
    for value in (1, 2):
        found = jitted(Scaled(vf.full(2, value), 3))
        assert (found.x.tolist(), int(found.total)) == ([150 * value + 10] * 2, 300 * value + 20)
    assert counted.traces == 1
    Scaled.doubled = property(lambda self: self.x * 0)
    assert jitted(Scaled(vf.full(2, 1), 3)).x.tolist() == [100] * 2


@on_cpu
def test_one_that_can_be_hashed_stays_an_object(provider):
    @dataclass(frozen=True)
    class Config:
        rate: float

    @dataclass(eq=False)
    class Model:
        weights: vf.Array
        config: Config
        calls: int = 0

    def forward(model, config, x):
        model.calls += 1
        scale = math.sqrt(config.rate) if model.config.rate > 0 else float(model.weights.max())
        return x * model.weights * scale, model, config

    jitted, x = vf.jit(forward), vf.ones(2)
    for weight, own, rate, expected in [(2, 1.0, 4.0, 4), (3, 1.0, 4.0, 6), (3, 1.0, 9.0, 9), (5, 0.0, 9.0, 25)]:
        model, config = Model(vf.full(2, weight), Config(own)), Config(rate)
        y, *same = jitted(model, config, x)
        assert y.tolist() == [expected] * 2 and same[0] is model and same[1] is config


@on_cpu
def test_results_are_new_unless_they_were_found_outside(provider):
    @dataclass
    class Box:
        item: object

    outside = Box([1])
    counted, jitted = counting(lambda x: (Box(x + 1), outside))
    first, second = jitted(vf.ones(1)), jitted(vf.zeros(1))
    assert (first[0].item.item(), second[0].item.item(), counted.traces) == (2, 1, 1)
    assert first[1] is second[1] is outside


@on_cpu
def test_what_no_replay_could_do_is_refused(provider):
    @dataclass
    class Box:
        item: object

    with pytest.raises(vf.TracingError, match="dataclass, that it was given"):
        vf.jit(lambda box: setattr(box, "item", box.item + 1))(Box(vf.ones(1)))
    with pytest.raises(TypeError, match="a set is neither"):
        vf.jit(lambda box: 0)(Box({1}))
    (ring := Box([])).item.append(ring)
    with pytest.raises(TypeError, match="a Box is neither"):
        vf.jit(lambda box: 0)(ring)
    assert float(vf.grad(lambda x, _: x * x)(3.0, ring)) == 6


@pytest.mark.parametrize("wrapper", [vf.jit, lambda function: function])
def test_parameters_are_trained_and_their_settings_are_kept(provider, wrapper):
    @dataclass(frozen=True)
    class Layer:
        weights: vf.Array
        bias: vf.Array | None
        power: int = 2
        activation: object = vf.tanh

    def loss(layer):
        return (layer.activation(layer.weights) ** layer.power).sum()

    def trained(params, loss, wrapper):
        optimiser = vf.optim.AdamW(0.1)
        state, step = optimiser.init(params), wrapper(lambda p, state: optimiser.update(p, vf.grad(loss)(p), state))
        for _ in range(3):
            params, state = step(params, state)
        return params

    start = vf.asarray([0.5, -1.0])
    found = trained(Layer(start, None), loss, wrapper)
    expected = trained(start, lambda weights: loss(Layer(weights, None)), wrapper)
    assert (found.bias, found.power, found.activation) == (None, 2, vf.tanh)
    np.testing.assert_allclose(found.weights.numpy(), expected.numpy(), rtol=1e-6)
    assert vf.grad(lambda layer: loss(vf.stop_gradient(layer)))(found).weights.tolist() == [0, 0]

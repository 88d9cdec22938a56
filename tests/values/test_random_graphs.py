"""Random graphs give NumPy's answers, fused and unfused. `--examples-times N` runs N times as many."""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support.effort import pick
from support.oracle import assert_same, assert_within, read, whole
from support.programs import FloatProgram, IntegerProgram, any_key, any_shape, any_view

import vkfuse as vf

_ON_A_GPU = pick(quick=2, thorough=3)


@pytest.fixture
def for_random(provider, request):
    """Runs a check on seeded sources of randomness. A new graph costs kompute several shaders, so it gets few."""

    def run(check, **examples):
        count = examples[provider] * request.config.getoption("--examples-times")
        settings(max_examples=count)(given(st.randoms(use_true_random=True))(check))()

    return run


def _results(provider, program):
    note(program)
    for fused in (True, False):
        with vf.fusion(fused):
            outputs, held = program.build()
            read(provider, *outputs)
            yield from zip(program.outputs + program.held, map(np.asarray, outputs + held), strict=True)


def test_integer_graphs_are_exact(provider, for_random):
    def check(random):
        program = IntegerProgram(random).grow(random.randint(4, 30 if provider == "cpu" else 10))
        for name, actual in _results(provider, program):
            assert_same(actual, program.values[name])

    for_random(check, cpu=pick(quick=80, thorough=200), kompute=_ON_A_GPU, vulkan=_ON_A_GPU)


def test_float_graphs_stay_within_the_bounds_of_their_operations(provider, for_random):
    def check(random):
        program = FloatProgram(random).grow(random.randint(2, 16 if provider == "cpu" else 8))
        for name, actual in _results(provider, program):
            known = np.isfinite(program.bounds[name])
            assert actual.shape == known.shape
            assert_within(actual[known], program.values[name][known], program.bounds[name][known])

    for_random(check, cpu=pick(quick=80, thorough=200), kompute=_ON_A_GPU, vulkan=_ON_A_GPU)


def test_writes_reach_the_same_arrays_as_in_numpy(provider, for_random):
    def check(random):
        start = whole(*any_shape(random, random.randint(1, 3)), dtype=np.int32)
        host, lazy = {"v0": start}, {"v0": vf.asarray(start)}
        for _ in range(random.randint(3, 20 if provider == "cpu" else 10)):
            a, new = random.choice(list(host)), f"v{len(host)}"
            key = any_key(random, host[a].shape)
            lines = [
                *[f"{new} = {any_view(random, host[a].shape).format(a)}"] * 3,
                f"{new} = {a}.{random.choice(('copy', 'ravel', 'flatten', 'squeeze'))}()",
                f"{a}{key} = {random.randint(10, 99)}",
                f"{a}{key} += {a}{key}.max()",
                f"{a}{key} = {a}{key}.T.reshape({a}{key}.shape) + 1",
                f"{a} *= 3",
            ]
            note(line := random.choice(lines))
            exec(line, {}, host)
            exec(line, {}, lazy)
            if random.random() < 0.2:
                vf.eval(lazy[random.choice(list(lazy))])
            if len(host) > 1 and random.random() < 0.1:
                gone = random.choice(list(host))
                host[gone], lazy[gone] = host[gone].copy(), lazy[gone].copy()
        for name, expected in host.items():
            assert_same(read(provider, lazy[name]), expected)

    for_random(check, cpu=pick(quick=60, thorough=150), kompute=_ON_A_GPU, vulkan=_ON_A_GPU)

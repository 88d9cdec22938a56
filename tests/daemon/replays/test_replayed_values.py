"""A replay gives the bits that a run group by group does, and NumPy's values."""

import random

import numpy as np
import pytest
from support.effort import pick
from support.oracle import assert_same, assert_within, whole
from support.programs import FloatProgram, IntegerProgram
from support.replays import replayed

import vkfuse as vf

pytestmark = pytest.mark.usefixtures("_either_way")


def computed(arrays):
    vf.eval(*arrays)
    return [each.numpy() for each in arrays]


def compare(daemon, build, cases):
    """The results of `build` for each case, which are the same when a new client runs it once and when one replays."""
    first = []
    for case in cases:
        daemon.use()
        with replayed(0):
            first.append(computed(build(case)))
    with replayed():
        for case, expected in zip(cases, first, strict=True):
            assert [x.tobytes() for x in computed(build(case))] == [x.tobytes() for x in expected]
    return first


def scatter(xp, x, k):
    y = x.copy()
    y[xp.argsort(x[0], stable=True)[:3] % 5] = k
    return [y, y.sum(axis=0)]


def assign(xp, x, k):
    y = x @ x.T
    y[1:3, ::2] = k
    return [xp.concat([y, y.T * 2])]


def scalars(xp, x, k):
    narrow = [x.astype(np.int8) + np.int8(-k), x.astype(np.int16) * np.int16(300 + k), (x > 0) ^ np.bool_(k % 2)]
    wide = x.astype(np.int64) + np.int64(k - (k << 40))
    return [*narrow, (x.astype(np.float16) * np.float16(k)).max(axis=0), wide.min(axis=1)]


EXACT = {
    "scratch": ((70_000,), lambda xp, x, k: [(x * k).sum(), xp.cumsum(x)[::1000] + 1]),
    "sort": ((2, 5000), lambda xp, x, k: [xp.sort(x + k, axis=1), xp.argmax(x, axis=1)]),
    "dropped": ((6, 6), lambda xp, x, k: [(x @ x + k).min(axis=0) - (x @ x + k).max(axis=0)]),
    "scatter": ((6, 6), scatter),
    "assign": ((6, 6), assign),
    "scalars": ((6, 6), scalars),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_kind_of_group_with_new_arrays_and_scalars(daemon, name):
    shape, function = EXACT[name]
    cases = [(whole(*shape, seed=k), k) for k in (3, 4, 5)]
    results = compare(daemon, lambda case: function(vf, vf.asarray(case[0]), case[1]), cases)
    for case, found in zip(cases, results, strict=True):
        for actual, expected in zip(found, function(np, *case), strict=True):
            assert_same(actual, expected)


def test_composites_and_random_numbers(daemon):
    def build(seed):
        x = vf.asarray(whole(40, 6, seed=seed))
        centred = x - x.mean(axis=0)
        return [centred.T @ centred / 39, vf.nn.softmax(x), vf.random.default_rng(seed).random(50, dtype=np.float32)]

    results = compare(daemon, build, range(3))
    for seed, (covariance, softmax, _) in enumerate(results):
        x = whole(40, 6, seed=seed).astype(np.float64)
        assert_within(covariance, np.cov(x.T), 1e-5 * np.cov(x.T).max())
        assert_within(softmax, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), 1e-6)
    assert len({drawn.tobytes() for _, _, drawn in results}) == 3


@pytest.mark.parametrize("kind", [IntegerProgram, FloatProgram])
def test_random_graphs(daemon, kind, request):
    for seed in range(pick(quick=2, thorough=6) * request.config.getoption("--examples-times")):
        program = kind(random.Random(seed)).grow(8)
        others = {name: np.flip(np.roll(x, 1)).copy() for name, x in program.inputs.items()}
        own, other = compare(daemon, lambda inputs, x=program: x.build(inputs)[0], [program.inputs, others])
        for name, actual, second in zip(program.outputs, own, other, strict=True):
            if kind is IntegerProgram:
                assert_same(actual, program.values[name])
                assert_same(second, program.values_for(others)[name])
            else:
                known = np.isfinite(program.bounds[name])
                assert_within(actual[known], program.values[name][known], program.bounds[name][known])


def test_sizes_and_offsets_that_change(daemon):
    table, weight = vf.asarray(rows := whole(40, 6)), vf.asarray(matrix := whole(6, 6))

    def round_():
        for start, stop in [(4, 8), (8, 12), (4, 16), (12, 40), (8, 20)]:
            found = (table[start:stop] @ weight @ weight).max(axis=0)
            assert_same(found, (rows[start:stop] @ matrix @ matrix).max(axis=0))

    for _ in range(3):  # until the client has a plan with gaps for each
        round_()
    with replayed():
        round_()


def test_a_plan_with_more_parameters_than_a_submission_takes(daemon):
    def build(seed):
        x = vf.asarray(whole(4, seed=seed))
        for _ in range(701):
            x = -x
        return [x]

    with vf.fusion(False):
        assert_same(compare(daemon, build, [0, 1])[1][0], -whole(4, seed=1))

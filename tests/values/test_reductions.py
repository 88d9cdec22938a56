"""Reductions and their nan- forms, over any axes and at any length."""

import itertools

import numpy as np
import pytest
from support.oracle import SUM, VARIANCE, assert_same, assert_within, normal, quietly, read, whole, wide

import vkfuse as vf

PLAIN = ("sum", "mean", "var", "std", "min", "max")
SKIPPING = tuple(f"nan{name}" for name in PLAIN)


def check(provider, names, x, axis, view="x", **options):
    """All of `names` are computed in one plan, so that they share a pass and its shaders."""
    lazy, exact = eval(view, {"xp": vf, "x": vf.asarray(x)}), eval(view, {"xp": np, "x": wide(x)})
    results = read(provider, *(getattr(vf, name)(lazy, axis, **options) for name in names))
    for name, actual in zip(names, results, strict=True):
        with quietly():
            expected = getattr(np, name)(exact, axis, **options)
            bound = 0
            if name.endswith(("sum", "mean")):
                bound = SUM * getattr(np, name)(abs(exact), axis, **options)
            elif name.endswith(("var", "std")):
                bound = VARIANCE * expected
        assert_within(actual, expected, bound)


def with_holes(x):
    x[np.random.default_rng(1).random(x.shape) < 0.3] = np.nan
    return x


@pytest.mark.parametrize("axis", [axes for n in range(4) for axes in itertools.combinations(range(3), n)], ids=str)
def test_every_set_of_axes(provider, axis):
    check(provider, PLAIN, normal(5, 37, 9), axis, keepdims=len(axis) == 2)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0), ((3,), -1), ((1025,), None), ((300_007,), 0), ((50_001, 3), 0), ((50_001, 3), 1), ((3, 50_001), 0),
        ((2, 70_001), 1), ((1, 777), 0), ((512, 256), 0), ((512, 256), 1), ((7, 3001, 2), 1), ((3, 129, 65, 3), (1, 2)),
        ((6, 3, 33, 31), (0, 2, 3)), ((2, 3, 4, 5, 3, 2), (4, 0, 2)),
    ],
    ids=str,
)  # fmt: skip
def test_awkward_shapes(provider, shape, axis):
    check(provider, PLAIN, normal(*shape), axis)


@pytest.mark.parametrize(
    ("view", "axis"),
    [
        ("x.T", 0), ("x.T", 1), ("x[::-1, ::-1]", 0), ("x[::-1, ::-1]", None), ("x[1:, 3::2]", 1),
        ("x[1:, 3::2]", None), ("xp.broadcast_to(x[5], (9, 260))", 0), ("xp.broadcast_to(x[5], (9, 260))", None),
    ],
)  # fmt: skip
def test_operands_that_are_views(provider, view, axis):
    check(provider, ("sum", "var", "max"), normal(131, 260), axis, view)


@pytest.mark.parametrize(
    ("shape", "axis"), [((40_001,), 0), ((999, 5), 0), ((999, 2), 1), ((4, 65, 7), (0, 2))], ids=str
)
def test_nan_forms_skip_nan_and_the_others_spread_it(provider, shape, axis):
    check(provider, SKIPPING, with_holes(normal(*shape)), axis)
    check(provider, PLAIN, with_holes(normal(*shape)), axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_infinities_and_slices_of_nothing_but_nan(provider, axis):
    x = normal(6, 3001)
    x[0, 7], x[1, 2900], x[2, [0, 3000]], x[3], x[4, :2990] = np.inf, -np.inf, (np.inf, -np.inf), np.nan, np.nan
    x = x if axis else x.T.copy()
    check(provider, PLAIN, x, axis)
    check(provider, SKIPPING, x, axis)


@pytest.mark.parametrize(("shape", "axis"), [((3_000_001,), 0), ((1_000_001, 3), 0), ((2, 1_000_001), 1)], ids=str)
def test_long_sums_do_not_drift(provider, shape, axis):
    check(provider, ("sum", "mean", "nanmean"), np.full(shape, 0.1, np.float32), axis)


def test_the_mean_of_more_ones_than_float32_can_count(provider):
    ones = vf.broadcast_to(vf.asarray(np.ones(4001, np.float32)), (5001, 4001))
    assert_within(read(provider, ones.mean(), vf.nanmean(ones)), [1, 1], SUM)


@pytest.mark.parametrize(("shape", "axis"), [((200_003,), 0), ((20_001, 3), 0), ((2001, 5), 1)], ids=str)
def test_a_small_spread_about_a_large_mean(provider, shape, axis):
    check(provider, PLAIN, 1e4 + normal(*shape) / 100, axis)
    check(provider, SKIPPING, with_holes(1e4 + normal(*shape) / 100), axis)


def test_an_outlier_in_first_place_costs_no_accuracy(provider):
    x = 1000 + normal(200_003) / 100
    x[0] = 0
    check(provider, PLAIN, x, 0)


def test_equal_values_have_no_variance(provider):
    check(provider, PLAIN, np.full((50_001, 3), 1234.567, np.float32), 0)


@pytest.mark.parametrize("ddof", [1, 0.5, 4, 5])
def test_degrees_of_freedom(provider, ddof):
    check(provider, ("var", "std"), normal(9, 4), 1, ddof=ddof)
    check(provider, ("nanvar", "nanstd"), with_holes(normal(9, 4)), 1, ddof=ddof)


@pytest.mark.parametrize(("dtype", "axis"), [("bool", 0), ("uint8", 1), ("int32", 0), ("int32", 1)])
def test_integers_are_exact_and_sums_widen(provider, dtype, axis):
    x = np.random.default_rng(0).integers(-(2**30), 2**31, (1031, 7)).astype(dtype)
    x[3] = x[:, 2] = 0
    names = ("sum", "min", "max", "any", "all", "nansum", "nanmax")
    lazy = vf.asarray(x)
    for name, actual in zip(names, read(provider, *(getattr(vf, name)(lazy, axis) for name in names)), strict=True):
        assert_same(actual, getattr(np, name)(x, axis))


def test_statistics_of_bytes_are_float32(provider):
    check(provider, ("mean", "var", "std"), whole(3, 101, 67, dtype=np.uint8) * 28, (1, 2))


def test_float16_is_summed_in_float32_and_rounded_once(provider):
    x = vf.asarray(np.ones(10_000, np.float16))
    assert_same(read(provider, x.sum(), x.mean()), np.float16([10_000, 1]))


def test_long_sums_of_float16_keep_their_tolerance_and_their_infinities(provider):
    x = np.full((6, 70_001), 0.1, np.float16)
    x[1], x[2, 5], x[3, -1], x[4, 1:3], x[5, ::2] = 65504, np.inf, np.nan, (np.inf, -np.inf), 6e-8
    with np.errstate(invalid="ignore"):
        expected = wide(x).sum(1)
    assert_within(read(provider, vf.asarray(x).astype(np.float32).sum(1)), expected, SUM * abs(expected))


def test_producers_and_consumers_run_with_the_reduction(provider):
    def formula(xp, a, b):
        return xp.maximum(((a - b) ** 2).sum(axis=1) - 2000, b[0]) * 2

    a, b = whole(70, 33), whole(33)
    assert_same(read(provider, formula(vf, vf.asarray(a), vf.asarray(b))), formula(np, a, b))

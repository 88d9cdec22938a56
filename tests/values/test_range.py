"""Reductions at the ends of a dtype's range, where the result fits and a running total need not."""

import numpy as np
import pytest
from support.oracle import (
    PRODUCT,
    SUM,
    VARIANCE,
    assert_same,
    assert_within,
    normal,
    quietly,
    read,
    runner,
    whole,
    wide,
)

import vkfuse as vf

pytestmark = pytest.mark.one_gpu
LARGEST, LEAST = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
# Short rows, long ones that take two stages, and columns.
LAYOUTS = pytest.mark.parametrize(("shape", "axis"), [((3, 8), 1), ((2, 70_000), 1), ((600, 5), 0)], ids=str)


def along(line, shape, axis):
    line = np.resize(np.float32(line), shape[axis])
    return np.broadcast_to(line if axis else line[:, None], shape).copy()


def rounded(exact):
    """Infinite where float32 is."""
    with quietly():
        return np.where(np.isinf(exact.astype(np.float32)), exact.astype(np.float32), exact)


@LAYOUTS
def test_sums_and_means_of_the_largest_numbers(provider, shape, axis):
    half = shape[axis] // 2
    for line in ([3e38, -3e38], [3e38] * half + [-3e38] * half, [LARGEST / 3], [-3e38, -3e38, -3e38, np.inf]):
        x = along(line, shape, axis)
        lazy, exact, sizes = vf.asarray(x), wide(x), np.nan_to_num(abs(wide(x)), posinf=0)
        total, mean, running = read(provider, lazy.sum(axis), lazy.mean(axis), vf.cumsum(lazy, axis))
        assert_within(total, rounded(exact.sum(axis)), SUM * sizes.sum(axis))
        assert_within(mean, exact.mean(axis), SUM * sizes.mean(axis))
        assert_within(running, rounded(exact.cumsum(axis)), SUM * sizes.cumsum(axis))


@LAYOUTS
def test_variances_whose_squares_overflow(provider, shape, axis):
    outlier = np.r_[1e19 * shape[axis] ** 0.5, np.zeros(shape[axis])]
    for x in (normal(*shape) * 1e19, *(along(line, shape, axis) for line in (outlier, [3e38], [3e38, -3e38]))):
        lazy, exact = vf.asarray(x), rounded(wide(x).var(axis))
        for actual in read(provider, lazy.var(axis), vf.nanvar(lazy, axis)):
            assert_within(actual, exact, VARIANCE * exact)


def test_rows_of_large_numbers_are_normalised(provider):
    x = normal(5, 300) * 1e19
    exact = (wide(x) - wide(x).mean(1, keepdims=True)) / wide(x).std(1, keepdims=True)
    assert_within(read(provider, vf.nn.layer_norm(vf.asarray(x), 300)), exact, 1e-5 * (1 + abs(exact)))


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_subnormal_terms_count(provider, dtype):
    x = np.random.default_rng(0).integers(-900, 900, (3, 1024)).astype(dtype) * np.finfo(dtype).smallest_subnormal
    for formula in (
        lambda xp, x: (x.sum(1), x.mean(1), x.max(1), xp.nanmin(x, 1), x.argmax(1), (x > 0).sum(1), x.all(1)),
        lambda xp, x: (xp.cumsum(x, 1), xp.sort(x), xp.where(x[0] < x[1], x[2], 0), x.T.reshape(-1)),
    ):
        for actual, expected in zip(
            read(runner(provider, dtype), *formula(vf, vf.asarray(x))), formula(np, x), strict=True
        ):
            assert_same(actual, expected)


def test_a_subnormal_factor_counts(provider):
    x = np.float32([[3 * LEAST, 2.0**100, -(2.0**50)], [2.0**-100, 2.0**-45, 3]])
    assert_same(read(provider, vf.asarray(x).prod(axis=1)), wide(x).prod(axis=1).astype(np.float32))


def test_subnormal_updates_add_up(provider):
    total = vf.asarray(np.float32([1, 2]) * LEAST)
    np.add.at(total, [0, 1, 1], np.float32([3, -4, 9]) * LEAST)
    assert_same(read(provider, total), np.float32([4, 7]) * LEAST)


@LAYOUTS
def test_variances_whose_squares_underflow(provider, shape, axis):
    for size in (1e-17, 2e-19, 1e-21):
        x = normal(*shape) * size
        exact = wide(x).var(axis)
        assert_within(read(provider, vf.asarray(x).var(axis)), exact, np.maximum(VARIANCE * exact, 4 * LEAST))


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("product", ["matmul", "dense", "depthwise"])
def test_products_with_subnormal_factors_and_results(provider, dtype, product):
    """Each row of one factor and column of the other has a size of its own, and every step is exact."""
    limits = np.finfo(dtype)
    least = limits.minexp - limits.nmant
    sizes = np.array([least, least // 2 + 1, 0, limits.maxexp - 20]).repeat(4)
    first, second = abs(whole(16, 9, dtype=dtype)) + 1, abs(whole(16, 9, dtype=dtype, seed=1)) + 1
    a, b = np.ldexp(first, sizes[:, None]), np.ldexp(second, sizes[:, None])
    powers = sizes[:, None] + sizes
    with quietly():
        expected = np.where(powers < least, 0, np.ldexp(first @ second.T, powers))
    if product == "matmul":
        result = vf.asarray(a) @ b.T
    elif product == "dense":
        result = vf.nn.conv2d(vf.asarray(a).reshape(16, 1, 3, 3), b.reshape(16, 1, 3, 3))
    else:
        images = np.broadcast_to(a.reshape(16, 1, 3, 3), (16, 16, 3, 3)).copy()
        result = vf.nn.conv2d(vf.asarray(images), b.reshape(16, 1, 3, 3), groups=16)
    assert_same(read(runner(provider, dtype), result).reshape(16, 16), expected)


@pytest.mark.parametrize(
    "options", [{}, {"weights": np.full(2000, 9)}, {"nan_policy": "omit"}, {"nan_policy": "pairwise"}]
)
def test_covariances_whose_sums_overflow(provider, options):
    x = normal(2000, 3) * np.float32([1e19, 1e18, 1])
    exact = np.cov(wide(x).T, fweights=options.get("weights"))
    spreads = np.sqrt(exact.diagonal())
    for is_fused in (True, False):
        with vf.fusion(is_fused):
            assert_within(read(provider, vf.cov(vf.asarray(x), **options)), exact, PRODUCT * np.outer(spreads, spreads))


def test_a_product_whose_factors_both_span_the_range(provider):
    a, b = np.zeros((8, 3), np.float32), np.ones((3, 8), np.float32)
    a[:], b[0], b[1] = [3 * LEAST, 2.0**127, 2.0**-22], 2.0**127, 5 * LEAST
    a[1, 1], b[0, 2] = np.inf, -np.inf
    with quietly():
        exact = (wide(a)[:, :, None] * b).sum(axis=1)
    assert_same(read(provider, vf.asarray(a) @ b), exact.astype(np.float32))

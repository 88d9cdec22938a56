"""float64 products in each tile, symmetric ones, and matrices that are scaled as they are read."""

import numpy as np
import pytest
from support.effort import pick
from support.nodes import on
from support.oracle import PRODUCT, assert_same, assert_within, kinds, quietly, read, whole

import vkfuse as vf
from vkfuse_providers.tuning.speeds import UNMEASURED

TILES = [tile.name for tile in UNMEASURED.double_tiles]


def doubles(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def assert_close(actual, a, b):
    with quietly():
        assert_within(actual, a @ b, PRODUCT**2 * (abs(a) @ abs(b)), np.float64)


@pytest.mark.parametrize("tile", pick(quick=["32x32x64"], thorough=TILES))
def test_each_tile_at_odd_sizes(start_daemon, tile):
    start_daemon("vulkan", variants=f"product=tiles,double_tile={tile},split_k=1")
    a, b = doubles(131, 301), doubles(301, 197)
    a[3, 300], b[0, 196] = np.nan, np.inf
    result = vf.asarray(a) @ b
    assert_close(read("vulkan", result), a, b)


@pytest.mark.parametrize(
    ("tile", "chunks"), pick(quick=[("32x32x16", 1)], thorough=[("32x32x16", 3), *zip(TILES, [1] * 9, strict=False)])
)
def test_a_matrix_times_its_transpose_has_both_halves_and_their_own_epilogues(start_daemon, tile, chunks):
    start_daemon("vulkan", variants=f"product=tiles,double_tile={tile},split_k={chunks}")
    for n in (33, 71, 131):
        x, c = whole(2, 45, n, dtype=np.float64), whole(n, n, dtype=np.float64)
        lazy = vf.asarray(x)
        assert_same(read("vulkan", lazy.mT @ lazy - c), x.mT @ x - c)
    for left, right in ((np.s_[..., 1:], np.s_[..., :-1]), (np.s_[..., :-2], np.s_[...])):
        near_miss, term = lazy[left].mT @ lazy[right], c[left].T[right]
        assert_same(read("vulkan", near_miss - term.copy()), x[left].mT @ x[right] - term)


@on(*pick(quick=[], thorough=["vulkan"]))
def test_a_long_inner_axis_of_equal_values_does_not_drift(provider):
    a, b = np.full((19, 70_001), 0.1), np.ones((70_001, 21))
    assert_close(read(provider, vf.asarray(a) @ b), a, b)


@on("vulkan")
@pytest.mark.parametrize(
    "expression", ["alpha * a[:, 1:] @ x[1:]", *pick(quick=[], thorough=["x[:259] @ (a / alpha)"])]
)
def test_a_scaled_matrix_is_not_stored_and_rounds_as_if_it_were(provider, expression):
    """Scaling the sums instead would overflow here, or lose what underflows."""
    for alpha, size in ((1.5, 1), (2.0**-40, 2.0**1000), (2.0**40, 2.0**1000), (0.0, np.inf)):
        given = {"a": doubles(259, 301), "x": doubles(301) * 2.0**30}
        given["a"][5, 7] *= size
        result = eval(expression, {name: vf.asarray(each) for name, each in given.items()} | {"alpha": alpha})
        assert kinds(result) == ["fused_matmul"]
        with quietly():
            left, right = (eval(part, given | {"alpha": alpha}) for part in expression.split("@"))
        assert_close(read(provider, result), left, right)


@pytest.mark.providers("vulkan")
def test_a_huge_matrix_times_a_vector_from_either_side(provider):
    """The matrix is a view of overlapping windows, and so takes little memory."""
    line, x = whole(12_000, dtype=np.float64), whole(6001, dtype=np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(vf.asarray(line), 6001)
    spaced = np.lib.stride_tricks.sliding_window_view(vf.asarray(np.repeat(line, 2)), 6001)[::2]
    assert_same(read(provider, windows @ x), np.correlate(line, x))
    expected = np.correlate(line, x[:-1]).repeat(2)[:6001]
    assert_same(read(provider, vf.asarray(x[::-1].copy())[:0:-1] @ spaced[:6000]), expected)


@on("vulkan")
def test_the_covariance_of_many_columns(provider):
    x = doubles(23, 517) + 1e6
    centred = x - x.mean(0)
    centred -= centred.mean(0)
    assert_close(read(provider, vf.cov(x)), centred.T / 22, centred)

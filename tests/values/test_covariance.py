"""`cov` against NumPy and pandas."""

import numpy as np
import pandas as pd
import pytest
from support.oracle import assert_product, assert_same, kinds, normal, quietly, read, whole, wide

import vkfuse as vf


def check(provider, x, *, view="x", weights=None, nan_policy="propagate", ddof=1):
    result = vf.cov(eval(view, {"x": vf.asarray(x)}), weights=weights, nan_policy=nan_policy, ddof=ddof)
    actual = read(provider, result)
    assert_same(actual, actual.T)
    rows = eval(view, {"x": wide(x)})
    if weights is not None:
        rows = rows.repeat(weights.astype(int), axis=0)
    if nan_policy == "omit":
        rows = pd.DataFrame(rows).dropna().to_numpy()
    with quietly():
        if nan_policy == "pairwise":
            expected = pd.DataFrame(rows).cov().to_numpy()
        else:
            expected = np.atleast_2d(np.cov(rows, rowvar=False, ddof=ddof))
        centred = np.nan_to_num(abs(rows - np.nanmean(rows, axis=0)))
        assert_product(actual, expected, centred.T @ centred / (len(rows) - ddof))


def with_holes(x):
    x[np.random.default_rng(1).random(x.shape) < 0.05] = np.nan
    return x


@pytest.mark.parametrize("shape", [(2, 1), (5, 3), (3, 70), (1000, 64), (517, 131), (100_003, 3)], ids=str)
def test_shapes(provider, shape):
    assert kinds(vf.cov(normal(*shape))) == ["covariance"]
    check(provider, normal(*shape))


@pytest.mark.parametrize("view", ["x.T", "x[::-1, 1::2]"])
def test_views(provider, view):
    check(provider, normal(45, 70), view=view, ddof=0)


def test_bytes_give_float32(provider):
    check(provider, whole(301, 7, dtype=np.uint8) * 28)


@pytest.mark.parametrize("nan_policy", ["propagate", "omit", "pairwise"])
@pytest.mark.parametrize("weighted", [False, True])
class TestEachPolicy:
    @staticmethod
    def options(rows, nan_policy, weighted):
        return {"nan_policy": nan_policy, "weights": whole(rows, dtype=np.uint8) if weighted else None}

    def test_a_small_spread_about_a_large_mean(self, provider, nan_policy, weighted):
        check(provider, 1e4 + normal(2003, 5) / 100, **self.options(2003, nan_policy, weighted))

    def test_missing_values(self, provider, nan_policy, weighted):
        x = 100 + normal(2003, 5)
        with_holes(x[:, 1:4])
        check(provider, x, **self.options(2003, nan_policy, weighted))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("odd_one", [1e6, np.inf, np.nan])
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_a_row_that_a_sample_takes_or_misses(provider, odd_one, nan_policy):
    for row in (0, 1):
        x = normal(5003, 3)
        x[row, 1] = odd_one
        actual = read(provider, vf.cov(x, nan_policy=nan_policy))
        rows = wide(np.delete(x, row, 0) if nan_policy == "omit" and np.isnan(odd_one) else x)
        with quietly():
            centred = abs(rows - rows.mean(0))
            assert_product(actual, np.cov(rows.T), centred.T @ centred / (len(rows) - 1))


@pytest.mark.providers("cpu")
def test_a_sample_far_from_the_rest_of_the_weight(provider):
    x, weights = normal(5003, 3), np.ones(5003, np.float32)
    for step in range(2, 10):
        x[::step], weights[::step] = 1e4, 0
    x[0], weights[0] = 1e4, 1e-12
    centred = wide(x) - np.average(wide(x), axis=0, weights=wide(weights))
    weighted = centred.T * weights / (wide(weights).sum() - 1)
    assert_product(read(provider, vf.cov(x, weights=weights)), weighted @ centred, abs(weighted) @ abs(centred))


def test_pairs_with_too_few_rows_are_nan(provider):
    x = normal(2003, 5)
    x[:, 0], x[1000:, 1], x[:1000, 2], x[:999, 3] = np.nan, np.nan, np.nan, np.nan
    check(provider, x, nan_policy="pairwise")


def test_fractional_weights_divide_by_their_sum_less_ddof(provider):
    x, weights = normal(2003, 5), wide(abs(normal(2003)))
    centred = wide(x) - np.average(wide(x), axis=0, weights=weights)
    weighted = centred.T * weights / (weights.sum() - 2)
    assert_product(read(provider, vf.cov(x, weights=weights, ddof=2)), weighted @ centred, abs(weighted) @ abs(centred))


def test_a_vector_gives_its_variance(provider):
    assert_same(read(provider, vf.cov(np.float32([1, 2, 3]))), np.float32(1))


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_give_nan(provider, rows):
    assert_same(read(provider, vf.cov(normal(rows, 3))), np.full((3, 3), np.nan, np.float32))


def test_omitting_every_row_gives_nan(provider):
    x = normal(2003, 5)
    x[:, 2] = np.nan
    assert_same(read(provider, vf.cov(x, nan_policy="omit")), np.full((5, 5), np.nan, np.float32))


def test_pairs_leave_out_infinities(provider):
    x = with_holes(normal(203, 4))
    x[3, 0], x[5, 1] = np.inf, -np.inf
    result, finite = read(provider, vf.cov(x, nan_policy="pairwise")), np.where(np.isinf(x), np.nan, x)
    assert_same(result, read(provider, vf.cov(finite, nan_policy="pairwise")))
    np.testing.assert_allclose(result, pd.DataFrame(x).cov(), atol=1e-5)

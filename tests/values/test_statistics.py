"""Statistics whose intermediate values would leave their dtype's range, against NumPy in float64."""

import numpy as np
import pytest
from support.oracle import SUM, assert_product, assert_same, assert_within, normal, wide

import vkfuse as vf

SCALES = [(np.float16, 1e-3), (np.float16, 300), (np.float32, 1e-30), (np.float32, 1), (np.float32, 1e30)]


@pytest.mark.parametrize(("dtype", "scale"), [*SCALES, (np.int8, 30)])
@pytest.mark.parametrize("function", [np.cov, np.corrcoef])
def test_numpys_covariance_is_float64(provider, function, dtype, scale):
    x = (normal(3, 40) * scale).astype(dtype)
    np.testing.assert_allclose(np.asarray(function(vf.asarray(x))), function(x), 1e-12, strict=True)


def test_a_list_beside_float32_is_not_rounded(provider):
    x, y = np.float32([1, 2, 4]), [1e9, 1e9 + 1, 1e9 + 5]
    np.testing.assert_allclose(np.asarray(np.cov(vf.asarray(x), y)), np.cov(x, y), 1e-12)


def test_numpys_covariance_has_numpys_rank(provider):
    x = (normal(2, 500) * 100).round()
    x = np.vstack([x, x.sum(0)])
    assert int(np.linalg.matrix_rank(np.cov(vf.asarray(x)))) == 2


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_a_correlation_in_a_narrow_dtype(provider, dtype, scale):
    x = (normal(3, 40) * np.float32([[scale], [1], [scale]])).astype(dtype)
    bound = max(1e-5, np.finfo(dtype).eps)
    assert_within(np.corrcoef(vf.asarray(x), dtype=dtype), np.corrcoef(x), bound, dtype)


@pytest.mark.parametrize("convert", [np.asarray, vf.asarray])
class TestWeights:
    @pytest.mark.parametrize(("dtype", "scale"), SCALES)
    @pytest.mark.parametrize("axis", [None, 0])
    def test_an_average_of_products_that_leave_the_range(self, provider, convert, dtype, scale, axis):
        x, weights = ((normal(400, 3) + 9) * scale).astype(dtype), (abs(normal(400, 3, seed=1)) * scale).astype(dtype)
        expected = np.average(wide(x), axis, wide(weights))
        bound = expected * max(2 * SUM, float(np.finfo(dtype).eps))
        assert_within(np.average(vf.asarray(x), axis, convert(weights)), expected, bound, dtype)

    @pytest.mark.parametrize("weights", [[1, -1, 2], [1.0, np.nan, 2.0], [1.0, np.inf, 2.0], [-0.5, -0.5, -1.0]])
    @pytest.mark.parametrize("ddof", [0, 1])
    def test_a_covariance_refuses_bad_ones(self, provider, convert, weights, ddof):
        with pytest.raises(ValueError, match="finite and not negative"):
            vf.cov(normal(3, 2), weights=convert(weights), ddof=ddof).numpy()

    @pytest.mark.parametrize("weights", [[0.25, 0.25, 0.5], [0.1, 0.2, 0.7000001], [0.33, 0.33, 0.35], [0.1, 0.1, 0.1]])
    @pytest.mark.parametrize("nan_policy", ["propagate", "omit", "pairwise"])
    def test_shares_are_no_frequencies(self, provider, convert, weights, nan_policy):
        with pytest.raises(ValueError, match="pass ddof=0"):
            vf.cov(normal(3, 2), weights=convert(weights), nan_policy=nan_policy).numpy()

    def test_omitted_rows_do_not_count_towards_the_frequencies(self, provider, convert):
        with pytest.raises(ValueError, match="pass ddof=0"):
            vf.cov([1.0, np.nan, 4.0], weights=convert([0.4, 0.4, 0.4]), nan_policy="omit").numpy()

    @pytest.mark.parametrize("scale", [1e-60, 1e-35, 1, 1e35])
    def test_shares_of_any_size(self, provider, convert, scale):
        x, weights = normal(50, 3) * 1e-3, wide(abs(normal(50))) * scale
        expected = np.cov(wide(x), rowvar=False, aweights=weights, ddof=0)
        assert_product(vf.cov(x, weights=convert(weights), ddof=0), expected, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_order_statistics_of_the_largest_values(provider, dtype):
    top = np.finfo(dtype).max
    assert_same(np.median(vf.asarray([top, top], dtype)), top)
    assert_same(vf.quantile(vf.asarray([-top, top], dtype), [0, 0.25, 0.5, 1]), dtype([-top, -top / 2, 0, top]))


@pytest.mark.parametrize("q", [0, 1, [1, 0], np.uint8(1), True])
@pytest.mark.parametrize("x", [np.int64([[5, 2**53 + 1], [-(2**53) - 1, 0]]), np.float32([[1, np.inf], [np.nan, 0]])])
def test_a_whole_quantile_is_an_element(provider, x, q):
    assert_same(np.quantile(vf.asarray(x), q, 1), np.quantile(x, q, 1))


@pytest.mark.parametrize("q", [0.3, [0.1, 0.9], (0.5,), np.float32([0.3]), np.float64(0.3)], ids=repr)
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
@pytest.mark.parametrize("function", [np.quantile, np.percentile])
@pytest.mark.providers("cpu")
def test_numpys_quantiles_have_numpys_dtype(provider, function, dtype, q):
    x = abs(normal(30) * 40).astype(dtype)
    expected = function(x, q)
    assert_within(function(vf.asarray(x), q), expected, 4 * np.spacing(expected), expected.dtype)

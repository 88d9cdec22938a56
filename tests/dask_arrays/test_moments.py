"""The covariance over chunks, against NumPy's in float64."""

import dask
import dask.array as da
import numpy as np
import pytest
from support.oracle import ULP, assert_product, assert_within, normal, quietly, wide

import vkfuse as vf
import vkfuse.dask


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def check(values, chunks, ddof=1, **options):
    x = da.from_array(values, chunks).to_backend("vkfuse")
    mean, covariance = dask.compute(*vkfuse.dask.mean_and_cov(x, ddof=ddof, **options))
    centred = wide(values) - wide(values).mean(0)
    divisor = len(values) - ddof
    assert_product(covariance, centred.T @ centred / divisor, abs(centred).T @ abs(centred) / divisor)
    assert_within(mean, wide(values).mean(0), 4 * ULP * abs(wide(values)).mean(0))
    assert np.array_equal(np.asarray(covariance), np.asarray(covariance).T)


def test_a_large_mean_does_not_drown_a_small_spread(provider):
    drift = np.linspace(0, 0.05, 3000, dtype=np.float32)[:, None]
    check(10_000 + 0.01 * normal(3000, 4) + drift, (1000, 4))


cpu_only = pytest.mark.providers("cpu")


@cpu_only
@pytest.mark.parametrize("split_every", [2, None])
@pytest.mark.parametrize("rows", [(500,), (0, 0, 1, 7, 0, 0, 0, 490, 1, 1), (20,) * 25])
def test_uneven_and_empty_chunks(provider, rows, split_every):
    check(5000 + normal(500, 5) * np.float32([1, 0.01, 3, 1, 100]), (rows, (2, 3)), split_every=split_every)


@cpu_only
def test_an_outlier_in_the_first_row_and_integers(provider):
    values = normal(4000, 3)
    values[0] = 1e6
    check(values, (1500, 3), ddof=0)
    check((128 + 20 * normal(400, 3)).astype(np.uint8), (150, 3), ddof=2.5)


@cpu_only
@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_chunks_of_unknown_length_and_too_few_rows(provider, count):
    values = wide(normal(60, 3))
    values[5, 2] = np.nan
    kept = da.from_array(values, (25, 3))[da.arange(60, chunks=25) < count]
    with quietly():
        expected = np.cov(values[:count], rowvar=False)
    assert_within(vkfuse.dask.cov(kept).compute(), expected, 1e-14, np.float64)


@cpu_only
def test_what_it_refuses(provider):
    with pytest.raises(ValueError, match=r"shape \(5,\) must be \(observations, variables\)"):
        vkfuse.dask.cov(da.ones(5))
    with pytest.raises(TypeError, match="real numbers, not complex64"):
        vkfuse.dask.cov(da.ones((5, 2), dtype=vf.complex64))
    with pytest.raises(ValueError, match="ddof must be finite"):
        vkfuse.dask.cov(da.ones((5, 2)), ddof=np.nan)

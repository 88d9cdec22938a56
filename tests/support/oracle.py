"""NumPy in float64 as the judge, with the tolerances that vkfuse promises for float32."""

import warnings
from contextlib import contextmanager

import numpy as np

import vkfuse as vf

SUM = 1e-6
VARIANCE = 1e-5
PRODUCT = 1e-5
# One ULP of float32 is at most this share of the value.
ULP = 2.0**-23


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    low = 0 if np.dtype(dtype).kind in "bu" else -9
    return np.random.default_rng([seed, *shape]).integers(low, 2 if dtype is bool else 10, shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


@contextmanager
def quietly():
    """For NumPy's warnings about empty slices, NaN and overflow."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def runner(provider, *dtypes):
    """The provider that must run work on these dtypes. See `BARE_DEVICE`."""
    lacking = {"float64", "complex128"} if provider == "kompute" else set()
    return "cpu" if any(np.dtype(dtype).name in lacking for dtype in dtypes) else provider


def read(provider, *arrays):
    """The values of `arrays`, computed as one plan whose groups must all run on `provider`."""
    before = vf.stats()["groups_run"]
    explanation = vf.explain(*arrays)
    vf.eval(*arrays)
    values = [each.numpy() for each in arrays]
    ran = {name: count - before[name] for name, count in vf.stats()["groups_run"].items() if count != before[name]}
    assert ran == ({provider: len(explanation.groups)} if explanation.groups else {}), explanation
    return values[0] if len(values) == 1 else values


def kinds(*arrays):
    return [group.kind for group in vf.explain(*arrays).groups]


def assert_same(actual, expected):
    """Equal shapes, dtypes and values, NaN included."""
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_within(actual, expected, bound, dtype=np.float32):
    """NaN and infinity stand where they should, and every other element is within its `bound`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error, bound = np.abs(actual[finite] - expected[finite]), np.broadcast_to(bound, expected.shape)[finite]
    wrong = ~(error <= bound)
    assert not wrong.any(), (
        f"{wrong.sum()} of {actual.size} are out: {actual[finite][wrong][:4]} for {expected[finite][wrong][:4]}, "
        f"allowed {bound[wrong][:4]}"
    )


def assert_ulps(actual, expected, ulps=4):
    with quietly():
        assert_within(actual, wide(expected), ulps * np.spacing(np.abs(np.asarray(expected, np.float32))))


def assert_product(actual, expected, magnitudes):
    """The error's norm is within its share of the norm of `magnitudes`, which is `abs(a) @ abs(b)`."""
    assert_within(actual, expected, np.inf)
    finite = np.isfinite(expected)
    error = np.linalg.norm(np.asarray(actual)[finite] - np.asarray(expected)[finite])
    assert error <= PRODUCT * np.linalg.norm(np.asarray(magnitudes)[finite])


def equal(actual, expected):
    """Compared on the host. Given one of our arrays, `np.array_equal` would have the daemon judge itself."""
    return np.array_equal(np.asarray(actual), np.asarray(expected))

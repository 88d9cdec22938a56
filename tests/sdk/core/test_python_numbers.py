"""Python's numbers are not rounded beyond recognition, and compare and store as they do in NumPy."""

import numpy as np
import pytest
from support.oracle import assert_same, quietly

import vkfuse as vf

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]

STAMPS = [1767000000.0, 1767000030.0, 1767000060.0]
ARRAYS = {
    "mask": np.array([True, False, True]),
    "short": np.int16([0, 1, 2]),
    "byte": np.uint8([0, 100, 250]),
    "whole": np.int32([0, 1, 2]),
    "half": np.float16([1, 2048, 2050]),
    "single": np.float32([1, 2**24, 2**24 + 2]),
    "long": np.int64([1, 2**53, 2**53 + 2]),
}


def _both(code):
    scopes = [{"np": np, "xp": xp, "STAMPS": STAMPS} | {k: xp.array(v) for k, v in ARRAYS.items()} for xp in (vf, np)]
    with quietly():
        return [eval(code, scope) for scope in scopes]


def _cases(text):
    return [each.strip() for each in text.strip().replace("\n", ";").split(";")]


@pytest.mark.parametrize("code", _cases("""
xp.asarray(STAMPS); xp.array([STAMPS, STAMPS]); xp.asarray([1e-60, 1e60]); xp.asarray([1e-60, 1.0]); xp.asarray(1e60)
xp.asarray(1767000030.0); xp.asarray([1767000000, 1767000030.0]); xp.asarray([1e9 + 1j, 1e9 + 10j + 10])
xp.asarray([1.0, 1.0 + 1e-9]); xp.linspace(1e9, 1e9 + 10, 3); xp.arange(1e9, 1e9 + 3); xp.full(2, 1e-60)
xp.full(2, 1767000030.0); short + 1.7e9; 1.7e9 - short; short * 1e-60; byte / 1e60; 1.5 ** byte; mask + 1767000030.0
short + STAMPS; xp.add(STAMPS, 1.0); xp.subtract(STAMPS, STAMPS[0]); xp.diff(STAMPS); xp.stack([STAMPS, STAMPS])
xp.concat([[STAMPS[0]], [STAMPS[1]]]); xp.where(mask, STAMPS, 0.0); xp.where(mask, STAMPS[1], 0)
xp.asarray(STAMPS[0]); xp.where(mask, STAMPS[0], 0.0); xp.asarray([xp.asarray(STAMPS[0]), STAMPS[1]])
xp.mod(STAMPS[1], 60); xp.asarray([[each, 0.5] for each in STAMPS]); xp.asarray([[*STAMPS, np.nan], [1, 2, 3, np.inf]])
xp.maximum(short, 1767000030.0); xp.clip(short, 1767000030.0, None); xp.mean(STAMPS); xp.sort(STAMPS)
"""))  # fmt: skip
def test_floats_that_float32_would_lose_stay_float64(code):
    ours, numpys = _both(code)
    assert ours.dtype == numpys.dtype
    np.testing.assert_allclose(ours.numpy(), numpys, rtol=1e-15)


@pytest.mark.parametrize("code", _cases("""
xp.asarray([0.1, 0.2]); xp.asarray(0.1); xp.asarray([0.0, 1e9, 3.3e20]); xp.asarray([np.nan, np.inf, 0.0, 1.0])
xp.asarray([0.1, 0.1]); xp.asarray([]); xp.linspace(0, 1, 1000); xp.arange(0, 1, 0.1); xp.full(2, -1e9); byte / 255
byte / 255.0 - 0.5; short * 0.1; xp.where(mask, 0.0, -1e9); xp.where(mask, -np.inf, 0.1); single + 1767000030.0
xp.where(mask, 0.0, -1e12); xp.full(2, 2.5e10)
xp.asarray(STAMPS, 'f4'); xp.asarray([[1.0, 0.1], [1.00001, 5.0]]); xp.asarray([[3.3e20, 0.5], [3.3e20, 1e9 + 1]])
"""))  # fmt: skip
def test_other_floats_are_float32(code):
    ours, numpys = _both(code)
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours.numpy(), numpys, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("code", _cases("""
np.where(mask, 1767000030.0, 0.0); np.where(mask, 0.1, 0); np.add(short, 0.1); np.divide(byte, 255); np.sqrt(byte)
np.sqrt(short); np.mean(byte); np.var(short); np.append(single, [0.1]); np.concatenate([single, [0.1]])
np.multiply(single, [0.1, 0.2, 0.3]); np.clip(short, 0.5, 1.5); np.select([mask], [0.1], 0.2); np.median(byte)
np.linspace(short[0], short[2], 4); np.full_like(single, 0.1); np.add(half, 0.1); np.linalg.norm(byte)
"""))  # fmt: skip
def test_numpys_own_functions_give_numpys_dtypes(code):
    ours, numpys = _both(code)
    assert isinstance(ours, vf.Array) and ours.dtype == numpys.dtype
    np.testing.assert_allclose(ours.numpy(), numpys, rtol=4 * np.finfo(numpys.dtype).eps)


@pytest.mark.parametrize("library", ["np", "xp"])
@pytest.mark.parametrize("code", _cases("""
searchsorted(single, 2**24 + 1); searchsorted(single, [2**24 + 1]); searchsorted(single, 2.0**24 + 1, side='right')
searchsorted(half, 2049); searchsorted(half, 1e6); searchsorted(byte, 300); searchsorted(byte, -1)
searchsorted(short, 0.5); searchsorted(long, 2**53 + 1); searchsorted(STAMPS, STAMPS[1]); isin(half, 2049)
isin(half, [2049, 1]); isin(single, 2**24 + 1); isin(2049, half); isin(byte, 356); isin(byte, [-6]); isin(short, 1.5)
"""))  # fmt: skip
def test_a_search_does_not_round_what_it_looks_for(library, code):
    assert_same(*_both(f"{library}.{code}"))


WAYS = ["x[1] = value", "x[:] = value", "x[[1]] = value", "x[x == 0] = value", "x.fill(value)", "x[:1] = [value]"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", [lambda x: x, lambda x: vf.asarray([x, x])[0]], ids=["host", "daemon"])
@pytest.mark.parametrize(
    ("value", "error"),
    [(np.float64("nan"), ValueError), (np.float32("inf"), OverflowError), (np.int64(2**40), OverflowError),
     (np.float64(2**31), OverflowError)],
)  # fmt: skip
def test_a_scalar_that_does_not_fit_is_not_stored(way, place, value, error):
    x = vf.zeros(3, np.int32)
    with pytest.raises(error):
        exec(f"{way}\nx.numpy()", {"x": x, "value": place(value)})


@pytest.mark.parametrize("place", [lambda x: x, lambda x: vf.asarray([x, x])[0]], ids=["host", "daemon"])
@pytest.mark.parametrize("value", [np.float64(-2.9), np.float64(2**31 - 0.5), np.int64(-(2**31)), np.uint32(7)])
def test_a_scalar_that_fits_is_stored_as_in_numpy(place, value):
    x, expected = vf.zeros(3, np.int32), np.zeros(3, np.int32)
    x[1], expected[1] = place(value), value
    assert_same(x, expected)

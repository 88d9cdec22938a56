"""The error function, which NumPy lacks."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.dtypes import FLOAT32, FLOAT64, DType
from vkfuse_providers.cpu.blocks import registers

# erf is within half a place of 1 from here on. Below, it is a Taylor series about the nearest of these knots.
_END, _KNOTS_PER_UNIT = 6, 128
# A minimax fit of atanh(erf(x)) / x - 1 in x^2, weighted by places of erf, from the highest power down. It keeps
# rising beyond the fit, so large operands need no clamp. A ufunc takes an array sooner than a scalar.
_STRETCH = [
    np.array(each, FLOAT32)
    for each in (1.4232221e-07, -5.6718654e-06, 8.761222e-05, -0.0006195276, -0.00019246642, 0.10276953, 0.12837917)
]
_TANH_ULPS = 1.5


@functools.cache
def _series() -> list[NDArray[Any]]:
    """Each Taylor coefficient at every knot. Derivative n + 1 of erf is (-1)^n H_n(x) 2 exp(-x^2) / sqrt(pi)."""
    knots = np.arange(_END * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    series = [np.array([math.erf(knot) for knot in knots])]
    before, derivative = np.zeros_like(knots), 2 / math.sqrt(math.pi) * np.exp(-knots * knots)
    for n in range(7):
        series.append(derivative / math.factorial(n + 1))
        before, derivative = derivative, -2 * (knots * derivative + n * before)
    return series


def _double(x: NDArray[Any], out: NDArray[Any]) -> None:
    size = np.minimum(np.abs(x), _END)
    nearest = np.rint(size * _KNOTS_PER_UNIT)
    step, knot = size - nearest / _KNOTS_PER_UNIT, nearest.astype(np.intp)
    *lower, highest = _series()
    total = highest.take(knot, mode="clip")
    for coefficients in reversed(lower):
        total *= step
        total += coefficients.take(knot, mode="clip")
    np.copysign(total, x, out=out)


@functools.cache
def _tanh_dtype() -> DType:
    """NumPy's tanh leaves room for the polynomial's error. The C library's, which it calls without AVX2, does not."""
    x = np.geomspace(2.0**-10, 4, 1 << 16).astype(FLOAT32)
    found = np.tanh(x)
    return FLOAT32 if (abs(found - np.tanh(x, dtype=FLOAT64)) <= _TANH_ULPS * np.spacing(found)).all() else FLOAT64


def _single(x: NDArray[Any], out: NDArray[Any]) -> None:
    """NumPy's tanh is vectorised, and brings the sign, the limits and the special values with it."""
    square = np.square(x, out=registers.get(-2, x.shape, FLOAT32))
    np.multiply(square, _STRETCH[0], out)
    for coefficient in _STRETCH[1:-1]:
        out += coefficient
        out *= square
    out += _STRETCH[-1]
    out *= x
    out += x
    np.tanh(out, out, dtype=_tanh_dtype())


def erf(x: NDArray[Any], out: NDArray[Any]) -> None:
    if x.dtype == FLOAT64:
        _double(x, out)
    elif x.dtype == FLOAT32:
        _single(x, out)
    else:
        _single(x.astype(FLOAT32), wide := registers.get(-3, out.shape, FLOAT32))
        out[...] = wide

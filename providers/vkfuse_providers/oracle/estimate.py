"""A value, with the error that is allowed in it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType

Values: TypeAlias = NDArray[Any]

# In float32.
SUM, PRODUCT, VARIANCE = 1e-6, 1e-5, 1e-5
NO_ERROR = np.zeros(())
_LEAST = np.finfo(np.float64).smallest_subnormal


def tolerance(in_float32: float, dtype: DType) -> float:
    """float64 has twice the digits."""
    return in_float32**2 if dtypes.finfo_of(dtype).bits == 64 else in_float32


def wide(values: Values) -> Values:
    is_double = values.dtype.itemsize == (16 if dtypes.kind_of(values.dtype) == "c" else 8)
    if dtypes.kind_of(values.dtype) == "c":
        return values.astype(np.clongdouble if is_double else np.complex128)
    return values.astype(np.longdouble if is_double else np.float64)


def magnitude(values: Values) -> Values:
    """Zero for NaN and infinity, which make a result exact."""
    return np.where(np.isfinite(values), np.abs(wide(values)), 0)


def are_equal(a: Values, b: Values) -> Values:
    """NaN equals NaN, and the two zeros differ."""
    same: Values = (a == b) | ((a != a) & (b != b))
    return same & ((a != 0) | (np.signbit(a) == np.signbit(b))) if dtypes.kind_of(a.dtype) == "f" else same


def distance(a: Values, b: Values) -> Values:
    apart = np.abs(wide(a) - wide(b)).astype(np.float64)
    return np.where(are_equal(a, b), 0, np.where(np.isnan(apart), np.inf, np.maximum(apart, _LEAST)))


class Estimate(NamedTuple):
    """`error` broadcasts to `value`. Where it is infinite any answer is right, even NaN."""

    value: Values
    error: Values = NO_ERROR

    def admits(self, found: Values) -> Values:
        with np.errstate(all="ignore"):
            return distance(found, self.value) <= self.error

    def map(self, move: Callable[[Values], Values]) -> "Estimate":
        """For a function that moves elements and changes none."""
        error = move(np.broadcast_to(self.error, self.value.shape)) if self.error.any() else NO_ERROR
        return Estimate(move(self.value), error)

    @property
    def errors(self) -> Values:
        return np.broadcast_to(self.error, self.value.shape)

    @property
    def may_be_zero(self) -> Values:
        """Where an inexact value could lie on either side of zero."""
        return np.asarray((self.error > 0) & (np.abs(self.value) <= self.error))


def flushed(estimate: Estimate) -> Estimate:
    """A GPU may take a subnormal number for zero. Those of a narrow float may be normal in its working dtype."""
    value, error = estimate
    if dtypes.kind_of(value.dtype) not in "fc":
        return estimate
    if float(dtypes.finfo_of(value.dtype).smallest_subnormal) >= (
        tiny := float(dtypes.finfo_of(dtypes.working(value.dtype)).tiny)
    ):
        return estimate
    size = np.abs(value)
    is_small = (size - error < tiny) & (size != 0)
    return Estimate(value, np.where(is_small, np.maximum(error, size), error)) if is_small.any() else estimate


def rounded(exact: Values, slack: Values | float, dtype: DType) -> Estimate:
    """Whatever within `slack` of `exact` may round to."""
    exact = np.asarray(exact)
    value = exact.astype(dtype)
    if dtypes.kind_of(dtype) == "c":  # NumPy's own infinities and NaN follow no rule here
        error = np.where(np.isfinite(value), slack + dtypes.finfo_of(dtype).eps * np.abs(exact), np.inf)
    else:
        below, above = (distance(np.asarray(end).astype(dtype), value) for end in (exact - slack, exact + slack))
        error = np.where(slack, np.maximum(below, above), 0)
    return flushed(Estimate(value, np.where(np.isfinite(slack), error, np.inf).astype(np.float64)))


def summed(exact: Values, slack: Values, peak: Values, terms: float, dtype: DType) -> Estimate:
    """A result of `terms` additions in any order, whose running total may reach `peak`, overflow or flush."""
    limits = dtypes.finfo_of(dtypes.working(dtype))
    return rounded(exact, np.where(peak < limits.max, slack + terms * float(limits.tiny), np.inf), dtype)

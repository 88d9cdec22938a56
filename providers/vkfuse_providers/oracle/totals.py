"""Reductions, scans and products."""

import functools
from collections.abc import Callable

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_plan.dtypes import DType
from vkfuse_providers.oracle.estimate import (
    PRODUCT,
    SUM,
    VARIANCE,
    Estimate,
    Values,
    flushed,
    magnitude,
    rounded,
    summed,
    tolerance,
    wide,
)  # fmt: skip

# A ufunc's `reduce` or `accumulate` along the last axis.
_Fold = Callable[[np.ufunc, Values], Values]
_EXTREMES = {"min": np.minimum, "max": np.maximum, "nanmin": np.fmin, "nanmax": np.fmax}


def _total(ufunc: np.ufunc, x: Values) -> Values:
    return np.asarray(ufunc.reduce(x, -1, x.dtype))


def _running(ufunc: np.ufunc, x: Values) -> Values:
    return ufunc.accumulate(x, -1, x.dtype)


def _sum(x: Estimate, fold: _Fold, divisor: int = 1) -> Estimate:
    dtype, carried = x.value.dtype, fold(np.add, x.errors)
    if dtypes.kind_of(dtype) in "iu":
        return Estimate(fold(np.add, x.value), carried)
    peak = fold(np.add, magnitude(x.value)) + carried
    slack = (carried + tolerance(SUM, dtype) * peak) / divisor
    return summed(fold(np.add, wide(x.value)) / divisor, slack, peak, x.value.shape[-1], dtype)


def _product(x: Estimate, fold: _Fold) -> Estimate:
    dtype = x.value.dtype
    if dtypes.kind_of(dtype) in "iu":
        return Estimate(fold(np.multiply, x.value), np.where(fold(np.maximum, x.errors) > 0, np.inf, 0))
    factors = x.value.astype(np.result_type(dtype, np.longdouble))  # for its range
    exact, most = fold(np.multiply, factors), fold(np.multiply, np.abs(factors) + x.error)
    inexact = np.where(fold(np.maximum, x.errors) > 0, np.inf, 0)
    return rounded(exact, np.where(np.isfinite(most), most * (1 + tolerance(SUM, dtype)) - abs(exact), inexact), dtype)


def _folded(op: str, x: Estimate, fold: _Fold) -> Estimate:
    if op not in _EXTREMES:
        return _sum(x, fold) if op == "sum" else _product(x, fold)
    value, error = fold(_EXTREMES[op], x.value), fold(np.maximum, x.errors)
    if dtypes.kind_of(value.dtype) == "f":  # either zero will do
        error = np.maximum(error, np.where(value == 0, dtypes.finfo_of(value.dtype).smallest_subnormal, 0))
    return Estimate(value, error)


def _variance(x: Estimate, ddof: float, *, skips_nan: bool) -> Estimate:
    values, dtype = wide(x.value), x.value.dtype
    counted = ~np.isnan(values) | (not skips_nan)
    count, add = counted.sum(-1), functools.partial(np.sum, axis=-1, where=counted)
    squares = add((values - (add(values) / count)[..., None]) ** 2)
    # The root of the squares is a length, which moves no further than the errors are long.
    peak = (np.sqrt(np.nan_to_num(squares)) + np.sqrt(_total(np.add, x.errors**2))) ** 2
    slack, divisor = peak * (1 + tolerance(VARIANCE, dtype)) - np.nan_to_num(squares), np.maximum(count - ddof, 0)
    exact = np.where(count > max(ddof, 0), squares / divisor, np.nan) if skips_nan else squares / divisor
    peak = np.maximum(peak, _total(np.add, magnitude(x.value)))
    return summed(exact, np.where(slack == 0, 0, slack / divisor), peak, values.shape[-1], dtype)


def _index(op: str, x: Estimate) -> Estimate:
    index = np.asarray(np.argmin(x.value, -1) if op == "argmin" else np.argmax(x.value, -1))
    if not x.error.any():
        return Estimate(index)
    best, its_error = (np.take_along_axis(each, index[..., None], -1) for each in (x.value, x.errors))
    rivals = Estimate(wide(x.value) - wide(best), x.error + its_error).may_be_zero
    np.put_along_axis(rivals, index[..., None], False, -1)
    return Estimate(index, np.where(rivals.any(-1) | np.isinf(x.errors).any(-1), np.inf, 0))


def reduce(wanted: plan.Reduce, x: Estimate, axes: tuple[int, ...]) -> Estimate:
    kept = [n for axis, n in enumerate(x.value.shape) if axis not in axes]
    x = x.map(lambda each: np.moveaxis(each, axes, range(-len(axes), 0)).reshape(*kept, -1))
    match wanted.op:
        case "var" | "nanvar":
            return _variance(x, wanted.ddof, skips_nan=wanted.op == "nanvar")
        case "argmin" | "argmax":
            return _index(wanted.op, x)
        case "mean":
            return _sum(x, _total, x.value.shape[-1])
        case "centre" | "centre_error":
            value, error = _sum(x, _total, x.value.shape[-1])
            if wanted.op == "centre_error":
                value, error = np.asarray(wide(x.value).mean(-1) - value).astype(value.dtype), 2 * error
            return Estimate(value, np.where(np.isfinite(value), error, np.inf))
    return _folded(wanted.op, x, _total)


def scan(op: str, x: Estimate, axis: int) -> Estimate:
    lines = x.map(lambda each: np.moveaxis(each, axis, -1))
    return _folded(op, lines, _running).map(lambda each: np.moveaxis(each, -1, axis))


def matmul(a: Estimate, b: Estimate) -> Estimate:
    """The tolerance is held for each element, which implies it for the norm."""
    dtype = a.value.dtype
    if dtypes.kind_of(dtype) in "iu":
        return Estimate(a.value @ b.value)
    double = np.result_type(dtype, dtypes.FLOAT64)  # BLAS has nothing wider
    left, right = magnitude(a.value).astype(np.float64), magnitude(b.value).astype(np.float64)
    sizes = peak = left @ right
    if a.error.any() or b.error.any():
        peak = (left + a.error) @ (right + b.error)
        if not (np.isfinite(a.value).all() and np.isfinite(b.value).all()):  # infinity times what may be zero
            peak = np.where((a.may_be_zero @ np.isinf(b.value)) | (np.isinf(a.value) @ b.may_be_zero), np.inf, peak)
    slack = peak - sizes + tolerance(PRODUCT, dtype) * peak
    return summed(a.value.astype(double) @ b.value.astype(double), slack, peak, a.value.shape[-1], dtype)


def covariance(x: Values, weights: Values | None, ddof: float, nan_policy: plan.NanPolicy, dtype: DType) -> Estimate:
    x, error = flushed(Estimate(x.astype(dtype)))
    present = np.ones(x.shape, bool) if nan_policy == "propagate" else ~np.isnan(x)
    if nan_policy == "omit":
        present &= present.all(axis=1, keepdims=True)
    counts = present * (1.0 if weights is None else weights.astype(np.float64)[:, None])
    x = np.where(present, wide(x), 0)
    mean, mean_size = ((each * counts).sum(0) / counts.sum(0) for each in (x, magnitude(x)))
    centred = np.where(present, x - mean, 0).astype(np.float64)
    # Each pair of columns has its own rows, and so its own means about the overall ones.
    pairs, sums = counts.T @ present, (centred * counts).T @ present
    gram = (centred * counts).T @ centred - np.where(pairs, sums * sums.T / pairs, 0)
    divisor = np.maximum(pairs - ddof, 0)
    exact = np.where((divisor > 0) | (nan_policy != "pairwise"), gram / divisor, np.nan)
    sizes, shift = magnitude(centred).astype(np.float64), tolerance(SUM, dtype) * mean_size
    peak = ((sizes + error) * abs(counts)).T @ (sizes + error)
    slack = peak * (1 + tolerance(PRODUCT, dtype)) - (sizes * abs(counts)).T @ sizes + pairs * np.outer(shift, shift)
    slack = np.where(np.isnan(exact), 0, slack / divisor)
    if weights is not None:  # the divisor is a rounded sum, less ddof
        slack = slack + magnitude(exact) * tolerance(SUM, dtype) * np.where(divisor, pairs / divisor, 0)
    return summed(exact, slack, peak, len(x), dtype)

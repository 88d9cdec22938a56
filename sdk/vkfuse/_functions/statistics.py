"""NumPy's further statistics, written in reductions and sorts."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import as_array, asarray, holds_arrays, on_host, promoted
from vkfuse._core.basic_indexing import Axis, as_axes
from vkfuse._core.to_host.host_reads import refuse_followed
from vkfuse._functions.creation import full
from vkfuse._functions.elementwise import isclose, isinf, isnan, where
from vkfuse._functions.faults import unless
from vkfuse._functions.reductions import all, max, mean, min, sum
from vkfuse._functions.scaling import unit_scale
from vkfuse._functions.selection import take
from vkfuse._functions.shapes import expand_dims, moveaxis, transpose
from vkfuse._functions.sorting import sort
from vkfuse_plan import dtypes, layout
from vkfuse_plan.dtypes import DType


def ptp(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    x = asarray(x)
    return max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)


def average(x: Like, /, axis: Axis = None, weights: "Like | None" = None, *, keepdims: bool = False) -> Array:
    """The weighted mean. Weights that add up to zero raise ZeroDivisionError."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    # NumPy averages these in float64.
    is_whole = dtypes.follows_numpy.get() and dtypes.kind_of(asarray(x).dtype) in "biu"
    x, shares = promoted(x, weights, at_least=dtypes.FLOAT64 if is_whole else float)
    axes, is_spread = as_axes("average", axis, x.ndim), shares.shape != x.shape
    if is_spread:
        if axis is None:
            raise TypeError(f"average: weights of shape {shares.shape} for shape {x.shape} need an axis")
        if shares.shape != tuple(x.shape[each] for each in axes):
            raise ValueError(f"average: weights of shape {shares.shape} must match axis {axis} of shape {x.shape}")
        others = tuple(each for each in range(x.ndim) if each not in axes)
        shares = expand_dims(transpose(shares, np.argsort(axes)), others)
    wide = dtypes.working(x.dtype)
    shares = shares.astype(wide, copy=False)
    shares = shares * unit_scale(shares, axes)
    total = sum(shares, axes, keepdims=keepdims)
    if holds_arrays(weights):
        is_zero = total == 0
    else:
        is_zero = on_host(weights).sum(None if is_spread else axes, np.promote_types(wide, np.float64)) == 0
    total = wrap(unless(is_zero, "zero_weights", total.node), total)
    return (sum(x * shares, axes, keepdims=keepdims) / total).astype(x.dtype, copy=False)


def ranked_lines(name: str, x: Like, axis: Axis, keepdims: bool) -> Array:
    """The elements of each reduced slice, sorted along a new first axis. No elements count as one NaN."""
    x = asarray(x)
    axes = as_axes(name, axis, x.ndim)
    shape = layout.kept(x.shape, axes, keepdims=keepdims)
    count = math.prod(x.shape[each] for each in axes)
    if count == 0:
        return full((1, *shape), math.nan, dtypes.floating(x.dtype))
    lines = moveaxis(x, axes, range(x.ndim - len(axes), x.ndim)).reshape(*shape, count)
    return moveaxis(sort(lines), -1, 0)


def _unless_nan(ranked: Array, found: Array) -> Array:
    last = ranked[-1]
    return where(isnan(last), last.astype(found.dtype), found) if dtypes.kind_of(last.dtype) in "fc" else found


def midway(low: Array, high: Array) -> Array:
    return where(isinf(low + high), low / 2 + high / 2, (low + high) / 2)


def median(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    ranked = ranked_lines("median", x, axis, keepdims)
    dtype, n = dtypes.floating(ranked.dtype), len(ranked)
    low, high = (ranked[each].astype(dtypes.working(dtype)) for each in ((n - 1) // 2, n // 2))
    return _unless_nan(ranked, (low if n % 2 else midway(low, high)).astype(dtype))


def between(low: Array, high: Array, weight: Array) -> Array:
    """From the nearer end, so that the ends themselves come out exactly. In halves, if the gap would overflow."""
    scale = where(isinf(high - low), low.dtype.type(2), 1)
    gap = high / scale - low / scale
    return where(weight < 0.5, low + gap * (weight * scale), high - gap * ((1 - weight) * scale))


def shares_of(name: str, q: Like, whole: int) -> NDArray[Any]:
    refuse_followed(f"q of {name}", q)
    shares = np.asarray(q)
    if not np.all((shares >= 0) & (shares <= whole)):
        raise ValueError(f"{name}: q must be between 0 and {whole}, not {shares}")
    return shares


def quantile_dtype(dtype: DType, q: Like, shares: NDArray[Any]) -> DType:
    if isinstance(q, Array | np.ndarray | np.generic) or (shares.ndim and dtypes.follows_numpy.get()):
        return dtypes.result_type(dtype, dtypes.floating(shares.dtype))
    return dtypes.floating(dtype)


def _quantile(name: str, x: Like, q: Like, whole: int, axis: Axis, keepdims: bool) -> Array:
    ranked = ranked_lines(name, x, axis, keepdims)
    if dtypes.kind_of(ranked.dtype) == "c":
        raise TypeError(f"{name}: takes real numbers, not {ranked.dtype}")
    shares, last = shares_of(name, q, whole), len(ranked) - 1
    if whole == 1 and dtypes.kind_of(shares.dtype) in "biu":  # as in NumPy, the least or the largest element as it is
        return _unless_nan(ranked, take(ranked, shares.astype(np.intp) * last, 0))
    wide = dtypes.working(dtype := quantile_dtype(ranked.dtype, q, shares))
    below, fraction = np.divmod(shares.astype(np.float64) / whole * last, 1)
    low, high = (take(ranked, np.minimum(below + step, last).astype(np.intp), 0).astype(wide) for step in (0, 1))
    weight = asarray(np.reshape(fraction, shares.shape + (1,) * (ranked.ndim - 1)), wide)
    return _unless_nan(ranked, between(low, high, weight).astype(dtype, copy=False))


def quantile(x: Like, /, q: Like, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """By linear interpolation, as is NumPy's default."""
    return _quantile("quantile", x, q, 1, axis, keepdims)


def percentile(x: Like, /, q: Like, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _quantile("percentile", x, q, 100, axis, keepdims)


def allclose(a: Like, b: Like, /, rtol: Like = 1e-5, atol: Like = 1e-8, equal_nan: bool = False) -> bool:
    return bool(all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a: Like, b: Like, /, equal_nan: bool = False) -> bool:
    a, b = as_array(a, b), as_array(b, a)
    return a.shape == b.shape and bool(all((a == b) | (isnan(a) & isnan(b)) if equal_nan else a == b))

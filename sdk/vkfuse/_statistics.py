"""NumPy's further statistics, written in reductions and sorts."""

import math

import numpy as np

from vkfuse._array import Array, Like, as_array
from vkfuse._conversion import asarray, promoted
from vkfuse._creation import full
from vkfuse._elementwise import isclose, isnan, where
from vkfuse._host_reads import refuse_followed
from vkfuse._indexing import Axis, as_axes
from vkfuse._reductions import all, max, mean, min, sum
from vkfuse._selection import take
from vkfuse._shapes import expand_dims, moveaxis, transpose
from vkfuse._sorting import sort
from vkfuse_plan import dtypes, layout


def ptp(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    x = asarray(x)
    return max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)


def average(x: Like, /, axis: Axis = None, weights: "Like | None" = None, *, keepdims: bool = False) -> Array:
    """The weighted mean. Weights that add up to zero give NaN or infinity."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    x, weights = promoted(x, weights, at_least=float)
    if weights.shape != x.shape:
        if axis is None:
            raise TypeError(f"average: weights of shape {weights.shape} for shape {x.shape} need an axis")
        axes = as_axes("average", axis, x.ndim)
        if weights.shape != tuple(x.shape[each] for each in axes):
            raise ValueError(f"average: weights of shape {weights.shape} must match axis {axis} of shape {x.shape}")
        others = tuple(each for each in range(x.ndim) if each not in axes)
        weights = expand_dims(transpose(weights, np.argsort(axes)), others)
    return sum(x * weights, axis, keepdims=keepdims) / sum(weights, axis, keepdims=keepdims)


def _ranked(name: str, x: Like, axis: Axis, keepdims: bool) -> Array:
    """The elements of each reduced slice, sorted along a new first axis, as floats. No elements count as one NaN."""
    x = asarray(x)
    axes = as_axes(name, axis, x.ndim)
    shape = layout.kept(x.shape, axes, keepdims=keepdims)
    count = math.prod(x.shape[each] for each in axes)
    if count == 0:
        return full((1, *shape), math.nan, dtypes.floating(x.dtype))
    lines = moveaxis(x, axes, range(x.ndim - len(axes), x.ndim)).reshape(*shape, count)
    return moveaxis(sort(lines), -1, 0).astype(dtypes.floating(x.dtype), copy=False)


def median(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    ranked = _ranked("median", x, axis, keepdims)
    middle = mean(ranked[(len(ranked) - 1) // 2 : len(ranked) // 2 + 1], 0)
    return where(isnan(ranked[-1]), ranked[-1], middle)


def _quantile(name: str, x: Like, q: Like, whole: int, axis: Axis, keepdims: bool) -> Array:
    refuse_followed(f"q of {name}", q)
    ranked, shares = _ranked(name, x, axis, keepdims), np.asarray(q)
    if ranked.dtype.kind == "c":
        raise TypeError(f"{name}: takes real numbers, not {ranked.dtype}")
    if not np.all((shares >= 0) & (shares <= whole)):
        raise ValueError(f"{name}: q must be between 0 and {whole}, not {shares}")
    if isinstance(q, Array | np.ndarray | np.generic):
        ranked = ranked.astype(dtypes.result_type(ranked.dtype, dtypes.floating(shares.dtype)), copy=False)
    below, fraction = np.divmod(shares.astype(np.float64) / whole * (len(ranked) - 1), 1)
    low, high = (take(ranked, np.minimum(below + step, len(ranked) - 1).astype(np.intp), 0) for step in (0, 1))
    weight = asarray(np.reshape(fraction, shares.shape + (1,) * (ranked.ndim - 1)), ranked.dtype)
    # From the nearer end, so that the ends themselves come out exactly.
    between = where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))
    return where(isnan(ranked[-1]), ranked[-1], between)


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

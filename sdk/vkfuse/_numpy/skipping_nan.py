"""NumPy's functions that pass over NaN, of those that vkfuse does not have by name.

Each has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._core.basic_indexing import Axis
from vkfuse._functions import namespace as xp
from vkfuse._functions import statistics
from vkfuse._functions.reductions import without_nan
from vkfuse_plan import dtypes
from vkfuse_plan.expressions import indexed


def _nan_scan(
    scan: Callable[..., Array], neutral: int, a: Like, axis: int | None = None, dtype: DTypeLike | None = None
) -> Array:
    return scan(without_nan(asarray(a), neutral), axis, dtype)


def _nan_place(
    find: Callable[..., Array], neutral: float, a: Like, axis: int | None = None, keepdims: bool = False
) -> Array:
    """Waits to see whether a slice is all NaN: callers such as Dask catch that error and go on."""
    x = asarray(a)
    places = find(without_nan(x, neutral), axis, keepdims=keepdims)
    if dtypes.kind_of(x.dtype) in "fc" and x.size and xp.any(xp.all(xp.isnan(x), axis)):
        raise ValueError(f"nan{find.__name__}: All-NaN slice encountered along axis {axis} of shape {x.shape}")
    return places


def _last_numbers(ranked: Array) -> Array:
    """Where each line's numbers end and its NaN begin. Of a line without numbers, every element is NaN."""
    return xp.maximum(xp.count_nonzero(~xp.isnan(ranked), 0, keepdims=True) - 1, 0)


def _at(ranked: Array, ranks: Array) -> Array:
    return wrap(indexed.take_along(ranked.node, ranks.node, 0, check=False), ranked, ranks)


def _nanmedian(a: Like, axis: Axis = None, keepdims: bool = False) -> Array:
    x = asarray(a)
    if dtypes.kind_of(x.dtype) == "c":
        raise NotImplementedError
    if dtypes.kind_of(x.dtype) != "f":
        return xp.median(x, axis, keepdims=keepdims)
    last = _last_numbers(ranked := statistics.ranked_lines("nanmedian", x, axis, keepdims))
    low, high = (_at(ranked, each)[0].astype(dtypes.working(x.dtype)) for each in (last >> 1, (last + 1) >> 1))
    return statistics.midway(low, high).astype(x.dtype)


def _nanquantile(whole: int, a: Like, q: Like, axis: Axis = None, keepdims: bool = False) -> Array:
    x, name = asarray(a), "nanquantile" if whole == 1 else "nanpercentile"
    if dtypes.kind_of(x.dtype) != "f":
        return (xp.quantile if whole == 1 else xp.percentile)(x, q, axis, keepdims=keepdims)
    shares = statistics.shares_of(name, q, whole)
    if not x.size:
        raise NotImplementedError
    last = _last_numbers(ranked := statistics.ranked_lines(name, x, axis, keepdims))
    place = last * (shares.astype(np.float64) / whole).reshape(-1, *[1] * (ranked.ndim - 1))
    low = _at(ranked, below := place.astype(dtypes.INT64))
    if whole == 1 and dtypes.kind_of(shares.dtype) in "biu":
        found = low
    else:
        wide = dtypes.working(dtype := statistics.quantile_dtype(x.dtype, q, shares))
        high = _at(ranked, xp.minimum(below + 1, last))
        found = statistics.between(low.astype(wide), high.astype(wide), (place - below).astype(wide)).astype(dtype)
    return found.reshape(shares.shape + ranked.shape[1:])[()]


SKIPPING_NAN: dict[str, Callable[..., Any]] = {
    "nancumsum": functools.partial(_nan_scan, xp.cumsum, 0),
    "nancumprod": functools.partial(_nan_scan, xp.cumprod, 1),
    "nanargmin": functools.partial(_nan_place, xp.argmin, math.inf),
    "nanargmax": functools.partial(_nan_place, xp.argmax, -math.inf),
    "nanmedian": _nanmedian,
    "nanquantile": functools.partial(_nanquantile, 1),
    "nanpercentile": functools.partial(_nanquantile, 100),
}

"""Reductions over any axes."""

import builtins
import math

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, wrap
from vkfuse._creation import asarray, astype
from vkfuse._elementwise import isnan, sqrt, where
from vkfuse._flush import summary
from vkfuse._indexing import Axis, as_axes
from vkfuse_plan import dtypes, graph, layout


def _axes(name: str, axis: Axis, x: Array) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    if x.ndim == 0 and isinstance(axis, int) and axis in (0, -1):
        return ()
    return tuple(sorted(as_axes(name, axis, x.ndim)))


def _reduce(op: str, x: Array, axis: Axis, keepdims: bool, ddof: float = 0) -> Array:
    return wrap(summary(graph.reduce(op, x._node, _axes(op, axis, x), keepdims=keepdims, ddof=ddof)), x)


def _floating(x: Like, dtype: DTypeLike | None) -> Array:
    x = asarray(x)
    wanted = dtypes.floating(x.dtype) if dtype is None else dtypes.supported(dtype)
    if wanted.kind not in "fc":
        raise TypeError(f"a mean or variance is taken in a floating dtype, not in {wanted}")
    return astype(x, wanted, copy=False)


def _without_nan(x: Array) -> Array:
    return where(isnan(x), 0, x) if x.dtype.kind in "fc" else x


def sum(x: Like, /, axis: Axis = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    x = asarray(x)
    if dtype is None:
        dtype = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.UINT64}.get(x.dtype.kind, x.dtype)
    x = astype(x, dtype, copy=False)
    return any(x, axis, keepdims=keepdims) if x.dtype == dtypes.BOOL else _reduce("sum", x, axis, keepdims)


def nansum(x: Like, /, axis: Axis = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    return sum(_without_nan(asarray(x)), axis, dtype=dtype, keepdims=keepdims)


def mean(x: Like, /, axis: Axis = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    return _reduce("mean", _floating(x, dtype), axis, keepdims)


def nanmean(x: Like, /, axis: Axis = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    x = _floating(x, dtype)
    wide = astype(x, dtypes.working(x.dtype), copy=False)
    count = sum(~isnan(wide), axis, dtype=np.finfo(wide.dtype).dtype, keepdims=keepdims)
    return astype(nansum(wide, axis, keepdims=keepdims) / count, x.dtype, copy=False)


def _variance(
    op: str, x: Like, axis: Axis, dtype: DTypeLike | None, ddof: float, correction: float | None, keepdims: bool
) -> tuple[Array, DTypeLike]:
    """The variance in the working dtype, and the dtype to round it or its root to."""
    if correction is not None and ddof != 0:
        raise ValueError(f"{op}: ddof and correction are two names for one thing: give only one")
    ddof = float(ddof if correction is None else correction)
    if not math.isfinite(ddof):
        raise ValueError(f"{op}: ddof must be finite, not {ddof}")
    x = _floating(x, dtype)
    real = np.finfo(x.dtype).dtype
    if x.dtype.kind != "c":
        return _reduce(op, astype(x, dtypes.working(real), copy=False), axis, keepdims, ddof), real
    x = where(isnan(x), complex(math.nan, math.nan), x)
    re, im = (_reduce(op, astype(part, real), axis, keepdims, ddof) for part in (x, x * -1j))
    return re + im, real


def var(
    x: Like, /, axis: Axis = None, *,
    dtype: DTypeLike | None = None, ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    return astype(*_variance("var", x, axis, dtype, ddof, correction, keepdims), copy=False)


def nanvar(
    x: Like, /, axis: Axis = None, *,
    dtype: DTypeLike | None = None, ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    op = "nanvar" if (x := asarray(x)).dtype.kind in "fc" else "var"
    return astype(*_variance(op, x, axis, dtype, ddof, correction, keepdims), copy=False)


def std(
    x: Like, /, axis: Axis = None, *,
    dtype: DTypeLike | None = None, ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    variance, rounded = _variance("var", x, axis, dtype, ddof, correction, keepdims)
    return astype(sqrt(variance), rounded, copy=False)


def nanstd(
    x: Like, /, axis: Axis = None, *,
    dtype: DTypeLike | None = None, ddof: float = 0, correction: float | None = None, keepdims: bool = False,
) -> Array:  # fmt: skip
    op = "nanvar" if (x := asarray(x)).dtype.kind in "fc" else "var"
    variance, rounded = _variance(op, x, axis, dtype, ddof, correction, keepdims)
    return astype(sqrt(variance), rounded, copy=False)


def _extreme(op: str, x: Like, axis: Axis, keepdims: bool) -> Array:
    x = asarray(x)
    if builtins.any(x.shape[each] == 0 for each in _axes(op, axis, x)):
        raise ValueError(f"{op}: zero-size array of shape {x.shape} to a reduction that has no identity")
    return _reduce(op if x.dtype.kind in "fc" else op.removeprefix("nan"), x, axis, keepdims)


def min(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _extreme("min", x, axis, keepdims)


def max(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _extreme("max", x, axis, keepdims)


def nanmin(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _extreme("nanmin", x, axis, keepdims)


def nanmax(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _extreme("nanmax", x, axis, keepdims)


def _truth(name: str, x: Like, axis: Axis, keepdims: bool) -> Array:
    x = astype(x, dtypes.BOOL, copy=False)
    axes = _axes(name, axis, x)
    if x.size == 0:
        return wrap(graph.full(layout.kept(x.shape, axes, keepdims=keepdims), name == "all", dtypes.BOOL))
    return _reduce("min" if name == "all" else "max", x, axes, keepdims)


def any(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _truth("any", x, axis, keepdims)


def all(x: Like, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return _truth("all", x, axis, keepdims)

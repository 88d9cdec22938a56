"""NumPy's overlapping views, and the convolutions that are sums over them.

Each function has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkfuse._array import Array, Like, view_of, wrap
from vkfuse._conversion import promoted
from vkfuse._core import memory_order, views
from vkfuse._core.basic_indexing import ShapeLike, as_lengths, as_shape
from vkfuse._core.tracing import tracing
from vkfuse._functions import namespace as xp
from vkfuse_plan import dtypes, graph, layout

# Up to here, each tap is a step of one fused expression.
_MAX_FUSED_TAPS = 32
# From this many terms in all, a matrix product is worth the wait to see that all values are finite.
_LEAST_PRODUCT_TERMS = 1 << 22
# How many results one row of that product gives, and how many taps one product takes.
_ROW, _MAX_PRODUCT_TAPS = 128, 1 << 14


def _windows(x: Like, window_shape: Any, axis: Any = None) -> Array:
    if not isinstance(x, Array) or x.size == 0:
        raise NotImplementedError
    # NumPy works out the strides, on bytes that are never touched.
    windows = sliding_window_view(np.empty(x.shape, np.uint8), window_shape, axis)
    return view_of(x, layout.strided(windows.shape, windows.strides), is_writable=False)


def _as_strided(x: Like, shape: ShapeLike | None = None, strides: Any = None, writeable: bool = True) -> Array:
    """The strides address the memory that `x` shares, as NumPy would have laid it out."""
    if not isinstance(x, Array):
        raise NotImplementedError
    lengths = x.shape if shape is None else as_shape(shape)
    if strides is None and x.element_strides is None:
        steps = layout.dense(lengths).strides
    else:
        given = [each * x.itemsize for each in memory_order.layout_of(x).strides] if strides is None else strides
        steps, rests = zip(*(divmod(each, x.itemsize) for each in as_lengths(given)), strict=True)
        if any(rests) or len(steps) != len(lengths):
            raise ValueError(f"as_strided: strides {strides} must be multiples of {x.itemsize}, one for each axis")
    memory, start = x, 0
    if (
        x.element_strides is not None
        or layout.extent(layout.strided(lengths, steps))[1] >= x.size
        or min(steps, default=0) < 0
    ):
        memory, start = _memory_around(x)
    chosen = layout.strided(lengths, steps, start)
    if 0 not in lengths and not 0 <= layout.extent(chosen)[0] <= layout.extent(chosen)[1] < memory.size:
        raise ValueError(f"as_strided: shape {lengths} with strides {strides} reaches outside the array's memory")
    return view_of(memory, chosen, is_writable=writeable and not layout.may_overlap(chosen))


def _memory_around(x: Array) -> tuple[Array, int]:
    """All of the memory that `x` shares, and where `x` begins in it."""
    family, within, is_writable, part = views.alias_of(x)
    if part is not None or family.kept_node is None or within.strides != memory_order.layout_of(x).strides:
        raise ValueError("as_strided: the memory between the elements of this view is gone: pass a copy, or its base")
    memory = wrap(views.memory_node(family), x)
    views.share(memory, family, layout.dense(memory.shape), is_writable=is_writable)
    return memory, within.offset


def _by_products(a: Array, v: Array, before: int, after: int) -> Array:
    """Rows of `a` that overlap are multiplied by a band of shifted taps, with zeros round it."""
    count = before + a.size + after - v.size + 1
    rows = -(-count // _ROW)
    padded, terms = xp.pad(a, (before, after + rows * _ROW - count)), []
    for start in range(0, v.size, _MAX_PRODUCT_TAPS):
        taps = v[start : start + _MAX_PRODUCT_TAPS]
        depth = taps.size + _ROW - 1
        band = _windows(xp.pad(taps, _ROW - 1), _ROW)[:, ::-1]
        terms.append(wrap(graph.view(padded.node, layout.strided((rows, depth), (_ROW, 1), start)), a) @ band.copy())
    return functools.reduce(xp.add, terms).ravel()[:count].copy()


def _suits_products(a: Array, v: Array) -> bool:
    """Zero times infinity would spoil results that the infinity is no term of."""
    if v.size <= _MAX_FUSED_TAPS or a.size * v.size < _LEAST_PRODUCT_TERMS or dtypes.kind_of(a.dtype) == "b":
        return False
    return dtypes.kind_of(a.dtype) in "iu" or (
        tracing.get() is None and bool(xp.isfinite(a).all() & xp.isfinite(v).all())
    )


def _by_sums(a: Array, v: Array, before: int, after: int) -> Array:
    n, k = a.size, v.size

    def overhanging(part: Array, widths: tuple[int, int]) -> Array:
        """The padding adds no terms, not even the NaN of zero times infinity."""
        is_term = _windows(xp.pad(xp.ones(part.size, dtypes.BOOL), widths), k)
        return xp.sum(_windows(xp.pad(part, widths), k) * v, 1, a.dtype, where=is_term)

    if k <= _MAX_FUSED_TAPS:
        inside = functools.reduce(xp.add, (a[tap : n - k + 1 + tap] * v[tap] for tap in range(k)))
    else:
        inside = xp.sum(_windows(a, k) * v, 1, a.dtype)
    first = [overhanging(a[: k - 1], (before, 0))] if before else []
    last = [overhanging(a[n - k + 1 :], (0, after))] if after else []
    return xp.concat([*first, inside, *last])


def _correlate(a: Like, v: Like, mode: str = "valid") -> Array:
    a, v = promoted(a, v)
    if (a.ndim, v.ndim) != (1, 1) or 0 in (a.size, v.size) or mode not in ("valid", "same", "full"):
        raise NotImplementedError
    if (k := v.size) > a.size:
        return _correlate(v, a, mode)[::-1].conj().copy()
    dtype, wide = a.dtype, dtypes.working(a.dtype)
    a, v = a.astype(wide), v.astype(wide).conj()
    widths = {"valid": (0, 0), "same": (k // 2, (k - 1) // 2), "full": (k - 1, k - 1)}[mode]
    is_product = (mode != "valid" or a.size - k >= _ROW) and _suits_products(a, v)
    return (_by_products if is_product else _by_sums)(a, v, *widths).astype(dtype, copy=False)


def _convolve(a: Like, v: Like, mode: str = "full") -> Array:
    longer, shorter = sorted(map(xp.atleast_1d, promoted(a, v)), key=len, reverse=True)
    return _correlate(longer, shorter[::-1].conj(), mode)


WINDOWS: dict[str, Callable[..., Any]] = {
    "lib.stride_tricks.sliding_window_view": _windows,
    "lib.stride_tricks.as_strided": _as_strided,
    "correlate": _correlate,
    "convolve": _convolve,
}

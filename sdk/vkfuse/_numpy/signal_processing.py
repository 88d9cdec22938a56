"""NumPy's functions for signals, images and histograms, in their usual forms, so that those stay in the daemon.

Each has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like, view_of, wrap
from vkfuse._conversion import as_array, asarray, in_usual_dtype, promoted
from vkfuse._core.basic_indexing import Axis, ShapeLike, along, as_axes, as_shape
from vkfuse._core.memory_order import arranged
from vkfuse._core.reading import read
from vkfuse._core.to_host.host_reads import computed_by
from vkfuse._functions import namespace as xp
from vkfuse._functions.reductions import without_nan
from vkfuse._functions.selection import unravelled
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.expressions import indexed

# Each tap is a step of one fused expression. With many, NumPy's dot products are quicker on a CPU.
_MAX_TAPS = 32


def _windows(x: Like, window_shape: Any, axis: Any = None) -> Array:
    if not isinstance(x, Array) or x.size == 0:
        raise NotImplementedError
    # NumPy works out the strides, on bytes that are never touched.
    windows = sliding_window_view(np.empty(x.shape, np.uint8), window_shape, axis)
    return view_of(x, layout.strided(windows.shape, windows.strides), is_writable=False)


def _correlate(a: Like, v: Like, mode: str = "valid") -> Array:
    a, v = promoted(a, v)
    n, k = a.size, v.size
    if (a.ndim, v.ndim) != (1, 1) or not 0 < k <= min(n, _MAX_TAPS) or mode not in ("valid", "same", "full"):
        raise NotImplementedError
    dtype, wide = a.dtype, dtypes.working(a.dtype)
    a, v = a.astype(wide), v.astype(wide).conj()
    inside = functools.reduce(xp.add, (a[tap : n - k + 1 + tap] * v[tap] for tap in range(k)))
    before, after = {"valid": (0, 0), "same": (k // 2, (k - 1) // 2), "full": (k - 1, k - 1)}[mode]

    def overhanging(part: Array, widths: tuple[int, int]) -> Array:
        """The padding adds no terms, not even the NaN of zero times infinity."""
        is_term = _windows(xp.pad(xp.ones(part.size, dtypes.BOOL), widths), k)
        return xp.sum(_windows(xp.pad(part, widths), k) * v, 1, wide, where=is_term)

    first = [overhanging(a[: k - 1], (before, 0))] if before else []
    last = [overhanging(a[n - k + 1 :], (0, after))] if after else []
    return xp.concat([*first, inside, *last]).astype(dtype, copy=False)


def _convolve(a: Like, v: Like, mode: str = "full") -> Array:
    longer, shorter = sorted(map(xp.atleast_1d, promoted(a, v)), key=len, reverse=True)
    return _correlate(longer, shorter[::-1].conj(), mode)


def _gradient(f: Like, *varargs: Any, axis: Axis = None) -> Array | tuple[Array, ...]:
    x = asarray(f)
    axes = as_axes("gradient", axis, x.ndim)
    steps = varargs * len(axes) if len(varargs) == 1 else varargs or (1.0,) * len(axes)
    is_evenly_spaced = len(steps) == len(axes) and not any(map(np.ndim, steps))
    if not is_evenly_spaced or dtypes.kind_of(x.dtype) == "b" or min(x.shape, default=0) < 2:
        raise NotImplementedError
    x = x.astype(dtypes.floating(x.dtype), copy=False)

    def slopes(axis: int, step: Any) -> Array:
        def part(start: int | None, stop: int | None) -> Array:
            return x[along(axis, slice(start, stop))]

        first, last = (part(1, 2) - part(0, 1)) / step, (part(-1, None) - part(-2, -1)) / step
        joined = xp.concat([first, (part(2, None) - part(0, -2)) / (2.0 * step), last], axis)
        return arranged("gradient", joined.astype(x.dtype, copy=False), None, x)

    found = tuple(map(slopes, axes, steps))
    return found[0] if len(found) == 1 else found


def _beside(edges: NDArray[Any], x: Array) -> Array:
    """Edges that float32 holds exactly need not take narrow values to float64, which not every GPU has."""
    with np.errstate(over="ignore"):
        narrow = edges.astype(dtypes.FLOAT32)
    return asarray(narrow if np.can_cast(x.dtype, dtypes.FLOAT32) and np.array_equal(narrow, edges) else edges)


def _is_unsorted(x: Array) -> Array:
    """NaN sorts last."""
    return xp.any(~((x[:-1] <= x[1:]) | xp.isnan(x[1:])))


def _digitize(x: Like, bins: Like, right: bool = False) -> Array:
    edges = bins if isinstance(bins, Array) else np.asarray(bins)
    x = as_array(x, edges)
    if edges.ndim != 1 or "c" in (dtypes.kind_of(x.dtype), dtypes.kind_of(edges.dtype)):
        raise NotImplementedError
    search = functools.partial(xp.searchsorted, side="left" if right else "right")
    if not isinstance(edges, Array):
        if not np.all(edges[:-1] <= edges[1:]):
            raise NotImplementedError
        return search(_beside(edges, x), x)
    falls = _is_unsorted(edges)
    found = search(xp.where(falls, edges[::-1], edges), x)
    found = xp.where(falls, edges.size - found, found)
    return wrap(graph.checked(found.node, (falls & _is_unsorted(edges[::-1])).node, "unordered_edges"), found)


def _histogram(a: Like, bins: Any = 10, range: Any = None, density: bool | None = None) -> tuple[Array, Array]:
    """Waits for the least and the largest value, unless the range or the edges are given."""
    if not isinstance(a, Array) or dtypes.kind_of(a.dtype) in "bc" or a.size == 0 or isinstance(bins, str):
        raise NotImplementedError
    x: Array = in_usual_dtype(a.ravel())
    ends = read(xp.stack([x.min(), x.max()])) if range is None and np.ndim(bins) == 0 else np.empty(0, x.dtype)
    bounds = None if range is None else [in_usual_dtype(read(n)[()] if isinstance(n, Array) else n) for n in range]
    edges = np.histogram_bin_edges(ends, np.asarray(bins), bounds)  # type: ignore[arg-type]
    if edges.size < 2:
        raise NotImplementedError
    table = _beside(edges, x)
    # The last bin holds its upper edge. What lies outside goes to one more bin at each end.
    places = xp.searchsorted(table[:-1], x, side="right") + ~(x <= table[-1:])
    empty, one = graph.full((edges.size + 1,), 0, dtypes.INT64), graph.constant(1, dtypes.INT64)
    counts = wrap(indexed.scatter(empty, [places.node], one, add=True, check=False), places)[1:-1].copy()
    found = counts / np.diff(edges).astype(dtypes.FLOAT64) / counts.sum() if density else counts, asarray(edges)
    given = x if ends.size else None, bins, *(() if range is None else range)
    behind_edges = [each.node for each in given if isinstance(each, Array)]
    for each in found:
        each.node = computed_by("numpy.histogram", each.node, behind_edges)
    return found


def _unravel_index(indices: Like, shape: ShapeLike) -> tuple[Array, ...]:
    flat, lengths = asarray(indices), as_shape(shape)
    if dtypes.kind_of(flat.dtype) not in "iu" or not lengths or not 0 < (size := math.prod(lengths)) < 1 << 63:
        raise NotImplementedError
    flat = flat.astype(dtypes.INT64)
    is_outside = (flat < 0) | (flat >= size)
    return unravelled(wrap(graph.checked(flat.node, is_outside.node, "flat_index"), flat), lengths)


def _ravel_multi_index(multi_index: Sequence[Like], dims: ShapeLike) -> Array:
    indices, lengths = list(map(asarray, multi_index)), as_shape(dims)
    is_usual = len(indices) == len(lengths) > 0 and 0 < math.prod(lengths) < 1 << 63
    if not is_usual or any(dtypes.kind_of(each.dtype) not in "iu" or each.dtype == dtypes.UINT64 for each in indices):
        raise NotImplementedError
    flat, is_outside = xp.zeros((), dtypes.INT64), xp.zeros((), dtypes.BOOL)
    for index, n in zip((each.astype(dtypes.INT64) for each in indices), lengths, strict=True):
        flat, is_outside = flat * n + index, is_outside | (index < 0) | (index >= n)
    return wrap(graph.checked(flat.node, is_outside.node, "flat_index"), flat)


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


def _select(condlist: Sequence[Like], choicelist: Sequence[Like], default: Like = 0) -> Array:
    masks = list(map(asarray, condlist))
    if not masks or len(masks) != len(choicelist) or any(each.dtype != dtypes.BOOL for each in masks):
        raise NotImplementedError
    try:
        *choices, chosen = promoted(*choicelist, default, are_numbers_weak=True)
    except OverflowError:  # NumPy lets a Python integer wrap around here
        raise NotImplementedError from None
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        chosen = xp.where(mask, choice, chosen)
    return chosen


SIGNAL_PROCESSING: dict[str, Callable[..., Any]] = {
    "lib.stride_tricks.sliding_window_view": _windows,
    "correlate": _correlate,
    "convolve": _convolve,
    "gradient": _gradient,
    "digitize": _digitize,
    "histogram": _histogram,
    "unravel_index": _unravel_index,
    "ravel_multi_index": _ravel_multi_index,
    "nancumsum": functools.partial(_nan_scan, xp.cumsum, 0),
    "nancumprod": functools.partial(_nan_scan, xp.cumprod, 1),
    "nanargmin": functools.partial(_nan_place, xp.argmin, math.inf),
    "nanargmax": functools.partial(_nan_place, xp.argmax, -math.inf),
    "select": _select,
}

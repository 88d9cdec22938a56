"""An image's spline at given coordinates, as lookups and arithmetic that fuse.

Coordinates are float64. Those that vary along one short axis are NumPy's arrays, and become small tables here. The same
code works on ours.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkfuse._array import Array, wrap
from vkfuse._conversion import asarray
from vkfuse._functions import namespace
from vkfuse._functions.products import as_number
from vkfuse.ndimage._arguments import Table, as_border, by_parts, cast
from vkfuse.ndimage._splines import basis, coefficients, peaks
from vkfuse.ndimage._sums import fits_float32
from vkfuse_plan import dtypes, graph
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.expressions import borders, indexed
from vkfuse_plan.expressions.borders import Folding
from vkfuse_plan.layout import Shape

# In these modes the spline itself goes on beyond the image, and SciPy pads that by so much before it is fitted.
_UNMAPPED, _PADDING = ("nearest", "grid-constant"), 12
# On a longer axis, NumPy would take longer over the tables than the device over the image.
_MAX_HOST_LENGTH = 1 << 15
# For each axis, coefficients are up to so many times as large as the image.
_GAIN, _FLOAT32_TOP = 8.0, 2.0**127


def positions(shape: Shape, axis: int, dtype: DType = dtypes.FLOAT64, *, on_host: bool = True) -> Any:
    """0, 1, 2 and so on along one axis of `shape`."""
    xp: Any = np if on_host and shape[axis] <= _MAX_HOST_LENGTH else namespace
    return xp.arange(shape[axis], dtype=dtype).reshape([n if each == axis else 1 for each, n in enumerate(shape)])


def _mapped(xp: Any, at: Any, n: int, mode: str) -> Any:
    """Coordinates brought to within one element of the image. They round as in SciPy, which decides ties."""
    if n == 1:
        return xp.where(at == at, 0.0, at)
    period = {"mirror": 2 * n - 2, "wrap": n - 1, "grid-wrap": n}.get(mode, 2 * n)
    is_before = at < 0
    turns = period * xp.trunc((xp.where(is_before, -1 - at, at) if mode == "grid-wrap" else abs(at)) / period)
    after, before = at - turns, at + (turns + period if mode.endswith("wrap") else turns)
    if mode == "mirror":
        after, before = xp.where(after >= n, period - after, after), xp.where(before <= 1 - n, before + period, -before)
    elif not mode.endswith("wrap"):
        after = xp.where(after >= n, period - after - 1, after)
        before = xp.where(before < -n, before + period, xp.maximum(-before, 1e-15)) - 1.0 * (before >= -n)
    return xp.where(is_before, before, xp.where(at > n - 1, after, at))


def _scipys_basis(at: Any, knot: Any, order: int) -> list[Any]:
    """`basis`, with SciPy's roundings."""
    y = at - knot
    z = 1.0 - y
    if order == 2:
        weights = [0.5 * (0.5 - y) * (0.5 - y), 0.75 - y * y]
    elif order == 3:
        weights = [z * z * z / 6.0, *((each * each * (each - 2.0) * 3.0 + 4.0) / 6.0 for each in (y, z))]
    else:
        weights = [z]
    return [*weights, functools.reduce(operator.sub, weights, 1.0)]


class _Taps(NamedTuple):
    """The coefficients along one axis that count at each point."""

    indices: Sequence[Array]
    # None at order 0.
    weights: Sequence[Array] | None = None
    # For each tap, where it lies within a constant border.
    are_inside: Sequence[Array] | None = None
    # Where the point has a value at all.
    is_valid: Array | None = None


def _resident(tables: list[Any] | None) -> Any:
    return tables if tables is None or isinstance(tables[0], Array) else list(asarray(np.stack(tables)))


def _taps(at: Table, n: int, order: int, mode: str, dtype: DType, index_dtype: DType) -> _Taps:
    xp: Any = namespace if isinstance(at, Array) else np
    is_valid: Any = None
    weights = are_inside = None
    if mode not in _UNMAPPED:
        at = at if mode == "constant" else _mapped(xp, at, n, mode)
        is_valid = (at >= 0) & (at <= n - 1) if mode == "constant" else at > -1
        at = xp.where(is_valid, at, 0.0)
        is_valid = None if xp is np and is_valid.all() else asarray(is_valid)
    knot = xp.floor(at if order % 2 else at + 0.5)
    if dtype == dtypes.FLOAT64 and 0 < order <= 3:
        weights = _scipys_basis(at, knot, order)
    elif order:
        past = at - knot if order % 2 else at - knot + 0.5
        weights = basis(past.astype(dtype), (1.0 - past).astype(dtype), order)
    first = xp.where(knot > -order - 1, xp.minimum(knot, n + order), -order - 1).astype(index_dtype) - order // 2
    indices = [first + k for k in range(order + 1)]
    if mode == "grid-constant":
        are_inside = [(each >= 0) & (each < n) for each in indices]
    border = "mirror" if mode in ("constant", "wrap") else as_border(mode)
    indices = [Folding.of(border, n).sources(xp, each, n, is_near=n > 2 * order + 2) for each in indices]
    return _Taps(_resident(indices), _resident(weights), _resident(are_inside), is_valid)


def _weighted(x: Array, taps: Mapping[int, _Taps], shape: Shape, cval: Array, *, is_in_order: bool) -> Array:
    """Over the axes in `taps`, while the others stay as they are. `is_in_order` adds the terms as SciPy does."""
    table, seen_as = graph.peel(x.node)
    dtype = taps[min(taps)].indices[0].dtype
    start = asarray(seen_as.offset, dtype)
    for axis in set(range(x.ndim)).difference(taps):
        start = start + positions(shape, axis, dtype, on_host=False) * seen_as.strides[axis]
    offsets = [[index * seen_as.strides[axis] for index in each.indices] for axis, each in taps.items()]
    rows = list(taps.values())

    def coefficient(choice: Sequence[int]) -> Array:
        address = sum([each[k] for each, k in zip(offsets, choice, strict=True)], start)
        value = wrap(indexed.take(table, address.node), x, address).astype(cval.dtype, copy=False)
        inside = [each.are_inside[k] for each, k in zip(rows, choice, strict=True) if each.are_inside]
        return namespace.where(functools.reduce(operator.and_, inside), value, cval) if inside else value

    def term(choice: Sequence[int]) -> Array:
        factors = [each.weights[k] for each, k in zip(rows, choice, strict=True) if each.weights]
        return functools.reduce(operator.mul, factors, coefficient(choice))

    def nested(*choice: int) -> Array:
        if len(choice) == len(rows):
            return coefficient(choice)
        weights = rows[len(choice)].weights or ()
        return functools.reduce(operator.add, [each * nested(*choice, k) for k, each in enumerate(weights)])

    if is_in_order or not rows[0].weights:
        return functools.reduce(operator.add, map(term, itertools.product(*(range(len(each)) for each in offsets))))
    return nested()


def _rounded(x: Array, dtype: DType) -> Array:
    """Halves go away from zero, and what the dtype cannot hold to its nearest end."""
    if kind_of(dtype) not in "iu" or x.dtype == dtype:
        return cast(x, dtype)
    low, high = np.iinfo(dtype).min, np.nextafter(np.iinfo(dtype).max + 1.0, 0)
    return namespace.where(x > 0, x + 0.5, x - 0.5).clip(float(low), float(high)).astype(dtype)


class Sampling(NamedTuple):
    """By axis of the image, `coordinates` that broadcast to `shape`. Other axes stay as they are."""

    coordinates: Mapping[int, Table]
    shape: Shape
    order: int
    mode: str
    prefilter: bool
    # Whether the coordinates of each axis vary only along that axis, so that the axes can go one after another.
    is_separable: bool = False

    def of(self, x: Array, cval: Any, dtype: DType) -> Array:
        as_border(self.mode)
        if 0 in self.shape:
            return namespace.zeros(self.shape, dtype)
        if not x.size:
            raise ValueError(f"ndimage: an image of shape {x.shape} has no elements to interpolate")
        with np.errstate(all="ignore"):
            return by_parts(self._of_real, x, cval, dtype)

    def _of_real(self, x: Array, cval: Any, dtype: DType) -> Array:
        order, mode, is_whole = self.order, self.mode, kind_of(dtype) != "f"
        is_fitted, coordinates = self.prefilter and order > 1, self.coordinates
        is_narrow = not is_whole and dtypes.working(dtype) == dtypes.FLOAT32 and fits_float32(x) and fits_float32(cval)
        working = dtypes.FLOAT32 if is_narrow else dtypes.FLOAT64
        outside = wrap(as_number("ndimage: cval", cval, working), cval)
        if order == 0 and x.dtype == dtype:
            outside = _rounded(outside, dtype)
        # A spline passes through the image. At order 1 a weight of zero still spreads a float's NaN.
        if self.is_separable and (is_fitted or order == 0 or (order == 1 and kind_of(x.dtype) != "f")):
            coordinates = {axis: at for axis, at in coordinates.items() if not _stays(at, x.shape[axis])}
        peak, scale = peaks(x, list(self.coordinates), dtype) if is_fitted else None, None
        if peak is not None and mode == "grid-constant":
            peak = namespace.maximum(peak, abs(cast(outside, x.dtype)))
        if is_fitted and coordinates:
            if mode in _UNMAPPED:
                x, coordinates = _padded(x, coordinates, mode, outside)
            scale = _headroom(peak, len(coordinates)) if peak is not None and is_narrow else None
            x = coefficients(x, order, coordinates, mode, working, scale)
        largest = max(graph.peel(x.node)[0].size, math.prod(map(max, x.shape, self.shape)) if self.is_separable else 0)
        index_dtype = indexed.address_dtype(2 * largest + _PADDING)
        taps = {axis: _taps(at, x.shape[axis], order, mode, working, index_dtype) for axis, at in coordinates.items()}
        if scale is None:
            x = self._summed(x, taps, outside, is_in_order=is_whole and not is_fitted)
        else:
            x = self._summed(x, taps, outside * scale, is_in_order=False) * (1 / scale)
        if peak is not None:
            reached = [functools.reduce(operator.or_, each.are_inside) for each in taps.values() if each.are_inside]
            x = namespace.where(functools.reduce(operator.and_, reached, ~namespace.isfinite(peak)), math.nan, x)
        for each in taps.values():
            x = x if each.is_valid is None else namespace.where(each.is_valid, x, outside)
        return namespace.broadcast_to(_rounded(x, dtype), self.shape)

    def _summed(self, x: Array, taps: Mapping[int, _Taps], outside: Array, *, is_in_order: bool) -> Array:
        if self.is_separable and self.order and not is_in_order:
            # Those that shrink go first. Otherwise the last does, where elements are gathered one by one.
            for axis in sorted(taps, key=lambda each: (self.shape[each] >= x.shape[each], -each)):
                shape = (*x.shape[:axis], self.shape[axis], *x.shape[axis + 1 :])
                x = _weighted(x, {axis: taps[axis]}, shape, outside, is_in_order=False)
        elif taps:
            x = _weighted(x, taps, self.shape, outside, is_in_order=is_in_order)
        return x.astype(outside.dtype, copy=False)


def _padded(x: Array, coordinates: Mapping[int, Table], mode: str, outside: Array) -> tuple[Array, dict[int, Table]]:
    before = tuple(_PADDING * (axis in coordinates) for axis in range(x.ndim))
    node = borders.padded(
        x.node, tuple(2 * n + 1 for n in before), before, as_border(mode), cast(outside, x.dtype).node
    )
    return wrap(node, x), {axis: at + _PADDING for axis, at in coordinates.items()}


def _headroom(peak: Array, axis_count: int) -> Array:
    """A power of two that keeps the coefficients within float32. It is 1 unless they might overflow."""
    shrink = _GAIN**-axis_count
    is_huge = peak.astype(dtypes.FLOAT32, copy=False) > _FLOAT32_TOP * shrink
    return namespace.where(is_huge.any() if is_huge.ndim else is_huge, np.float32(shrink), 1)


def _stays(at: Table, n: int) -> bool:
    return not isinstance(at, Array) and np.array_equal(at.ravel(), np.arange(n))

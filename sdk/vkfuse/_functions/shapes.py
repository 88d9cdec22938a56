"""Functions that rearrange elements. Those that give views in NumPy give views here."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, cast

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, view_of, wrap
from vkfuse._conversion import asarray
from vkfuse._core import memory_order
from vkfuse._core.basic_indexing import Axis, ShapeLike, along, as_axes, as_axis, as_lengths, as_shape
from vkfuse._functions.creation import eye
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.layout import Shape


def reshape(x: Like, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    x, lengths = asarray(x), as_lengths(shape)
    if order != "C" and memory_order.letter("reshape", order, x, "CFA") == "F":
        return reshape(x.T, lengths[::-1], copy=copy).T
    known = math.prod(n for n in lengths if n >= 0)
    unknown = sum(n < 0 for n in lengths)
    if unknown > 1:
        raise ValueError(f"reshape: {lengths}: can only specify one unknown dimension")
    filled = tuple(n if n >= 0 else x.size // max(known, 1) for n in lengths)
    if math.prod(filled) != x.size or (unknown and known == 0):
        raise ValueError(f"reshape: cannot reshape array of size {x.size} into shape {lengths}")
    if copy:
        return wrap(graph.reshape(x.node, filled), x)
    view = view_of(x, layout.dense(filled))
    if copy is False and view.alias is None:
        raise ValueError(f"reshape: this view of shape {x.shape} cannot take shape {filled} without a copy")
    return view


def ravel(x: Like, /, order: str = "C") -> Array:
    x = asarray(x)
    if order != "C" and (order := memory_order.letter("ravel", order, x)) != "C":
        return ravel(x.T if order == "F" else transpose(x, memory_order.visiting_order(x)))
    return reshape(x, x.size, copy=None if x.element_strides is None else True)


def transpose(x: Like, /, axes: Iterable[SupportsIndex] | SupportsIndex | None = None) -> Array:
    x = asarray(x)
    order = range(x.ndim)[::-1] if axes is None else as_axes("transpose", as_lengths(axes), x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: axes {axes} don't match an array of shape {x.shape}")
    return view_of(x, layout.permuted(layout.dense(x.shape), order))


def permute_dims(x: Like, /, axes: Iterable[SupportsIndex]) -> Array:
    return transpose(x, axes)


def swapaxes(x: Like, /, axis1: SupportsIndex, axis2: SupportsIndex) -> Array:
    x = asarray(x)
    first, second = as_axis("swapaxes", axis1, x.ndim), as_axis("swapaxes", axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Like, /, source: Axis, destination: Axis) -> Array:
    x = asarray(x)
    sources, destinations = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: source {source} and destination {destination} must name as many axes")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def matrix_transpose(x: Like, /) -> Array:
    x = asarray(x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: shape {x.shape} must have at least two dimensions")
    return swapaxes(x, -2, -1)


def expand_dims(x: Like, /, axis: SupportsIndex | tuple[SupportsIndex, ...] = 0) -> Array:
    x = asarray(x)
    rank = x.ndim + len(as_lengths(axis))
    added, lengths = as_axes("expand_dims", axis, rank), iter(x.shape)
    return reshape(x, [1 if each in added else next(lengths) for each in range(rank)])


def squeeze(x: Like, /, axis: Axis = None) -> Array:
    x = asarray(x)
    axes = [each for each, n in enumerate(x.shape) if n == 1] if axis is None else as_axes("squeeze", axis, x.ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} must have length one")
    return reshape(x, layout.kept(x.shape, tuple(axes)))


def flip(x: Like, /, axis: Axis = None) -> Array:
    x = asarray(x)
    axes = as_axes("flip", axis, x.ndim)
    key = tuple([slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)])
    return x[key or ...]


def flipud(x: Like, /) -> Array:
    return flip(x, 0)


def fliplr(x: Like, /) -> Array:
    return flip(x, 1)


def rot90(x: Like, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    x = asarray(x)
    first, second = as_axes("rot90", axes, x.ndim)
    turned = flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(turned, first, second) if k % 2 else turned


def _each(arrays: Sequence[Like], keys: Sequence[Any]) -> Any:
    """The arrays, each indexed by the key for its rank, if there is one. One array is returned alone."""
    found = tuple(x[keys[x.ndim]] if x.ndim < len(keys) else x for x in map(asarray, arrays))
    return found[0] if len(found) == 1 else found


def atleast_1d(*arrays: Like) -> Any:
    return _each(arrays, [None])


def atleast_2d(*arrays: Like) -> Any:
    return _each(arrays, [(None, None), None])


def atleast_3d(*arrays: Like) -> Any:
    return _each(arrays, [(None, None, None), (None, ..., None), (..., None)])


def ascontiguousarray(x: Like, /, dtype: DTypeLike | None = None) -> Array:
    """A copy of a view that NumPy would copy. Other arrays stay shared."""
    return cast(Array, atleast_1d(asarray(x, dtype, "C")))


def unstack(x: Like, /, *, axis: SupportsIndex = 0) -> tuple[Array, ...]:
    x = asarray(x)
    axis = as_axis("unstack", axis, x.ndim)
    return tuple(x[along(axis, index)] for index in range(x.shape[axis]))


def array_split(x: Like, /, indices_or_sections: Any, axis: SupportsIndex = 0) -> list[Array]:
    x = asarray(x)
    axis = as_axis("split", axis, x.ndim)
    if np.iterable(indices_or_sections):
        cuts = np.asarray(indices_or_sections).tolist()
    elif (sections := int(indices_or_sections)) > 0:
        length, longer = divmod(x.shape[axis], sections)
        cuts = [number * length + min(number, longer) for number in range(1, sections)]
    else:
        raise ValueError(f"split: the number of sections must be positive, not {sections}")
    return [x[along(axis, slice(start, stop))] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def split(x: Like, /, indices_or_sections: Any, axis: SupportsIndex = 0) -> list[Array]:
    parts = array_split(x, indices_or_sections, axis)
    if not np.iterable(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError(f"split: axis {axis} does not divide into {indices_or_sections} equal parts: use array_split")
    return parts


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    common: Shape = ()
    for shape in map(as_shape, shapes):
        if (wider := layout.broadcast_shapes(common, shape)) is None:
            raise ValueError(f"shapes {' '.join(map(str, shapes))} could not be broadcast together")
        common = wider
    return common


def broadcast_arrays(*arrays: Like) -> tuple[Array, ...]:
    given = [asarray(each) for each in arrays]
    shape = broadcast_shapes(*(each.shape for each in given))
    return tuple(each if each.shape == shape else broadcast_to(each, shape) for each in given)


def broadcast_to(x: Like, /, shape: ShapeLike) -> Array:
    x, wanted = asarray(x), as_shape(shape)
    graph.broadcast_to(x.node, wanted)
    return view_of(x, layout.broadcast(layout.dense(x.shape), wanted), is_writable=False)


def diagonal(x: Like, /, offset: int = 0, axis1: SupportsIndex = 0, axis2: SupportsIndex = 1) -> Array:
    """A read-only view with the diagonal of two axes as its last axis."""
    x, offset = asarray(x), operator.index(offset)
    if x.ndim < 2:
        raise ValueError(f"diagonal: shape {x.shape} must have at least two dimensions")
    axes = as_axes("diagonal", (axis1, axis2), x.ndim)
    (*shape, rows, columns), (*strides, down, across), _ = layout.permuted(
        layout.dense(x.shape), [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    )
    (length,) = layout.diagonal((rows, columns), offset).shape
    start = offset * across if offset > 0 else -offset * down
    return view_of(x, layout.strided([*shape, length], [*strides, down + across], start), is_writable=False)


def diag(v: Like, /, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the square matrix that has a vector there."""
    v, k = asarray(v), operator.index(k)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag: shape {v.shape} must have one or two dimensions")
    n = v.size + abs(k)
    if k == 0:
        return wrap(graph.where(eye(n, dtype=dtypes.BOOL).node, v.node, graph.constant(0, v.dtype)), v)
    return wrap(graph.assign(graph.full((n, n), 0, v.dtype), layout.diagonal((n, n), k), v.node), v)

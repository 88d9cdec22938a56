"""Functions that rearrange elements. Those that give views in NumPy give views here."""

import math
import operator
from collections.abc import Iterable
from typing import SupportsIndex

from vkfuse._array import Array, Like, view_of, wrap
from vkfuse._creation import asarray, eye
from vkfuse._indexing import Axis, ShapeLike, as_axes, as_lengths, as_shape
from vkfuse_plan import dtypes, graph, layout


def reshape(x: Like, /, shape: ShapeLike, order: str = "C") -> Array:
    if order != "C":  # on a TypeError, `np.reshape` reads the array and does the work itself
        raise TypeError(f"reshape: order={order!r} is not supported, only 'C': transpose the array instead")
    x, lengths = asarray(x), as_lengths(shape)
    known = math.prod(n for n in lengths if n >= 0)
    unknown = sum(n < 0 for n in lengths)
    if unknown > 1:
        raise ValueError(f"reshape: {lengths}: can only specify one unknown dimension")
    filled = tuple(n if n >= 0 else x.size // max(known, 1) for n in lengths)
    if math.prod(filled) != x.size or (unknown and known == 0):
        raise ValueError(f"reshape: cannot reshape array of size {x.size} into shape {lengths}")
    return view_of(x, layout.dense(filled))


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
    (first,), (second,) = as_axes("swapaxes", axis1, x.ndim), as_axes("swapaxes", axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Like, source: Axis, destination: Axis, /) -> Array:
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
    return x[(*(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)), ...)]


def broadcast_to(x: Like, /, shape: ShapeLike) -> Array:
    x, wanted = asarray(x), as_shape(shape)
    graph.broadcast_to(x._node, wanted)
    return view_of(x, layout.broadcast(layout.dense(x.shape), wanted), is_writable=False)


def diag(v: Like, /, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the square matrix that has a vector there."""
    v, k = asarray(v), operator.index(k)
    if v.ndim == 2:
        return view_of(v, layout.diagonal(v.shape, k), is_writable=False)
    if v.ndim != 1:
        raise ValueError(f"diag: shape {v.shape} must have one or two dimensions")
    n = v.size + abs(k)
    if k == 0:
        return wrap(graph.where(eye(n, dtype=dtypes.BOOL)._node, v._node, graph.constant(0, v.dtype)), v)
    return wrap(graph.assign(graph.full((n, n), 0, v.dtype), layout.diagonal((n, n), k), v._node), v)

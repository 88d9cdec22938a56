"""Writing at indices, into a copy. One that is out of bounds raises `IndexError` when the result is read."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import as_axis
from vkfuse._functions.selection import store
from vkfuse._functions.sorting import gathered
from vkfuse.onnx._operators.tensors.gathers import positions_along, require_within
from vkfuse.onnx._operators.tensors.precision import is_float, widened
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan import dtypes

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
Combine: TypeAlias = Callable[[Array, Array], Array]

_COMBINE: dict[Reduction, Combine] = {"mul": vf.multiply, "max": vf.maximum, "min": vf.minimum}


def _stored(data: Array, key: Sequence[Array], updates: Array, *, add: bool = False) -> Array:
    store(result := data.copy(), key, updates, add=add)
    return result


def _averaged(data: Array, key: Sequence[Array], updates: Array) -> Array:
    wide = widened(data) if is_float(data) or data.itemsize == 8 else data.astype(dtypes.INT64)
    totals = _stored(wide, key, updates, add=True)
    counts = _stored(vf.ones(data.shape[: len(key)], wide.dtype), key, vf.ones((), wide.dtype), add=True)
    counts = vf.expand_dims(counts, tuple(range(len(key), data.ndim)))
    return (totals / counts if is_float(data) else totals // counts).astype(data.dtype, copy=False)


def _combined(data: Array, key: Sequence[Array], updates: Array, combine: Combine) -> Array:
    """A plan's scatter can only set or add. So updates are sorted by target, and the last of each run gathers it."""
    key = [vf.ravel(index) for index in vf.broadcast_arrays(*key)]
    count, rest = key[0].size, data.shape[len(key) :]
    target = vf.zeros(count, dtypes.INT64)
    for index, n in zip(key, data.shape, strict=False):
        target = target * n + vf.where(index < 0, index + n, index)
    order = vf.argsort(target)
    target = gathered(target, order).reshape(count, *[1] * len(rest))
    running = gathered(widened(updates).reshape(count, *rest), order)
    reach = 1
    while reach < count:
        joined = combine(running[:-reach], running[reach:])
        running = vf.concat([running[:reach], vf.where(target[:-reach] == target[reach:], joined, running[reach:])])
        reach *= 2
    key = [gathered(index, order) for index in key]
    return _stored(data, key, combine(data[tuple(key)], running))


def _scatter(data: Array, key: Sequence[Array], updates: Array, reduction: Reduction) -> Array:
    """`key` has an array of indices for each leading axis."""
    if reduction in _COMBINE:
        return _combined(data, key, updates, _COMBINE[reduction])
    return _averaged(data, key, updates) if reduction == "mean" else _stored(data, key, updates, add=reduction == "add")


def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    axis = as_axis("ScatterElements", axis, data.ndim)
    require_within("ScatterElements", data, indices, axis)
    if updates.shape != indices.shape:
        raise ValueError(f"ScatterElements: updates of shape {updates.shape} must match indices of {indices.shape}")
    key = [indices if each == axis else positions_along(each, indices.shape) for each in range(data.ndim)]
    return _scatter(data, key, updates, reduction)


def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    depth = indices.shape[-1]
    if depth > data.ndim or updates.shape != indices.shape[:-1] + data.shape[depth:]:
        raise ValueError(
            f"ScatterND: updates of shape {updates.shape} must have the shape of what indices of shape "
            f"{indices.shape} address in {data.shape}"
        )
    if depth == 0:  # each update is for the whole tensor
        return _scatter(data[None], [vf.zeros(indices.shape[:-1], dtypes.INT64)], updates, reduction)[0]
    return _scatter(data, vf.unstack(indices, axis=-1), updates, reduction)


def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *,
    axis: int = -2, mode: Literal["linear", "circular"] = "linear",
) -> Array:  # fmt: skip
    axis = as_axis("TensorScatter", axis, cache.ndim)
    if axis == 0 or update.shape[:axis] + update.shape[axis + 1 :] != cache.shape[:axis] + cache.shape[axis + 1 :]:
        raise ValueError(
            f"TensorScatter: shapes {cache.shape} and {update.shape} must match but for axis {axis}, which is not 0"
        )
    *outer, places = (positions_along(each, update.shape[: axis + 1]) for each in range(axis + 1))
    places = places if starts is None else places + starts.reshape(cache.shape[0], *[1] * axis)
    return _stored(cache, [*outer, places % cache.shape[axis] if mode == "circular" else places], update)


OPERATORS: Operators = {
    "Scatter": {9: scatter_elements},
    "ScatterElements": {11: scatter_elements},
    "ScatterND": {11: scatter_nd},
    "TensorScatter": {24: tensor_scatter},
}

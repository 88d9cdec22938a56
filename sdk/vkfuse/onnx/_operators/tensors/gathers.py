"""Reading at indices. One that is out of bounds raises `IndexError` when the result is read."""

import numpy as np

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import along, as_axis
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan.layout import Shape


def positions_along(axis: int, shape: Shape) -> Array:
    """0, 1, 2, ... along one axis, to be broadcast to `shape`."""
    return vf.arange(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))


def require_within(name: str, data: Array, indices: Array, axis: int) -> None:
    if indices.ndim != data.ndim or any(n > data.shape[at] for at, n in enumerate(indices.shape) if at != axis):
        raise ValueError(f"{name}: indices of shape {indices.shape} must fit into {data.shape} but for axis {axis}")


def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = as_axis("Gather", axis, data.ndim)
    if isinstance(known := indices.node.attr, np.integer):  # a view costs nothing, and a product reads it in place
        return data[along(axis, int(known))]
    return vf.take(data, indices, axis)


def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    """Unlike in `take_along_axis`, an axis on which `indices` is shorter reads the start of `data`."""
    axis = as_axis("GatherElements", axis, data.ndim)
    require_within("GatherElements", data, indices, axis)
    covered = data[tuple(slice(None if at == axis else n) for at, n in enumerate(indices.shape))]
    return vf.take_along_axis(covered, indices, axis)


def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if not 0 <= batch_dims < indices.ndim or not 1 <= indices.shape[-1] <= data.ndim - batch_dims:
        raise ValueError(
            f"GatherND: indices of shape {indices.shape} do not address {data.shape} after {batch_dims} batch axes"
        )
    if indices.shape[:batch_dims] != data.shape[:batch_dims]:
        raise ValueError(f"GatherND: shapes {data.shape} and {indices.shape} must match in {batch_dims} batch axes")
    batches = (positions_along(axis, indices.shape[:-1]) for axis in range(batch_dims))
    return data[(*batches, *vf.unstack(indices, axis=-1))].copy()


def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return vf.take(x, vf.flatnonzero(condition), axis)


def non_zero(x: Array) -> Array:
    return vf.argwhere(x).T


def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2 or lengths.shape != (x.shape[batch_axis],):
        raise ValueError(
            f"ReverseSequence: batch_axis {batch_axis} and time_axis {time_axis} must be the first two axes of "
            f"shape {x.shape}, and lengths of shape {lengths.shape} must have one for each sequence"
        )
    time = positions_along(time_axis, x.shape)
    ends = lengths.reshape([n if axis == batch_axis else 1 for axis, n in enumerate(x.shape)])
    return vf.take_along_axis(x, vf.where(time < ends, ends - 1 - time, time), time_axis)


OPERATORS: Operators = {
    "Compress": {9: compress},
    "Gather": {1: gather},
    "GatherElements": {11: gather_elements},
    "GatherND": {11: gather_nd},
    "NonZero": {9: non_zero},
    "ReverseSequence": {10: reverse_sequence},
}

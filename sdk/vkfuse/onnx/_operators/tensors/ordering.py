"""Operators that rest on the order of values."""

import math
from collections.abc import Callable

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import as_axis
from vkfuse._functions.sorting import gathered
from vkfuse.onnx._operators.tensors.precision import is_float
from vkfuse.onnx._operators.values import Known, Operators
from vkfuse_plan import dtypes


def _place_of(find_first: Callable[..., Array]) -> Callable[..., Array]:
    def operator(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - find_first(vf.flip(x, axis), axis, keepdims=bool(keepdims))
        return find_first(x, axis, keepdims=bool(keepdims))

    return operator


def top_k_by_attribute(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    values, indices = vf.topk(x, k, axis)
    return values, indices


def top_k(x: Array, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Without `sorted` any order will do, so it is sorted all the same."""
    if largest:
        return top_k_by_attribute(x, k=k.item(), axis=axis)
    # NaN stays at the large end, and `~` cannot overflow as `-` would.
    reversed_order = vf.where(vf.isnan(x), -math.inf, -x) if is_float(x) else ~x
    indices = vf.topk(reversed_order, k.item(), axis).indices
    return vf.take_along_axis(x, indices, axis), indices


def _ranks(x: Array) -> Array:
    return vf.searchsorted(vf.sort(x, None), x)


def _row_keys(rows: Array) -> Array:
    """A number for each row that compares as the row does. Each round halves the columns, by ranking their pairs."""
    if rows.size == 0:
        return vf.zeros(rows.shape[0], dtypes.INT64)
    while rows.shape[1] > 1:
        ranks = vf.pad(_ranks(rows), ((0, 0), (0, rows.shape[1] % 2)))
        rows = ranks[:, ::2] * ranks.size + ranks[:, 1::2]
    return rows[:, 0]


def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    x, axis = (vf.ravel(x), 0) if axis is None else (x, as_axis("Unique", axis, x.ndim))
    rows = vf.moveaxis(x, axis, 0)
    keys = _row_keys(rows.reshape(rows.shape[0], math.prod(rows.shape[1:])))
    _, firsts, inverse, counts = vf.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if not sorted:
        order = vf.argsort(firsts)
        firsts, inverse, counts = gathered(firsts, order), gathered(vf.argsort(order), inverse), gathered(counts, order)
    return gathered(x, firsts, axis), firsts, inverse, counts


OPERATORS: Operators = {
    "ArgMax": {1: _place_of(vf.argmax)},
    "ArgMin": {1: _place_of(vf.argmin)},
    "TopK": {1: top_k_by_attribute, 10: top_k},
    "Unique": {11: unique},
}

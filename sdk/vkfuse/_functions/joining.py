"""Functions that join, repeat and pad arrays. They give new arrays, never views."""

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Casting, Like, wrap, wrap_in_order
from vkfuse._conversion import asarray, holds_arrays, on_host, promoted, stacked
from vkfuse._core.basic_indexing import Axis, ShapeLike, along, as_axis, as_lengths, as_shape
from vkfuse._core.memory_order import arranged
from vkfuse._core.to_host.host_reads import refuse_followed
from vkfuse._functions.creation import arange, full, zeros
from vkfuse._functions.reductions import cumsum
from vkfuse._functions.selection import take
from vkfuse._functions.shapes import atleast_1d, atleast_2d, atleast_3d, broadcast_to, expand_dims, ravel
from vkfuse._functions.sorting import gathered, searchsorted
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.dtypes import DType

_PYTHONS = (float, complex, list, tuple)


def in_one_dtype(name: str, arrays: Iterable[Like], dtype: DTypeLike | None, casting: Casting) -> list[Array]:
    given = list(arrays)
    if not given:
        raise ValueError(f"{name}: needs at least one array")
    if dtype is None and casting in ("safe", "same_kind", "unsafe"):
        return promoted(*given)
    parts = [asarray(each) for each in given]
    wanted = dtypes.result_type(*{each.dtype for each in parts}) if dtype is None else dtypes.supported(dtype)
    cast = [each.astype(wanted, casting=casting, copy=False) for each in parts]
    # Python's floats must not stop at float32 on their way to a wider dtype.
    is_wide = wanted in dtypes.NARROWED
    return [asarray(x, wanted) if is_wide and isinstance(x, _PYTHONS) else y for x, y in zip(given, cast, strict=True)]


def concat(
    arrays: Iterable[Like], /, axis: SupportsIndex | None = 0, *,
    dtype: DTypeLike | None = None, casting: Casting = "same_kind",
) -> Array:  # fmt: skip
    parts = in_one_dtype("concat", arrays, dtype, casting)
    if axis is None:
        parts, axis = [ravel(each) for each in parts], 0
    first = parts[0]
    if first.ndim == 0:
        raise ValueError("concat: 0-d arrays have no axis to be joined along: use stack")
    axis = as_axis("concat", axis, first.ndim)
    for each in parts:
        if each.ndim != first.ndim or layout.kept(each.shape, (axis,)) != layout.kept(first.shape, (axis,)):
            raise ValueError(f"concat: shapes {first.shape} and {each.shape} must match but for axis {axis}")
    return wrap_in_order(graph.concat([each.node for each in parts], axis), *parts)


def stack(
    arrays: Iterable[Like], /, axis: SupportsIndex = 0, *,
    dtype: DTypeLike | None = None, casting: Casting = "same_kind",
) -> Array:  # fmt: skip
    parts = in_one_dtype("stack", arrays, dtype, casting)
    axis = as_axis("stack", axis, parts[0].ndim + 1)
    if all(each.element_strides and each.shape == parts[0].shape for each in parts):
        return concat([expand_dims(each, axis) for each in parts], axis)
    return stacked(parts, axis)


def hstack(arrays: Iterable[Like], /, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Array:
    parts = [atleast_1d(each) for each in in_one_dtype("hstack", arrays, dtype, casting)]
    return concat(parts, int(parts[0].ndim > 1))


def vstack(arrays: Iterable[Like], /, *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> Array:
    return concat(map(atleast_2d, in_one_dtype("vstack", arrays, dtype, casting)))


def dstack(arrays: Iterable[Like], /) -> Array:
    return concat(map(atleast_3d, promoted(*arrays)), 2)


def column_stack(arrays: Iterable[Like], /) -> Array:
    return concat([each if each.ndim > 1 else atleast_2d(each).T for each in promoted(*arrays)], 1)


def append(x: Like, /, values: Like, axis: SupportsIndex | None = None) -> Array:
    return concat([x, values], axis)


def roll(x: Like, /, shift: ShapeLike, axis: Axis = None) -> Array:
    x = asarray(x)
    if axis is None:
        return roll(ravel(x), shift, 0).reshape(x.shape)
    x = x.copy("K")
    shifts = as_lengths(shift)
    for number, each in np.broadcast(range(len(shifts)), as_lengths(axis)):
        rolled = as_axis("roll", each, x.ndim)
        if cut := -shifts[number] % max(x.shape[rolled], 1):
            x = concat([x[along(rolled, slice(cut, None))], x[along(rolled, slice(cut))]], rolled)
    return x


def _stretched(x: Array, before: Iterable[int], after: Iterable[int]) -> Array:
    """`x` with each axis repeated as a whole `before` times, and each of its elements `after` times."""
    axes: list[tuple[int, int]] = []
    shape = []
    for outer, n, stride, inner in zip(before, x.shape, layout.dense(x.shape).strides, after, strict=True):
        axes += [each for each in ((outer, 0), (n, stride), (inner, 0)) if each[0] != 1]
        shape.append(outer * n * inner)
    view = graph.view(x.node, layout.strided([n for n, _ in axes], [stride for _, stride in axes]))
    return wrap(graph.reshape(view, tuple(shape)), x)


def tile(x: Like, repetitions: ShapeLike, /) -> Array:
    x, counts = asarray(x), as_shape(repetitions)
    x = expand_dims(x, tuple(range(len(counts) - x.ndim)))
    return _stretched(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


def resize(x: Like, /, new_shape: ShapeLike) -> Array:
    """The elements of `x` in order, over and over until they fill the shape."""
    flat, shape = ravel(x), as_shape(new_shape)
    if flat.size == 0:
        return zeros(shape, flat.dtype)
    size = math.prod(shape)
    return tile(flat, -(-size // flat.size))[:size].reshape(shape)


def repeat(x: Like, /, repeats: Like, axis: SupportsIndex | None = None) -> Array:
    """With `repeats` in a vkfuse array, waits for their sum."""
    x = asarray(x)
    x, axis = (ravel(x), 0) if axis is None or x.ndim == 0 else (x, as_axis("repeat", axis, x.ndim))
    counts = repeats if isinstance(repeats, Array) else on_host(repeats)
    if dtypes.kind_of(counts.dtype) not in "biu" and counts.size:
        raise TypeError(f"repeat: repeats must be integers, not {counts.dtype}")
    if counts.shape not in ((), (1,), (x.shape[axis],)):
        raise ValueError(f"repeat: repeats of shape {counts.shape} must be one number or {x.shape[axis]}")
    counts = counts.astype(dtypes.INT64)
    summary = [counts.min(initial=0), counts.sum()]
    least, total = (stack(summary) if isinstance(counts, Array) else np.array(summary)).tolist()
    if least < 0:
        raise ValueError(f"repeat: repeats must not be negative, as {least} is")
    if counts.size == 1:
        return _stretched(x, (1,) * x.ndim, [total if each == axis else 1 for each in range(x.ndim)])
    return gathered(x, searchsorted(cumsum(counts), arange(total), side="right"), axis)


def diff(
    x: Like, /, n: int = 1, axis: SupportsIndex = -1, prepend: "Like | None" = None, append: "Like | None" = None
) -> Array:
    x = asarray(x)
    if operator.index(n) < 0:
        raise ValueError(f"diff: the order must not be negative, as {n} is")
    if n == 0:
        return x
    axis = as_axis("diff", axis, x.ndim)
    edge = layout.kept(x.shape, (axis,), keepdims=True)
    parts = promoted(*(each for each in (prepend, x, append) if each is not None))
    x = concat([each if each.ndim else broadcast_to(each, edge) for each in parts], axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == dtypes.BOOL else later - earlier
    return x


def _folded(index: NDArray[Any], n: int, mode: str) -> NDArray[Any]:
    """Where in an axis of length `n` the padding at `index` comes from."""
    if mode == "edge" or n == 1:
        return np.asarray(index.clip(0, n - 1))
    if mode == "wrap":
        return np.asarray(index % n)
    period = 2 * n if mode == "symmetric" else 2 * n - 2
    return np.asarray(np.where(index % period < n, index % period, period - (mode == "symmetric") - index % period))


def _pairs(name: str, values: Any, rank: int) -> list[list[Any]]:
    try:
        return np.broadcast_to(values, (rank, 2)).tolist()  # type: ignore[no-any-return]
    except ValueError:
        raise ValueError(f"pad: {name} must be a number, a pair, or a pair for each of {rank} axes") from None


def _as_padding(values: Any, dtype: DType) -> Any:
    """One value or a pair, as NumPy's `pad` stores it in integers: -1 wraps around in uint8, and 300 raises in int8."""
    if dtypes.kind_of(dtype) not in "iu" or holds_arrays(values):
        return values
    if np.size(values) not in (1, 2) or np.shape(values)[-2:] == (2, 1):
        return values
    return np.pad(np.empty(0, dtype), 1, constant_values=values)[: np.size(values)].squeeze()


def pad(x: Like, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    """NumPy's `pad`, in the modes "constant", "edge", "reflect", "symmetric" and "wrap"."""
    x = given = asarray(x).copy("A")
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise NotImplementedError(f"pad: mode {mode!r} is not supported")
    if isinstance(pad_width, dict):
        by_axis = {as_axis("pad", axis, x.ndim): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [as_shape(pair) for pair in _pairs("pad_width", np.asarray(pad_width), x.ndim)]
    if not isinstance(constant_values, Array) or constant_values.ndim:
        refuse_followed("pad with several constant_values", constant_values)
    constant_values = _as_padding(constant_values, x.dtype)
    if mode == "constant" and np.ndim(constant_values) == 0:
        shape = [before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)]
        padded = full(shape, constant_values, x.dtype)
        padded[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True))] = x
        return arranged("pad", padded, "A", given)
    values = _pairs("constant_values", np.asarray(constant_values), x.ndim)
    for axis, (n, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if mode == "constant":
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in (before, after)]
            first, last = (full(shape, value, x.dtype) for shape, value in zip(shapes, values[axis], strict=True))
        elif n or not before + after:
            outside = np.arange(-before, 0), np.arange(n, n + after)
            first, last = (take(x, _folded(index, max(n, 1), mode), axis) for index in outside)
        else:
            raise ValueError(f"pad: empty axis {axis} cannot be extended in mode {mode!r}")
        x = concat([first, x, last], axis)
    return arranged("pad", x, "A", given)

"""Making arrays from nothing."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like, mutable, wrap, wrap_in_order
from vkfuse._client.segment import Segment
from vkfuse._conversion import asarray, in_usual_dtype, promoted
from vkfuse._core.basic_indexing import ShapeLike, as_shape
from vkfuse._core.device import check_device
from vkfuse._core.memory_order import arranged
from vkfuse._core.sizes import INTS, as_index
from vkfuse._core.to_host.host_reads import refuse_followed
from vkfuse._traced_numbers import LiveFloat, holds_for
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.dtypes import DType

_INT64_REACH = 1 << 62


def _or(dtype: DTypeLike | None, default: DType) -> DType:
    return default if dtype is None else dtypes.supported(dtype)


def full(shape: ShapeLike, fill_value: Like, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    value = asarray(fill_value, dtype, device=device)
    return mutable(wrap(graph.copy(graph.broadcast_to(value.node, as_shape(shape))), value))


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    check_device(device)
    return mutable(wrap(graph.full(as_shape(shape), 0, _or(dtype, dtypes.FLOAT32))))


def ones(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    check_device(device)
    return mutable(wrap(graph.full(as_shape(shape), 1, _or(dtype, dtypes.FLOAT32))))


def empty(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    return zeros(shape, dtype, device=device)


def host_empty(shape: ShapeLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A NumPy array in memory that the daemon shares: `asarray` and `x.numpy(out=)` move it without a copy."""
    lengths, wanted = as_shape(shape), _or(dtype, dtypes.FLOAT32)
    return np.ndarray(lengths, wanted, Segment.create_for_user(max(1, math.prod(lengths) * wanted.itemsize)))


def full_like(
    x: Like, /, fill_value: Like, dtype: DTypeLike | None = None, order: str = "K", *,
    shape: ShapeLike | None = None, device: str | None = None,
) -> Array:  # fmt: skip
    x = asarray(x)
    filled = full(x.shape if shape is None else shape, fill_value, _or(dtype, x.dtype), device=device)
    return arranged("full_like", filled, order, x)


def zeros_like(
    x: Like, /, dtype: DTypeLike | None = None, order: str = "K", *,
    shape: ShapeLike | None = None, device: str | None = None,
) -> Array:  # fmt: skip
    return full_like(x, 0, dtype, order, shape=shape, device=device)


def ones_like(
    x: Like, /, dtype: DTypeLike | None = None, order: str = "K", *,
    shape: ShapeLike | None = None, device: str | None = None,
) -> Array:  # fmt: skip
    return full_like(x, 1, dtype, order, shape=shape, device=device)


def empty_like(
    x: Like, /, dtype: DTypeLike | None = None, order: str = "K", *,
    shape: ShapeLike | None = None, device: str | None = None,
) -> Array:  # fmt: skip
    return full_like(x, 0, dtype, order, shape=shape, device=device)


def _against_diagonal(comparison: str, n_rows: int, n_cols: int | None, k: int, dtype: DTypeLike | None) -> Array:
    """Whether each element's row plus `k` compares so with its column."""
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    row = graph.view(graph.positions(rows), layout.dense((rows, 1)))
    shifted = graph.apply("add", row, min(max(as_index(k), -rows), columns))
    return wrap(graph.cast(graph.apply(comparison, shifted, graph.positions(columns)), _or(dtype, dtypes.FLOAT32)))


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Array:
    check_device(device)
    return _against_diagonal("equal", n_rows, n_cols, k, dtype)


def identity(n: int, dtype: DTypeLike | None = None) -> Array:
    return eye(n, dtype=dtype)


def tri(n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Ones on and below diagonal `k`, zeros above."""
    return _against_diagonal("greater_equal", n_rows, n_cols, k, dtype)


def _triangle(name: str, comparison: str, x: Array, k: int) -> Array:
    if x.ndim == 0:
        raise ValueError(f"{name}: takes a vector or matrices, not a 0-d array")
    kept = _against_diagonal(comparison, x.shape[-2:][0], x.shape[-1], k, dtypes.BOOL)
    return wrap_in_order(graph.where(kept.node, x.node, graph.constant(0, x.dtype)), kept, x)


def tril(x: Like, /, k: int = 0) -> Array:
    return _triangle("tril", "greater_equal", asarray(x), k)


def triu(x: Like, /, k: int = 0) -> Array:
    return _triangle("triu", "less_equal", asarray(x), k)


def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Array:
    check_device(device)
    if stop is None:
        start, stop = 0, start
    if stop is None:
        raise TypeError("arange: stop must be given")
    given = (0 if start is None else start, stop, step)
    refuse_followed("a parameter of arange", *given)
    start, stop, step = numbers = [each.item() if isinstance(each, Array | np.generic) else each for each in given]
    if not all(isinstance(each, int) for each in numbers):
        # Fractional steps need float64 to land on NumPy's values, so they are counted out on the host.
        counted = np.arange(start, stop, step)
        return asarray(counted, _or(dtype, dtypes.for_python_floats(counted)))
    if max(map(abs, numbers)) >= _INT64_REACH:
        return asarray(range(start, stop, step), _or(dtype, dtypes.INT64))
    count = max(0, -((start - stop) // step))
    values = graph.apply("add", graph.apply("multiply", graph.positions(count), as_index(step)), as_index(start))
    return wrap(graph.cast(values, _or(dtype, dtypes.INT64)))


def _float32_holds_steps(start: float, stop: float, num: int, endpoint: bool) -> bool:
    return dtypes.float32_holds(np.linspace(start, stop, num, endpoint))


def linspace(
    start: Any, stop: Any, /, num: int = 50, endpoint: bool = True, dtype: DTypeLike | None = None, *,
    device: str | None = None,
) -> Array:  # fmt: skip
    check_device(device)
    dtype = None if dtype is None else dtypes.supported(dtype)
    if not isinstance(start, Array) and not isinstance(stop, Array):
        values = np.linspace(in_usual_dtype(start), in_usual_dtype(stop), num, endpoint, dtype=dtype)
        return asarray(values, _or(dtype, dtypes.for_python_floats(values)))
    (num,) = as_shape(num)
    if all(type(each) in (*INTS, float, LiveFloat) for each in (start, stop)):
        is_narrow = dtypes.working(_or(dtype, dtypes.result_type(float))) == dtypes.FLOAT32
        is_narrow = is_narrow and holds_for(_float32_holds_steps, start, stop, num, endpoint)
        start, stop = (asarray(each, dtypes.FLOAT32 if is_narrow else dtypes.FLOAT64) for each in (start, stop))
    start, stop = promoted(start, stop, are_numbers_weak=True, at_least=float)
    wanted = _or(dtype, start.dtype)
    start, stop = in_usual_dtype(start), in_usual_dtype(stop)
    steps = max(1, num - bool(endpoint))
    index = arange(num).reshape(num, *[1] * max(start.ndim, stop.ndim))
    spaced = index.astype(start.dtype) * ((stop - start) / steps) + start
    node = graph.where((index == steps).node, stop.node, spaced.node)
    return wrap(graph.cast(graph.apply("floor", node) if dtypes.kind_of(wanted) in "iu" else node, wanted), spaced)


def meshgrid(*arrays: Like, indexing: Literal["xy", "ij"] = "xy", sparse: bool = False) -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [asarray(each) for each in arrays]
    shape = tuple(lines[axis].size for axis in axes)
    grids = []
    for line, axis in zip(lines, axes, strict=True):
        node = graph.reshape(line.node, tuple(n if each == axis else 1 for each, n in enumerate(shape)))
        grids.append(wrap(node if sparse else graph.broadcast_to(node, shape), line))
    return tuple(grids)


e, pi, inf, nan, newaxis = math.e, math.pi, math.inf, math.nan, None

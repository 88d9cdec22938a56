"""Making arrays: from the host's data, or from nothing."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse import _flush
from vkfuse._array import Array, Like, settle, wrap
from vkfuse._client.segment import Segment
from vkfuse._client.session import session
from vkfuse._indexing import ShapeLike, as_shape
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.dtypes import DType

_NARROWED = {dtypes.FLOAT64: dtypes.FLOAT32, dtypes.COMPLEX128: dtypes.COMPLEX64}
_PYTHON_TYPES = {bool, int, float, complex, list, tuple, range}


def _is_plain_python(value: object) -> bool:
    """Whether `value` is Python numbers alone, in lists and tuples, and so has no dtype of its own."""
    level = [value]
    while level:
        kinds = set(map(type, level))
        if not kinds <= _PYTHON_TYPES:
            return False
        nested = (each for each in level if isinstance(each, list | tuple)) if kinds & {list, tuple} else ()
        level = list(itertools.chain.from_iterable(nested))
    return True


def asarray(obj: Like, /, dtype: DTypeLike | None = None, *, copy: bool | None = None) -> Array:
    """A snapshot of `obj` in the daemon. It keeps its dtype; Python floats become float32."""
    if type(obj) is Array and dtype is None and not copy:
        return obj
    wanted = None if dtype is None else dtypes.supported(dtype)
    if isinstance(obj, Array):
        if copy is False and wanted is not None and wanted != obj.dtype:
            raise ValueError(f"asarray: a cast from {obj.dtype} to {wanted} cannot be made without a copy")
        return astype(obj, obj.dtype if wanted is None else wanted, copy=bool(copy))
    if copy is False:
        raise ValueError("asarray: host data cannot reach the daemon without a copy")
    if type(obj).__name__ in ("MaskedArray", "MaskedConstant"):
        raise TypeError("asarray: masked arrays are not supported: pass x.filled(np.nan)")
    values = np.asarray(obj)
    if wanted is not None and values.dtype == object and _is_plain_python(obj):
        values = np.asarray(obj, wanted)  # integers past 64 bits still fit a float
    found = dtypes.supported(values.dtype) if wanted is None or values.dtype.kind not in "fc" else wanted
    if wanted is None:
        wanted = _NARROWED[found] if found in _NARROWED and _is_plain_python(obj) else found
    elif not isinstance(obj, np.ndarray):
        values = np.asarray(obj, wanted)  # Python integers that do not fit raise here
    values = np.asarray(values, wanted, order="C")
    if values.ndim == 0:
        return wrap(graph.constant(values[()], wanted))
    _flush.sweep()
    array = wrap(session.upload(values.view(wanted)))
    settle(array)
    return array


def array(obj: Like, /, dtype: DTypeLike | None = None) -> Array:
    """`asarray` that never shares with `obj`."""
    return asarray(obj, dtype, copy=True)


def astype(x: Like, dtype: DTypeLike, /, *, copy: bool = True) -> Array:
    x = x if isinstance(x, Array) else asarray(x)
    wanted = x.dtype if dtype is x.dtype else dtypes.supported(dtype)
    return x if wanted == x.dtype and not copy else wrap(graph.cast(x._node, wanted), x)


def _or(dtype: DTypeLike | None, default: DType) -> DType:
    return default if dtype is None else dtypes.supported(dtype)


def full(shape: ShapeLike, fill_value: Like, dtype: DTypeLike | None = None) -> Array:
    value = asarray(fill_value, dtype)
    return wrap(graph.copy(graph.broadcast_to(value._node, as_shape(shape))), value)


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Array:
    return wrap(graph.full(as_shape(shape), 0, _or(dtype, dtypes.FLOAT32)))


def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Array:
    return wrap(graph.full(as_shape(shape), 1, _or(dtype, dtypes.FLOAT32)))


def empty(shape: ShapeLike, dtype: DTypeLike | None = None) -> Array:
    return zeros(shape, dtype)


def host_empty(shape: ShapeLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A NumPy array in memory that the daemon shares: `asarray` and `x.numpy(out=)` move it without a copy."""
    lengths, wanted = as_shape(shape), _or(dtype, dtypes.FLOAT32)
    return np.ndarray(lengths, wanted, Segment.create_for_user(max(1, math.prod(lengths) * wanted.itemsize)))


def full_like(x: Like, /, fill_value: Like, dtype: DTypeLike | None = None) -> Array:
    x = asarray(x)
    return full(x.shape, fill_value, _or(dtype, x.dtype))


def zeros_like(x: Like, /, dtype: DTypeLike | None = None) -> Array:
    return full_like(x, 0, dtype)


def ones_like(x: Like, /, dtype: DTypeLike | None = None) -> Array:
    return full_like(x, 1, dtype)


def empty_like(x: Like, /, dtype: DTypeLike | None = None) -> Array:
    return zeros_like(x, dtype)


def eye(n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DTypeLike | None = None) -> Array:
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    row = graph.view(graph.positions(rows), layout.dense((rows, 1)))
    on_diagonal = graph.apply("equal", graph.apply("add", row, operator.index(k)), graph.positions(columns))
    return wrap(graph.cast(on_diagonal, _or(dtype, dtypes.FLOAT32)))


def arange(
    start: float | None = None, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Array:
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError("arange: stop must be given")
    start = 0 if start is None else start
    if not all(isinstance(each, int | np.integer) for each in (start, stop, step)):
        # Fractional steps need float64 to land on NumPy's values, so they are counted out on the host.
        return asarray(np.arange(start, stop, step), _or(dtype, dtypes.FLOAT32))
    count = max(0, -((int(start) - int(stop)) // int(step)))
    values = graph.apply("add", graph.apply("multiply", graph.positions(count), int(step)), int(start))
    return wrap(graph.cast(values, _or(dtype, dtypes.INT64)))


def linspace(start: Any, stop: Any, /, num: int = 50, endpoint: bool = True, dtype: DTypeLike | None = None) -> Array:
    values = np.linspace(start, stop, num, endpoint, dtype=dtype)
    return asarray(values, _NARROWED.get(values.dtype) if dtype is None else dtype)


e, pi, inf, nan, newaxis = math.e, math.pi, math.inf, math.nan, None

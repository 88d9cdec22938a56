"""What Dask asks of a type of chunk beyond NumPy's protocols."""

# mypy: allow-untyped-calls

import copyreg
import math
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import dask
import dask.array as da
import numpy as np
from dask.array import backends, dispatch
from dask.array.percentile import _percentile
from dask.sizeof import sizeof
from dask.tokenize import normalize_token
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like
from vkfuse._core.basic_indexing import Axis, as_axes
from vkfuse._functions import namespace as xp
from vkfuse._sharing import pickling
from vkfuse._sharing.by_value import by_value, parked_values
from vkfuse_plan import layout, ops
from vkfuse_plan.graph import Node

# A node's value never changes, and a write gives the array another node.
_tokens: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


def _token(x: Array) -> tuple[object, ...]:
    """Names the value without reading it. Two uploads of equal values have different names."""
    node = x.node
    if node.size == 0:
        value: object = None
    elif isinstance(known := node.attr, np.generic):
        value = known.tobytes()
    elif (values := parked_values(x)) is not None:
        value = normalize_token(values)  # the scheduler compares tasks that it has unpickled separately
    else:
        value = _tokens.setdefault(node, uuid.uuid4().hex)
    return "vkfuse", node.shape, node.dtype.name, value


class _Count(Array):
    """Dask's variance centres a chunk on `total / count`, and a plain int64 count would take it all to float64."""

    __slots__ = ()

    def astype(self, *args: Any, **options: Any) -> Array:
        return _as_count(super().astype(*args, **options))

    def __rtruediv__(self, total: Like) -> Array:
        total = xp.asarray(total)
        return xp.divide(total, super().astype(total.dtype) if total.dtype in (xp.float32, xp.complex64) else self)


def _as_count(x: Array) -> Array:
    return _Count(x.node, x.born)


def _count(x: Array, axis: Axis = None, keepdims: bool = False, dtype: DTypeLike = xp.int64) -> Array:
    axes = as_axes("count", axis, x.ndim)
    shape = layout.kept(x.shape, axes, keepdims=keepdims)
    return _as_count(xp.full(shape, math.prod(x.shape[each] for each in axes), dtype))


def _count_numbers(x: Array, **options: Any) -> Array:
    return _as_count(xp.sum(~xp.isnan(x), **options))


def _to_numpy(x: Array, **_: object) -> NDArray[Any]:
    """Dask's client tries this on an array of ones, and may have no daemon."""
    source = x.node
    while source.op in (ops.VIEW, ops.CAST) and (args := source.args) and args[0].dtype == x.dtype:
        source = args[0]
    return np.full(x.shape, source.attr, x.dtype) if source.op == ops.CONSTANT else x.numpy()


def _filled(name: str) -> Callable[..., da.Array]:
    """Dask makes each chunk like `meta`, so ours are constants and nothing is uploaded."""

    def create(*args: Any, meta: object = None, **options: Any) -> da.Array:
        create_any: Callable[..., da.Array] = getattr(backends.array_creation_dispatch.dispatch("numpy"), name)
        return create_any(*args, meta=xp.empty(0) if meta is None else meta, **options)

    create.__name__ = name  # for Dask's error messages
    return create


def _no_generator(_backend: object) -> NoReturn:
    raise NotImplementedError(
        'da.random has no backend "vkfuse": draw with array.backend set to "numpy", then call to_backend("vkfuse")'
    )


class _Backend(backends.ArrayBackendEntrypoint):
    """For `to_backend`, and for Dask's setting `array.backend`."""

    ones, zeros, empty, full = (staticmethod(_filled(name)) for name in ("ones", "zeros", "empty", "full"))
    RandomState = default_bit_generator = property(_no_generator)

    @classmethod
    def arange(cls, *args: Any, **options: Any) -> da.Array:
        with dask.config.set({"array.backend": "numpy"}):
            made: da.Array = da.arange(*args, **options)
        return cls.to_backend(made) if options.get("like") is None else made

    @classmethod
    def to_backend_dispatch(cls) -> Callable[..., Array]:
        return xp.asarray

    @classmethod
    def to_backend(cls, data: da.Array, **options: Any) -> da.Array:
        if isinstance(data._meta, Array):
            return data
        meta = xp.empty((0,) * data.ndim, data.dtype)
        return data.map_blocks(xp.asarray, meta=meta, **options)  # type: ignore[no-any-return]


def register() -> None:
    da.register_chunk_type(Array)
    normalize_token.register(Array, _token)
    # The scheduler weighs transfers by this. `_store.py` keeps it out of the worker's own memory.
    sizeof.register(Array, lambda x: x.nbytes)
    dispatch.numel_lookup.register(Array, _count)
    dispatch.nannumel_lookup.register(Array, _count_numbers)
    dispatch.percentile_lookup.register(Array, _percentile)
    dispatch.to_numpy_dispatch.register(Array, _to_numpy)
    backends.array_creation_dispatch.register_backend("vkfuse", _Backend())
    pickling.register(by_value)
    copyreg.pickle(_Count, by_value)  # type: ignore[arg-type]

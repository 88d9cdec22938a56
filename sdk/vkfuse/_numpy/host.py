"""Running NumPy itself on copies of our arrays, for what vkfuse lacks."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from vkfuse._array import Array, scalar, view_of
from vkfuse._client.replies import FallbackWarning, level_of_user
from vkfuse._conversion import asarray, in_usual_dtype, refuse_masked
from vkfuse._core import memory_order, views
from vkfuse._core.reading import read
from vkfuse._core.to_host import host_reads
from vkfuse._core.trees import leaves_of, mapped_in_sequences
from vkfuse._functions.creation import full
from vkfuse_plan import dtypes, layout
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node

_warned: set[str] = set()
# True while NumPy works for us. What it calls back with its own arrays then gives it its own arrays.
is_on_host: ContextVar[bool] = ContextVar("is_on_host", default=False)


def on_host(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    token = is_on_host.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        is_on_host.reset(token)


class Copies:
    """The arrays of one call on the host, and the way back for what NumPy made of them."""

    def __init__(self, name: str, *, widens: bool, takes_masks: bool) -> None:
        self._name = name
        self._widens, self._takes_masks = widens, takes_masks
        self._copies: dict[int, tuple[Array, NDArray[Any], NDArray[Any]]] = {}
        self._users_own: set[int] = set()
        self._operands: list[Node] = []
        self._may_write_users = False

    @property
    def are_empty(self) -> bool:
        return not any(array.size for array, _, _ in self._copies.values())

    def to_host(self, value: Any) -> Any:
        if not isinstance(value, Array):
            if not self._takes_masks:
                refuse_masked(value)
            self._users_own.add(id(value))
            self._may_write_users |= isinstance(value, np.ndarray) and dtypes.kind_of(value.dtype) in "fc"
            return value
        if id(value) not in self._copies:
            before = in_usual_dtype(read(value)) if self._widens else read(value)
            order = memory_order.order_of(value)
            given = before.transpose(order).copy().transpose(np.argsort(order))
            given.flags.writeable = views.is_writable(value)
            self._copies[id(value)] = value, given, before
            self._operands.append(value.node)
        return self._copies[id(value)][1]

    def write_back(self) -> None:
        """What NumPy has changed since the last time."""
        for key, (array, given, before) in list(self._copies.items()):
            if not np.array_equal(given.ravel().view(np.uint8), before.ravel().view(np.uint8)):
                array[...] = self._returned(asarray(given))
                self._copies[key] = array, given, given.copy()

    def from_host(self, value: Any) -> Any:
        """A view of a copy becomes the same view of the array."""
        is_array = type(value) is np.ndarray and id(value) not in self._users_own
        if not (is_array or isinstance(value, np.generic)) or not dtypes.is_supported(value.dtype):
            return value
        for array, given, _ in self._copies.values():
            if value is given:
                return array
            if is_array and value.dtype == given.dtype and np.may_share_memory(value, given):
                offset = (value.ctypes.data - byte_bounds(given)[0]) // value.itemsize
                chosen = layout.strided(value.shape, [stride // value.itemsize for stride in value.strides], offset)
                is_writable = value.flags.writeable and not layout.may_overlap(chosen)
                return view_of(array.transpose(memory_order.order_of(array)), chosen, is_writable=is_writable)
        if is_array and value.size == 1:  # as a constant it needs no daemon, and Dask's client probes dtypes with such
            return self._returned(full(value.shape, value.reshape(())))
        return self._returned(asarray(value) if is_array else scalar(value))

    def refuse_escape(self, result: Any) -> None:
        """A gradient can be refused only where it reaches one of our arrays, so floats may leave in no other way."""
        is_plain = all(isinstance(each, Array | int | str | np.dtype | type | None) for each in leaves_of(result))
        if not is_plain or (result is None and self._may_write_users):
            for node in self._operands:
                host_reads.refuse_read(node, self._name)

    def _returned(self, result: Array) -> Array:
        result.node = host_reads.computed_by(self._name, result.node, self._operands)
        result.follows_numpy = any(array.follows_numpy for array, _, _ in self._copies.values())
        return result


def through_host(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *,
    lacking: str | None, takes_masks: bool = False, library: str = "NumPy",
) -> Any:  # fmt: skip
    """NumPy's result as our arrays, and its writes made to ours. Warns once for each thing that is `lacking`."""
    # NumPy would add up bfloat16 in bfloat16, and stall at 256. A ufunc's own call rounds only once.
    widens = lacking is not None and function.__name__ != "__call__"
    copies = Copies(lacking or f"numpy.{function.__name__}", widens=widens, takes_masks=takes_masks)
    try:
        positional, named = mapped_in_sequences(copies.to_host, (args, list(kwargs.values())))
    except TracingError as error:
        if lacking is None:
            raise
        raise TracingError(f"jit: vkfuse has no {lacking}, and {library} cannot compute it on traced values") from error
    result = on_host(function, positional, dict(zip(kwargs, named, strict=True)))
    # Dask tries each function on empty arrays first, with warnings off, which must not use up the only one.
    if lacking is not None and lacking not in _warned and not copies.are_empty:
        message = f"vkfuse has no {lacking}: {library} computes it in this process, on a copy of the values"
        warnings.warn(message, FallbackWarning, stacklevel=level_of_user())
        _warned.add(lacking)
    copies.write_back()
    result = mapped_in_sequences(copies.from_host, result)
    copies.refuse_escape(result)
    return result

"""Small tensors that stay on the host, such as shapes, and the ways between them and arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._core.sizes import Size
from vkfuse_plan.dtypes import INT64, DType

# Tensors of more elements live in the daemon.
MAX_HOST_SIZE = 64
# Up to this many elements of a tensor can differ from call to call of one trace.
MAX_LIVE_SIZE = 16


@dataclass(frozen=True, slots=True, eq=False)
class Host:
    """`values` has the dtype `object` if there are symbols in it. A fixed one is the same in every request."""

    values: NDArray[Any]
    dtype: DType
    is_fixed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def known(self) -> NDArray[Any]:
        """A symbol stands for an integer, so those that have been cast to floats are pinned."""
        return self.values if self.dtype.kind in "iu" else self.values.astype(self.dtype, copy=False)


# A list is a sequence. None is an optional without an element, or an input that is left out.
Value: TypeAlias = Host | vf.Array | list[Any] | None


def of_numbers(numbers: Sequence[Any], shape: Sequence[int], dtype: DType = INT64) -> Host:
    """From integers and symbols. They wrap round in an integer dtype, as NumPy's do."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        numbers = [n if low <= n <= high else (int(n) - low) % (high - low + 1) + low for n in numbers]
    values = np.empty(len(numbers), object if any(type(n) is Size for n in numbers) else dtype)
    for index, number in enumerate(numbers):  # given all at once, NumPy would ask each symbol for its value
        values[index] = number
    return Host(values.reshape(shape), dtype)


def on_device(value: Value) -> Any:
    if isinstance(value, list):
        return list(map(on_device, value))
    if type(value) is not Host:
        return value
    size = value.values.size
    if size != 1 and (value.is_fixed or not 0 < size <= MAX_LIVE_SIZE):
        return vf.asarray(value.values.astype(value.dtype, copy=False))
    # Also without symbols, since a trace on symbols is kept only if it gives the same graph as an ordinary one.
    numbers = [vf.asarray(each, value.dtype) for each in value.values.flat]
    return vf.reshape(numbers[0] if size == 1 else vf.stack(numbers), value.shape)


def known(value: Value) -> Any:
    """It waits for an array, or raises TracingError if that depends on the arguments of a trace."""
    if isinstance(value, list):
        return list(map(known, value))
    return None if value is None else value.known() if isinstance(value, Host) else value.numpy()


def as_host(value: Value) -> Host:
    return value if isinstance(value, Host) else Host(values := known(value), values.dtype)

"""Telling other libraries' arrays apart, and the read-only copies that they get of ours."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._core.array_base import ArrayBase

_NUMPYS_UFUNC = np.ndarray.__array_ufunc__


def has_own_ufuncs(other: object) -> bool:
    """Such an array has units, labels or chunks, which reading its values would drop."""
    handler = getattr(type(other), "__array_ufunc__", _NUMPYS_UFUNC)
    return handler is not _NUMPYS_UFUNC and not isinstance(other, ArrayBase)


def has_units(other: object) -> bool:
    """As pint's and Astropy's quantities do."""
    return has_own_ufuncs(other) and (hasattr(type(other), "units") or hasattr(type(other), "to_value"))


def is_pandas(other: object) -> bool:
    return hasattr(type(other), "__pandas_priority__")


class _StandIn:
    """The base of a read-only copy of one of our arrays. NumPy cannot make such an array writable again."""

    def __init__(self, x: ArrayBase, values: NDArray[Any]) -> None:
        values.flags.writeable = False
        self.array, self._values = weakref.ref(x), values
        self.__array_interface__ = values.__array_interface__


def stand_in(x: ArrayBase, values: NDArray[Any]) -> NDArray[Any]:
    found = np.asarray(_StandIn(x, values))
    return found if found.dtype == values.dtype else found.view(values.dtype)  # the interface cannot name bfloat16


def stands_for(host: object, x: ArrayBase) -> bool:
    """Whether `host` would have shared memory with `x` in NumPy. Libraries ask before they write into it."""
    while isinstance(host, np.ndarray):
        host = host.base
    return isinstance(host, _StandIn) and host.array() is x

"""Operators and ufuncs between our arrays and other libraries' objects."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf

_NUMPYS_UFUNC = np.ndarray.__array_ufunc__
_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__array_struct__", "__dlpack__"
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def has_own_ufuncs(other: object) -> bool:
    """Such an array has units, labels or chunks, which reading its values would drop."""
    handler = getattr(type(other), "__array_ufunc__", _NUMPYS_UFUNC)
    return handler is not _NUMPYS_UFUNC and not isinstance(other, vf.Array)


def has_units(other: object) -> bool:
    """As pint's and Astropy's quantities do."""
    return has_own_ufuncs(other) and (hasattr(type(other), "units") or hasattr(type(other), "to_value"))


def is_pandas(other: object) -> bool:
    return hasattr(type(other), "__pandas_priority__")


def on_host(x: Any) -> Any:
    return x.numpy() if isinstance(x, vf.Array) else x


class _StandIn:
    """The base of a read-only copy of one of our arrays. NumPy cannot make such an array writable again."""

    def __init__(self, x: "vf.Array", values: NDArray[Any]) -> None:
        values.flags.writeable = False
        self.array, self._values = weakref.ref(x), values
        self.__array_interface__ = values.__array_interface__


def stand_in(x: "vf.Array", values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(_StandIn(x, values))


def stands_for(host: object, x: "vf.Array") -> bool:
    """Whether `host` would have shared memory with `x` in NumPy. Libraries ask before they write into it."""
    while isinstance(host, np.ndarray):
        host = host.base
    return isinstance(host, _StandIn) and host.array() is x


def _is_array_like(other: object) -> bool:
    """Whether NumPy would make more of it than an array of one object."""
    if isinstance(other, str | bytes | Mapping | type):
        return False
    if hasattr(type(other), "__len__") and hasattr(type(other), "__getitem__"):
        return True
    return isinstance(other, int | float | complex) or any(hasattr(other, each) for each in _ARRAY_PROTOCOLS)


def _compares(other: object) -> bool:
    return any("__eq__" in vars(each) for each in type(other).__mro__[:-1])


def operate(function: Callable[..., Any], name: str, x: "vf.Array", other: Any, *, is_reflected: bool) -> Any:
    """Python's operator `name`, which is our `function`, as NumPy's arrays answer it beside `other`.

    Python takes an `==` that neither side answers for a test of identity, so that one is always answered.
    """
    operands = (other, x) if is_reflected else (x, other)
    if isinstance(other, np.matrix):  # its `*` is a matrix product
        return vf.asarray(getattr(operator, f"__{name}__")(*map(on_host, operands)))
    if isinstance(other, vf.Array | np.ndarray | np.generic) and not has_own_ufuncs(other):
        return function(*operands)
    if is_pandas(other):  # it would take a matrix of ours for a list of rows
        return getattr(operator, f"__{name}__", divmod)(*map(on_host, operands))
    goes_first = has_own_ufuncs(other) or getattr(type(other), "__array_priority__", 0) > x.__array_priority__
    if _is_array_like(other) and not goes_first:
        return function(*operands)
    mirror = None if is_reflected else getattr(type(other), f"__{_MIRRORED.get(name, f'r{name}')}__", None)
    if mirror is not None and not isinstance(other, Sequence) and (answer := mirror(other, x)) is not NotImplemented:
        return answer
    if _is_array_like(other) and not has_own_ufuncs(other):
        return function(*operands)
    if name not in ("eq", "ne"):
        return NotImplemented
    if isinstance(other, str | bytes) or not (goes_first or _compares(other)):
        return vf.full(x.shape, name == "ne")[()]
    answer = getattr(operator, name)(x._values(), other)
    return vf.asarray(answer)[()] if isinstance(answer, np.ndarray | np.bool_) else answer

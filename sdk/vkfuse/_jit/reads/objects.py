"""Looking into Python's objects without running any of the user's code."""

import array
import contextlib
import functools
import gc
import operator
import weakref
from collections import OrderedDict, deque
from contextvars import ContextVar
from types import CellType, EllipsisType, MappingProxyType, MemberDescriptorType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan.dtypes import is_supported


class Missing:
    """The type of `MISSING`, which is read where there is no such attribute, item or value."""


MISSING: Any = Missing()
MAPPINGS = dict, MappingProxyType
NAMESPACES = type, ModuleType
CONTAINERS = list, tuple, set, frozenset, deque, *MAPPINGS

_ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, EllipsisType, Missing})
_BUFFERS = bytearray, memoryview, array.array
# Their locks, and the links within their caches, have nothing to show.
_TRUSTED = "_thread", "functools"
# All that these of pandas hold is a table of an index's labels, which cannot change, or a list of a block's views.
_BOOKKEEPING = "pandas._libs.index.", "pandas._libs.internals.BlockValuesRefs"
_IS_IMMUTABLE_TYPE = 1 << 8


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance`, which does not ask the value for its `__class__`."""
    return issubclass(type(value), kinds)


def is_plain(value: Any) -> bool:
    """Whether nothing in `value` can change."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_plain, value))
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    if kind in _ATOMS or issubclass(kind, np.number | np.bool | np.dtype):
        return True
    return issubclass(kind, np.generic) and is_supported(value.dtype)


def same(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and 0.0 from -0.0, and for which NaN is NaN."""
    if a is b or (kind := type(a)) is not type(b):
        return a is b
    if kind is tuple or kind is frozenset:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if kind is int or kind is str or kind is bytes:
        return bool(a == b)
    if issubclass(kind, np.generic):
        return bool(a.dtype == b.dtype and a.tobytes() == b.tobytes())
    return (kind is float or kind is complex or (a == b) is True) and repr(a) == repr(b)


def is_compared_by_value(value: object) -> bool:
    kind = type(value)
    return kind.__hash__ is not None and kind.__eq__ is not object.__eq__


def is_written_in_python(kind: type) -> bool:
    """Whether all that an instance holds is in its attributes."""
    return all(each in (object, SimpleNamespace) or _is_pythons(each) for each in kind.__mro__)


def _is_pythons(kind: type) -> bool:
    is_heap_type = kind.__flags__ & (1 << 9) and not kind.__flags__ & _IS_IMMUTABLE_TYPE
    return bool(is_heap_type) and type(vars(kind).get("__new__")) is not type(len)


def in_classes(classes: tuple[type, ...], name: str) -> tuple[type | None, Any]:
    """The first of `classes` that defines `name`, and what it has there."""
    for each in classes:
        if name in (defined := vars(each)):
            return each, defined[name]
    return None, MISSING


def of_class(kind: type, name: str) -> Any:
    return in_classes(kind.__mro__, name)[1]


def own_dict(owner: object) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def peek(owner: object, name: str) -> Any:
    """An attribute as it is stored: a property, and not its value."""
    inherited = of_class(type(owner), name)
    if type(inherited) is MemberDescriptorType:
        with contextlib.suppress(AttributeError):
            return inherited.__get__(owner)
        return MISSING
    return inherited if hasattr(type(inherited), "__set__") else (own_dict(owner) or {}).get(name, inherited)


def in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def in_context(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _base(container: object) -> Any:
    return next(each for each in (OrderedDict, *CONTAINERS) if is_a(container, each))


def length(container: Any) -> int:
    return int(_base(container).__len__(container))


def keys(container: Any) -> tuple[Any, ...]:
    """What iterating gives."""
    kind = type(container)
    return tuple(container if kind is list or kind is dict or kind is tuple else _base(container).__iter__(container))


def values(mapping: Any) -> tuple[Any, ...]:
    return tuple(mapping.values() if type(mapping) is dict else _base(mapping).values(mapping))


def item(container: Any, key: Any) -> Any:
    if is_a(container, MAPPINGS):
        return _base(container).get(container, key, MISSING)
    return _base(container).__getitem__(container, key) if -length(container) <= key < length(container) else MISSING


def _is_bookkeeping(kind: type) -> bool:
    return f"{kind.__module__}.{kind.__name__}".startswith(_BOOKKEEPING)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    return [name for each in kind.__mro__ for name, found in vars(each).items() if type(found) is MemberDescriptorType]


def state(owner: Any) -> tuple[Any, ...]:
    """All that an object holds. The garbage collector knows it for those that are written in C."""
    kind = type(owner)
    if issubclass(kind, _BUFFERS):
        return (bytes(owner),)
    if _is_bookkeeping(kind):
        return ()
    if kind is ContextVar:
        return (in_context(owner),)
    if issubclass(kind, weakref.ref):
        return (weakref.ref.__call__(owner),)
    attributes = (own_dict(owner), *(peek(owner, name) for name in _slots(kind)))  # type: ignore[arg-type]
    if is_written_in_python(kind) or issubclass(kind, (*CONTAINERS, np.ndarray, ModuleType)):
        return attributes
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return *attributes, bytes(memoryview(owner))
    if hasattr(kind, "__array__"):
        with contextlib.suppress(TypeError, RuntimeError):  # as from a tensor that is on a GPU
            return *attributes, np.asarray(owner.detach() if hasattr(kind, "detach") else owner)
        return *attributes, owner.tolist()
    return *attributes, *gc.get_referents(owner)


def is_compiled(function: object) -> bool:
    """Whether this is one of NumPy's, Cython's or nanobind's functions, which hold nothing but their module."""
    name = type(function).__name__
    return type(function) in (np.ufunc, type(np.sum)) or "cython_function" in name or name == "nb_func"


def is_sealed(owner: Any) -> bool:
    """Whether `state` shows nothing of an object that is written in C."""
    kind = type(owner)
    if is_written_in_python(kind) or issubclass(kind, (*CONTAINERS, np.ndarray)) or kind.__module__ in _TRUSTED:
        return False
    return not _is_bookkeeping(kind) and all(
        each is None or each is kind or each is own_dict(owner) for each in state(owner)
    )


def snapshot(x: NDArray[Any]) -> tuple[Any, ...]:
    return x.shape, x.dtype, np.ndarray.tobytes(x)


def is_unchanged(x: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any], data: bytes) -> bool:
    if x.shape != shape or x.dtype != dtype:
        return False
    if x.flags.c_contiguous and dtype.kind in "biufc":
        return data.startswith(x)  # type: ignore[arg-type]  # which compares without a copy
    return np.ndarray.tobytes(x) == data


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IS_IMMUTABLE_TYPE)

"""Where a call of `vkfuse.numpy` goes. NumPy itself hands over only those calls that are given one of our arrays."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Literal

import numpy as np
from numpy.lib.npyio import NpzFile

from vkfuse._array import Array, following_numpy
from vkfuse._conversion import asarray, leaf_types, with_numpys_dtypes
from vkfuse._core import callers
from vkfuse._core.trees import mapped_in_sequences
from vkfuse._numpy.creation import CREATION
from vkfuse._numpy.functions import call_function, counterpart
from vkfuse._numpy.host import is_on_host, on_host, through_host
from vkfuse_plan import dtypes

Function = Callable[..., Any]
# What a call is given. "foreign" has a mask, labels, units or chunks, and "python" is neither that nor an array.
Operands = Literal["ours", "numpys", "python", "foreign"]

SCALARS = frozenset({bool, int, float, complex, *(each.type for each in dtypes.NAMES)})
# They write into an argument or may give a view of it. So they leave NumPy's arrays to NumPy.
_SHARING = frozenset({
    "array_split", "astype", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "copyto",
    "diag", "diagonal", "dsplit", "expand_dims", "fill_diagonal", "flip", "fliplr", "flipud", "hsplit", "imag",
    "matrix_transpose", "may_share_memory", "moveaxis", "nan_to_num", "permute_dims", "place", "put", "put_along_axis",
    "putmask", "ravel", "real", "reshape", "rollaxis", "rot90", "shares_memory", "sliding_window_view", "split",
    "squeeze", "swapaxes", "transpose", "unstack", "vsplit", "as_strided", "trim_zeros",
})  # fmt: skip
# They are how one of NumPy's arrays gets into the daemon.
_CONVERTING = frozenset({"array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "require"})
# Their arrays are not ours: with masks, of text or of records. Or they only look at what they are given.
_HOST_MODULES = tuple(f"vkfuse.numpy.{name}." for name in ("ma", "char", "strings", "rec", "testing", "ctypeslib"))
# Their results share memory with a file or a buffer.
_MAPPING = frozenset({"frombuffer", "open_memmap"})


def _operands_of_type(kind: type) -> Operands:
    if issubclass(kind, Array):
        return "ours"
    if kind is np.ndarray or kind is np.memmap:
        return "numpys"
    return "foreign" if hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__") else "python"


def operands_of(values: Iterable[Any]) -> Operands:
    found = set()
    for each in values:
        if type(each) is Array:
            found.add("ours")
        elif isinstance(each, list | tuple):
            if not SCALARS.issuperset(map(type, each)):
                found.update(map(_operands_of_type, leaf_types(each)))
        elif type(each) in SCALARS:
            continue
        elif type(each) is np.ndarray and not dtypes.is_supported(each.dtype):
            found.add("python")
        else:
            found.add(_operands_of_type(type(each)))
    if "foreign" in found:
        return "foreign"
    return "ours" if "ours" in found else "numpys" if "numpys" in found else "python"


def is_for_numpy(caller: FrameType) -> bool:
    """Whether NumPy or another library has been handed one of our functions, and calls it with values of its own.

    So does a function that pandas applies, which would keep our scalars in a column of objects.
    """
    is_applied = caller.f_back is not None and callers.is_in(caller.f_back, "pandas.")
    return is_on_host.get() or is_applied or callers.is_library(caller)


def as_numpys(value: Any) -> Any:
    """`value` with NumPy's arrays and scalars for ours, also in lists, tuples and dicts."""
    if type(value) is dict:
        return {key: as_numpys(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return mapped_in_sequences(as_numpys, value)
    if not isinstance(value, Array):
        return value
    return value.numpy()[()] if value.is_scalar else value.numpy()


def with_copies(function: Function, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    return on_host(function, as_numpys(list(args)), as_numpys(kwargs))


class _Archive(NpzFile):
    def __getitem__(self, key: str) -> Any:
        return uploaded(super().__getitem__(key))


def uploaded(result: Any, given: Iterable[Any] = ()) -> Any:
    """NumPy's new arrays of numbers as ours. Its scalars stay, and so does what shares memory with an argument."""
    if type(result) is np.ndarray:
        is_shared = any(each is result or np.may_share_memory(each, result) for each in _numpys_among(given))
        return result if is_shared or not dtypes.is_supported(result.dtype) else following_numpy(asarray(result))
    if isinstance(result, list | tuple):
        return mapped_in_sequences(lambda each: uploaded(each, given), result)
    if type(result) is NpzFile:
        result.__class__ = _Archive
    return result


def _numpys_among(given: Iterable[Any]) -> list[Any]:
    return [each for each in given if issubclass(type(each), np.ndarray)]


def beside_foreign(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Another library answers for its arrays. NumPy's own subclasses, such as masked arrays, need ours on the host."""
    given = *args, *kwargs.values()
    if any(issubclass(kind, np.ndarray) and kind is not np.ndarray for kind in leaf_types(given)):
        return marked(through_host(function, args, kwargs, lacking=None, takes_masks=True), given)
    return function(*args, **kwargs)


def marked(result: Any, given: Iterable[Any]) -> Any:
    """An argument that is handed back, such as `out`, stays as it is."""
    if type(result) is Array and not result.follows_numpy:
        for each in given:
            if each is result:
                return result
    return following_numpy(result)


def _call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, given = function.__name__, (*args, *kwargs.values())
    operands = operands_of(given)
    if operands == "foreign" and name not in _CONVERTING:
        return uploaded(beside_foreign(function, args, kwargs), given)
    if operands != "ours":
        if is_for_numpy(sys._getframe(2)):
            return function(*args, **kwargs)
        if name in _CONVERTING:
            return uploaded(on_host(function, args, kwargs), given if kwargs.get("copy") is False else ())
        may_share = name in _SHARING or kwargs.get("copy") is False or (name == "einsum" and len(args) == 2)
        is_for_daemon = not may_share if operands == "numpys" else name in CREATION
        if not is_for_daemon or counterpart(function) is None:
            result = on_host(function, args, kwargs)
            return result if name in _MAPPING else uploaded(result, given)
    result = marked(with_numpys_dtypes(call_function, function, args, kwargs), given)
    if name in _CONVERTING and type(result) is Array and not result.follows_numpy:
        return following_numpy(result[...])
    return result


def named_like(original: Any, ours: Function, module: str, name: str) -> Function:
    """`pickle` finds it by where it was first looked up."""
    functools.update_wrapper(ours, original, updated=())
    ours.__module__, ours.__qualname__ = module, name
    return ours


def twin(function: Function, module: str, name: str) -> Function:
    if f"{module}.".startswith(_HOST_MODULES):
        return _OnHost(function) if module.startswith("vkfuse.numpy.ma") else _looking(function, module, name)
    if not hasattr(function, "__name__"):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            if kwargs.get("device") == "cpu" or kwargs.get("device") == "vkfuse":
                del kwargs["device"]
            if type(kwargs.get("like")) in (Array, np.ndarray):
                del kwargs["like"]
        return _call(function, args, kwargs)

    return named_like(function, call, module, name)


def _looking(function: Function, module: str, name: str) -> Function:
    return named_like(function, lambda *args, **kwargs: with_copies(function, args, kwargs), module, name)


class _OnHost:
    """A function of `numpy.ma`. Some have methods, as ufuncs do."""

    def __init__(self, function: Function) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_copies(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

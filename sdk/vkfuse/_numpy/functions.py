"""`__array_function__`: NumPy's arguments, by NumPy's names, handed to our function of the same name."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from vkfuse import fft, linalg
from vkfuse._array import Array
from vkfuse._conversion import NotNumbers
from vkfuse._core.to_host.foreign import stands_for
from vkfuse._functions import namespace as xp
from vkfuse._numpy.adapters import ADAPTERS
from vkfuse._numpy.errors import raising_at_once
from vkfuse._numpy.host import through_host
from vkfuse._numpy.outputs import accumulator, deliver
from vkfuse_plan import dtypes

Function = Callable[..., Any]

# They look at shapes and dtypes only.
_INQUIRIES = frozenset({
    "shape", "ndim", "size", "result_type", "can_cast", "common_type", "iscomplexobj", "isrealobj",
    "diag_indices_from", "tril_indices_from", "triu_indices_from",
})  # fmt: skip
# What they leave to the host is its work by nature: files, text, and new arrays that are not of numbers.
_HOSTS_OWN = frozenset({
    "save", "savez", "savez_compressed", "savetxt", "array2string", "array_repr", "array_str", "array", "asarray",
    "asanyarray", "ascontiguousarray", "arange", "empty", "eye", "full", "identity", "ones", "tri", "zeros", "fromiter",
})  # fmt: skip
# Hints on memory and method, which change no value.
_HINTS = frozenset({"subok", "overwrite_input", "kind"})
_ACCUMULATING = frozenset({"sum", "prod", "mean", "nansum", "nanprod", "nanmean", "cumsum", "cumprod", "trace"})


class _Counterpart(NamedTuple):
    function: Function
    # NumPy's parameters in order, or None if it takes any number. Those without a default are passed on by position.
    positional: tuple[str, ...] | None
    defaults: dict[str, Any]
    accepted: frozenset[str]
    ignored: frozenset[str]
    required_count: int


def _name(function: Function) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")


@functools.cache
def counterpart(function: Function) -> _Counterpart | None:
    name = _name(function)
    module = {"numpy": xp, "numpy.linalg": linalg, "numpy.fft": fft}.get(function.__module__)
    if name in ADAPTERS:
        ours = ADAPTERS[name]
    elif module is not None and function.__name__ in module.__all__ and name not in _INQUIRIES | _HOSTS_OWN:
        ours = getattr(module, function.__name__)
    else:
        return None
    accepted = frozenset(inspect.signature(ours).parameters)
    # Not every NumPy gives signatures for its C functions. Ours begin with the same parameters.
    parameters = inspect.signature(function if inspect.isfunction(inspect.unwrap(function)) else ours).parameters
    is_variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
    positional = tuple(each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    defaults = {
        each.name: each.default
        for each in parameters.values()
        if each.default is not each.empty and (each.kind != each.POSITIONAL_ONLY)
    }
    required_count = len(list(itertools.takewhile(lambda name: name not in defaults, positional)))
    return _Counterpart(
        ours, None if is_variadic else positional, defaults, accepted, _HINTS - accepted, required_count
    )


def _lacks_dtype(name: str, dtype: DTypeLike | None) -> bool:
    if dtype is None:
        return False
    if not dtypes.is_supported(wanted := dtypes.as_dtype(dtype)):
        return name != "empty_like" or wanted.names is None
    return name.endswith(("mean", "var", "std")) and dtypes.kind_of(wanted) not in "fc"


def _has_only_axes(ours: _Counterpart, kwargs: dict[str, Any]) -> bool:
    is_shared = "axis" in ours.accepted and "axis" in ours.defaults
    return is_shared and len(kwargs) == 1 and type(kwargs.get("axis")) in (int, tuple)


def _call(name: str, ours: _Counterpart, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raises NotImplementedError for arguments that our function lacks, or that are wrong: NumPy says so best."""
    if len(args) == ours.required_count and (not kwargs or _has_only_axes(ours, kwargs)):
        return raising_at_once(ours.function, *args, **kwargs)
    if ours.positional is None:
        operands, given = list(args), kwargs
    else:
        given = dict(zip(ours.positional, args, strict=False), **kwargs)
        if len(given) < len(args) + len(kwargs):
            raise NotImplementedError
        operands = [given.pop(each) for each in ours.positional if each in given and each not in ours.defaults]
    options = {}
    for key, value in given.items():
        default = ours.defaults.get(key, given)
        if not (value is default or (type(value) is str and value == default) or key in ours.ignored):
            options[key] = value
    out = options.pop("out", None)
    if out is not None and name in _ACCUMULATING and "dtype" not in options:
        options["dtype"] = accumulator(operands[0], out)
    if not ours.accepted.issuperset(options) or _lacks_dtype(name, options.get("dtype")):
        raise NotImplementedError
    result = raising_at_once(ours.function, *operands, **options)
    if out is None:
        return result
    if np.shape(out) != result.shape or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise NotImplementedError  # whether that is allowed differs from one function to the next
    return deliver(name, result, out, "same_kind")


def _without_values(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Array) else x


def call_function(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is np.may_share_memory and any(map(stands_for, args[:2], args[1::-1])):
        return True
    if (ours := counterpart(function)) is not None:
        try:
            return _call(function.__name__, ours, args, kwargs)
        except (NotImplementedError, NotNumbers):
            pass
    name = _name(function)
    if name in ("shape", "ndim", "size") and len(args) == 1 and not kwargs:  # under jit, these may be symbols
        return getattr(args[0], name)
    if name in _INQUIRIES:
        return function(*map(_without_values, args), **{key: _without_values(each) for key, each in kwargs.items()})
    lacking = f"numpy.{name}" if ours is None else f"numpy.{name} with these arguments"
    # Unwrapped, it does not come back here for arrays in containers that `through_host` does not open.
    result = through_host(inspect.unwrap(function), args, kwargs, lacking=None if name in _HOSTS_OWN else lacking)
    # `np.asarray(a, like=x)` hands back `a` itself, which `through_host` leaves as it is.
    is_unconverted = name in _HOSTS_OWN and type(result) is np.ndarray and dtypes.is_supported(result.dtype)
    return xp.asarray(result) if is_unconverted else result

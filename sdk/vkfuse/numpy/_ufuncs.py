"""Ufuncs that also take lists and NumPy's arrays to the daemon."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vkfuse._array import Array
from vkfuse._conversion import with_numpys_dtypes
from vkfuse._numpy.ufuncs import call_ufunc, counterpart
from vkfuse.numpy._calls import SCALARS, beside_foreign, is_for_numpy, marked, operands_of, uploaded

_PLAIN = SCALARS | {Array}
# For each method: how many inputs it has, and its other parameters that may be given by position.
_METHODS = {
    "reduce": (1, ("axis", "dtype", "out", "keepdims", "initial", "where")),
    "accumulate": (1, ("axis", "dtype", "out")),
    "reduceat": (2, ("axis", "dtype", "out")),
    "outer": (2, ()),
    "at": (3, ()),
}


class _AlsoNumPys(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return type(instance) in (cls, np.ufunc)


def _method(name: str) -> Callable[..., Any]:
    count, parameters = _METHODS[name]

    def method(self: "ufunc", *args: Any, **options: Any) -> Any:
        if not 0 < len(args) <= count + len(parameters) or options.keys() & parameters[: max(0, len(args) - count)]:
            return getattr(self.__wrapped__, name)(*args, **options)
        return _call(self.__wrapped__, name, args[:count], dict(zip(parameters, args[count:], strict=False), **options))

    method.__name__, method.__doc__ = name, getattr(np.ufunc, name).__doc__
    return method


def _call(original: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`options` are made what NumPy would hand to `__array_ufunc__`."""
    outputs = options.pop("out", None)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if any(each is not None and each is not ... for each in outputs):
        options["out"] = outputs
    given = *inputs, *outputs, *options.values()
    operands, function = operands_of(given), getattr(original, method)
    if operands == "foreign":
        return uploaded(beside_foreign(function, inputs, options), given)
    if operands != "ours":
        if is_for_numpy(sys._getframe(2)):
            return function(*inputs, **options)
        if operands == "python" or "out" in options or method == "at" or counterpart(original) is None:
            return uploaded(function(*inputs, **options), given)
    return marked(with_numpys_dtypes(call_ufunc, original, method, inputs, options), given)


class ufunc(metaclass=_AlsoNumPys):
    """One of NumPy's ufuncs, with its methods and attributes."""

    __module__ = "vkfuse.numpy"

    def __init__(self, original: np.ufunc) -> None:
        self.__wrapped__, self.__name__, self.__doc__ = original, original.__name__, original.__doc__
        self.nin = original.nin

    def __call__(self, *args: Any, **options: Any) -> Any:
        original, count = self.__wrapped__, self.nin
        if not options and len(args) == count:
            if SCALARS.issuperset(kinds := [*map(type, args)]):
                return original(*args)
            if _PLAIN.issuperset(kinds):
                return marked(with_numpys_dtypes(call_ufunc, original, "__call__", args, options), args)
        elif len(args) != count:
            if not count < len(args) <= original.nargs or "out" in options:
                return original(*args, **options)  # which raises
            options["out"] = (*args[count:], *[None] * (original.nargs - len(args)))
        return _call(original, "__call__", args[:count], options)

    reduce, accumulate, reduceat, outer, at = map(_method, _METHODS)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        """`__array_ufunc__` gets NumPy's own, and its author compares that with this one."""
        return self.__wrapped__ is getattr(other, "__wrapped__", other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return ufunc, (self.__wrapped__,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


twin = functools.cache(ufunc)

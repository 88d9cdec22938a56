"""`__array_ufunc__`. The methods here raise NotImplementedError for what they lack, and NumPy then does the work."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Casting, Like
from vkfuse._conversion import NotNumbers, as_array
from vkfuse._core.basic_indexing import Axis
from vkfuse._core.memory_order import is_fortran
from vkfuse._functions import namespace as xp
from vkfuse._functions import reductions, selection
from vkfuse._numpy.errors import raising_at_once
from vkfuse._numpy.host import through_host
from vkfuse._numpy.outputs import accumulator, deliver
from vkfuse_plan.dtypes import as_dtype, kind_of, stand_ins

_REDUCTIONS = {
    "add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max", "logical_and": "all", "logical_or": "any",
}  # fmt: skip


@functools.cache
def counterpart(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Our function of the same name, for NumPy's own ufuncs and SciPy's `erf`."""
    name = ufunc.__name__
    library = sys.modules.get("scipy.special") if name == "erf" else np
    return getattr(xp, name) if name in xp.__all__ and getattr(library, name, None) is ufunc else None


def _in_loop(ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: DTypeLike | None, casting: Casting) -> list[Array]:
    """The inputs in the dtypes that NumPy computes in, when the result's dtype or the casting rule is given."""
    operands = [each if type(each) in (int, float, complex) else xp.asarray(each) for each in inputs]
    types = [each.dtype if isinstance(each, Array) else type(each) for each in operands]
    given, stands_for = stand_ins(types if dtype is None else [*types, as_dtype(dtype)])
    signature: Any = (None,) * ufunc.nin + (None if dtype is None else given[-1],) * ufunc.nout
    loop = ufunc.resolve_dtypes((*given[: ufunc.nin], *[None] * ufunc.nout), signature=signature, casting=casting)
    return [xp.asarray(each, stands_for.get(wanted, wanted)) for each, wanted in zip(inputs, loop, strict=False)]


def _call(
    ufunc: np.ufunc, *inputs: Any, out: tuple[Any, ...] | None = None, where: Like = True,
    dtype: DTypeLike | None = None, casting: Casting = "same_kind", order: str = "K", subok: bool = True, **rest: Any,
) -> Any:  # fmt: skip
    function = counterpart(ufunc)
    if function is None or rest.keys() - ({"axis"} if ufunc is np.vecdot else set()):
        raise NotImplementedError
    if dtype is not None or casting in ("no", "equiv"):
        inputs = tuple(_in_loop(ufunc, inputs, dtype, casting))
    computed = function(*inputs, **rest)
    results = []
    for result, target in zip(computed if ufunc.nout > 1 else [computed], out or [None] * ufunc.nout, strict=True):
        result = result if dtype is None else result.astype(dtype, copy=False)
        if order != "K":
            placed = [each for each in inputs if isinstance(each, Array | np.ndarray)]
            result = result.copy("F" if order == "A" and all(map(is_fortran, placed)) else order.replace("A", "C"))
        if target is not None:
            result = deliver(ufunc.__name__, result, target, casting, where)
        elif where is not True:  # NumPy leaves the other elements undefined
            result = xp.where(where, result, result.dtype.type(0))
        results.append(result)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _outer(ufunc: np.ufunc, a: Like, b: Like, **options: Any) -> Any:
    a, b = as_array(a, b), as_array(b, a)
    return _call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


def _into(ufunc: np.ufunc, result: Array, out: tuple[Any] | None) -> Any:
    if out is not None and np.shape(out[0]) != result.shape:
        raise ValueError(f"{ufunc.__name__}: out of shape {np.shape(out[0])} must have shape {result.shape}")
    return result if out is None else deliver(ufunc.__name__, result, out[0], "unsafe")


def _reduction(ufunc: np.ufunc) -> str:
    if counterpart(ufunc) is None or ufunc.__name__ not in _REDUCTIONS:
        raise NotImplementedError
    return _REDUCTIONS[ufunc.__name__]


def _reduce(
    ufunc: np.ufunc, x: Like, axis: Axis = 0, dtype: DTypeLike | None = None, out: tuple[Any] | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    name = _reduction(ufunc)
    if name in ("all", "any") and ("initial" in options or dtype not in (None, bool)):
        raise NotImplementedError
    if name in ("sum", "prod"):
        options["dtype"] = accumulator(x, out[0]) if out and dtype is None else dtype
    return _into(ufunc, getattr(xp, name)(xp.asarray(x, dtype), axis, **options), out)


def _accumulate(
    ufunc: np.ufunc, x: Like, axis: int = 0, dtype: DTypeLike | None = None, out: tuple[Any] | None = None
) -> Any:
    name = _reduction(ufunc)
    if name in ("all", "any"):
        x, name = xp.asarray(x, bool), "min" if name == "all" else "max"
    return _into(ufunc, reductions.scan(name, x, axis, dtype), out)


def _at(ufunc: np.ufunc, x: Like, key: Any, values: Like = 0) -> None:
    if not isinstance(x, Array) or ufunc not in (np.add, np.subtract) or kind_of(x.dtype) == "b":
        raise NotImplementedError
    added = xp.asarray(values, x.dtype) if kind_of(x.dtype) in "fc" else xp.asarray(values)
    if kind_of(added.dtype) in "fc" and kind_of(x.dtype) in "iu":  # NumPy then truncates after each addition
        raise NotImplementedError
    added = added.astype(x.dtype, copy=False)
    selection.store(x, key if isinstance(key, tuple) else (key,), added if ufunc is np.add else -added, add=True)


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call, "outer": _outer, "reduce": _reduce, "accumulate": _accumulate, "at": _at,
}  # fmt: skip


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    try:
        if method == "__call__" and not options and (function := counterpart(ufunc)) is not None:
            return raising_at_once(function, *inputs)
        if method in _METHODS:
            return raising_at_once(_METHODS[method], ufunc, *inputs, **options)
    except (NotImplementedError, NotNumbers):
        pass
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    lacking = f"{name} with these arguments" if counterpart(ufunc) else name
    return through_host(getattr(ufunc, method), inputs, options, lacking=lacking)

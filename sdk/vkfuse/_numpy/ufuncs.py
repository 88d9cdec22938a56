"""`__array_ufunc__`. The methods here raise NotImplementedError for what they lack, and NumPy then does the work."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Casting, Like
from vkfuse._conversion import NotNumbers, as_array
from vkfuse._core.basic_indexing import Axis, as_axes, as_axis
from vkfuse._core.memory_order import is_fortran
from vkfuse._core.trees import mapped_in_sequences
from vkfuse._functions import namespace as xp
from vkfuse._functions import reductions, selection
from vkfuse._functions.sorting import gathered
from vkfuse._numpy.errors import raising_at_once
from vkfuse._numpy.folds import Fold
from vkfuse._numpy.formulas import FORMULAS
from vkfuse._numpy.host import through_host
from vkfuse._numpy.outputs import accumulator, deliver
from vkfuse_plan import layout
from vkfuse_plan.dtypes import DType, as_dtype, kind_of, stand_ins, supported, usual, working
from vkfuse_plan.expressions import indexed

_REDUCTIONS = {
    "add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max", "logical_and": "all", "logical_or": "any",
}  # fmt: skip
# They are associative and commutative, but for rounding.
_REGROUPING = frozenset({
    *_REDUCTIONS, "bitwise_and", "bitwise_or", "bitwise_xor", "logical_xor", "fmax", "fmin", "hypot", "logaddexp",
    "logaddexp2",
})  # fmt: skip
# `reduceat` pads its runs to one length if that gives at most this many times the terms.
_MAX_PADDING = 8


@functools.cache
def counterpart(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Our function of the same name, for NumPy's own ufuncs and SciPy's `erf`."""
    name = ufunc.__name__
    library = sys.modules.get("scipy.special") if name == "erf" else np
    if getattr(library, name, None) is not ufunc:
        return None
    if name in FORMULAS:
        return functools.partial(_by_formula, ufunc)
    return getattr(xp, name) if name in xp.__all__ else None


def _by_formula(ufunc: np.ufunc, *inputs: Any) -> Any:
    operands = _in_loop(ufunc, inputs, None, "same_kind")
    found = FORMULAS[ufunc.__name__](*(each.astype(working(each.dtype), copy=False) for each in operands))
    return mapped_in_sequences(lambda each: each.astype(operands[0].dtype, copy=False), found)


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


def _fold(ufunc: np.ufunc, dtype: DType) -> Fold:
    """Each step gives `dtype`, as each of NumPy's is stored in it."""
    if (function := counterpart(ufunc)) is None or ufunc.signature is not None or ufunc.nout != 1:
        raise NotImplementedError
    return Fold(lambda a, b: function(a, b).astype(dtype, copy=False), ufunc.__name__ in _REGROUPING)


def _terms(ufunc: np.ufunc, x: Like, dtype: DTypeLike | None, out: tuple[Any] | None) -> tuple[Array, Fold, DType]:
    """`x` in the dtype to work in, how to fold it, and the dtype of the result."""
    x = xp.asarray(x)
    _fold(ufunc, x.dtype)
    given = accumulator(x, out[0]) if out and dtype is None else dtype
    wanted = ufunc.reduce(np.ones(1, usual(x.dtype)), dtype=given).dtype
    wanted = x.dtype if given is None and wanted == usual(x.dtype) else supported(wanted)
    return x.astype(wanted, copy=False).astype(working(wanted), copy=False), _fold(ufunc, working(wanted)), wanted


def _as_sum(ufunc: np.ufunc, x: Array, fold: Fold) -> tuple[Array, Fold]:
    """A difference of any length is the sum of its first term and the negatives of the others."""
    return (xp.concat([x[:1], -x[1:]]), _fold(np.add, x.dtype)) if ufunc is np.subtract else (x, fold)


def _reduce(
    ufunc: np.ufunc, x: Like, axis: Axis = 0, dtype: DTypeLike | None = None, out: tuple[Any] | None = None,
    **options: Any,
) -> Any:  # fmt: skip
    name = _REDUCTIONS.get(ufunc.__name__) if counterpart(ufunc) else None
    if name is None or (name in ("all", "any") and ("initial" in options or dtype not in (None, bool))):
        return _into(ufunc, _folded(ufunc, *_terms(ufunc, x, dtype, out), axis, **options), out)
    if name in ("sum", "prod"):
        options["dtype"] = accumulator(x, out[0]) if out and dtype is None else dtype
    return _into(ufunc, getattr(xp, name)(xp.asarray(x, dtype), axis, **options), out)


def _folded(
    ufunc: np.ufunc, x: Array, fold: Fold, dtype: DType, axis: Axis, keepdims: bool = False, **options: Any
) -> Array:
    initial = options.pop("initial", ufunc.identity)
    if not x.ndim or not x.size or options:
        raise NotImplementedError
    axes = as_axes(ufunc.__name__, axis, x.ndim)
    if len(axes) > 1 and not fold.may_regroup:
        raise NotImplementedError
    shape = layout.kept(x.shape, tuple(axes), keepdims=keepdims)
    rows = xp.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[each] for each in axes), *shape)
    if initial is not None:
        rows = xp.concat([xp.broadcast_to(xp.asarray(initial).astype(x.dtype), (1, *shape)), rows])
    rows, fold = _as_sum(ufunc, rows, fold)
    return fold.total(rows).astype(dtype, copy=False)


def _accumulate(
    ufunc: np.ufunc, x: Like, axis: int = 0, dtype: DTypeLike | None = None, out: tuple[Any] | None = None
) -> Any:
    if not isinstance(axis, int | np.integer) or not np.ndim(x):
        raise NotImplementedError
    if (name := _REDUCTIONS.get(ufunc.__name__) if counterpart(ufunc) else None) is None:
        x, fold, wanted = _terms(ufunc, x, dtype, out)
        rows, fold = _as_sum(ufunc, xp.moveaxis(x, axis, 0), fold)
        return _into(ufunc, xp.moveaxis(fold.running(rows), 0, axis).astype(wanted, "C"), out)
    if name in ("all", "any"):
        x, name = xp.asarray(x, bool), "min" if name == "all" else "max"
    return _into(ufunc, reductions.scan(name, x, axis, dtype), out)


def _padded_runs(ufunc: np.ufunc, rows: Array, starts: Array, lasts: Array, longest: int) -> Array:
    """Runs of like lengths are the rows of one reduction. A short one repeats its last term, or adds the identity."""
    steps, spans = xp.arange(longest, dtype=starts.dtype), (lasts - starts)[:, None]
    terms = gathered(rows, starts[:, None] + xp.minimum(steps, spans))
    if ufunc in (np.add, np.multiply):
        is_term = (steps <= spans)[(..., *[None] * (rows.ndim - 1))]
        terms = xp.where(is_term, terms, rows.dtype.type(ufunc.identity))
    return cast(Array, _reduce(ufunc, terms, 1, rows.dtype))


def _reduceat(
    ufunc: np.ufunc,
    x: Like,
    indices: Like,
    axis: int = 0,
    dtype: DTypeLike | None = None,
    out: tuple[Any] | None = None,
) -> Any:
    """With the indices in the daemon, it waits for their extremes and the longest run."""
    x, fold, wanted = _terms(ufunc, x, dtype, out)
    starts: Any = indices if isinstance(indices, Array) else np.asarray(indices)
    if starts.ndim != 1 or not starts.size or kind_of(starts.dtype) not in "iu" or not x.ndim or not x.size:
        raise NotImplementedError
    rows = xp.moveaxis(x, axis := as_axis("reduceat", axis, x.ndim), 0)
    stops: Any = np.append((starts := starts.astype(np.int64))[1:], len(rows))
    least, most, longest = np.stack([starts.min(), starts.max(), (stops - starts).max()]).tolist()
    if least < 0 or most >= len(rows):
        raise IndexError(f"reduceat: index {least if least < 0 else most} is out of bounds for length {len(rows)}")
    starts, stops = (xp.asarray(each, indexed.address_dtype(len(rows) + 1)) for each in (starts, stops))
    is_complex_product = ufunc is np.multiply and kind_of(rows.dtype) == "c"  # a factor of 1 turns infinity into NaN
    are_alike = 0 < longest * len(starts) <= _MAX_PADDING * len(rows)
    if are_alike and ufunc.__name__ in _REDUCTIONS and not is_complex_product:
        totals = _padded_runs(ufunc, rows, starts, xp.maximum(stops - 1, starts), longest)
    else:
        totals = fold.segments(gathered(rows, starts), rows, starts + 1, stops, longest - 1)
    return _into(ufunc, xp.moveaxis(totals, 0, axis).astype(wanted, "C"), out)


def _at(ufunc: np.ufunc, x: Like, key: Any, *values: Like) -> None:
    if not isinstance(x, Array) or len(values) != ufunc.nin - 1 or not x.size:
        raise NotImplementedError
    key = key if isinstance(key, tuple) else (key,)
    terms = xp.asarray(values[0]) if values else xp.zeros((), x.dtype)
    is_closed = kind_of(x.dtype) == "c" or kind_of(terms.dtype) in ("biuf" if kind_of(x.dtype) == "f" else "biu")
    if ufunc in (np.add, np.subtract) and kind_of(x.dtype) != "b" and is_closed:
        added = xp.asarray(values[0], x.dtype) if kind_of(x.dtype) in "fc" else terms.astype(x.dtype, copy=False)
        return selection.store(x, key, added if ufunc is np.add else -added, add=True)
    fold = _fold(ufunc, x.dtype)
    if not values:
        unary: Any = counterpart(ufunc)
        fold = Fold(lambda a, _: unary(a).astype(x.dtype, copy=False), False)
    elif np.can_cast(terms.dtype, x.dtype) and ufunc.resolve_dtypes((x.dtype, x.dtype, None))[-1] == x.dtype:
        terms = terms.astype(x.dtype, copy=False)
    elif ufunc in (np.maximum, np.minimum, np.fmax, np.fmin):  # the terms may meet in their own dtype, and round once
        fold = _fold(ufunc, xp.result_type(x, terms))
    else:
        fold = fold._replace(may_regroup=False)
    _fold_at(fold, x, xp.arange(x.size).reshape(x.shape)[key], terms)


def _fold_at(fold: Fold, x: Array, addresses: Array, terms: Array) -> None:
    """Sorts the terms by their address, and waits for the number of addresses and the most terms that one has."""
    terms = xp.broadcast_to(terms, addresses.shape).ravel()
    if terms.size:
        order = xp.argsort(addresses := addresses.ravel())
        ordered = gathered(addresses, order)
        starts = xp.flatnonzero(xp.diff(ordered, prepend=-1))
        hit, stops, flat = gathered(ordered, starts), xp.append(starts[1:], terms.size), x.flatten()
        flat[hit] = fold.segments(
            gathered(flat, hit), gathered(terms, order), starts, stops, int((stops - starts).max())
        )
        x[...] = flat.reshape(x.shape)


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call, "outer": _outer, "reduce": _reduce, "accumulate": _accumulate, "reduceat": _reduceat, "at": _at,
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

"""NumPy's functions that mean something else than ours of the same name, or that only NumPy names.

Each has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from vkfuse import linalg
from vkfuse._array import Array, Casting, Like, view_of, wrap
from vkfuse._conversion import as_array, as_operand, asarray, promoted
from vkfuse._core import views
from vkfuse._core.basic_indexing import Axis, ShapeLike
from vkfuse._functions import namespace as xp
from vkfuse._functions import selection
from vkfuse._functions.covariance import covariance, not_negative, row_weights
from vkfuse._functions.faults import unless
from vkfuse._functions.scaling import unit_scale
from vkfuse._numpy.assembling import ASSEMBLING
from vkfuse._numpy.choosing import CHOOSING
from vkfuse._numpy.creation import CREATION
from vkfuse._numpy.curves import CURVES
from vkfuse._numpy.histograms import HISTOGRAMS
from vkfuse._numpy.outputs import deliver
from vkfuse._numpy.skipping_nan import SKIPPING_NAN
from vkfuse._numpy.windows import WINDOWS
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node


def _variables(m: Like, y: "Like | None", rowvar: bool, dtype: DTypeLike | None) -> tuple[Array, DType]:
    """A column for each variable, and the dtype of their covariance.

    Unless another is asked for, that is float64 and is computed in it, as NumPy's is. A float32 result that was merely
    cast would pass for exact: `matrix_rank` and `pinv` would take its rounding for variance.
    """
    given = [as_array(each, np.float64()) for each in ((m,) if y is None else (m, y))]
    wanted = np.dtype(dtypes.FLOAT64 if dtype is None else dtype)
    are_usual = all(dtypes.kind_of(each.dtype) != "c" and each.ndim <= 2 and each.size for each in given)
    if dtypes.kind_of(wanted) != "f" or not are_usual:
        raise NotImplementedError
    columns = [xp.atleast_2d(each).T if rowvar or each.ndim < 2 else each for each in given]
    if y is not None and len(columns[0]) != len(columns[1]):
        raise NotImplementedError
    return columns[0] if y is None else xp.concat([each.astype(dtypes.working(wanted)) for each in columns], 1), wanted


def _cov(
    m: Like, y: "Like | None" = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None,
    fweights: "Like | None" = None, dtype: DTypeLike | None = None,
) -> Array:  # fmt: skip
    x, wanted = _variables(m, y, rowvar, dtype)
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be an integer, not {ddof}")
    counts = None
    if fweights is not None:
        if np.shape(fweights) != (len(x),):
            raise NotImplementedError
        given = row_weights(fweights, len(x))
        is_fractional = dtypes.kind_of(given.dtype) == "f" and given != given.round()
        counts = not_negative(given, dtypes.working(wanted))
        checked = unless(is_fractional, "fractional_frequencies", counts.node)
        counts = wrap(unless(~given.any(), "zero_weights", checked), counts)
    result = covariance(x, counts, wanted, float(not bias if ddof is None else ddof), "propagate")
    return result.squeeze() if result.size == 1 else result


def _corrcoef(x: Like, y: "Like | None" = None, rowvar: bool = True, dtype: DTypeLike | None = None) -> Array:
    columns, wanted = _variables(x, y, rowvar, dtype)
    working = dtypes.working(wanted)
    if dtypes.kind_of(columns.dtype) == "f" and dtypes.squares_may_leave(columns.dtype, working):
        columns = columns * unit_scale(columns, 0)
    covariances = covariance(columns, None, working, 1.0, "propagate")
    if covariances.size == 1:
        return (covariances[0, 0] / covariances[0, 0]).astype(wanted)
    deviations = xp.sqrt(xp.diag(covariances))
    return xp.clip(covariances / deviations[:, None] / deviations, -1, 1).astype(wanted, copy=False)


def _cross(a: Like, b: Like, axis: int = -1) -> Array:
    a, b = promoted(a, b)
    if any(each.shape[axis:][:1] != (3,) for each in (a, b)):
        raise NotImplementedError
    return xp.cross(a, b, axis=axis)


def _truncated(count: Any) -> Any:
    """NumPy's `roll` and `repeat` take a float for a count, such as `n / 2`."""
    is_float = isinstance(count, Array) and not count.shape and dtypes.kind_of(count.dtype) == "f"
    return int(count) if is_float or isinstance(count, float) else count


def _roll(a: Like, shift: Any, axis: Axis = None) -> Array:
    return xp.roll(a, _truncated(shift), axis)


def _repeat(a: Like, repeats: Like, axis: int | None = None) -> Array:
    return xp.repeat(a, _truncated(repeats), axis)


def _multi_dot(arrays: Sequence[Like]) -> Array:
    """In the order that costs least, which `einsum` finds."""
    factors = list(map(asarray, arrays))
    if len(factors) == 2:
        return xp.dot(*factors)
    ends, count = factors[:1] + factors[-1:], len(factors)
    if not 2 < count < 52 or any(each.ndim != 2 for each in factors[1:-1]) or any(x.ndim not in (1, 2) for x in ends):
        raise NotImplementedError
    if any(a.shape[-1] != b.shape[0] for a, b in itertools.pairwise(factors)):
        raise NotImplementedError
    labels = [[n, n + 1] for n in range(count)]
    labels[0], labels[-1] = labels[0][-ends[0].ndim :], labels[-1][: ends[1].ndim]
    return xp.einsum(*itertools.chain(*zip(factors, labels, strict=True)), optimize=True)


def _iscomplex(x: Like) -> Array:
    return xp.imag(x) != 0


def _isreal(x: Like) -> Array:
    return xp.imag(x) == 0


def _fix(x: Like) -> Array:
    return xp.trunc(x)


def _pinv(a: Like, rcond: "Like | None" = None, rtol: "Like | None" = 1e-15) -> Array:
    return linalg.pinv(a, rtol=rtol if rcond is None else rcond)


def _is_real(matrix: Array, eigenvalues: Array) -> bool:
    """Whether this NumPy would give real results. Some do when all eigenvalues are real, and that takes a wait."""
    if dtypes.kind_of(matrix.dtype) == "c" or dtypes.kind_of(np.linalg.eigvals(np.eye(1)).dtype) == "c":
        return False
    return not xp.any(eigenvalues.imag)


def _eig(a: Array) -> linalg.EigResult:
    values, vectors = linalg.eig(a)
    return linalg.EigResult(values.real, vectors.real) if _is_real(a, values) else linalg.EigResult(values, vectors)


def _eigvals(a: Array) -> Array:
    values = linalg.eigvals(a)
    return values.real if _is_real(a, values) else values


def _unique(
    ar: Like, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False,
    axis: int | None = None, equal_nan: bool = True, sorted: bool = True,
) -> Any:  # fmt: skip
    if axis is not None and (np.ndim(ar) != 1 or axis not in (0, -1)):
        raise NotImplementedError
    return xp.unique(ar, return_index, return_inverse, return_counts, equal_nan=equal_nan)


def _copyto(dst: Like, src: Like, casting: Casting = "same_kind", where: Like = True) -> None:
    if not isinstance(dst, Array | np.ndarray):
        raise NotImplementedError
    operand = as_operand(src, dst)
    if not isinstance(operand, Node):  # a Python number is weak
        operand = graph.cast(operand, dtypes.result_type(dst.dtype, graph.type_of(operand)))
    source = wrap(operand, src)
    while source.ndim > dst.ndim and source.shape[0] == 1:
        source = source[0, ...]
    deliver("copyto", source, dst, casting, where)


def _fill_diagonal(a: Array, val: Like) -> None:
    if a.ndim != 2:
        raise NotImplementedError
    n = min(a.shape)
    xp.einsum("ii->i", a[:n, :n]).flat = val


def _empty_like(
    prototype: Like, dtype: DTypeLike | None = None, order: str = "K", *, shape: ShapeLike | None = None
) -> Array:
    """Dask learns from this TypeError that an array library has no structured arrays."""
    if dtype is not None and np.dtype(dtype).names is not None:
        if getattr(prototype, "follows_numpy", True):
            raise NotImplementedError
        raise TypeError(f"empty_like: a vkfuse array holds only numbers, not {np.dtype(dtype)}: use np.empty")
    return xp.empty_like(prototype, dtype, order, shape=shape)


def _written(x: Like) -> Array:
    if not isinstance(x, Array):
        raise NotImplementedError
    return x


def _put(a: Like, ind: Like, v: Like, mode: selection.Mode = "raise") -> None:
    xp.put(_written(a), ind, v, mode)


def _put_along_axis(arr: Like, indices: Like, values: Like, axis: int | None) -> None:
    xp.put_along_axis(_written(arr), indices, values, axis)


def _located(x: Array) -> Array:
    """The same view, by integers that are read from the daemon if that is where they are."""
    if x.alias is None or (source := x.alias.family.source) is None:
        return x
    if not source.key:  # its bytes are those of its parent, in another dtype
        return _located(cast(Array, source.parent))
    key = tuple(int(each) if isinstance(each, Array) else each for each in source.key)
    order = x.alias.family.order or range(len(x.alias.family.shape))
    return view_of(_located(cast(Array, source.parent))[key].transpose(order), x.alias.layout)


def _shares(test: Callable[..., bool], a: Like, b: Like, /, max_work: Any = None) -> bool:
    """NumPy's own test, on arrays with the same strides in memory that is never touched."""
    if not isinstance(a, Array) or not isinstance(b, Array) or 0 in (a.size, b.size):
        return False
    if views.memory_of(a) is not views.memory_of(b):
        return False
    a, b = _located(a), _located(b)
    if a.alias is None or b.alias is None:
        return a is b
    if {a.alias.part, b.alias.part} == {"real", "imag"}:
        return False
    places = a.alias.layout, b.alias.layout
    memory = np.empty(max(layout.extent(each)[1] for each in places) + 1, np.uint8)
    return test(*(np.ndarray(each.shape, np.uint8, memory, each.offset, each.strides) for each in places))


ADAPTERS: dict[str, Callable[..., Any]] = {
    **ASSEMBLING,
    **CHOOSING,
    **CREATION,
    **CURVES,
    **HISTOGRAMS,
    **SKIPPING_NAN,
    **WINDOWS,
    "cov": _cov,
    "corrcoef": _corrcoef,
    "cross": _cross,
    "roll": _roll,
    "repeat": _repeat,
    "unique": _unique,
    "empty_like": _empty_like,
    "copyto": _copyto,
    "fill_diagonal": _fill_diagonal,
    "put": _put,
    "put_along_axis": _put_along_axis,
    "shares_memory": functools.partial(_shares, np.shares_memory),
    "may_share_memory": functools.partial(_shares, np.may_share_memory),
    "iscomplex": _iscomplex,
    "isreal": _isreal,
    "fix": _fix,
    "linalg.multi_dot": _multi_dot,
    "linalg.pinv": _pinv,
    "linalg.eig": _eig,
    "linalg.eigvals": _eigvals,
}

"""The array API standard's `linalg`, with NumPy's further arguments and SciPy's functions for triangular factors.

Decompositions are lazy like all else, so the `LinAlgError` of a singular or indefinite matrix comes with the first read
of a result. SciPy's `check_finite` and `overwrite_*` are taken and have no effect.
"""

import math
import operator
from typing import Any, Literal, NamedTuple, SupportsIndex

from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, wrap
from vkfuse._autodiff.rules import kinks, routines
from vkfuse._conversion import asarray, promoted
from vkfuse._core.basic_indexing import Axis, as_axes
from vkfuse._core.small_results import summary
from vkfuse._core.tape import with_gradient
from vkfuse._functions import namespace as xp
from vkfuse._functions.contractions import cross, tensordot, vecdot
from vkfuse._functions.products import matmul
from vkfuse._functions.reductions import reduced_axes
from vkfuse._functions.shapes import matrix_transpose
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.expressions.lengths import euclidean_length
from vkfuse_plan.graph import Node, apply

__all__ = [
    "LinAlgError", "cho_factor", "cho_solve", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "inv", "lu", "lu_factor", "lu_solve", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

# Pivots travel as floats, and float32 counts no further than this.
_MAX_FLOAT32_ROWS = 1 << 24
_TRANSPOSES: dict[int | str, int] = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _matrices(name: str, x: Like) -> Array:
    x = asarray(x)
    if x.ndim < 2:
        raise LinAlgError(f"{name}: shape {x.shape} must have at least two dimensions")
    return x


def _check_wide(name: str, x: Array) -> None:
    if dtypes.is_narrow(x.dtype):
        raise TypeError(f"{name}: {x.dtype} is not supported: cast to float32")


def _run(name: str, *matrices: Like) -> list[Array]:
    arrays = promoted(*matrices, at_least=float)
    _check_wide(name, arrays[0])
    return [wrap(node, *arrays) for node in routines.linalg(name, *(each.node for each in arrays))]


def _adjoint(x: Array) -> Array:
    return x.conj().mT


def _lower(name: str, x: Like, triangle: str) -> Array:
    """A matrix whose lower triangle says what the chosen triangle of a Hermitian `x` says."""
    if triangle.upper() not in ("L", "U"):
        raise ValueError(f"{name}: UPLO must be 'L' or 'U', not {triangle!r}")
    x = _matrices(name, x)
    return x if triangle.upper() == "L" else _adjoint(x)


def cholesky(x: Like, /, *, upper: bool = False) -> Array:
    (lower,) = _run("cholesky", _lower("cholesky", x, "U" if upper else "L"))
    return _adjoint(lower) if upper else lower


def det(x: Like, /) -> Array:
    """float64 for all integers: that of a modest matrix of bytes overflows float32."""
    x = asarray(x)
    return _run("det", x if dtypes.kind_of(x.dtype) in "fc" else x.astype(dtypes.FLOAT64))[0]


def slogdet(x: Like, /) -> SlogdetResult:
    return SlogdetResult(*_run("slogdet", x))


def inv(x: Like, /) -> Array:
    return _run("inv", x)[0]


def solve(x1: Like, x2: Like, /) -> Array:
    a, b = promoted(x1, x2)
    return _run("solve", a, b[:, None])[0][..., 0] if b.ndim == 1 else _run("solve", a, b)[0]


def _transposed(name: str, a: Array, trans: int | str) -> tuple[Array, bool]:
    """The matrix of the system, and whether it is turned."""
    if trans not in _TRANSPOSES:
        raise ValueError(f"{name}: trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    how = _TRANSPOSES[trans]
    return (a, False) if how == 0 else (a.mT if how == 1 else _adjoint(a), True)


def solve_triangular(
    a: Like,
    b: Like,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Reads only one triangle of `a`."""
    matrix, right = promoted(_matrices("solve_triangular", a), b, at_least=float)
    if matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"solve_triangular: the matrices of shape {matrix.shape} must be square")
    if right.ndim == 0 or right.shape[-min(right.ndim, 2)] != matrix.shape[-1]:
        raise ValueError(f"solve_triangular: shapes {matrix.shape} and {right.shape} do not fit each other")
    _check_wide("solve_triangular", matrix)
    matrix, is_turned = _transposed("solve_triangular", matrix, trans)
    if unit_diagonal:
        matrix = xp.where(xp.eye(matrix.shape[-1], dtype=bool), 1, matrix)
    columns = right[:, None] if right.ndim == 1 else right
    x = wrap(routines.solved_triangular(matrix.node, columns.node, is_lower=bool(lower) != is_turned), matrix, right)
    return x[..., 0] if right.ndim == 1 else x


def cho_factor(
    a: Like, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """For `cho_solve`. The other triangle is zero."""
    return cholesky(a, upper=not lower), lower


def cho_solve(c_and_lower: tuple[Like, bool], b: Like, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    """Solves with the matrix whose Cholesky factor is in the lower or the upper triangle of `c`."""
    (c, lower), right = c_and_lower, asarray(b)
    x = right[:, None] if right.ndim == 1 else right
    for trans in "NC" if lower else "CN":
        x = solve_triangular(c, x, trans, lower)
    return x[..., 0] if right.ndim == 1 else x


def lu_factor(a: Like, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """L and U in one matrix, and for each step the row that it swapped with its own. A singular matrix has them too."""
    (x,) = promoted(_matrices("lu_factor", a), at_least=float)
    is_long = x.shape[-2] > _MAX_FLOAT32_ROWS and not dtypes.is_narrow(x.dtype)
    factors, pivots = _run("lu_factor", x.astype(dtypes.result_type(x.dtype, dtypes.FLOAT64)) if is_long else x)
    return factors.astype(x.dtype, copy=False), pivots.real.astype(dtypes.INT32)


def _row_order(pivots: Array, count: int) -> Array:
    """Which of `count` rows stands at each place after the swaps."""
    rows = xp.arange(count, dtype=dtypes.FLOAT64 if count > _MAX_FLOAT32_ROWS else dtypes.FLOAT32)
    if pivots.size == 0:
        return xp.broadcast_to(rows, (*pivots.shape[:-1], count)).astype(dtypes.INT32)
    return _run("swap_elements", pivots.astype(rows.dtype), rows)[0].astype(dtypes.INT32)


def _rows_in_order(x: Array, order: Array) -> Array:
    stack = xp.broadcast_shapes(x.shape[:-2], order.shape[:-1])
    x, order = xp.broadcast_to(x, (*stack, *x.shape[-2:])), xp.broadcast_to(order, (*stack, order.shape[-1]))
    return xp.take_along_axis(x, order[..., None], axis=-2)


def lu(
    a: Like, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Array, ...]:
    """P, L and U with `a = P @ L @ U`. With `p_indices`, `a = L[P] @ U`. With `permute_l`, only `P @ L` and U."""
    factors, pivots = lu_factor(a)
    m, k = factors.shape[-2], pivots.shape[-1]
    lower = xp.where(xp.eye(m, k, dtype=bool), 1, xp.tril(factors[..., :k]))
    upper, order = xp.triu(factors[..., :k, :]), _row_order(pivots, m)
    if permute_l:
        return _rows_in_order(lower, xp.argsort(order)), upper
    if p_indices:
        return xp.argsort(order).astype(dtypes.INT32), lower, upper
    is_one = xp.arange(m, dtype=dtypes.INT32)[:, None] == order[..., None, :]
    return is_one.astype(dtypes.finfo_of(factors.dtype).dtype), lower, upper


def lu_solve(
    lu_and_piv: tuple[Like, Like], b: Like, trans: int | str = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """Solves with the matrix that `lu_factor` was given, its transpose or its adjoint."""
    factors, pivots, right = _matrices("lu_solve", lu_and_piv[0]), asarray(lu_and_piv[1]), asarray(b)
    n, x = factors.shape[-1], right[:, None] if right.ndim == 1 else right
    if pivots.shape[-1:] != (n,) or x.shape[-2:-1] != (n,):
        raise ValueError(f"lu_solve: shapes {factors.shape}, {pivots.shape} and {right.shape} do not fit each other")
    order = _row_order(xp.take(xp.arange(n, dtype=dtypes.INT32), pivots), n)  # `take` raises for a stray pivot
    factors, is_turned = _transposed("lu_solve", factors, trans)
    x = solve_triangular(factors, x if is_turned else _rows_in_order(x, order), lower=True, unit_diagonal=not is_turned)
    x = solve_triangular(factors, x, unit_diagonal=is_turned)
    x = _rows_in_order(x, xp.argsort(order)) if is_turned else x
    return x[..., 0] if right.ndim == 1 else x


def eigh(x: Like, /, UPLO: str = "L") -> EigResult:
    return EigResult(*_run("eigh", _lower("eigh", x, UPLO)))


def eigvalsh(x: Like, /, UPLO: str = "L") -> Array:
    return _run("eigvalsh", _lower("eigvalsh", x, UPLO))[0]


def eig(x: Like, /) -> EigResult:
    """Complex, even where all eigenvalues are real."""
    return EigResult(*_run("eig", x))


def eigvals(x: Like, /) -> Array:
    return _run("eigvals", x)[0]


def qr(x: Like, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise NotImplementedError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    factors = QRResult(*_run("qr_complete" if mode == "complete" else "qr", x))
    return factors.R if mode == "r" else factors


def svd(x: Like, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return SVDResult(*_run("svd_full" if full_matrices else "svd", x)) if compute_uv else svdvals(x)


def svdvals(x: Like, /) -> Array:
    return _run("svdvals", x)[0]


def _cutoff(x: Array, singular_values: Array, rtol: "Like | None") -> Array:
    """For each matrix, the singular value up to which they count as zero."""
    dtype = singular_values.dtype
    share = asarray(max(x.shape[-2:]) * dtypes.finfo_of(dtype).eps if rtol is None else rtol, dtype)
    return share[..., None] * singular_values[..., :1]


def _decomposed(name: str, x: Array, *, in_double: bool) -> list[Array]:
    """A GPU may take a stack in single precision. What should be zero is then too large for a cutoff such as 1e-15."""
    (x,) = promoted(x, at_least=float)
    if not in_double or x.ndim == 2 or dtypes.is_narrow(x.dtype):
        return _run(name, x)
    real, found = dtypes.finfo_of(x.dtype).dtype, _run(name, x.astype(dtypes.result_type(x.dtype, dtypes.FLOAT64)))
    return [each.astype(x.dtype if dtypes.kind_of(each.dtype) == "c" else real, copy=False) for each in found]


def pinv(x: Like, /, *, rtol: "Like | None" = None) -> Array:
    x = _matrices("pinv", x)
    u, s, vh = _decomposed("svd", x, in_double=rtol is not None)
    inverted = xp.where(s > _cutoff(x, s, rtol), 1 / s, 0)
    result = _adjoint(vh) @ (inverted[..., None] * _adjoint(u))
    return wrap(routines.pseudoinverse(result.node, graph.cast(x.node, result.dtype)), result)


def matrix_rank(x: Like, /, tol: "Like | None" = None, *, rtol: "Like | None" = None) -> Array:
    x = asarray(x)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: give tol or rtol, not both")
    if x.ndim < 2:
        return xp.any(x).astype(dtypes.INT64)
    (s,) = _decomposed("svdvals", x, in_double=tol is not None or rtol is not None)
    return xp.count_nonzero(s > (_cutoff(x, s, rtol) if tol is None else asarray(tol, s.dtype)[..., None]), -1)


def matrix_power(x: Like, n: int, /) -> Array:
    x, n = _matrices("matrix_power", x), operator.index(n)
    if x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"matrix_power: the matrices of shape {x.shape} must be square")
    if n == 0:
        return xp.full(x.shape, xp.eye(x.shape[-1], dtype=x.dtype))
    power = base = x.copy() if n > 0 else inv(x)
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return power


def diagonal(x: Like, /, *, offset: int = 0) -> Array:
    return xp.diagonal(x, offset, -2, -1)


def trace(x: Like, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    return xp.trace(x, offset, -2, -1, dtype)


def outer(x1: Like, x2: Like, /) -> Array:
    a, b = promoted(x1, x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError(f"outer: takes two vectors, not shapes {a.shape} and {b.shape}")
    return xp.outer(a, b)


def _length(x: Array, axes: tuple[int, ...]) -> Array:
    """The Euclidean norm, with the axes kept. At zero it is least, so its gradient is zero."""

    def gradient(g: Node, out: Node, x: Node) -> list[Node]:
        is_zero = apply("equal", out, 0)
        return [apply("multiply", graph.where(is_zero, 0, g), apply("divide", x, graph.where(is_zero, 1, out)))]

    length = summary(euclidean_length(x.node, axes))
    return wrap(with_gradient(length, [graph.cast(x.node, length.dtype)], gradient), x)


def _power_norm(sizes: Array, axes: tuple[int, ...], order: float) -> Array:
    """With the axes kept. The sizes are taken as shares of the one that counts most, so that no power overflows."""
    extreme, initial = (xp.max, 0) if order > 0 else (xp.min, math.inf)
    most = extreme(sizes, axes, keepdims=True, initial=initial)
    unit = xp.where((most > 0) & (most < math.inf), most, 1)
    total = xp.sum((sizes / unit) ** order, axes, keepdims=True) ** (1 / order) * unit
    return wrap(kinks.power_norm(total.node, sizes.node, total.shape, order), total)


def vector_norm(x: Like, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Array:
    (x,) = promoted(x, at_least=float)
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: {ord!r} is an order for matrices, not vectors")
    rounded, order, axes = dtypes.finfo_of(x.dtype).dtype, float(ord), reduced_axes("vector_norm", axis, x)
    x = x if order == 2 else x.astype(dtypes.working(x.dtype), copy=False)
    if order == 2:
        total = _length(abs(x) if dtypes.kind_of(x.dtype) == "c" else x, axes)
    elif order == math.inf:
        total = xp.max(abs(x), axes, initial=0)
    elif order == -math.inf:
        total = xp.min(abs(x), axes)
    elif order in (0, 1):
        total = xp.sum(abs(x) if order else x != 0, axes)
    else:
        total = _power_norm(abs(x), axes, order)
    return wrap(graph.reshape(graph.cast(total.node, rounded), layout.kept(x.shape, axes, keepdims=keepdims)), total)


def matrix_norm(x: Like, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Array:
    x = _matrices("matrix_norm", x)
    if ord in ("fro", "f"):
        total = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        total = xp.sum(svdvals(x), -1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
        total = xp.max(sizes, -1, initial=0) if ord > 0 else xp.min(sizes, -1)
    else:
        raise ValueError(f"matrix_norm: ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    return total[..., None, None] if keepdims else total


def norm(x: Like, /, ord: Any = None, axis: Axis | SupportsIndex = None, keepdims: bool = False) -> Array:
    """NumPy's `norm`: of vectors along one axis, of matrices along two."""
    x = asarray(x)
    axes = as_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm: takes one axis or two, not {len(axes)}")
    total = matrix_norm(xp.moveaxis(x, axes, (-2, -1)), ord="fro" if ord is None else ord)
    return total.reshape(layout.kept(x.shape, axes, keepdims=keepdims))

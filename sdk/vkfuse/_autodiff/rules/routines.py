"""Rules of the decompositions: `(grad, results, *operands)`, one for each result.

Each result has its own, so that one that is not used adds nothing: eigenvalues have a gradient where their vectors
have none. A routine that reads one triangle of a symmetric matrix gives a symmetric gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from vkfuse._autodiff.rules.reductions import product_of_others
from vkfuse._core.tape import tapes, with_gradient
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites import routines
from vkfuse_plan.expressions.terms import Term, call, summed_to, where
from vkfuse_plan.graph import Node

Formula: TypeAlias = Callable[..., Term | tuple[Term, Term] | None]
Results: TypeAlias = Sequence[Term]


def _run(name: str, *operands: Term) -> list[Term]:
    return list(map(Term, linalg(name, *(each.node for each in operands))))


def _inverse(x: Term) -> Term:
    return _run("inv", x)[0]


def _solved(a: Term, b: Term) -> Term:
    return _run("solve", a, b)[0]


def _solved_upper(a: Term, b: Term) -> Term:
    """With its rows and columns in reverse, an upper triangle is a lower one."""
    return _run("solve_lower", a.flipped(-2).flipped(-1), b.flipped(-2))[0].flipped(-2)


def solved_triangular(a: Node, b: Node, *, is_lower: bool) -> Node:
    return linalg("solve_lower", a, b)[0] if is_lower or 0 in (a.size, b.size) else _solved_upper(Term(a), Term(b)).node


def _row(vectors: Term) -> Term:
    return vectors.reshape(*vectors.shape[:-1], 1, vectors.shape[-1])


def _each_matrix(numbers: Term) -> Term:
    return numbers.reshape(*numbers.shape, 1, 1)


def _below(x: Term) -> Term:
    """How far each element of a square matrix lies below its diagonal."""
    index = Term(graph.positions(x.shape[-1], dtypes.INT32))
    return index.reshape(x.shape[-1], 1) - index


def _mirrored_lower(x: Term) -> Term:
    return where(_below(x) >= 0, x, x.mT)


def _over(top: Term, bottom: Term) -> Term:
    """Zero over zero is zero: equal eigenvalues do no harm while nothing depends on their vectors."""
    return top / where(top.equals(0) & bottom.equals(0), 1, bottom)


def _over_gaps(top: Term, values: Term) -> Term:
    """`top[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    return _over(where(_below(top).equals(0), 0, top), _row(values) - _row(values).mT)


def _unpacked(factors: Term) -> tuple[Term, Term]:
    """L and U of a square matrix."""
    below = _below(factors)
    return where(below > 0, factors, below.equals(0).like(factors)), where(below > 0, 0, factors)


def _rows_and_pivots(pivots: Term) -> tuple[Term, Term]:
    real = call("real", pivots) if pivots.is_complex else pivots
    return Term(graph.positions(pivots.shape[-1], dtypes.INT32)).like(real), real


def _unswapped(x: Term, pivots: Term) -> Term:
    """With its rows back where they were before the swaps."""
    rows, real = _rows_and_pivots(pivots)
    (order,) = routines.linalg("swap_elements", real.node, rows.node)
    return _row(rows).mT.equals(_row(Term(order))).like(x) @ x


def _cofactors_by_svd(x: Term) -> Term:
    u, s, vh = _run("svd", x.reshape(1, *x.shape))  # a GPU takes only stacks
    sign = _each_matrix(_run("det", u @ vh)[0])
    return (sign * call("conj", u * _row(product_of_others(s, len(s.shape) - 1)) @ vh)).reshape(*x.shape)


def _cofactors_by_lu(x: Term) -> Term:
    """With U = D @ V for a diagonal D, the adjugate of U is inverse(V) times the products of all pivots but one.

    A pivot of zero is replaced by one within the rounding of the others. The columns are mixed by a reflection first,
    so that if one depends on the rest, only the last pivot is that small.
    """
    n, limits = x.shape[-1], dtypes.finfo_of(x.node.dtype)
    normal = _row(2 + call("cos", Term(graph.cast(graph.positions(n, dtypes.INT32), limits.dtype)))).like(x)

    def reflected(rows: Term) -> Term:
        return rows - rows @ normal.mT * (2 * normal / (normal @ normal.mT))

    factors, pivots = _run("lu_factor", reflected(x))
    lower, upper = _unpacked(factors)
    is_diagonal, least = _below(x).equals(0), call("abs", upper).reduce("max", -2, -1) * float(limits.eps) ** 2
    diagonal = where(is_diagonal, upper, 0).reduce("sum", -2)
    diagonal = where(diagonal.equals(0), least.like(x), diagonal)
    others = product_of_others(diagonal, len(x.shape) - 1)
    unit = where(is_diagonal, 1, _over(upper, diagonal.mT))
    adjugate = where(others.equals(0), 0, _solved_upper(unit, is_diagonal.like(x)) * others)
    rows, real = _rows_and_pivots(pivots)
    sign = _row(2 * real.equals(rows).like(x) - 1).reduce("prod", -1)
    return -sign * reflected(_unswapped(_solved_upper(lower.mT, adjugate.mT), pivots))


def _cofactors(x: Term) -> Term:
    """A singular matrix has no inverse to take them from. Their own rule is free of the SVD's equal singular values."""

    def rule(grad: Node, out: Node, x: Node) -> list[Node]:
        inverse, cofactors = _inverse(Term(x)).mT, Term(out)
        return [((Term(grad) * inverse).reduce("sum", -2, -1) * cofactors - cofactors @ Term(grad).mT @ inverse).node]

    found = _cofactors_by_svd(x) if x.shape[-1] <= routines.MAX_SMALL_VALUES else _cofactors_by_lu(x)
    return Term(with_gradient(found.node, [x.node], rule))


def _determinant_sign(grad: Term, results: Results, x: Term) -> Term | None:
    return _each_matrix(1j * call("imag", grad * results[0])) * _inverse(x).mT if x.is_complex else None


def _solve(grad: Term, results: Results, a: Term, b: Term) -> tuple[Term, Term]:
    by_b = _solved(a.mT, grad)
    return -(by_b @ results[0].mT), by_b


def _solve_lower(grad: Term, results: Results, a: Term, b: Term) -> tuple[Term, Term]:
    by_b = _solved_upper(a.mT, grad)
    return where(_below(a) >= 0, -(by_b @ results[0].mT), 0), by_b


def _lu_factors(grad: Term, results: Results, x: Term) -> Term:
    (factors, pivots), n = results, x.shape[-1]
    if x.shape[-2] != n:
        raise TypeError(f"grad: lu of shape {x.shape} cannot be differentiated, only that of a square matrix")
    below, (lower, upper) = _below(x), _unpacked(factors)
    inner = where(below > 0, lower.mT @ where(below > 0, grad, 0), where(below > 0, 0, grad) @ upper.mT)
    return _unswapped(_solved_upper(lower.mT, _solved_upper(upper, inner.mT).mT), pivots)


def _constant(grad: Term, results: Results, *operands: Term) -> None:
    """For results that only count rows."""


def _cholesky(grad: Term, results: Results, x: Term) -> Term:
    upper = results[0].mT
    return 0.5 * _solved_upper(upper, _solved_upper(upper, _mirrored_lower(upper @ grad)).mT)


def _eigenvalues(grad: Term, vectors: Term) -> Term:
    return _row(grad) * vectors @ vectors.mT


def _eigenvectors(grad: Term, results: Results, x: Term) -> Term:
    values, vectors = results
    turned = vectors.mT @ grad
    return vectors @ _over_gaps(0.5 * (turned - turned.mT), values) @ vectors.mT


def _general_eigenvalues(grad: Term, vectors: Term, x: Term) -> Term:
    return _solved(vectors.mT, _row(grad).mT * vectors.mT).like(x)


def _qr(by_q: Term, by_r: Term, q: Term, r: Term, x: Term) -> Term:
    m, n = x.shape[-2:]
    if q.shape[-1] > n:
        raise TypeError(f"grad: qr of shape {x.shape} cannot be differentiated in mode 'complete': use 'reduced'")
    if m < n:  # the further columns of r are q.T @ x
        further = by_r.part(-1, m, n)
        by_q = by_q + x.part(-1, m, n) @ further.mT
        square = _qr(by_q, by_r.part(-1, 0, m), q, r.part(-1, 0, m), x.part(-1, 0, m))
        return Term(graph.concat([square.node, (q @ further).node], len(x.shape) - 1))
    return _solved_upper(r, (by_q + q @ _mirrored_lower(r @ by_r.mT - by_q.mT @ q)).mT).mT


def _zeros_like(x: Term) -> Term:
    return Term(graph.full(x.shape, 0, x.node.dtype))


def _singular_values(grad: Term, results: Results, x: Term) -> Term:
    is_reduced = len(results) == 3 and results[0].shape[-1] == results[2].shape[-2]
    u, _, vh = results if is_reduced else _run("svd", x)
    return call("conj", _row(grad) * u @ vh)


def _left_vectors(grad: Term, u: Term, s: Term, vh: Term) -> Term:
    if u.shape[-1] > s.shape[-1]:
        raise TypeError("grad: svd cannot be differentiated through vectors that are not unique: full_matrices=False")
    turned = u.mT @ grad
    found = u @ (_over_gaps(turned - turned.mT, s * s) * _row(s))
    if u.shape[-2] > u.shape[-1]:
        found = found + _over(grad - u @ turned, _row(s))
    return found @ vh.part(-2, 0, s.shape[-1])


def _general_eigenvectors(grad: Term, results: Results, x: Term) -> Term:
    raise TypeError("grad: eig cannot be differentiated through its eigenvectors, whose phase is arbitrary: use eigh")


_QR: tuple[Formula, ...] = (
    lambda grad, results, x: _qr(grad, _zeros_like(results[1]), results[0], results[1], x),
    lambda grad, results, x: _qr(_zeros_like(results[0]), grad, results[0], results[1], x),
)
_SVD: tuple[Formula, ...] = (
    lambda grad, results, x: _left_vectors(grad, *results),
    _singular_values,
    lambda grad, results, x: _left_vectors(grad.mT, results[2].mT, results[1], results[0].mT).mT,
)
LINALG: dict[str, tuple[Formula, ...]] = {
    "cholesky": (_cholesky,),
    "det": (lambda grad, results, x: _each_matrix(grad) * _cofactors(x),),
    "slogdet": (_determinant_sign, lambda grad, results, x: _each_matrix(grad) * _inverse(x).mT),
    "inv": (lambda grad, results, x: -(results[0].mT @ grad @ results[0].mT),),
    "solve": (_solve,),
    "solve_lower": (_solve_lower,),
    "lu_factor": (_lu_factors, _constant),
    "swap_elements": (_constant,),
    "eigh": (lambda grad, results, x: _eigenvalues(grad, results[1]), _eigenvectors),
    "eigvalsh": (lambda grad, results, x: _eigenvalues(grad, _run("eigh", x)[1]),),
    "eig": (lambda grad, results, x: _general_eigenvalues(grad, results[1], x), _general_eigenvectors),
    "eigvals": (lambda grad, results, x: _general_eigenvalues(grad, _run("eig", x)[1], x),),
    "qr": _QR,
    "qr_complete": _QR,
    "svd": _SVD,
    "svd_full": _SVD,
    "svdvals": (_singular_values,),
}
# The results whose formula holds for real matrices only.
_REAL_ONLY = {
    "cholesky": (0,), "eigh": (0, 1), "eigvalsh": (0,), "qr": (0, 1), "qr_complete": (0, 1), "svd": (0, 2),
    "svd_full": (0, 2),
}  # fmt: skip


def _reverse(name: str, number: int, results: Sequence[Node], grad: Node, _: Node, *args: Node) -> list[Node | None]:
    if dtypes.kind_of(args[0].dtype) == "c" and number in _REAL_ONLY.get(name, ()):
        raise TypeError(f"grad: {name} cannot be differentiated for {args[0].dtype}, only for real matrices")
    # With their rules again, for a tape further out.
    terms = list(map(Term, _with_rules(name, results, args)))
    found = LINALG[name][number](Term(grad), terms, *map(Term, args))
    each_arg = found if isinstance(found, tuple) else (found,) * len(args)
    return [None if x is None else summed_to(x.node, arg.shape) for x, arg in zip(each_arg, args, strict=True)]


def _with_rules(name: str, results: Sequence[Node], args: Sequence[Node]) -> list[Node]:
    return [with_gradient(x, args, functools.partial(_reverse, name, n, results)) for n, x in enumerate(results)]


def linalg(name: str, *matrices: Node) -> Sequence[Node]:
    """`routines.linalg`, with gradients."""
    results = routines.linalg(name, *matrices)
    return _with_rules(name, results, matrices) if tapes and all(each.size for each in matrices) else results


def pseudoinverse(result: Node, x: Node) -> Node:
    """`result` with the rule for a constant rank. The SVD's own would fail where singular values are equal."""

    def rule(grad: Node, out: Node, x: Node) -> list[Node]:
        a, p, by_p = Term(x), Term(out), Term(grad).mT
        adjoint, turned = call("conj", p.mT), call("conj", by_p.mT)
        outside_rows, outside_columns = turned - (turned @ a) @ p, turned - p @ (a @ turned)
        found = (p @ adjoint) @ outside_rows + outside_columns @ (adjoint @ p) - p @ by_p @ p
        return [summed_to(found.mT.node, x.shape)]

    return with_gradient(result, [x], rule)

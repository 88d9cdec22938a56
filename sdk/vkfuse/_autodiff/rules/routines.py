"""Rules of the decompositions: `(grad, results, *operands)`, one for each result.

Each result has its own, so that one that is not used adds nothing: eigenvalues have a gradient where their vectors
have none. A routine that reads one triangle of a symmetric matrix gives a symmetric gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from vkfuse._autodiff.rules.reductions import product_of_others
from vkfuse._core.tape import tapes, with_gradient
from vkfuse_plan import dtypes, graph, layout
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


def _flipped(x: Node, *axes: int) -> Node:
    shape, strides, offset = layout.dense(x.shape)
    for axis in axes:
        offset += (shape[axis] - 1) * strides[axis]
    steps = tuple(-step if axis in axes else step for axis, step in enumerate(strides, -len(shape)))
    return graph.view(x, layout.Layout(shape, steps, offset)) if x.size else x


def solved_triangular(a: Node, b: Node, *, is_lower: bool) -> Node:
    """With its rows and columns in reverse, an upper triangle is a lower one."""
    if is_lower:
        return linalg("solve_lower", a, b)[0]
    return _flipped(linalg("solve_lower", _flipped(a, -2, -1), _flipped(b, -2))[0], -2)


def _solved_upper(a: Term, b: Term) -> Term:
    return Term(solved_triangular(a.node, b.node, is_lower=False))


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


def _cofactors(x: Term) -> Term:
    """From the SVD, since a singular matrix has no inverse. Their own rule is free of its equal singular values."""

    def rule(grad: Node, out: Node, x: Node) -> list[Node]:
        inverse, cofactors = _inverse(Term(x)).mT, Term(out)
        return [((Term(grad) * inverse).reduce("sum", -2, -1) * cofactors - cofactors @ Term(grad).mT @ inverse).node]

    u, s, vh = _run("svd", x)
    sign = _each_matrix(_run("det", u @ vh)[0])
    found = sign * call("conj", u * _row(product_of_others(s, len(s.shape) - 1)) @ vh)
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
    below = _below(x)
    lower, upper = where(below > 0, factors, below.equals(0).like(x)), where(below > 0, 0, factors)
    inner = where(below > 0, lower.mT @ where(below > 0, grad, 0), where(below > 0, 0, grad) @ upper.mT)
    swapped = _solved_upper(lower.mT, _solved_upper(upper, inner.mT).mT)
    real = call("real", pivots) if x.is_complex else pivots
    rows = Term(graph.positions(n, dtypes.INT32)).like(real)
    (order,) = routines.linalg("swap_elements", real.node, rows.node)
    return rows.reshape(n, 1).equals(_row(Term(order))).like(x) @ swapped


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

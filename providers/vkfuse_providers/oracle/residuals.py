"""How far a routine's results are from satisfying their equations, which is how LAPACK's own tests judge them.

Two right answers may differ in every digit: by the signs of vectors, by a tie between pivots, or by a large condition
number. A ratio is a residual over n * eps and the norms, at its worst in the stack. It is NaN if anything is.
"""

from collections.abc import Callable, Sequence

import numpy as np

from vkfuse_plan.composites import eliminations
from vkfuse_providers.oracle.estimate import Values

MAX_RATIO = 30


def _adjoint(x: Values) -> Values:
    return np.swapaxes(x, -1, -2).conj()


def _norm(x: Values) -> Values:
    """The largest sum of a column, which squares nothing."""
    return np.asarray(abs(x).sum(-2).max(-1))


def _share(error: Values, size: Values | int) -> Values:
    return np.where(error == 0, 0, error / size)


def _misfit(found: Values, a: Values) -> Values:
    return _share(_norm(found - a), _norm(a))


def _skew(q: Values) -> Values:
    return _norm(_adjoint(q) @ q - np.eye(q.shape[-1]))


def _hermitian(a: Values) -> Values:
    below = np.tril(a, -1)
    return np.asarray(below + _adjoint(below) + np.triu(np.tril(a)).real)


def _broken(is_wrong: Values) -> Values:
    return np.asarray(np.inf if is_wrong.any() else 0)


def _solve(a: Values, b: Values, x: Values) -> list[Values]:
    return [_share(abs(a @ x - b).sum(-2) / _norm(a)[..., None], abs(x).sum(-2))]


def _cholesky(a: Values, lower: Values) -> list[Values]:
    diagonal = np.diagonal(lower, 0, -2, -1)
    is_odd = (diagonal.real <= 0) | (diagonal.imag != 0)
    return [_misfit(lower @ _adjoint(lower), _hermitian(a)), _broken(np.triu(lower, 1)), _broken(is_odd)]


def _lu(a: Values, factors: Values, pivots: Values) -> list[Values]:
    m, k = a.shape[-2], pivots.shape[-1]
    order = eliminations.swap_elements(pivots.real, np.arange(m, dtype=float)).astype(np.intp)
    lower, upper = np.tril(factors[..., :k], -1) + np.eye(m, k), np.triu(factors[..., :k, :])
    # Complex pivots are chosen by the sum of their parts.
    excess = np.maximum(abs(lower).max() - np.sqrt(1 + (a.dtype.kind == "c")), 0)
    return [_misfit(lower @ upper, np.take_along_axis(a, order[..., None], -2)), excess]


def _qr(a: Values, q: Values, r: Values) -> list[Values]:
    return [_misfit(q @ r, a), _skew(q), _broken(np.tril(r, -1)), _broken(np.diagonal(r, 0, -2, -1).imag)]


def _values(found: Values, wanted: Values) -> list[Values]:
    return [_share(abs(found - wanted).max(-1), abs(wanted).max(-1))]


def _eigh(a: Values, values: Values, vectors: Values) -> list[Values]:
    found = vectors * values[..., None, :] @ _adjoint(vectors)
    return [_misfit(found, _hermitian(a)), _skew(vectors), _broken(np.diff(values.real) < 0)]


def _svd(a: Values, u: Values, s: Values, vh: Values) -> list[Values]:
    found = u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :]
    return [_misfit(found, a), _skew(u), _skew(_adjoint(vh)), _broken(np.diff(s.real, append=0) > 0)]


def _determinant(a: Values, sign: Values, size: Values) -> list[Values]:
    """Against NumPy's, allowing for the condition number and for the rounding of the logarithm."""
    wanted_sign, wanted = np.linalg.slogdet(a)
    errors = abs(sign * np.exp(size - wanted) - wanted_sign) / (np.linalg.cond(a, 1) + abs(wanted))
    return [np.where(np.isinf(wanted) | (np.isinf(size) & (np.linalg.matrix_rank(a) < a.shape[-1])), 0, errors)]


# From the operands and then the results.
RESIDUALS: dict[str, Callable[..., list[Values]]] = {
    "cholesky": _cholesky,
    "det": lambda a, found: _determinant(a, _share(found, abs(found)), np.log(abs(found))),
    "slogdet": _determinant,
    "inv": lambda a, x: _solve(a, np.eye(a.shape[-1]), x),
    "solve": _solve,
    "solve_lower": lambda a, b, x: _solve(np.tril(a), b, x),
    "lu_factor": _lu,
    "eigh": _eigh,
    "eigvalsh": lambda a, values: _values(values, np.linalg.eigvalsh(a)),
    "svdvals": lambda a, values: _values(values, np.linalg.svdvals(a)),
    **dict.fromkeys(("qr", "qr_complete"), _qr),
    **dict.fromkeys(("svd", "svd_full"), _svd),
}


def ratio(name: str, operands: Sequence[Values], results: Sequence[Values]) -> float:
    """The results are right if it is at most MAX_RATIO."""
    unit = max(operands[0].shape[-2:]) * float(np.finfo(operands[0].dtype).eps)
    with np.errstate(all="ignore"):
        found = RESIDUALS[name](*[np.asarray(x, np.result_type(x, np.float64)) for x in (*operands, *results)])
    return float(np.max([np.max(each) for each in found]) / unit)

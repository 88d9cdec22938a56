"""The parts of LAPACK that NumPy does not export, for stacks of matrices. They compute in double precision.

Each halves its columns or rows until few are left, so that products do nearly all the arithmetic.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Values: TypeAlias = NDArray[Any]

SINGULAR = "Singular matrix"
_FEW = 8


def _widened(x: Values, stack: tuple[int, ...]) -> Values:
    """A copy with one axis for the stack."""
    wide = np.broadcast_to(x, (*stack, *x.shape[-2:])).astype(np.result_type(x, np.float64), order="C")
    return wide.reshape(math.prod(stack), *x.shape[-2:])


def _substitute(t: Values, b: Values, *, is_unit: bool) -> None:
    if (n := t.shape[-1]) > _FEW:
        half = n // 2
        _substitute(t[:, :half, :half], b[:, :half], is_unit=is_unit)
        b[:, half:] -= t[:, half:, :half] @ b[:, :half]
        _substitute(t[:, half:, half:], b[:, half:], is_unit=is_unit)
        return
    for row in range(n):
        if row:
            b[:, row : row + 1] -= t[:, row : row + 1, :row] @ b[:, :row]
        if not is_unit:
            b[:, row] /= t[:, row, row, None]


def solve_lower(t: Values, b: Values) -> Values:
    """Reads only the lower triangle of `t`."""
    if not np.diagonal(t, 0, -2, -1).all():
        raise np.linalg.LinAlgError(SINGULAR)
    stack = np.broadcast_shapes(t.shape[:-2], b.shape[:-2])
    x = _widened(b, stack)
    with np.errstate(all="ignore"):
        _substitute(_widened(t, stack), x, is_unit=False)
        return x.reshape(*stack, *b.shape[-2:]).astype(b.dtype)


def _eliminate(a: Values, pivots: Values, first: int, end: int) -> None:
    """The columns from `first` up to `end`. Rows are swapped whole."""
    if end - first > _FEW:
        _eliminate(a, pivots, first, half := (first + end) // 2)
        _substitute(a[:, first:half, first:half], a[:, first:half, half:end], is_unit=True)
        a[:, half:, half:end] -= a[:, half:, first:half] @ a[:, first:half, half:end]
        _eliminate(a, pivots, half, end)
        return
    members = np.arange(len(a))
    for step in range(first, end):
        column = a[:, step:, step]
        sizes = abs(column.real) + abs(column.imag) if a.dtype.kind == "c" else abs(column)
        pivots[:, step] = winners = step + sizes.argmax(1)
        a[members, winners], a[:, step] = a[:, step].copy(), a[members, winners]
        column[:, 1:] /= np.where(column[:, :1] == 0, 1, column[:, :1])
        a[:, step + 1 :, step + 1 : end] -= column[:, 1:, None] * a[:, step, None, step + 1 : end]


def lu_factor(x: Values) -> tuple[Values, Values]:
    """The factors in one matrix, and the row that each step swapped with its own, as a number of the same dtype."""
    a, steps = _widened(x, x.shape[:-2]), min(x.shape[-2:])
    pivots = np.empty((len(a), steps), x.dtype)
    with np.errstate(all="ignore"):
        _eliminate(a, pivots, 0, steps)
        if x.shape[-1] > steps:
            _substitute(a[:, :, :steps], a[:, :, steps:], is_unit=True)
        return a.reshape(x.shape).astype(x.dtype), pivots.reshape(*x.shape[:-2], steps)


def swap_elements(pivots: Values, x: Values) -> Values:
    """`x` after its elements i and `pivots[i]` were swapped for each i in turn. Stray pivots are clamped."""
    stack, length = np.broadcast_shapes(pivots.shape[:-1], x.shape[:-1]), x.shape[-1]
    swapped = np.broadcast_to(x, (*stack, length)).reshape(-1, length).copy()
    others = np.nan_to_num(_widened(pivots[..., None], stack)[..., 0]).clip(0, length - 1).astype(np.intp)
    members = np.arange(len(swapped))
    for step, other in enumerate(others.T[:length]):
        swapped[members, other], swapped[:, step] = swapped[:, step].copy(), swapped[members, other]
    return swapped.reshape(*stack, length)

"""The ufuncs that are no primitive, written in those that are. Their operands have the dtypes of NumPy's loop."""

import math
from collections.abc import Callable
from typing import Any

from vkfuse._array import Array
from vkfuse._functions import namespace as xp
from vkfuse_plan import dtypes


def _cbrt(x: Array) -> Array:
    """A third is rounded, so a step of Newton's method follows."""
    is_ordinary = xp.isfinite(x) & (x != 0)
    size = xp.where(is_ordinary, abs(x), 1)
    root = size ** (1 / 3)
    return xp.where(is_ordinary, xp.copysign(root - (root - size / (root * root)) / 3, x), x)


def _fmod(a: Array, b: Array) -> Array:
    if dtypes.kind_of(a.dtype) == "f":
        return xp.copysign(abs(a) % abs(b), a)
    rest = a % b
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _modf(x: Array) -> tuple[Array, Array]:
    whole = xp.trunc(x)
    return xp.copysign(xp.where(xp.isinf(x), 0, x - whole), x), whole


def _heaviside(x: Array, at_zero: Array) -> Array:
    return xp.where(x == 0, at_zero, xp.where(xp.isnan(x), x, x > 0))


def _logaddexp2(a: Array, b: Array) -> Array:
    return xp.where(a == b, a / 2 + b / 2 + 1, xp.maximum(a, b) + xp.log1p(xp.exp2(-abs(a - b))) / math.log(2))


def _with_matrix(matrix: Array, vector: Array) -> None:
    if matrix.ndim < 2 or vector.ndim < 1:
        raise NotImplementedError


def _matvec(matrix: Array, vector: Array) -> Array:
    _with_matrix(matrix, vector)
    return (matrix @ vector[..., None])[..., 0].copy()


def _vecmat(vector: Array, matrix: Array) -> Array:
    _with_matrix(matrix, vector)
    return (vector.conj()[..., None, :] @ matrix)[..., 0, :].copy()


FORMULAS: dict[str, Callable[..., Any]] = {
    "cbrt": _cbrt,
    "fmod": _fmod,
    "modf": _modf,
    "heaviside": _heaviside,
    "logaddexp2": _logaddexp2,
    "float_power": xp.pow,
    "matvec": _matvec,
    "vecmat": _vecmat,
}

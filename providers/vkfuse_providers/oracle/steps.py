"""One elementwise operation. It is evaluated at the ends of its operands' bounds, which finds any jump between them."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vkfuse_plan import dtypes, ops
from vkfuse_plan.dtypes import DType
from vkfuse_providers.oracle.estimate import (
    NO_ERROR,
    PRODUCT,
    Estimate,
    Values,
    distance,
    flushed,
    rounded,
    tolerance,
    wide,
)  # fmt: skip

_ULPS, _POW_ULPS = 4, 16
_NORMAL = 1e-6
# These round nothing, or only as a cast does.
_EXACT = {
    "negative", "abs", "sign", "copysign", "nextafter", "conj", "floor", "ceil", "round", "trunc", "minimum", "maximum",
    "real", "imag", "complex", ops.CAST,
}  # fmt: skip
_LOW_WORD = np.uint64(0xFFFFFFFF)


def _philox(n: Values, key: Values, draw: Values) -> Values:
    n = n.astype(np.uint64)
    words: list[Values] = [n >> 2, n >> 34, draw, draw >> 32]
    for turn in range(10):
        a, b, c, d = (each & _LOW_WORD for each in words)
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        low, high = key + np.uint64(turn * 0x9E3779B9), (key >> 32) + np.uint64(turn * 0xBB67AE85)
        words = [second >> 32 ^ b ^ low, second, first >> 32 ^ d ^ high, first]
    return np.asarray(np.choose((n & 3).astype(np.intp), words) & _LOW_WORD)


def _normal(word: Values) -> Values:
    size = -np.vectorize(statistics.NormalDist().inv_cdf)((word % 2.0**31 + 0.5) / 2.0**32)
    return np.asarray(np.where(word >> 31, -size, size))


def _complex(real: Values, imag: Values) -> Values:
    parts = np.stack(np.broadcast_arrays(real, imag), axis=-1)
    return parts.view(np.result_type(real, np.complex64))[..., 0]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: op.ufunc for name, op in ops.UFUNCS.items()},
    "erf": lambda x: np.vectorize(math.erf, [np.float64])(x.astype(np.float64)).astype(x.dtype),
    "real": np.real,
    "imag": np.imag,
    "complex": _complex,
    "philox": _philox,
    "normal": _normal,
}


def _cast(x: Values, dtype: DType) -> Estimate:
    x = x.real if dtypes.kind_of(dtype) not in "cb" else x
    if dtypes.kind_of(x.dtype) != "f" or dtypes.kind_of(dtype) not in "iu":
        return flushed(Estimate(x.astype(dtype)))
    whole, limits = np.trunc(wide(x)), np.iinfo(dtype)  # past them, NumPy's answer is its processor's
    return Estimate(x.astype(dtype), np.where((whole >= limits.min) & (whole < limits.max + 1), 0, np.inf))


def _at(op: str, args: Sequence[Values], dtype: DType) -> Estimate:
    """On operands that are exactly these."""
    if op == ops.CAST:
        return _cast(args[0], dtype)
    is_complex = dtypes.kind_of(args[0].dtype) == "c"
    if dtypes.kind_of(dtype) not in "fc" or (op in _EXACT and not (is_complex and op in ("abs", "sign"))):
        return flushed(Estimate(np.asarray(_FUNCTIONS[op](*args)).astype(dtype)))
    exact = np.asarray(_FUNCTIONS[op](*(wide(each) if dtypes.kind_of(each.dtype) in "fc" else each for each in args)))
    if is_complex:
        return rounded(exact, np.where(np.isfinite(exact), tolerance(PRODUCT, dtype) * np.abs(exact), np.inf), dtype)
    if op == "pow":  # in long double, glibc gives infinity for pow(-inf, -2^63)
        exact = np.where(np.isinf(args[0]), np.power(*args), exact)
    if op == "normal":  # its chance is rounded first, so near zero its places are those of 1
        return rounded(exact, _NORMAL * np.maximum(np.abs(exact), 1), dtype)
    working = dtypes.working(dtype)
    size = np.fmin(np.abs(exact), dtypes.finfo_of(working).max / 2).astype(working)
    slack = np.where(exact == 0, 0, wide(np.spacing(size)) * (_POW_ULPS if op == "pow" else _ULPS))
    if op == "logaddexp":
        larger = np.maximum(*args)
        share = 2.0 ** (-50 if dtype == dtypes.FLOAT64 else -44)
        slack = slack + np.where(np.abs(exact) < -larger, share * -wide(larger), 0)
    return rounded(exact, slack, dtype)


def _ends(arg: Estimate) -> list[Values]:
    """Zero counts as one: a function may turn there, or be defined only near it."""
    if not arg.error.any():
        return [arg.value]
    ways = (1, -1, 1j, -1j) if dtypes.kind_of(arg.value.dtype) == "c" else (1, -1)
    ends = (np.asarray(wide(arg.value) + way * arg.error).astype(arg.value.dtype) for way in ways)
    found = [np.where(arg.error > 0, end, arg.value) for end in ends]
    return found + (
        [np.where(is_near, np.zeros_like(arg.value), arg.value)] if (is_near := arg.may_be_zero).any() else []
    )


def _between(op: str, args: Sequence[Estimate]) -> Values:
    """The error from what the ends do not show: a pole, a turn or a tie between them."""
    x, y = args[0], args[-1]
    if op in ("equal", "not_equal"):
        return Estimate(wide(x.value) - wide(y.value), x.error + y.error).may_be_zero
    if op in ("divide", "reciprocal", "floor_divide"):
        return np.where(y.may_be_zero, np.inf, 0)
    if dtypes.kind_of(x.value.dtype) != "f":
        return NO_ERROR
    match op:
        case "sin" | "cos":
            return np.minimum(x.error, 2)
        case "tan":
            return np.where(x.error >= np.abs(np.cos(wide(x.value))), np.inf, 0)
        case "remainder":
            turns = [wide(a) // wide(b) for a in _ends(x) for b in _ends(y)]
            wraps = np.ptp(np.broadcast_arrays(*turns), axis=0) > 0
            return np.where(y.may_be_zero, np.inf, np.where(wraps, np.abs(y.value) + y.error, 0))
        case "pow":
            has_pole, may_be_whole = x.may_be_zero & (y.value <= y.error), (x.value < x.error) & (y.error > 0)
            may_be_one = Estimate(np.abs(x.value) - 1, x.error).may_be_zero & ~np.isfinite(y.value)
            return np.where(has_pole | may_be_whole | may_be_one, np.inf, 0)
        case "atan2":
            return np.where(x.may_be_zero & (y.value <= y.error), 2 * np.pi, 0)
    return NO_ERROR


def _where(condition: Estimate, chosen: Estimate, otherwise: Estimate) -> Estimate:
    error = np.where(condition.value, chosen.error, otherwise.error)
    if condition.error.any():
        either = distance(chosen.value, otherwise.value) + np.maximum(chosen.error, otherwise.error)
        error = np.where(condition.error > 0, either, error)
    return Estimate(np.where(condition.value, chosen.value, otherwise.value), error)


def _look_up(op: str, arg: Estimate, table: Values) -> Estimate:
    if op == ops.TAKE:
        value, error = flushed(Estimate(np.asarray(table.take(arg.value, mode="clip"))))
        return Estimate(value, np.where(arg.error > 0, np.inf, error))
    search = functools.partial(np.searchsorted, table, side="left" if op == ops.SEARCH_LEFT else "right")
    value = np.asarray(search(arg.value), np.int64)
    error = functools.reduce(np.maximum, [np.abs(search(end) - value) for end in _ends(arg)])
    return Estimate(value, np.where(np.isinf(arg.error), np.inf, error))


def apply(op: str, args: Sequence[Estimate], dtype: DType) -> Estimate:
    """A lookup's table is its last argument."""
    if op == ops.WHERE:
        return _where(*args)
    if op in ops.LOOKUPS:
        return _look_up(op, args[0], args[1].value)
    value, error = _at(op, [each.value for each in args], dtype)
    if op in ("minimum", "maximum") and dtypes.kind_of(dtype) == "f":  # either zero will do
        (a, a_error), (b, b_error) = args
        is_tied = (np.abs(a) <= a_error) & (np.abs(b) <= b_error) & (np.signbit(a) != np.signbit(b))
        error = np.maximum(error, is_tied * dtypes.finfo_of(dtype).smallest_subnormal)
    if not any(each.error.any() for each in args):
        return Estimate(value, error)
    given = functools.reduce(np.maximum, [each.error for each in args])
    if dtypes.kind_of(args[0].value.dtype) in "fc":
        for ends in itertools.product(*map(_ends, args)):
            there = _at(op, ends, dtype)
            error = np.maximum(error, distance(there.value, value) + there.error)
        error = np.where(np.isinf(given), np.inf, error + _between(op, args))
    elif op == ops.CAST and np.can_cast(args[0].value.dtype, dtype):
        error = given
    else:
        error = np.where(given > 0, np.inf, error)
    error = np.where(np.isnan(error), np.inf, error)
    return Estimate(value, np.minimum(error, 1) if dtypes.kind_of(dtype) == "b" else error)

"""Elementwise operations and reductions in the standard's functions.

One is left out wherever the standard lets a library differ from NumPy, as in a division of integers by zero.
"""

import math
from collections.abc import Callable
from typing import Any

from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_providers.arrays import Array
from vkfuse_providers.spec import Declined

Axes = tuple[int, ...]

# The operations that the standard has under the same name, by the kinds of dtype that they take.
_BY_KINDS = {
    "f": (
        "divide pow sqrt hypot sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp expm1 log log2 "
        "log10 log1p floor ceil round trunc copysign signbit isnan isinf isfinite"
    ),
    "iuf": "add subtract multiply square abs minimum maximum less less_equal greater greater_equal",
    "if": "negative",
    "biu": "bitwise_and bitwise_or bitwise_xor bitwise_invert",
    "biuf": f"equal not_equal {ops.CAST} {ops.WHERE} {ops.TAKE}",
}
_KINDS = {op: kinds for kinds, names in _BY_KINDS.items() for op in names.split()}


def check(expression: plan.Expression) -> None:
    for step in expression.steps:
        if isinstance(step, plan.Apply):
            dtype = expression.steps[step.args[-1]].dtype
            if DTYPES[dtype].kind not in _KINDS.get(step.op, ""):
                raise Declined(f"the array API standard has no {step.op} of {dtype} that must agree with NumPy's")


def apply(xp: Any, step: plan.Apply, args: list[Array]) -> Array:
    if step.op == ops.CAST:
        return xp.astype(args[0], getattr(xp, step.dtype))
    if isinstance(step, plan.Lookup):
        address, table = args
        flat = xp.astype(xp.reshape(address, (-1,)), xp.int64)
        # array-api-compat's `clip` assigns through masks, and a GPU is waited for at each.
        inside = xp.minimum(xp.maximum(flat, 0), step.size - 1)
        return xp.reshape(xp.take(table, inside, axis=0), address.shape)
    return getattr(xp, step.op)(*args)


def widest(xp: Any, x: Array) -> Any:
    """The dtype to add in. The standard promises nothing of a long sum in float32."""
    return xp.float64 if x.dtype == xp.float32 else x.dtype


def _mean(xp: Any, x: Array, axes: Axes, *, keepdims: bool = False) -> Array:
    return xp.sum(x, axis=axes, dtype=xp.float64, keepdims=keepdims) / math.prod(x.shape[axis] for axis in axes)


def _centre_error(xp: Any, x: Array, axes: Axes, _ddof: float) -> Array:
    mean = _mean(xp, x, axes)
    return mean - xp.astype(xp.astype(mean, x.dtype), xp.float64)


def _variance(xp: Any, x: Array, axes: Axes, ddof: float) -> Array:
    squares = xp.sum(xp.square(x - _mean(xp, x, axes, keepdims=True)), axis=axes)
    return squares / float(max(math.prod(x.shape[axis] for axis in axes) - ddof, 0))


def _extreme(name: str) -> Callable[[Any, Array, Axes, float], Array]:
    def reduce(xp: Any, x: Array, axes: Axes, _ddof: float) -> Array:
        if x.dtype == xp.bool:
            return (xp.all if name == "min" else xp.any)(x, axis=axes)
        found = getattr(xp, name)(x, axis=axes)
        if not xp.isdtype(x.dtype, "real floating"):
            return found
        # Asked for apart, so that the answer does not rest on how a library's parallel reduction compares NaN.
        return xp.where(xp.any(xp.isnan(x), axis=axes), xp.full_like(found, math.nan), found)

    return reduce


REDUCERS: dict[str, Callable[[Any, Array, Axes, float], Array]] = {
    "sum": lambda xp, x, axes, _: xp.sum(x, axis=axes, dtype=widest(xp, x)),
    "prod": lambda xp, x, axes, _: xp.prod(x, axis=axes, dtype=widest(xp, x)),
    "mean": lambda xp, x, axes, _: _mean(xp, x, axes),
    "centre": lambda xp, x, axes, _: _mean(xp, x, axes),
    "centre_error": _centre_error,
    "var": _variance,
    "min": _extreme("min"),
    "max": _extreme("max"),
}

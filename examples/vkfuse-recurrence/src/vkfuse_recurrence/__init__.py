"""`recurrence(a, b)`, the core of moving averages, discounted returns and state-space models.

Clients import this module. The daemon's half is in `plugin`.
"""

from numpy.typing import ArrayLike

import vkfuse as vf
from vkfuse_plan.custom import ArrayType

NAME = "recurrence"


def shape_rule(a: ArrayType, b: ArrayType, *, reverse: bool) -> ArrayType:
    if a.dtype != b.dtype or a.dtype not in (vf.float32, vf.float64):
        raise TypeError(f"{NAME}: takes two arrays of float32 or two of float64, not {a.dtype} and {b.dtype}")
    if a.shape != b.shape or not a.shape:
        raise ValueError(f"{NAME}: shapes {a.shape} and {b.shape} must match, and have an axis to run along")
    return a


def _delayed(x: vf.Array, *, reverse: bool) -> vf.Array:
    """At each step the value of the step before, and zero at the first."""
    zero = vf.zeros_like(x[..., :1])
    return vf.concat([x[..., 1:], zero] if reverse else [zero, x[..., :-1]], axis=-1)


def _gradient(grad: vf.Array, h: vf.Array, a: vf.Array, _b: vf.Array, *, reverse: bool) -> list[vf.Array]:
    # What a step is owed runs back through the same factors.
    owed = _operation(_delayed(a, reverse=not reverse), grad, reverse=not reverse)
    return [owed * _delayed(h, reverse=reverse), owed]


_operation = vf.Operation(NAME, shape_rule, _gradient)


def recurrence(a: vf.Array | ArrayLike, b: vf.Array | ArrayLike, *, reverse: bool = False) -> vf.Array:
    """`h[t] = a[t] * h[t - 1] + b[t]` along the last axis, from zero. `a` and `b` broadcast."""
    terms = vf.asarray(b)
    factors = vf.asarray(a, dtype=terms.dtype if isinstance(a, int | float) else None)
    return _operation(*vf.broadcast_arrays(factors, terms), reverse=bool(reverse))

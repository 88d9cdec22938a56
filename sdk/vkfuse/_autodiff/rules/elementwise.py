"""Rules of the elementwise operations: `(grad, out, *operands)`, one for each operand. None is a slope of zero.

A formula divides or selects where it can: zero times an infinite slope would be NaN in a branch that is masked off.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from vkfuse._autodiff.rules.steps import Step
from vkfuse_plan import ops
from vkfuse_plan.expressions.terms import Term, call, pow_by_base, pow_by_exponent, summed_to, where
from vkfuse_plan.graph import Node

Formula: TypeAlias = Callable[..., Term | None]


def _passed(grad: Term, *_: Term) -> Term:
    return grad


def _nonzero(x: Term) -> Term:
    """A divisor for quotients that are taken as zero where it is zero."""
    return where(x.equals(0), 1, x)


def _share(grad: Term, is_beaten: Term, is_tied: Term) -> Term:
    return where(is_beaten, 0, where(is_tied, grad * 0.5, grad))


def _abs(grad: Term, out: Term, x: Term) -> Term:
    return grad.like(x) * call("conj", call("sign", x)) if x.is_complex else grad * call("sign", x)


def _sign(grad: Term, out: Term, x: Term) -> Term | None:
    return 1j * call("imag", grad * out) / _nonzero(x) if x.is_complex else None


def _acosh(grad: Term, out: Term, x: Term) -> Term:
    # The root of the product would be on the wrong branch in the left half plane.
    return grad / (call("sqrt", x - 1) * call("sqrt", x + 1) if x.is_complex else call("sqrt", (x - 1) * (x + 1)))


def _over_squared_length(grad: Term, top: Term, x: Term, y: Term) -> Term:
    length = _nonzero(call("hypot", x, y))
    return grad * (top / length / length)


FORMULAS: dict[str, tuple[Formula | None, ...]] = {
    ops.CAST: (lambda grad, out, x: grad.like(x),),
    ops.WHERE: (
        None,
        lambda grad, out, condition, x, y: where(condition, grad, 0),
        lambda grad, out, condition, x, y: where(condition, 0, grad),
    ),
    "add": (_passed, _passed),
    "subtract": (_passed, lambda grad, out, x, y: -grad),
    "multiply": (lambda grad, out, x, y: grad * y, lambda grad, out, x, y: grad * x),
    "divide": (lambda grad, out, x, y: grad / y, lambda grad, out, x, y: -(grad * (out / y))),
    "reciprocal": (lambda grad, out, x: -(grad * out * out),),
    "floor_divide": (None, None),
    "remainder": (_passed, lambda grad, out, x, y: -(grad * call("floor_divide", x, y))),
    "pow": (pow_by_base, pow_by_exponent),
    "negative": (lambda grad, out, x: -grad,),
    "abs": (_abs,),
    "sign": (_sign,),
    "copysign": (lambda grad, out, x, y: grad * (call("sign", x) * call("sign", out)), None),
    "nextafter": (
        lambda grad, out, x, y: where(x.equals(y), 0, grad),
        lambda grad, out, x, y: where(x.equals(y), grad, 0),
    ),
    "square": (lambda grad, out, x: grad * (x + x),),
    "sqrt": (lambda grad, out, x: grad / (out + out),),
    "hypot": (lambda grad, out, x, y: grad * (x / _nonzero(out)), lambda grad, out, x, y: grad * (y / _nonzero(out))),
    "sin": (lambda grad, out, x: grad * call("cos", x),),
    "cos": (lambda grad, out, x: -(grad * call("sin", x)),),
    "tan": (lambda grad, out, x: grad * (1 + out * out),),
    "asin": (lambda grad, out, x: grad / call("sqrt", (1 - x) * (1 + x)),),
    "acos": (lambda grad, out, x: -grad / call("sqrt", (1 - x) * (1 + x)),),
    "atan": (lambda grad, out, x: grad / (1 + x * x),),
    "atan2": (
        lambda grad, out, y, x: _over_squared_length(grad, x, x, y),
        lambda grad, out, y, x: _over_squared_length(grad, -y, x, y),
    ),
    "sinh": (lambda grad, out, x: grad * call("cosh", x),),
    "cosh": (lambda grad, out, x: grad * call("sinh", x),),
    "tanh": (lambda grad, out, x: grad * (1 - out * out),),
    "asinh": (lambda grad, out, x: grad / (call("sqrt", 1 + x * x) if x.is_complex else call("hypot", x, 1)),),
    "acosh": (_acosh,),
    "atanh": (lambda grad, out, x: grad / ((1 - x) * (1 + x)),),
    "exp": (lambda grad, out, x: grad * out,),
    "exp2": (lambda grad, out, x: grad * (out * math.log(2)),),
    "expm1": (lambda grad, out, x: grad * call("exp", x),),
    "log": (lambda grad, out, x: grad / x,),
    "log2": (lambda grad, out, x: grad / (x * math.log(2)),),
    "log10": (lambda grad, out, x: grad / (x * math.log(10)),),
    "log1p": (lambda grad, out, x: grad / (1 + x),),
    "logaddexp": (
        lambda grad, out, x, y: grad / (1 + call("exp", y - x)),
        lambda grad, out, x, y: grad / (1 + call("exp", x - y)),
    ),
    "erf": (lambda grad, out, x: grad * (2 / math.sqrt(math.pi) * call("exp", -(x * x))),),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), (None,)),
    "minimum": (
        lambda grad, out, x, y: _share(grad, x > y, x.equals(y)),
        lambda grad, out, x, y: _share(grad, x < y, x.equals(y)),
    ),
    "maximum": (
        lambda grad, out, x, y: _share(grad, x < y, x.equals(y)),
        lambda grad, out, x, y: _share(grad, x > y, x.equals(y)),
    ),
    "conj": (lambda grad, out, x: call("conj", grad),),
    "real": (lambda grad, out, x: grad.like(x),),
    "imag": (lambda grad, out, x: call("complex", 0, -grad),),
    "complex": (lambda grad, out, x, y: call("real", grad), lambda grad, out, x, y: -call("imag", grad)),
}


def reverse(grad: Node, step: Step[None]) -> list[Node | None]:
    terms = [Term(grad), Term(step.out), *map(Term, step.args)]
    found: list[Node | None] = []
    for formula, arg, is_wanted in zip(FORMULAS[step.op], step.args, step.wanted, strict=True):
        term = formula(*terms) if formula is not None and is_wanted else None
        found.append(None if term is None else summed_to(term.node, arg.shape))
    return found

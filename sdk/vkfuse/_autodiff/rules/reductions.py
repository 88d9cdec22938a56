"""Rules of reductions and scans."""

import math
from collections.abc import Callable

from vkfuse._autodiff.rules.moves import addresses_along
from vkfuse._autodiff.rules.parts import Part, Scattered
from vkfuse._autodiff.rules.steps import Step
from vkfuse._core.sizes import float_of
from vkfuse_plan import graph, layout
from vkfuse_plan.attributes import Reduction, Scan
from vkfuse_plan.expressions import indexed
from vkfuse_plan.expressions.terms import Term, call, centred, where
from vkfuse_plan.graph import Node, Number

Axes = tuple[int, ...]


def _count(x: Term, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(grad: Term, out: Term, x: Term, axes: Axes, ddof: float) -> Term:
    return grad * float_of(lambda count: 1 / count, _count(x, axes))


def _var(grad: Term, out: Term, x: Term, axes: Axes, ddof: float) -> Term:
    factor = float_of(lambda count: 2 / (count - ddof) if count > ddof else math.inf, _count(x, axes))
    return grad * factor * centred(x, axes)


def _nanvar(grad: Term, out: Term, x: Term, axes: Axes, ddof: float) -> Term:
    is_nan = call("isnan", x)
    count = (~is_nan).like(x).reduce("sum", *axes)
    spread = where(is_nan, 0, x)
    for _ in range(2):  # the second round takes off the rounding error of the mean
        spread = where(is_nan, 0, spread - spread.reduce("sum", *axes) / call("maximum", count, 1))
    return where(is_nan, 0, grad * (2 / call("maximum", count - ddof, 0)) * spread)


def _shared(grad: Term, is_chosen: Term, axes: Axes) -> Term:
    """In equal shares among ties."""
    return where(is_chosen, grad / call("maximum", is_chosen.like(grad).reduce("sum", *axes), 1), 0)


def _extreme(grad: Term, out: Term, x: Term, axes: Axes, ddof: float) -> Term:
    return _shared(grad, x.equals(out) | call("isnan", x), axes)


def _nan_extreme(grad: Term, out: Term, x: Term, axes: Axes, ddof: float) -> Term:
    return _shared(grad, x.equals(out), axes)


def _places(x: Term, axis: int) -> Term:
    """Each element's index along `axis`."""
    n = x.shape[axis]
    line = Term(graph.positions(n, indexed.address_dtype(2 * n)))
    return line.reshape(*(n if each == axis else 1 for each in range(len(x.shape))))


def _shifted(x: Term, axis: int, by: int, fill: Number) -> Term:
    """Element `i` is `x[i + by]`, or `fill` past the ends. A lookup fuses, which a concatenation would not."""
    index, n = _places(x, axis) + by, x.shape[axis]
    is_inside = (index >= 0) & (index < n)
    return where(is_inside, Term(indexed.take_along(x.node, where(is_inside, index, 0).node, axis, check=False)), fill)


def _product_before(x: Term, axis: int) -> Term:
    return Term(graph.scan("prod", _shifted(x, axis, -1, 1).node, axis))


def product_of_others(x: Term, axis: int) -> Term:
    """Not the product over each element, which a zero or an underflow would spoil."""
    return _product_before(x, axis) * _product_before(x.flipped(axis), axis).flipped(axis)


def _prod(grad: Term, out: Term, x: Term, axes: Axes, ddof: float) -> Term:
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    moved = Term(graph.view(x.node, layout.permuted(layout.dense(x.shape), order)))
    others = product_of_others(moved.reshape(out.node.size, _count(x, axes)), 1)
    back = layout.permuted(layout.dense(moved.shape), [order.index(axis) for axis in range(len(order))])
    return grad * Term(graph.view(others.node, back))


# `grad` and `out` keep the reduced axes.
REDUCTIONS: dict[str, Callable[[Term, Term, Term, Axes, float], Term | None]] = {
    "sum": lambda grad, *_: grad,
    "prod": _prod,
    "mean": _mean,
    "var": _var,
    "nanvar": _nanvar,
    "min": _extreme,
    "max": _extreme,
    "nanmin": _nan_extreme,
    "nanmax": _nan_extreme,
    "centre": _mean,
    "centre_error": lambda *_: None,
}


def reduction(grad: Node, step: Step[Reduction]) -> list[Node | None]:
    (x,), axes, ddof = step.args, step.attr.axes, step.attr.ddof
    kept = layout.kept(x.shape, axes, keepdims=True)
    found = REDUCTIONS[step.op](Term(grad).reshape(*kept), Term(step.out).reshape(*kept), Term(x), axes, ddof)
    return [None if found is None else graph.broadcast_to(found.node, x.shape)]


def _running_sum(grad: Term, out: Term, x: Term, axis: int) -> Part:
    return Term(graph.scan("sum", grad.flipped(axis).node, axis)).flipped(axis).node


def _running_product(grad: Term, out: Term, x: Term, axis: int) -> Part:
    """Solves `later[i] = grad[i] + x[i + 1] * later[i + 1]` by doubling, since dividing by `x` fails at its zeros."""
    later, factor, span = grad, _shifted(x, axis, 1, 0), 1
    while span < x.shape[axis]:
        later, factor = later + factor * _shifted(later, axis, span, 0), factor * _shifted(factor, axis, span, 0)
        span *= 2
    return (later * _shifted(out, axis, -1, 1)).node


def _running_extreme(grad: Term, out: Term, x: Term, axis: int) -> Part:
    latest = graph.scan("max", where(x.equals(out) | call("isnan", x), _places(x, axis), 0).node, axis)
    return Scattered(addresses_along(latest, axis, x.shape), grad.node)


SCANS: dict[str, Callable[[Term, Term, Term, int], Part]] = {
    "sum": _running_sum,
    "prod": _running_product,
    "min": _running_extreme,
    "max": _running_extreme,
}


def scan(grad: Node, step: Step[Scan]) -> list[Part]:
    return [SCANS[step.attr.op](Term(grad), Term(step.out), Term(step.args[0]), step.attr.axis)]

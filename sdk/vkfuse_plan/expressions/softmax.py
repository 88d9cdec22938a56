"""Softmax as a graph, and reading one back."""

import math
from typing import NamedTuple

from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.expressions import idioms
from vkfuse_plan.expressions.idioms import Axes, Equals, under
from vkfuse_plan.expressions.refs import Ref, ref_to
from vkfuse_plan.graph import Node, apply


class Softmax(NamedTuple):
    x: Ref
    axes: Axes
    is_masked: bool


def softmax_of(x: Node, axes: Axes, *, is_masked: bool = False) -> Node:
    """If `is_masked`, a row of nothing but -inf gives zeros and not NaN."""
    largest = graph.reduce("max", x, axes, keepdims=True)
    if is_masked:
        largest = graph.where(apply("equal", largest, -math.inf), 0, largest)
    powers = apply("exp", apply("subtract", x, largest))
    total = graph.reduce("sum", powers, axes, keepdims=True)
    # The largest term is 1, so only a masked row sums to less.
    return apply("multiply", powers, apply("reciprocal", apply("maximum", total, 1) if is_masked else total))


def _unguarded(largest: Ref, total: Ref, equals: Equals) -> tuple[Ref, Ref] | None:
    """The two statistics under the guards of a masked softmax."""
    if not ((choice := under(largest, "where")) and (bound := under(total, "maximum"))):
        return None
    if not (test := under(choice[0], "equal")) or test[0] != choice[2]:
        return None
    numbers = (test[1], -math.inf), (choice[1], 0), (bound[1], 1)
    return (choice[2], bound[0]) if all(equals(ref.node, value) for ref, value in numbers) else None


def _axes_of(statistic: Ref, op: str, terms: Ref) -> Axes | None:
    """Narrow terms are reduced in float32."""
    is_narrow = dtypes.is_narrow(terms.node.dtype)
    found = idioms.statistic(
        (*under(statistic, ops.CAST), statistic)[0] if is_narrow else statistic, op, terms.layout.shape
    )
    if found is None or found[0].dtype != dtypes.working(terms.node.dtype):
        return None
    return found[1] if ref_to(idioms.uncast(found[0]) if is_narrow else found[0]) == terms else None


def softmax_in(ref: Ref, equals: Equals) -> Softmax | None:
    """Only one that subtracts the largest term: any other overflows in its own way."""
    for powers, total in idioms.quotients(ref, equals):
        if (exponent := under(powers, "exp")) and (difference := under(exponent[0], "subtract")):
            x, largest = difference
            plain = _unguarded(largest, total, equals)
            largest, total = plain or (largest, total)
            if (axes := _axes_of(largest, "max", x)) is not None and axes == _axes_of(total, "sum", powers):
                return Softmax(x, axes, plain is not None)
    return None

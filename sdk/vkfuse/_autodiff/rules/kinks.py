"""Composites whose primitives would give NaN, or another share than PyTorch, exactly at a kink."""

from vkfuse._core.tape import with_gradient
from vkfuse_plan import graph
from vkfuse_plan.expressions.terms import Term, call, summed_to, where
from vkfuse_plan.graph import Node


def _by_root(grad: Node, out: Node, _: Node) -> list[Node]:
    is_zero = Term(out).equals(0)
    return [where(is_zero, 0, Term(grad) / where(is_zero, 1, Term(out) + Term(out))).node]


def length(squared: Node) -> Node:
    """The root of a sum of squares. At zero it is least, so its gradient is zero."""
    return with_gradient(graph.apply("sqrt", squared), [squared], _by_root)


def power_norm(norm: Node, sizes: Node, kept: tuple[int, ...], order: float) -> Node:
    """`norm` is that of this order over the axes of `sizes` which have length one in `kept`."""

    def rule(grad: Node, out: Node, sizes: Node) -> list[Node]:
        whole = Term(out).reshape(*kept)
        is_flat = Term(sizes).equals(0) | whole.equals(0)
        share = where(is_flat, 1, Term(sizes)) / where(is_flat, 1, whole)
        return [where(is_flat, 0, Term(grad).reshape(*kept) * call("pow", share, order - 1)).node]

    return with_gradient(norm, [sizes], rule)


def first_at_ties(extreme: Node) -> Node:
    """A `minimum` or a `maximum` whose first operand gets the whole gradient where the two are equal."""
    beats = "less" if extreme.op == "minimum" else "greater"

    def rule(grad: Node, _: Node, first: Node, second: Node) -> list[Node]:
        is_second = graph.apply(beats, second, first)
        by_first, by_second = graph.where(is_second, 0, grad), graph.where(is_second, grad, 0)
        return [summed_to(by_first, first.shape), summed_to(by_second, second.shape)]

    return with_gradient(extreme, extreme.args, rule)

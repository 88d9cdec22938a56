"""The diagonal of `q.T @ g @ q`, without the rest."""

from collections.abc import Iterator, Sequence

from vkfuse_plan import graph, layout, ops, plan
from vkfuse_plan.attributes import Reduction
from vkfuse_plan.composites import Composite, Example, Gradients, Normal, Recogniser, check_floats
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.expressions import idioms
from vkfuse_plan.expressions.terms import Term
from vkfuse_plan.graph import Node


def _shape(q: ArrayType, g: ArrayType) -> list[ArrayType]:
    check_floats("explained_variance", q.dtype, g)
    return [ArrayType(q.shape[1:], q.dtype)]


def _define(q: Node, g: Node) -> list[Node]:
    return [graph.reduce("sum", graph.apply("multiply", q, graph.matmul(g, q)), (0,))]


def _gradient(grad: Term, results: Sequence[Term], q: Term, g: Term) -> Gradients:
    return {0: grad * ((g + g.mT) @ q), 1: grad * q @ q.mT}


def _quadratic_forms(node: Node, context: idioms.Context) -> Iterator[tuple[Node, Node, Node]]:
    """Each way to read `node` as the diagonal of `left @ g @ q`."""
    if node.op == ops.VIEW and context.sole(outer := node.args[0], ops.MATMUL) and len(outer.shape) == 2:
        if node.attr == layout.diagonal(outer.shape):
            a, b = outer.args
            if context.sole(a, ops.MATMUL):
                yield a.args[0], a.args[1], b
            if context.sole(b, ops.MATMUL):
                yield a, b.args[0], b.args[1]
    elif node.op == "sum" and context.sole(terms := node.args[0], "multiply") and len(terms.shape) == 2:
        for other, product in (terms.args, terms.args[::-1]):
            if context.sole(product, ops.MATMUL) and other.shape == product.shape:
                if node.attr == Reduction((0,), 0):
                    yield graph.transpose(other), product.args[0], product.args[1]
                elif node.attr == Reduction((1,), 0):
                    yield product.args[0], product.args[1], graph.transpose(other)


def _find(node: Node, context: idioms.Context) -> Node | None:
    for left, g, q in _quadratic_forms(node, context):
        if idioms.is_transpose(left, q) and node.size == q.shape[1]:
            return EXPLAINED_VARIANCE(q, g)[0]
    return None


def _examples(normal: Normal) -> Iterator[Example]:
    yield "a matrix that is not symmetric", [normal(45, 7), normal(45, 45)], {}


_RECOGNISER = Recogniser((ops.VIEW, "sum"), _find)
EXPLAINED_VARIANCE = Composite(
    "explained_variance", _shape, _define, [_gradient], _RECOGNISER, _examples, group=plan.ExplainedVarianceGroup
)

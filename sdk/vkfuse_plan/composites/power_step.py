"""`p = a @ b`, then `p / sqrt((p ** 2).sum(axis=0) + eps)`."""

from collections.abc import Iterator, Sequence

import numpy as np

from vkfuse_plan import dtypes, graph, layout, ops, plan
from vkfuse_plan.composites import Composite, Example, Gradients, Normal, Recogniser, check_floats
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.expressions import idioms, refs
from vkfuse_plan.expressions.lengths import euclidean_length
from vkfuse_plan.expressions.refs import Ref
from vkfuse_plan.expressions.terms import Term, call, summed_to
from vkfuse_plan.graph import Node

# From the longest spelling down to its product: multiply, divide, sqrt, add, sum, square.
_MAX_STEPS = 6


def _shape(a: ArrayType, b: ArrayType, *, eps: ArrayType) -> list[ArrayType]:
    check_floats("power_step", a.dtype, b, eps)
    return [ArrayType((a.shape[0], b.shape[1]), a.dtype)]


def _define(a: Node, b: Node, *, eps: Node) -> list[Node]:
    product = graph.matmul(a, b)
    return [graph.apply("divide", product, euclidean_length(product, (0,), eps))]


def _formula(a: Node, b: Node, *, eps: Node) -> list[Node]:
    """The squares of float32 may leave its range where the length does not."""
    p = Term(graph.cast(graph.matmul(a, b), dtypes.FLOAT64))
    return [graph.cast((p / call("sqrt", call("square", p).reduce("sum", 0) + Term(eps))).node, a.dtype)]


def _gradient(grad: Term, results: Sequence[Term], a: Term, b: Term, *, eps: Term) -> Gradients:
    (out,), length = results, Term(euclidean_length((a @ b).node, (0,), eps.node))
    aligned = (grad * out).reduce("sum", 0)
    by_product = (grad - out * aligned) / length
    by_eps = summed_to((-0.5 * aligned / length / length).node, ())
    return {0: by_product @ b.mT, 1: a.mT @ by_product, "eps": Term(by_eps)}


def _is_columns(ref: Ref) -> bool:
    """Whether `ref` reads a matrix as it stands, or a matrix of one column as a vector."""
    shape = ref.node.shape
    return len(shape) == 2 and (idioms.is_whole(ref) or (shape[1] == 1 and ref.layout == layout.dense(shape[:1])))


def _is_squared_length(total: Ref, columns: Ref) -> bool:
    """Whether `total` holds, beside each element of `columns`, the sum of the squares of that element's column."""
    is_single = columns.node.shape[1] == 1
    if total.node.op == ops.MATMUL:
        a, b = total.node.args
        return is_single and b is columns.node and idioms.is_transpose(a, b)
    if (found := idioms.statistic(total, "sum", columns.layout.shape)) is None:
        return False
    squares, axes = found
    is_down_columns = axes == (0,) or (is_single and axes == (0, 1))
    return is_down_columns and squares.op == "square" and refs.ref_to(squares.args[0]) == columns


def _find(node: Node, context: idioms.Context) -> Node | None:
    for top, bottom, gain in idioms.over_root(refs.ref_to(node), context.equals):
        product = top.node
        if gain is not None or product.op != ops.MATMUL or not _is_columns(top):
            continue
        for total, eps in idioms.beside_number(bottom, "add"):
            if _is_squared_length(total, top) and context.is_private(product, node, _MAX_STEPS):
                return POWER_STEP(*product.args, eps=eps or graph.constant(0, node.dtype))[0]
    return None


def _examples(normal: Normal) -> Iterator[Example]:
    yield "a step", [normal(39, 45), normal(45, 7)], {"eps": np.float32(0.5)}


_RECOGNISER = Recogniser(("multiply", "divide"), _find)
POWER_STEP = Composite(
    "power_step", _shape, _define, [_gradient], _RECOGNISER, _examples, _formula, group=plan.PowerStepGroup
)

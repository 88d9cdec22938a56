"""Rules of the matrix product and the convolution."""

import math

from vkfuse._autodiff.rules.steps import Step
from vkfuse_plan import graph, layout
from vkfuse_plan.attributes import Convolution
from vkfuse_plan.expressions import convolution
from vkfuse_plan.graph import Node


def unstacked(x: Node) -> Node:
    """An operand of a product without the copies that broadcasting made of its matrices."""
    if len(x.shape) == 2:
        return x
    base, (shape, strides, offset) = graph.peel(x)
    lengths = [n if stride else 1 for n, stride in zip(shape[:-2], strides, strict=False)]
    return graph.view(base, layout.Layout((*lengths, *shape[-2:]), strides, offset))


def _folded(x: Node, axes: dict[int, int]) -> Node:
    """The matrices along these axes of the stack, which have these lengths, one below the other."""
    x, rank = graph.broadcast_to(x, tuple(axes.get(axis, n) for axis, n in enumerate(x.shape))), len(x.shape)
    others = [axis for axis in range(rank - 2) if axis not in axes]
    moved = graph.view(x, layout.permuted(layout.dense(x.shape), [*others, *axes, rank - 2, rank - 1]))
    rows = math.prod(x.shape[axis] for axis in (*axes, -2))
    return graph.reshape(moved, (*(x.shape[axis] for axis in others), rows, x.shape[-1]))


def _contracted(left: Node, right: Node, operand: Node) -> Node:
    """`left.mT @ right`, summed over the stack's axes that share `operand`, without a matrix for each of them."""
    stack = map(max, left.shape[:-2], right.shape[:-2])
    shared = {axis: n for axis, n in enumerate(stack) if operand.shape[axis] < n}
    if shared:
        left, right = _folded(left, shared), _folded(right, shared)
    # The gradient of `w.T` is made as a transposed view too, so that the gradient of `w` is a product's own result.
    row_stride, column_stride = graph.peel(operand)[1].strides[-2:]
    if 0 < row_stride < column_stride:
        product = graph.transpose(graph.matmul(graph.transpose(right), left))
    else:
        product = graph.matmul(graph.transpose(left), right)
    return graph.reshape(product, operand.shape)


def matmul(grad: Node, step: Step[None]) -> list[Node | None]:
    a, b = step.args
    grad = graph.cast(grad, a.dtype)  # a layer takes a product of float16 as float32
    return [
        _contracted(graph.transpose(grad), graph.transpose(b), a) if step.wanted[0] else None,
        _contracted(a, grad, b) if step.wanted[1] else None,
    ]


def convolved(grad: Node, step: Step[Convolution]) -> tuple[Node, Node]:
    (x, w), windows = step.args, step.attr.windows
    grad = graph.cast(grad, x.dtype)
    return convolution.spread(grad, w, windows, x.shape[3:]), convolution.weight_gradient(grad, x, w, windows)

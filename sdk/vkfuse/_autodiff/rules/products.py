"""Rules of the matrix product and the convolution."""

import math
from collections.abc import Sequence

from vkfuse._autodiff.rules.steps import Step
from vkfuse_plan import graph, layout
from vkfuse_plan.attributes import Convolution
from vkfuse_plan.expressions import convolution
from vkfuse_plan.expressions.terms import Term
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Window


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


def _spread_by_phase(grad: Node, x: Node, w: Node, windows: Sequence[Window]) -> Node:
    """The gradient of `x`, if the strides divide the taps. Each place within a stride is a channel with its own taps.

    As a convolution of `grad` spaced out by the strides, all but one term in every stride by stride would be zero.
    """
    (down, along), (groups, filters, depth, *taps) = windows, w.shape
    batch, _, _, height, width = x.shape
    own_taps = taps[0] // down.stride, taps[1] // along.stride
    apart = layout.dense((groups, filters, depth, own_taps[0], down.stride, own_taps[1], along.stride))
    by_phase = graph.view(w, layout.permuted(apart, (0, 1, 2, 4, 6, 3, 5)))
    rows, columns = -(-(height + down.padding) // down.stride), -(-(width + along.padding) // along.stride)
    phases = convolution.transposed(
        grad,
        graph.reshape(by_phase, (groups, filters, depth * down.stride * along.stride, *own_taps)),
        [Window(1, 0, 1)] * 2,
        (rows, columns),
    )
    planes = layout.dense((batch * groups * depth, down.stride, along.stride, rows, columns))
    woven = graph.view(phases, layout.permuted(planes, (0, 3, 1, 4, 2)))
    padded = Term(woven).reshape(batch, groups, depth, rows * down.stride, columns * along.stride)
    return padded.part(3, down.padding, down.padding + height).part(4, along.padding, along.padding + width).node


def convolved(grad: Node, step: Step[Convolution]) -> tuple[Node, Node]:
    (x, w), windows = step.args, step.attr.windows
    grad = graph.cast(grad, x.dtype)
    by_x, by_w = convolution.gradients(grad, x, w, windows)
    has_phases = any(each.stride > 1 for each in windows) and all(
        each.dilation == each.spacing == 1 and each.padding >= 0 and taps % each.stride == 0
        for each, taps in zip(windows, w.shape[3:], strict=True)
    )
    return _spread_by_phase(grad, x, w, windows) if has_phases else by_x, by_w

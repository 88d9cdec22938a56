"""The convolution primitive. Its gradients are convolutions again, of views of the same arrays."""

from collections.abc import Sequence

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.attributes import Convolution
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Window


def convolve(x: Node, w: Node, windows: Sequence[Window], size: Sequence[int]) -> Node:
    """As `plan.ConvolutionGroup` says, for arrays of one floating dtype. `size` is the result's height and width."""
    shape = (x.shape[0], *w.shape[:2], *size)
    if 0 in (*x.shape, *w.shape, *size):
        return graph.full(shape, 0, x.dtype)
    down, along = windows
    return Node(ops.CONVOLUTION, (x, w), shape, x.dtype, Convolution((down, along)))


def _swapped(node: Node, *order: int) -> Node:
    return graph.view(node, layout.permuted(layout.dense(node.shape), (*order, 3, 4)))


def _flipped(w: Node) -> Node:
    *outer, down, along = layout.dense(w.shape).strides
    return graph.view(w, layout.strided(w.shape, (*outer, -down, -along), w.shape[3] * w.shape[4] - 1))


def transposed(y: Node, w: Node, windows: Sequence[Window], size: Sequence[int]) -> Node:
    """Each element of `y` spread back over its window, onto images of `size`."""
    back = [
        Window(each.spacing, (taps - 1) * each.dilation - each.padding, each.dilation, each.stride)
        for each, taps in zip(windows, w.shape[3:], strict=True)
    ]
    return convolve(y, _swapped(_flipped(w), 0, 2, 1), back, size)


def gradients(grad: Node, x: Node, w: Node, windows: Sequence[Window]) -> tuple[Node, Node]:
    # For the weights, the batch is what is summed over, and taps and outputs change places.
    across = [Window(each.dilation, each.padding, each.stride, each.spacing) for each in windows]
    of_weights = convolve(_swapped(x, 2, 1, 0), _swapped(grad, 1, 2, 0), across, w.shape[3:])
    return transposed(grad, w, windows, x.shape[3:]), _swapped(of_weights, 1, 2, 0)

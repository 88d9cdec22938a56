"""The convolution primitive. Its gradients are convolutions again, of views of the same arrays."""

from collections.abc import Sequence

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.attributes import Convolution
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions.terms import Term
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Window


def convolve(x: Node, w: Node, windows: Sequence[Window], size: Sequence[int], dtype: DType | None = None) -> Node:
    """As `plan.ConvolutionGroup` says, for arrays of one floating dtype. `size` is the result's height and width.

    `dtype` may be the arrays' working dtype, which leaves the sums unrounded.
    """
    shape, dtype = (x.shape[0], *w.shape[:2], *size), x.dtype if dtype is None else dtype
    if 0 in (*x.shape, *w.shape, *size):
        return graph.full(shape, 0, dtype)
    down, along = windows
    return Node(ops.CONVOLUTION, (x, w), shape, dtype, Convolution((down, along)))


def _swapped(node: Node, *order: int) -> Node:
    return graph.view(node, layout.permuted(layout.dense(node.shape), (*order, 3, 4)))


def _flipped(w: Node) -> Node:
    *outer, down, along = layout.dense(w.shape).strides
    return graph.view(w, layout.strided(w.shape, (*outer, -down, -along), w.shape[3] * w.shape[4] - 1))


def transposed(y: Node, w: Node, windows: Sequence[Window], size: Sequence[int], dtype: DType | None = None) -> Node:
    """Each element of `y` spread back over its window, onto images of `size`."""
    back = [
        Window(each.spacing, (taps - 1) * each.dilation - each.padding, each.dilation, each.stride)
        for each, taps in zip(windows, w.shape[3:], strict=True)
    ]
    return convolve(y, _swapped(_flipped(w), 0, 2, 1), back, size, dtype)


def spread(y: Node, w: Node, windows: Sequence[Window], size: Sequence[int], dtype: DType | None = None) -> Node:
    """The same as `transposed`. If the strides divide the taps, each place within one is a channel with its own taps.

    As a convolution of `y` spaced out by the strides, all but one term in every stride by stride would be zero.
    """
    (down, along), (groups, filters, depth, *taps), batch, (height, width) = windows, w.shape, y.shape[0], size
    has_phases = any(each.stride > 1 for each in windows) and all(
        each.dilation == each.spacing == 1 and each.padding >= 0 and count % each.stride == 0
        for each, count in zip(windows, taps, strict=True)
    )
    if not has_phases:
        return transposed(y, w, windows, size, dtype)
    own_taps = taps[0] // down.stride, taps[1] // along.stride
    apart = layout.dense((groups, filters, depth, own_taps[0], down.stride, own_taps[1], along.stride))
    by_phase = graph.view(w, layout.permuted(apart, (0, 1, 2, 4, 6, 3, 5)))
    rows, columns = -(-(height + down.padding) // down.stride), -(-(width + along.padding) // along.stride)
    phases = transposed(
        y,
        graph.reshape(by_phase, (groups, filters, depth * down.stride * along.stride, *own_taps)),
        [Window(1, 0, 1)] * 2,
        (rows, columns),
        dtype,
    )
    planes = layout.dense((batch, groups * depth, down.stride, along.stride, rows, columns))
    woven = graph.view(phases, layout.permuted(planes, (0, 1, 4, 2, 5, 3)))
    padded = Term(woven).reshape(batch, groups, depth, rows * down.stride, columns * along.stride)
    return padded.part(3, down.padding, down.padding + height).part(4, along.padding, along.padding + width).node


def weight_gradient(grad: Node, x: Node, w: Node, windows: Sequence[Window]) -> Node:
    """The batch is what is summed over, and taps and outputs change places."""
    across = [Window(each.dilation, each.padding, each.stride, each.spacing) for each in windows]
    return _swapped(convolve(_swapped(x, 2, 1, 0), _swapped(grad, 1, 2, 0), across, w.shape[3:]), 1, 2, 0)

"""Rules of the matrix product, the convolution and the four fused entry points."""

import math
from collections.abc import Sequence

from vkfuse._gradients.steps import Step
from vkfuse_plan import convolution, formulas, graph, layout
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Window
from vkfuse_plan.terms import Term, call, centred, pow_by_base, pow_by_exponent, summed_to, where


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


def matmul(grad: Node, step: Step) -> list[Node | None]:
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


def convolved(grad: Node, step: Step) -> tuple[Node, Node]:
    # The windows come from the step: a result that has been evaluated no longer has them.
    (x, w), windows = step.args, step.attr
    grad = graph.cast(grad, x.dtype)
    by_x, by_w = convolution.gradients(grad, Node(step.op, step.args, grad.shape, grad.dtype, windows), x, w)
    has_phases = any(each.stride > 1 for each in windows) and all(
        each.dilation == each.spacing == 1 and each.padding >= 0 and taps % each.stride == 0
        for each, taps in zip(windows, w.shape[3:], strict=True)
    )
    return _spread_by_phase(grad, x, w, windows) if has_phases else by_x, by_w


def _about_mean(x: Term, weights: Term | None, ddof: float) -> tuple[Term, Term]:
    """`x` less the weighted mean of each column, and the covariance's divisor."""
    centre, error, _, divisor = formulas.centring(x.node, None if weights is None else weights.node, ddof, "propagate")
    return x - Term(centre) - Term(error), Term(divisor)


def _whole_rows(grad: Term, out: Term, x: Term, weights: Term | None, ddof: float) -> tuple[Term, Term]:
    """The mean's own gradient cancels, since the weighted, centred columns add up to zero."""
    spread, divisor = _about_mean(x, weights, ddof)
    scaled = grad / divisor
    pulled = spread @ (scaled + scaled.mT)
    by_weight = 0.5 * (spread * pulled).reduce("sum", 1) - (scaled * out).reduce("sum", 0, 1)
    return pulled if weights is None else pulled * weights, by_weight


def _pairs(grad: Term, out: Term, x: Term, weights: Term | None, ddof: float) -> tuple[Term, Term]:
    """`means[i, j]` is the mean of column `i` over the rows that also have column `j`."""
    is_missing = ~call("isfinite", x)
    present = (~is_missing).like(x)
    counts, filled = present if weights is None else present * weights, where(is_missing, 0, x)
    total = counts.reduce("sum", 0)
    spread = where(is_missing, 0, filled - (filled * counts).reduce("sum", 0) / where(total > 0, total, 1))
    pairs = counts.mT @ present
    is_defined = pairs > max(ddof, 0)
    means = (spread * counts).mT @ present / where(is_defined, pairs, 1)
    scaled = where(is_defined, grad / where(is_defined, pairs - ddof, 1), 0)
    both = scaled + scaled.mT
    pulled, shift = spread @ both, present @ (both * means)
    rest = present @ (scaled * (means * means.mT - where(is_defined, out, 0)))
    by_weight = (spread * (0.5 * pulled - shift) + present * rest).reduce("sum", 1)
    return where(is_missing, 0, (pulled - shift) * counts), by_weight


def covariance(grad: Node, step: Step) -> list[Node]:
    (ddof, nan_policy), out, given = step.attr, Term(step.out), Term(step.args[0])
    x = given.like(out)
    weights = Term(step.args[1]).reshape(x.shape[0], 1) if step.args[1:] else None
    if nan_policy == "omit":
        is_omitted = call("isnan", x).reduce("max", 1)
        kept = (~is_omitted).like(x) if weights is None else where(is_omitted, 0, weights)
        found = _whole_rows(Term(grad), out, where(is_omitted, 0, x), kept, ddof)
        by_x, by_weight = (where(is_omitted, 0, each) for each in found)
    else:
        by_x, by_weight = (_pairs if nan_policy == "pairwise" else _whole_rows)(Term(grad), out, x, weights, ddof)
    return [by_x.like(given).node, by_weight.reshape(x.shape[0]).node][: len(step.args)]


def image_normalize(grad: Node, step: Step) -> list[Node | None]:
    (axes, names), out, given = step.attr, Term(step.out), Term(step.args[0])
    numbers = dict(zip(names, map(Term, step.args[1:]), strict=True))
    x, by_shifted, found = given.like(out), Term(grad), {}
    scale = 1 / call("sqrt", x.reduce("var", *axes) + numbers["eps"])
    unit = centred(x, axes) * scale
    if "gamma" in numbers:
        shifted = unit * numbers["gain"] + numbers["bias"]
        is_clamped = shifted <= 0
        operands = by_shifted, out, where(is_clamped, 1, shifted), numbers["gamma"]
        found["gamma"] = pow_by_exponent(*operands)
        by_shifted = where(is_clamped, 0, pow_by_base(*operands) or 0.0).like(out)
        by_shifted = Term(graph.broadcast_to(by_shifted.node, x.shape))
    aligned = (by_shifted * unit).reduce("mean", *axes)
    count, gained = x.node.size // aligned.node.size, scale * numbers["gain"]
    found |= {"eps": aligned * gained * scale * (-0.5 * count), "gain": aligned * count, "bias": by_shifted}
    by_x = (by_shifted - by_shifted.reduce("mean", *axes) - unit * aligned) * gained
    return [by_x.like(given).node, *(summed_to(found[name].node, ()) for name in names)]


def power_step(grad: Node, step: Step) -> list[Node]:
    (a, b, eps), out = map(Term, step.args), Term(step.out)
    length = Term(formulas.euclidean_length((a @ b).node, (0,), eps.node))
    aligned = (Term(grad) * out).reduce("sum", 0)
    by_product = (Term(grad) - out * aligned) / length
    return [(by_product @ b.mT).node, (a.mT @ by_product).node, summed_to((-0.5 * aligned / length / length).node, ())]


def explained_variance(grad: Node, step: Step) -> list[Node]:
    q, g = map(Term, step.args)
    return [(Term(grad) * ((g + g.mT) @ q)).node, (Term(grad) * q @ q.mT).node]

"""Convolutions over one to three axes, and their transposes, all on the primitive for two."""

import math
import operator
from collections.abc import Sequence

from vkfuse._array import Array, Like
from vkfuse._functions.shapes import moveaxis
from vkfuse.nn._arguments import AXES, Lengths, Operands, image_size, lengths
from vkfuse.nn._layers import biased, factors
from vkfuse_plan import graph
from vkfuse_plan.expressions import convolution, indexed
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Window

_POINT = Window(1, 0, 1)


def _planes_as_channels(x: Node, window: Window, taps: int, outputs: int) -> Node:
    """(batch, groups, channels, *volume) as (batch * outputs, groups, channels * taps, height, width).

    The planes under a window along the depth become channels, so that one convolution of images sums over them too.
    """
    batch, groups, channels, depth, *image = x.shape
    starts = apply("subtract", apply("multiply", graph.positions(outputs), window.stride), window.padding)
    offsets = apply("multiply", graph.positions(taps), window.dilation)
    places = apply("add", graph.reshape(starts, (1, outputs, 1, 1, 1, 1, 1)), graph.reshape(offsets, (taps, 1, 1)))
    index = apply("minimum", apply("maximum", apply("floor_divide", places, window.spacing), 0), depth - 1)
    shape = (batch * outputs, groups, channels * taps, *image)
    if 0 in x.shape:
        return graph.full(shape, 0, x.dtype)
    table = graph.move_axis(graph.reshape(x, (batch, groups, channels, 1, depth, *image)), 3, 1)
    planes = indexed.take_along(table, index, 4, check=False)
    is_plane = apply("equal", apply("multiply", index, window.spacing), places)
    return graph.reshape(graph.where(is_plane, planes, 0), shape)


def _finished(given: Operands, product: Node, size: Sequence[int]) -> Array:
    """From (images, groups, filters, height, width), with the bias, to the layout of the input."""
    _, groups, filters, *_ = product.shape
    batch, bias = given.x.shape[: -len(size) - 1], given.parameter("bias", (groups * filters,), (groups, filters, 1, 1))
    if len(size) < 3:
        return biased(given, product, bias, (*batch, groups * filters, *size))
    return moveaxis(biased(given, product, bias, (*batch, size[0], groups * filters, *size[1:])), -4, -3).copy()


def kernel_size(given: Operands, rank: int, channels: str) -> Shape:
    """The taps of the weight, whose first two axes are described by `channels`."""
    shape = given.needed("weight", given.dtype).shape
    if len(shape) != rank + 2 or 0 in shape[2:]:
        raise ValueError(f"{given.name}: weight {shape} must be ({channels}, {AXES[rank]})")
    return shape[2:]


def convolved(given: Operands, groups: int, windows: Sequence[Window], size: Sequence[int]) -> Array:
    """The input under the weight, with one window and one length of the result for each axis."""
    (x, w), name, rank = factors(given), given.name, len(windows)
    channels, (filters, depth, *taps) = x.shape[-rank - 1], w.shape
    if groups < 1 or channels % groups or filters % groups:
        raise ValueError(f"{name}: {channels} channels and {filters} filters do not both divide into {groups} groups")
    if depth * groups != channels:
        raise ValueError(
            f"{name}: weight {w.shape} with groups={groups} takes {depth * groups} channels, not {channels}"
        )
    x = graph.reshape(x, (math.prod(x.shape[: -rank - 1]), groups, depth, *[1] * (2 - rank), *x.shape[-rank:]))
    if rank == 3:
        x = _planes_as_channels(x, windows[0], taps[0], size[0])
    w = graph.reshape(w, (groups, filters // groups, x.shape[2], *(1, *taps)[-2:]))
    return _finished(given, convolution.convolve(x, w, (_POINT, *windows)[-2:], (1, *size)[-2:]), size)


def spread(given: Operands, groups: int, windows: Sequence[Window], size: Sequence[int]) -> Array:
    """The transpose of `convolved`: each element of the input times the weight, added up over a result of `size`."""
    (x, w), name, rank = factors(given), given.name, len(windows)
    channels, filters, *taps = w.shape
    if x.shape[-rank - 1] != channels:
        raise ValueError(f"{name}: weight {w.shape} takes {channels} channels, not {x.shape[-rank - 1]}")
    if groups < 1 or channels % groups:
        raise ValueError(f"{name}: {channels} channels do not divide into {groups} groups")
    if min(size) < 1:
        raise ValueError(f"{name}: the padding leaves nothing of the result, whose size would be {tuple(size)}")
    batch = math.prod(x.shape[: -rank - 1])
    x = graph.reshape(x, (batch, groups, channels // groups, *[1] * (2 - rank), *x.shape[-rank:]))
    if rank == 3:
        deep = windows[0]
        x = _planes_as_channels(x, Window(1, -deep.padding, -deep.dilation, deep.stride), taps[0], size[0])
        w = graph.move_axis(w, 2, 1)
    w = graph.reshape(w, (groups, x.shape[2], filters, *(1, *taps)[-2:]))
    # The bias may meet the sums only after they have been stored, and they must not be rounded before that.
    dtype = given.working if "bias" in given.others else given.dtype
    return _finished(given, convolution.spread(x, w, (_POINT, *windows)[-2:], (1, *size)[-2:], dtype), size)


def _paddings(name: str, padding: Lengths | str, spans: list[int], strides: Shape) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(n, n) for n in lengths(name, "padding", padding, 0, len(spans))]
    if padding not in ("same", "valid"):
        raise ValueError(f"{name}: padding must be 'same', 'valid' or numbers, not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise ValueError(f"{name}: padding='same' needs a stride of 1, not {strides}")
    return [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]


def _conv(
    rank: int, input: Like, weight: Like, bias: "Like | None", stride: Lengths, padding: Lengths | str,
    dilation: Lengths, groups: int,
) -> Array:  # fmt: skip
    name = f"conv{rank}d"
    given = Operands(name, input, weight=weight, bias=bias)
    image, taps = image_size(name, given.x.shape, rank), kernel_size(given, rank, "filters, channels / groups")
    strides, gaps = lengths(name, "stride", stride, count=rank), lengths(name, "dilation", dilation, count=rank)
    spans = [(n - 1) * gap + 1 for n, gap in zip(taps, gaps, strict=True)]
    paddings = _paddings(name, padding, spans, strides)
    padded = [n + sum(each) for n, each in zip(image, paddings, strict=True)]
    if any(map(operator.gt, spans, padded)):
        raise ValueError(f"{name}: the kernel spans {tuple(spans)}, more than the padded input's {tuple(padded)}")
    size = [(n - span) // step + 1 for n, span, step in zip(padded, spans, strides, strict=True)]
    windows = list(map(Window, strides, [before for before, _ in paddings], gaps))
    return convolved(given, operator.index(groups), windows, size)


def _conv_transpose(
    rank: int, input: Like, weight: Like, bias: "Like | None", stride: Lengths, padding: Lengths,
    output_padding: Lengths, groups: int, dilation: Lengths,
) -> Array:  # fmt: skip
    name = f"conv_transpose{rank}d"
    given = Operands(name, input, weight=weight, bias=bias)
    image, taps = image_size(name, given.x.shape, rank), kernel_size(given, rank, "channels, filters / groups")
    strides, gaps = lengths(name, "stride", stride, count=rank), lengths(name, "dilation", dilation, count=rank)
    windows = list(map(Window, strides, lengths(name, "padding", padding, 0, rank), gaps))
    extras = lengths(name, "output_padding", output_padding, 0, rank)
    if any(map(operator.ge, extras, map(max, strides, gaps))):
        raise ValueError(f"{name}: output_padding {extras} must be less than stride {strides} or dilation {gaps}")
    size = [
        (n - 1) * each.stride + (count - 1) * each.dilation + 1 + extra - 2 * each.padding
        for n, count, each, extra in zip(image, taps, windows, extras, strict=True)
    ]
    return spread(given, operator.index(groups), windows, size)


def conv1d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths | str = 0,
    dilation: Lengths = 1, groups: int = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, length), and `weight` (filters, channels / groups, *taps)."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths | str = 0,
    dilation: Lengths = 1, groups: int = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, height, width), and `weight` (filters, channels / groups, *taps)."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths | str = 0,
    dilation: Lengths = 1, groups: int = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, depth, height, width), and `weight` (filters, channels / groups, *taps)."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths = 0,
    output_padding: Lengths = 0, groups: int = 1, dilation: Lengths = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, length), and `weight` (channels, filters / groups, *taps)."""
    return _conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths = 0,
    output_padding: Lengths = 0, groups: int = 1, dilation: Lengths = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, height, width), and `weight` (channels, filters / groups, *taps)."""
    return _conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths = 0,
    output_padding: Lengths = 0, groups: int = 1, dilation: Lengths = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, depth, height, width), and `weight` (channels, filters / groups, *taps)."""
    return _conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)

"""Convolutions, their transposes, and Col2Im."""

import math

import vkfuse as vf
from vkfuse._array import Array, wrap
from vkfuse.nn._arguments import AXES, Operands
from vkfuse.nn._convolutions import convolved, spread
from vkfuse.onnx._operators.layers.windows import AutoPad, Ints, for_each, padding_before, sweeps_of
from vkfuse.onnx._operators.limits import Typed, limited
from vkfuse.onnx._operators.values import Known, Operators, Unsupported, integers
from vkfuse_plan import graph
from vkfuse_plan.expressions import indexed
from vkfuse_plan.plan import Window


def _taps(name: str, x: Array, w: Array, kernel_shape: Ints) -> Ints:
    if x.ndim != w.ndim or x.ndim < 3 or 0 in w.shape[2:] or (kernel_shape and kernel_shape != w.shape[2:]):
        raise ValueError(f"{name}: weights {w.shape} do not fit input {x.shape} and kernel_shape {kernel_shape}")
    return w.shape[2:]


def few_axes(x: Typed, *_: object, kernel_shape: Ints = (), **__: object) -> None:
    if (count := max(len(x.shape or ()) - 2, len(kernel_shape))) > max(AXES):
        raise Unsupported(f"over {count} spatial axes, and not one to three")


@limited(few_axes)
def conv(
    x: Array, w: Array, bias: Array | None = None, *, auto_pad: AutoPad = "NOTSET", dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    sweeps = sweeps_of("Conv", x.shape[2:], _taps("Conv", x, w, kernel_shape), strides, pads, dilations, auto_pad)
    windows = [Window(each.stride, each.before, each.dilation) for each in sweeps]
    return convolved(Operands("Conv", x, weight=w, bias=bias), group, windows, [each.outputs for each in sweeps])


@limited(few_axes)
def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, auto_pad: AutoPad = "NOTSET", dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), output_padding: Ints = (), output_shape: Ints = (), pads: Ints = (),
    strides: Ints = (),
) -> Array:  # fmt: skip
    name, rank, windows, size = "ConvTranspose", x.ndim - 2, [], []
    taps, extras = _taps(name, x, w, kernel_shape), for_each(name, "output_padding", output_padding, rank, 0)
    strides, gaps = for_each(name, "strides", strides, rank, 1), for_each(name, "dilations", dilations, rank, 1)
    pads = for_each(name, "pads", pads if auto_pad == "NOTSET" else (), 2 * rank, 0)
    for axis, n in enumerate(x.shape[2:]):
        whole = (n - 1) * strides[axis] + (taps[axis] - 1) * gaps[axis] + 1 + extras[axis]
        before, length = pads[axis], whole - pads[axis] - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = for_each(name, "output_shape", output_shape[-rank:], rank, 1)[axis]
            length = length if output_shape else n * strides[axis]
            before = padding_before(max(whole - length, 0), auto_pad)
        windows.append(Window(strides[axis], before, gaps[axis]))
        size.append(length)
    return spread(Operands(name, x, weight=w, bias=bias), group, windows, size)


def col2im(
    x: Array, image_shape: Known, block_shape: Known, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Array:
    image, taps = integers(image_shape), integers(block_shape)
    sweeps, rank = sweeps_of("Col2Im", image, taps, strides, pads, dilations), len(image)
    outputs = [each.outputs for each in sweeps]
    if x.ndim != 3 or x.shape[1] % math.prod(taps) or x.shape[2] != math.prod(outputs):
        raise ValueError(f"Col2Im: input {x.shape} must be (batch, channels * {math.prod(taps)}, {math.prod(outputs)})")
    shape = (x.shape[0], x.shape[1] // math.prod(taps), *image)
    if not x.size:
        return vf.zeros(shape, x.dtype)
    # Over (planes, *taps, *outputs). An address below zero is passed over.
    address = vf.arange(shape[0] * shape[1]).reshape(-1, *[1] * 2 * rank)
    for axis, each in enumerate(sweeps):
        offsets = (vf.arange(each.taps) * each.dilation - each.before).reshape(-1, *[1] * (2 * rank - axis - 1))
        place = offsets + (vf.arange(each.outputs) * each.stride).reshape(-1, *[1] * (rank - axis - 1))
        address = vf.where((place >= 0) & (place < each.length), address * each.length + place, -1)
    return wrap(indexed.put(graph.full(shape, 0, x.dtype), address.reshape(x.shape).node, x.node, "add"), x)


OPERATORS: Operators = {"Col2Im": {18: col2im}, "Conv": {1: conv}, "ConvTranspose": {1: conv_transpose}}

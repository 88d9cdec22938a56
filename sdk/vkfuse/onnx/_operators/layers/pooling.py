"""Pooling over windows and over whole images, and MaxUnpool."""

import math
from typing import Literal

import vkfuse as vf
from vkfuse._array import Array, wrap
from vkfuse.nn._windows import window_maxima, window_means, window_sums, winners
from vkfuse.onnx._operators.layers.precision import rounded_once
from vkfuse.onnx._operators.layers.windows import AutoPad, Ints, for_each, sweeps_of
from vkfuse.onnx._operators.values import Known, Operators, Unsupported, integers


def _column_major(address: Array, image: Ints) -> Array:
    """The same elements, where each image is stored with its first axis running fastest."""
    found = address - address % math.prod(image)
    for axis, n in enumerate(image):
        found = found + address // math.prod(image[axis + 1 :]) % n * math.prod(image[:axis])
    return found


def max_pool(
    x: Array, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, dilations: Ints = (),
    pads: Ints = (), storage_order: Literal[0, 1] = 0, strides: Ints = (), output_count: int = 1,
) -> Array | tuple[Array, Array]:  # fmt: skip
    sweeps = sweeps_of("MaxPool", x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    largest = window_maxima(x.node, sweeps)
    if output_count == 1:
        return wrap(largest, x)
    address = wrap(winners(x.node, sweeps, largest), x)
    return wrap(largest, x), (_column_major(address, x.shape[2:]) if storage_order else address).astype(vf.int64)


@rounded_once
def average_pool(
    x: Array, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    sweeps = sweeps_of("AveragePool", x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    # ONNX's tests count what lies past the padding. ONNX Runtime does not, nor does PyTorch, which has no dilations.
    if count_include_pad and any(each.dilation > 1 and each.end > each.length + each.after for each in sweeps):
        raise Unsupported("AveragePool: with count_include_pad, a dilated window that passes the padding is ambiguous")
    return wrap(window_means(x.node, sweeps, bool(count_include_pad)), x)


@rounded_once
def lp_pool(
    x: Array, *, kernel_shape: Ints, auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0, dilations: Ints = (),
    p: int = 2, pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    sweeps = sweeps_of("LpPool", x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return wrap(window_sums((vf.abs(x) ** p).node, sweeps), x) ** (1 / p)


def _image_axes(x: Array) -> Ints:
    return tuple(range(2, x.ndim))


def global_average_pool(x: Array) -> Array:
    return vf.mean(x, axis=_image_axes(x), keepdims=True)


def global_max_pool(x: Array) -> Array:
    return vf.max(x, axis=_image_axes(x), keepdims=True)


@rounded_once
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return vf.sum(vf.abs(x) ** p, axis=_image_axes(x), keepdims=True) ** (1 / p)


def max_unpool(
    x: Array, indices: Array, output_shape: Known | None = None, *, kernel_shape: Ints, pads: Ints = (),
    strides: Ints = (),
) -> Array:  # fmt: skip
    name, rank = "MaxUnpool", x.ndim - 2
    if indices.shape != x.shape:
        raise ValueError(f"{name}: indices {indices.shape} must have the shape of input {x.shape}")
    pads, strides = for_each(name, "pads", pads, 2 * rank, 0), for_each(name, "strides", strides, rank, 1)
    axes = zip(
        x.shape[2:], for_each(name, "kernel_shape", kernel_shape, rank, 1), strides, pads, pads[rank:], strict=False
    )
    image = [(n - 1) * stride + taps - before - after for n, taps, stride, before, after in axes]
    shape = (*x.shape[:2], *image) if output_shape is None else integers(output_shape)
    y = vf.zeros(math.prod(shape), x.dtype)
    y[indices] = x
    return y.reshape(shape)


OPERATORS: Operators = {
    "AveragePool": {1: average_pool},
    "GlobalAveragePool": {1: global_average_pool},
    "GlobalLpPool": {2: global_lp_pool},
    "GlobalMaxPool": {1: global_max_pool},
    "LpPool": {2: lp_pool},
    "MaxPool": {1: max_pool},
    "MaxUnpool": {9: max_unpool},
}

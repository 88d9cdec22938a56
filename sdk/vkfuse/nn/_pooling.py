"""Pooling over one to three axes."""

import math
import operator
from collections.abc import Sequence
from typing import Literal, SupportsIndex, TypeAlias, overload

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse.nn._arguments import Lengths, Operands, image_size, lengths
from vkfuse.nn._windows import Sweep, picked_sums, window_maxima, window_means, window_sums, winners
from vkfuse_plan import dtypes, graph
from vkfuse_plan.graph import Node, apply

_OutputSize: TypeAlias = SupportsIndex | Sequence[SupportsIndex | None]


def _sweeps(
    name: str, rank: int, x: Node, kernel: Lengths, stride: Lengths | None, padding: Lengths, dilation: Lengths,
    ceil_mode: bool,
) -> list[Sweep]:  # fmt: skip
    is_default = stride is None or (isinstance(stride, Sequence) and not stride)
    image, taps = image_size(name, x.shape, rank), lengths(name, "kernel_size", kernel, count=rank)
    strides = taps if stride is None or is_default else lengths(name, "stride", stride, count=rank)
    pads, gaps = lengths(name, "padding", padding, 0, rank), lengths(name, "dilation", dilation, count=rank)
    if any(2 * pad > count for pad, count in zip(pads, taps, strict=True)):
        raise ValueError(f"{name}: padding {padding} must be at most half of kernel_size {kernel}")
    axes = zip(image, taps, strides, pads, gaps, strict=True)
    return [Sweep.fitted(name, n, count, step, pad, pad, gap, bool(ceil_mode)) for n, count, step, pad, gap in axes]


def _max_pool(
    rank: int, images: Array, kernel: Lengths, stride: Lengths | None, padding: Lengths, dilation: Lengths,
    ceil_mode: bool, return_indices: bool,
) -> Array | tuple[Array, Array]:  # fmt: skip
    name, x = f"max_pool{rank}d", images.node
    if dtypes.kind_of(x.dtype) == "c":
        raise TypeError(f"{name}: takes real numbers, not {x.dtype}")
    sweeps = _sweeps(name, rank, x, kernel, stride, padding, dilation, ceil_mode)
    largest = window_maxima(x, sweeps)
    if not return_indices:
        return wrap(largest, images)
    places = apply("remainder", winners(x, sweeps, largest), math.prod(x.shape[-rank:]))
    return wrap(largest, images), wrap(graph.cast(places, dtypes.INT64), images)


@overload
def max_pool1d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def max_pool1d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = ...,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
def max_pool1d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Array | tuple[Array, Array]:  # fmt: skip
    """The first of equal elements wins a window: it gets the gradient, and its place in its channel is the index."""
    return _max_pool(1, asarray(input), kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@overload
def max_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def max_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = ...,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
def max_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Array | tuple[Array, Array]:  # fmt: skip
    """The first of equal elements wins a window: it gets the gradient, and its place in its channel is the index."""
    return _max_pool(2, asarray(input), kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@overload
def max_pool3d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def max_pool3d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = ...,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
def max_pool3d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Array | tuple[Array, Array]:  # fmt: skip
    """The first of equal elements wins a window: it gets the gradient, and its place in its channel is the index."""
    return _max_pool(3, asarray(input), kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def _avg_pool(
    rank: int, input: Like, kernel: Lengths, stride: Lengths | None = None, padding: Lengths = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor: int | None = None,
) -> Array:  # fmt: skip
    given = Operands(f"avg_pool{rank}d", input)
    sweeps = _sweeps(given.name, rank, given.x, kernel, stride, padding, 1, ceil_mode)
    if divisor is None:
        return given.result(window_means(given.x, sweeps, count_include_pad))
    if not operator.index(divisor):
        raise ValueError(f"{given.name}: divisor_override must not be 0")
    return given.result(apply("divide", window_sums(given.x, sweeps), operator.index(divisor)))


def avg_pool1d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:  # fmt: skip
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Array:  # fmt: skip
    return _avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Array:  # fmt: skip
    return _avg_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def _means_along(x: Node, axis: int, count: int) -> Node:
    """The means of `count` stretches that cover an axis as evenly as whole elements can."""
    n, rank = x.shape[axis], len(x.shape)
    starts, ends = np.arange(count) * n // count, -(-np.arange(1, count + 1) * n // count)
    places = starts + np.arange((ends - starts).max())[:, None]
    sizes = asarray((ends - starts).reshape(count, *[1] * (rank - 1)), x.dtype).node
    return graph.move_axis(apply("divide", picked_sums(x, axis, places, places < ends), sizes), 0, axis)


def _adaptive_avg_pool(rank: int, input: Like, output_size: _OutputSize) -> Array:
    name = f"adaptive_avg_pool{rank}d"
    given = Operands(name, input)
    x, image = given.x, image_size(name, given.x.shape, rank)
    if 0 in image:
        raise ValueError(f"{name}: the images of input {x.shape} are empty")
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        output_size = [n if wanted is None else wanted for n, wanted in zip(image, output_size, strict=True)]
    size = lengths(name, "output_size", output_size, count=rank)  # type: ignore[arg-type]
    if not any(map(operator.mod, image, size)):
        return _avg_pool(rank, given.input, list(map(operator.floordiv, image, size)))
    for axis, count in enumerate(size, len(x.shape) - rank):
        x = _means_along(x, axis, count)
    return given.result(x)


def adaptive_avg_pool1d(input: Like, output_size: _OutputSize) -> Array:
    """A length of None stays as it is."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Like, output_size: _OutputSize) -> Array:
    """A length of None stays as it is."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Like, output_size: _OutputSize) -> Array:
    """A length of None stays as it is."""
    return _adaptive_avg_pool(3, input, output_size)

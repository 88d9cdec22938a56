"""Reading images at places that are themselves computed: GridSample and DeformConv."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import vkfuse as vf
from vkfuse._array import Array, wrap
from vkfuse.onnx._operators.layers.precision import rounded_once, widened
from vkfuse.onnx._operators.layers.resizing import cubic_weight
from vkfuse.onnx._operators.layers.windows import Ints, sweeps_of
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan.expressions import indexed

_Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "cubic", "bicubic"]
_Padding: TypeAlias = Literal["zeros", "border", "reflection"]

_CUBIC_COEFFICIENT = -0.75


class Tap(NamedTuple):
    """A place along one axis, as a whole float, and its weight. Outside the axis the image is zero."""

    place: Array
    weight: Array | None


def linear_taps(places: Array) -> list[Tap]:
    before = vf.floor(places)
    return [Tap(before, 1 - (places - before)), Tap(before + 1, places - before)]


def weighted_terms(x: Array, planes: Array, taps: Sequence[Sequence[Tap]]) -> Iterator[Array]:
    """For each choice of one tap on each of the last axes, the element there times the weights.

    `planes` counts through the axes before those, and broadcasts with the taps.
    """
    image, dtype = x.shape[x.ndim - len(taps) :], indexed.address_dtype(x.size)
    for choice in itertools.product(*taps):
        address = planes.astype(dtype)
        for n, (place, _) in zip(image, choice, strict=True):
            address = address * n + vf.clip(place.astype(dtype), 0, n - 1)
        term = wrap(indexed.take(x.node, address.node), x, address) if x.size else vf.zeros(address.shape, x.dtype)
        for n, (place, weight) in zip(image, choice, strict=True):
            term = vf.where((place < 0) | (place >= n), 0, term if weight is None else term * weight)
        yield term


def _taps(places: Array, mode: _Mode) -> list[Tap]:
    if mode == "nearest":
        return [Tap(vf.rint(places), None)]
    if mode.endswith("linear"):
        return linear_taps(places)
    around = (vf.floor(places) + offset for offset in (-1, 0, 1, 2))
    return [Tap(each, cubic_weight(vf.abs(places - each), _CUBIC_COEFFICIENT, vf.where)) for each in around]


def _padded(place: Array, n: int, padding: _Padding, align_corners: int) -> Array:
    """The element that stands at a whole place, which may lie outside."""
    if padding == "zeros":
        return place
    if padding == "border" or n == 1:
        return vf.clip(place, 0, n - 1)
    # The mirrors stand on the outermost elements if corners are aligned, and otherwise just outside them.
    period, doubled = (2 * n - 2, 0) if align_corners else (2 * n, 1)
    return vf.minimum(place % period, period - doubled - place % period)


@rounded_once
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: _Mode = "linear", padding_mode: _Padding = "zeros"
) -> Array:
    (batch, channels, *image), taps = x.shape, []
    if grid.ndim != x.ndim or grid.shape[0] != batch or grid.shape[-1] != len(image):
        raise ValueError(f"GridSample: a grid of shape {grid.shape} does not fit input {x.shape}")
    for axis, n in enumerate(image):
        share = widened(grid[:, None, ..., len(image) - 1 - axis]) + 1
        places = share / 2 * (n - 1) if align_corners else (share * n - 1) / 2
        taps.append([Tap(_padded(at, n, padding_mode, align_corners), weight) for at, weight in _taps(places, mode)])
    planes = vf.arange(batch * channels).reshape(batch, channels, *[1] * len(image))
    return functools.reduce(operator.add, weighted_terms(x, planes, taps))


@rounded_once
def deform_conv(
    x: Array, w: Array, offset: Array, bias: Array | None = None, mask: Array | None = None, *, dilations: Ints = (),
    group: int = 1, kernel_shape: Ints = (), offset_group: int = 1, pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    (batch, channels, *image), kernel, taps = x.shape, w.shape[2:], []
    sweeps, rank = sweeps_of("DeformConv", image, kernel, strides, pads, dilations), len(image)
    size = tuple(each.outputs for each in sweeps)
    wanted = (batch, offset_group * math.prod(kernel) * rank, *size)
    if offset.shape != wanted or channels != w.shape[1] * group:
        raise ValueError(f"DeformConv: X {x.shape} and W {w.shape} need fitting channels and an offset of {wanted}")
    # Over (batch, groups of offsets, their channels, *kernel, *size).
    shifts = vf.moveaxis(widened(offset).reshape(batch, offset_group, 1, *kernel, rank, *size), 3 + rank, 0)
    for axis, each in enumerate(sweeps):
        within = (vf.arange(each.taps) * each.dilation - each.before).reshape(-1, *[1] * (2 * rank - axis - 1))
        starts = (vf.arange(each.outputs) * each.stride).reshape(-1, *[1] * (rank - axis - 1))
        taps.append(linear_taps((within + starts).astype(x.dtype) + shifts[axis]))
    planes = vf.arange(batch * channels).reshape(batch, offset_group, channels // offset_group, *[1] * 2 * rank)
    columns: Array = functools.reduce(operator.add, weighted_terms(x, planes, taps))
    if mask is not None:
        columns = columns * mask.reshape(shifts.shape[1:])
    terms = math.prod(w.shape[1:])
    y = widened(w).reshape(group, w.shape[0] // group, terms) @ columns.reshape(batch, group, terms, math.prod(size))
    y = y.reshape(batch, w.shape[0], *size)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


OPERATORS: Operators = {"DeformConv": {19: deform_conv}, "GridSample": {16: grid_sample}}

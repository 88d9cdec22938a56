"""Pooling over regions of interest."""

import functools
import math
import operator
from typing import Literal, NamedTuple

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.precision import rounded_once, widened
from vkfuse.onnx._operators.layers.sampling import Tap, linear_taps, weighted_terms
from vkfuse.onnx._operators.limits import limited
from vkfuse.onnx._operators.values import Operators, Unsupported

# Adaptive samples lie more than half an element apart, so no more than these lie within one element of any element.
_NEAR_SAMPLES = 5


class _Bins(NamedTuple):
    """Along one axis of `length`: where they start, as (regions, bins, 1), and their extent, as (regions, 1, 1)."""

    starts: Array
    extent: Array
    length: int

    def sample(self, number: Array, count: Array | int) -> tuple[Array, Array]:
        """Where it lies, and whether it counts. Up to one element outside the image, it takes the edge."""
        place = self.starts + (number + 0.5) * self.extent / count
        return vf.clip(place, 0, self.length - 1), (place >= -1) & (place <= self.length)

    def taps(self, count: int, shape: tuple[int, ...]) -> list[Tap]:
        places, counts = self.sample(vf.arange(count, dtype=self.starts.dtype), count)
        return linear_taps(vf.where(counts, places, -2).reshape(shape))

    def adaptive_shares(self) -> Array:
        """How much each element gives to each bin's mean, whose number of samples depends on its extent."""
        count, elements = vf.maximum(vf.ceil(self.extent), 1), vf.arange(self.length, dtype=self.starts.dtype)
        first = vf.where(
            count > 1, vf.maximum(vf.floor((elements - 1 - self.starts) * count / self.extent - 0.5), 0), 0
        )
        shares = []
        for later in range(_NEAR_SAMPLES):
            places, counts = self.sample(first + later, count)
            share = vf.maximum(1 - vf.abs(places - elements), 0)
            shares.append(vf.where(counts & (first + later < vf.ceil(self.extent)), share, 0))
        return functools.reduce(vf.add, shares) / count


def _image_numbers(x: Array, batch_indices: Array) -> Array:
    """The same numbers, which fail when they are read if one is out of range."""
    return vf.take(vf.arange(x.shape[0]), batch_indices)


def _roi_limit(*_: object, mode: str = "avg", sampling_ratio: int = 0, **__: object) -> None:
    if mode == "max" and sampling_ratio <= 0:
        raise Unsupported("with mode='max' and no sampling_ratio")


@limited(_roi_limit)
@rounded_once
def roi_align(
    x: Array, rois: Array, batch_indices: Array, *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg", output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:  # fmt: skip
    (batch, channels, height, width), count = x.shape, rois.shape[0]
    is_shifted = coordinate_transformation_mode == "half_pixel"
    corners = widened(rois)[:, :, None, None] * spatial_scale - (0.5 if is_shifted else 0)

    def bins(column: int, n: int, length: int) -> _Bins:
        extent = corners[:, column + 2] - corners[:, column]
        extent = (extent if is_shifted else vf.maximum(extent, 1)) / n
        return _Bins(corners[:, column] + vf.arange(n, dtype=x.dtype)[:, None] * extent, extent, length)

    down, along, images = bins(1, output_height, height), bins(0, output_width, width), _image_numbers(x, batch_indices)
    if sampling_ratio > 0:
        # Over (regions, channels, rows, columns, samples down, samples along).
        rows = down.taps(sampling_ratio, (count, 1, output_height, 1, sampling_ratio, 1))
        columns = along.taps(sampling_ratio, (count, 1, 1, output_width, 1, sampling_ratio))
        planes = (images[:, None] * channels + vf.arange(channels)).reshape(count, channels, 1, 1, 1, 1)
        terms = weighted_terms(x, planes, [rows, columns])
        if mode == "max":  # of the weighted corners, and not of the samples, as ONNX's own tests have it
            return vf.max(functools.reduce(vf.maximum, terms), axis=(4, 5))
        return vf.mean(functools.reduce(operator.add, terms), axis=(4, 5))
    # Two products with each bin's shares, so that no shape depends on the regions' sizes.
    is_own = (images[:, None] == vf.arange(batch)).reshape(count, 1, batch, 1)
    shares = vf.where(is_own, down.adaptive_shares()[:, :, None], 0).reshape(count * output_height, batch * height)
    strips = shares @ vf.swapaxes(x, 1, 2).reshape(batch * height, channels * width)
    y = strips.reshape(count, output_height * channels, width) @ along.adaptive_shares().mT
    return vf.swapaxes(y.reshape(count, output_height, channels, output_width), 1, 2)


def roi_align_10(
    x: Array, rois: Array, batch_indices: Array, *, mode: Literal["avg", "max"] = "avg", output_height: int = 1,
    output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
) -> Array:  # fmt: skip
    return roi_align(
        x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", mode=mode,
        output_height=output_height, output_width=output_width, sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )  # fmt: skip


def max_roi_pool(x: Array, rois: Array, *, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0) -> Array:
    """A bin with no elements gives zero."""
    scaled = widened(rois)[:, 1:, None, None] * spatial_scale
    corners = vf.trunc(scaled + vf.copysign(0.5, scaled))

    def members(column: int, n: int, length: int) -> Array:
        """Over (regions, bins, elements)."""
        extent = vf.maximum(corners[:, column + 2] - corners[:, column] + 1, 1) / n
        number = vf.arange(n, dtype=scaled.dtype)[:, None]
        place = vf.arange(length, dtype=scaled.dtype) - corners[:, column]
        return (place >= vf.floor(number * extent)) & (place < vf.ceil((number + 1) * extent))

    rows, columns = members(1, pooled_shape[0], x.shape[2]), members(0, pooled_shape[1], x.shape[3])
    images = x[rois[:, 0].astype(vf.int64)]
    strips = vf.max(vf.where(rows[:, None, :, :, None], images[:, :, None], -math.inf), axis=3)
    y = vf.max(vf.where(columns[:, None, None], strips[:, :, :, None], -math.inf), axis=4)
    return vf.where(vf.any(rows, axis=2)[:, None, :, None] & vf.any(columns, axis=2)[:, None, None], y, 0)


OPERATORS: Operators = {"MaxRoiPool": {1: max_roi_pool}}
OPERATORS["RoiAlign"] = {10: roi_align_10, 16: roi_align}

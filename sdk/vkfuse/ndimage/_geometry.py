"""Shifting, zooming, rotating and warping: the coordinates at which each samples the image."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkfuse._array import Array, Like
from vkfuse._conversion import asarray
from vkfuse.ndimage._arguments import Each, Out, Output, Table, as_axes, as_image, as_table, known, per_axis, warn
from vkfuse.ndimage._sampling import Sampling, positions
from vkfuse.ndimage._splines import as_order
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.layout import Shape


def _sampled(x: Array, sampling: Sampling, output: Out, cval: Like) -> Array:
    if not x.ndim or not sampling.shape:
        raise RuntimeError(
            f"ndimage: the image and the result must have axes, not shapes {x.shape} and {sampling.shape}"
        )
    out = Output(output, x, sampling.shape)
    return out.deliver(sampling.of(x, cval, out.dtype))


def _wide(values: Any) -> Any:
    table = as_table(values)
    if kind_of(table.dtype) == "c":
        raise TypeError(f"ndimage: coordinates must be real, not {table.dtype}")
    return table.astype(dtypes.FLOAT64)


def _affine(matrix: Any, offsets: Sequence[Any], shape: Shape, axes: Sequence[int]) -> list[Table]:
    """`matrix` times the positions along `axes` of the result, plus `offsets`."""
    found = []
    for row, offset in zip(matrix, offsets, strict=True):
        pairs = [(axis, each) for axis, each in zip(axes, row, strict=True) if isinstance(each, Array) or each]
        terms = [positions(shape, axis, on_host=len(pairs) < 2) * each for axis, each in pairs]
        found.append(sum(terms, offset.reshape((1,) * len(shape) if not terms else ())))
    return found


def map_coordinates(
    input: Like, coordinates: Like, output: Out = None, order: int = 3, mode: str = "constant", cval: Like = 0.0,
    prefilter: bool = True,
) -> Array:  # fmt: skip
    """The image's spline at `coordinates`, whose first axis has an entry for each axis of the image."""
    x, points = as_image(input), _wide(asarray(as_table(coordinates)))
    if points.shape[:1] != (x.ndim,):
        raise RuntimeError(f"ndimage: coordinates for {x.ndim} axes cannot have shape {points.shape}")
    return _sampled(
        x, Sampling(dict(enumerate(points)), points.shape[1:], as_order(order), mode, prefilter), output, cval
    )


def affine_transform(
    input: Like, matrix: Like, offset: Like = 0.0, output_shape: Sequence[int] | None = None, output: Out = None,
    order: int = 3, mode: str = "constant", cval: Like = 0.0, prefilter: bool = True,
) -> Array:  # fmt: skip
    """Element `i` is the image's spline at `matrix @ i + offset`. `matrix` may also be a diagonal, or homogeneous."""
    x, linear = as_image(input), _wide(matrix)
    given = output.shape if isinstance(output, Array | np.ndarray) else x.shape
    shape, rank = given if output_shape is None else tuple(map(operator.index, output_shape)), x.ndim
    if linear.shape in ((rank, rank + 1), (rank + 1, rank + 1)):
        if len(linear) > rank and not isinstance(linear, Array) and (linear[rank] != np.eye(rank + 1)[rank]).any():
            raise ValueError(f"ndimage: the last row of a homogeneous matrix must be 0, ..., 0, 1, not {linear[rank]}")
        linear, offset = linear[:rank, :rank], linear[:rank, rank]
    offsets, is_diagonal = [_wide(each) for each in per_axis("offset", offset, rank)], linear.ndim == 1
    if (linear.shape * 2 if is_diagonal else linear.shape) != (rank, len(shape)):
        raise RuntimeError(f"ndimage: a matrix of shape {linear.shape} does not map {len(shape)} axes to {rank}")
    if is_diagonal:
        with np.errstate(all="ignore"):
            at = [(positions(shape, axis) + offsets[axis] / each) * each for axis, each in enumerate(linear)]
    else:
        at = _affine(linear, offsets, shape, range(len(shape)))
    return _sampled(
        x, Sampling(dict(enumerate(at)), shape, as_order(order), mode, prefilter, is_diagonal), output, cval
    )


def shift(
    input: Like, shift: Like, output: Out = None, order: int = 3, mode: str = "constant", cval: Like = 0.0,
    prefilter: bool = True,
) -> Array:  # fmt: skip
    """The image moved by `shift` elements, which need not be whole."""
    x = as_image(input)
    at = {axis: positions(x.shape, axis) - _wide(each) for axis, each in enumerate(per_axis("shift", shift, x.ndim))}
    return _sampled(x, Sampling(at, x.shape, as_order(order), mode, prefilter, is_separable=True), output, cval)


def zoom(
    input: Like, zoom: Each[float], output: Out = None, order: int = 3, mode: str = "constant", cval: Like = 0.0,
    prefilter: bool = True, *, grid_mode: bool = False,
) -> Array:  # fmt: skip
    """The image `zoom` times as large. The centres of its end elements stay, or with `grid_mode` their edges."""
    x, order = as_image(input), as_order(order)
    factors = [known(each) for each in per_axis("zoom", zoom, x.ndim)]
    shape, at = tuple(round(n * each) for n, each in zip(x.shape, factors, strict=True)), {}
    if min(shape, default=0) < 0:
        raise ValueError(f"ndimage: zoom must not be negative, as {zoom} is")
    if set(factors) == {1} and prefilter:
        return Output(output, x).deliver(x)
    if grid_mode and mode in ("constant", "wrap"):
        warn(f"with grid_mode, mode 'grid-{mode}' is likelier to be meant than {mode!r}")
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if grid_mode:
            at[axis] = (positions(shape, axis) + 0.5) * (old / max(new, 1)) - 0.5
        else:
            at[axis] = positions(shape, axis) * ((old - 1) / max(new - 1, 1))
    return _sampled(x, Sampling(at, shape, order, mode, prefilter, is_separable=True), output, cval)


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    """Exact at right angles."""
    quarters = math.floor(abs(degrees) / 90 + 0.5)
    rest = math.radians(abs(degrees) - 90 * quarters)
    cos, sin = math.cos(rest), math.sin(rest)
    cos, sin = ((cos, sin), (-sin, cos), (-cos, -sin), (sin, -cos))[quarters % 4]
    return cos, -sin if degrees < 0 else sin


def rotate(
    input: Like, angle: float, axes: Sequence[int] = (1, 0), reshape: bool = True, output: Out = None, order: int = 3,
    mode: str = "constant", cval: Like = 0.0, prefilter: bool = True,
) -> Array:  # fmt: skip
    """The image turned by `angle` degrees in the plane of `axes`. With `reshape`, the result grows to hold it all."""
    x = as_image(input)
    if len(plane := sorted(as_axes(axes, x.ndim))) != 2:
        raise ValueError(f"ndimage: rotate takes two axes, not {axes}")
    cos, sin = _cos_and_sin(known(angle))
    matrix, old = np.array([[cos, sin], [-sin, cos]]), np.array([x.shape[axis] for axis in plane])
    corners = matrix @ (old[:, None] * [[0, 0, 1, 1], [0, 1, 0, 1]])
    new = (np.ptp(corners, axis=1) + 0.5).astype(int) if reshape else old
    shape = tuple(int(new[plane.index(axis)]) if axis in plane else n for axis, n in enumerate(x.shape))
    at = _affine(matrix, (old - 1) / 2 - matrix @ ((new - 1) / 2), shape, plane)
    return _sampled(
        x, Sampling(dict(zip(plane, at, strict=True)), shape, as_order(order), mode, prefilter), output, cval
    )

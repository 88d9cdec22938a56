"""B-splines: the coefficients whose spline passes through an image, and the weights of those round a point."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from vkfuse._array import Array, Like
from vkfuse.ndimage._arguments import Out, Output, as_border, as_image
from vkfuse.ndimage._sums import Sums, Weights
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.expressions.borders import Border

# How coefficients go on beyond the image, where it is not by mirroring.
_BORDERS: dict[str, Border] = {
    "reflect": "reflect",
    "grid-mirror": "reflect",
    "nearest": "reflect",
    "grid-wrap": "wrap",
}


def as_order(order: int, least: int = 0) -> int:
    if not least <= operator.index(order) <= 5:
        raise RuntimeError(f"ndimage: a spline's order must be from {least} to 5, not {order}")
    return operator.index(order)


def basis(past: Any, short: Any, order: int) -> list[Any]:
    """The weights of `order + 1` coefficients, for a point that is `past` one knot and `short` of the next."""
    weights = [short, past]
    for degree in range(2, order + 1):
        falling = [(short + k if k else short) * each for k, each in enumerate(weights)]
        rising = [(past + (degree - 1 - k) if k < degree - 1 else past) * each for k, each in enumerate(weights)]
        weights = [falling[0], *map(operator.add, falling[1:], rising), rising[-1]]
    return [each * (1 / math.factorial(order)) for each in weights] if order > 1 else weights


@functools.cache
def _inverse(order: int, dtype: DType) -> Weights:
    """The filter that undoes a spline's blur, as far as its weights count in `dtype`. They fall off geometrically."""
    past, n = (order + 1) % 2 / 2, 129
    blur = np.array(basis(past, 1 - past, order)[: order // 2 * 2 + 1])
    matrix = sum(weight * np.eye(n, k=k - order // 2) for k, weight in enumerate(blur))
    half = np.linalg.solve(matrix, np.eye(n)[n // 2])[n // 2 :]
    half = half[np.abs(half) > np.finfo(dtype).eps / 16]
    return Weights(np.concatenate([half[:0:-1], half]))


def coefficients(x: Array, order: int, axes: Iterable[int], mode: str, dtype: DType) -> Array:
    as_border(mode)
    is_narrow = np.finfo(dtype).bits == 32 if kind_of(dtype) in "fc" else False
    sums, weights = Sums(dtype), _inverse(order, dtypes.FLOAT32 if is_narrow else dtypes.FLOAT64)
    for axis in axes:
        if x.shape[axis] > 1:
            x = sums.line(x, weights, axis, _BORDERS.get(mode, "mirror"))
    return x


def spline_filter1d(
    input: Like, order: int = 3, axis: int = -1, output: Out = np.float64, mode: str = "mirror"
) -> Array:
    out = Output(output, x := as_image(input))
    if as_order(order) > 1:
        x = coefficients(x, order, [normalize_axis_index(axis, x.ndim)], mode, out.carried)
    return out.deliver(x)


def spline_filter(input: Like, order: int = 3, output: Out = np.float64, mode: str = "mirror") -> Array:
    """The coefficients that the interpolating functions take with `prefilter=False`."""
    out = Output(output, x := as_image(input))
    return out.deliver(coefficients(x, as_order(order, 2), range(x.ndim), mode, out.carried))

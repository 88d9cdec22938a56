"""B-splines: the coefficients whose spline passes through an image, and the weights of those round a point."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from vkfuse._array import Array, Like
from vkfuse._conversion import asarray
from vkfuse._functions import namespace as xp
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


def peaks(x: Array, axes: Sequence[int], dtype: DType) -> Array | None:
    """The largest magnitude that each spline is fitted to. None if it is sure to be moderate, or `dtype` cannot tell.

    Each coefficient is found from the elements near it, but NaN or an infinity counts at any distance.
    """
    if kind_of(x.dtype) not in "fc" or kind_of(dtype) not in "fc" or not x.size:
        return None
    return abs(x).max(axis=tuple(axes), keepdims=len(axes) < x.ndim) if any(x.shape[n] > 1 for n in axes) else None


def coefficients(
    x: Array, order: int, axes: Iterable[int], mode: str, dtype: DType, scale: Array | None = None
) -> Array:
    """Times `scale`."""
    as_border(mode)
    is_narrow = np.finfo(dtype).bits == 32 if kind_of(dtype) in "fc" else False
    sums, weights = Sums(dtype), _inverse(order, dtypes.FLOAT32 if is_narrow else dtypes.FLOAT64)
    for axis in axes:
        if x.shape[axis] > 1:
            scaled, scale = weights if scale is None else Weights(asarray(weights.values, dtype) * scale), None
            x = sums.line(x, scaled, axis, _BORDERS.get(mode, "mirror"))
    return x if scale is None else x * scale


def _filtered(x: Array, order: int, axes: Sequence[int], mode: str, output: Out) -> Array:
    out = Output(output, x)
    found, largest = coefficients(x, order, axes, mode, out.carried), peaks(x, axes, out.dtype)
    return out.deliver(found if largest is None else xp.where(xp.isfinite(largest), found, math.nan))


def spline_filter1d(
    input: Like, order: int = 3, axis: int = -1, output: Out = np.float64, mode: str = "mirror"
) -> Array:
    x = as_image(input)
    return _filtered(x, order, [normalize_axis_index(axis, x.ndim)] if as_order(order) > 1 else [], mode, output)


def spline_filter(input: Like, order: int = 3, output: Out = np.float64, mode: str = "mirror") -> Array:
    """The coefficients that the interpolating functions take with `prefilter=False`."""
    return _filtered(x := as_image(input), as_order(order, 2), range(x.ndim), mode, output)

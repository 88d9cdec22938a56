"""Resize and Upsample. Each axis is resized by itself, through a table that depends on its lengths alone.

The tables of plain interpolation are computed in the daemon, so that one trace serves all sizes of image.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse._array import Array, wrap
from vkfuse._core.basic_indexing import as_axes
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.limits import Typed, limited
from vkfuse.onnx._operators.values import Known, Operators, Unsupported, integers
from vkfuse_plan import dtypes
from vkfuse_plan.expressions import indexed

_Table: TypeAlias = NDArray[Any]
_Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
_Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]

_ROUNDINGS: dict[str, Callable[[_Table], _Table]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# With these, a whole factor repeats each element, whatever the length.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((each, f"round_prefer_{side}") for each in ("half_pixel", "pytorch_half_pixel") for side in ("floor", "ceil")),
}
# More taps than this are summed by a reduction, and not one by one.
_FEW_TAPS = 4
# A scale with a larger denominator seldom gives a whole length.
_FEW_PARTS = 64


class _Axis(NamedTuple):
    axis: int
    old: int
    new: int
    # None if it is exactly `new / old`, which stays a symbol until someone asks for it.
    given: float | None

    @property
    def scale(self) -> float:
        return self.new / self.old if self.given is None else self.given

    @property
    def is_kept(self) -> bool:
        return self.new == self.old if self.given is None else self.given == 1

    @property
    def is_multiplied(self) -> bool:
        return self.new % self.old == 0 if self.given is None else self.given % 1 == 0


def _by_scales(x: Array, axes: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    if len(scales) != len(axes) or not all(0 < each < math.inf for each in scales):
        raise ValueError(f"Resize: scales {list(scales)} must be one positive number for each of {len(axes)} axes")

    def scaled(axis: int, scale: float) -> _Axis:
        n, (times, parts) = x.shape[axis], float(scale).as_integer_ratio()
        if parts <= _FEW_PARTS and n * times % parts == 0:
            return _Axis(axis, n, n * times // parts, None)
        # In float32, like the scale: 10 elements at 0.7 are 7, although that number is a little less than 0.7.
        return _Axis(axis, n, int(np.float32(n) * np.float32(scale)), scale)

    return list(map(scaled, axes, scales))


def _by_sizes(x: Array, axes: Sequence[int], sizes: Sequence[int], policy: _Policy) -> list[_Axis]:
    old = [x.shape[axis] for axis in axes]
    if len(sizes) != len(axes) or any(new < 0 or (new and not n) for n, new in zip(old, sizes, strict=True)):
        raise ValueError(f"Resize: axes of lengths {old} cannot take the sizes {list(sizes)}")
    if policy == "stretch":
        return [_Axis(*each, None) for each in zip(axes, old, sizes, strict=True)]
    scale = (min if policy == "not_larger" else max)(new / n if n else 1 for n, new in zip(old, sizes, strict=True))
    return [_Axis(axis, n, math.floor(n * scale + 0.5), scale) for axis, n in zip(axes, old, strict=True)]


def _places(along: _Axis, mode: _Coordinates, region: tuple[float, float], real: type[np.floating]) -> Any:
    """Where in the input each output lies."""
    old, new, scale = int(along.old), int(along.new), real(along.scale)
    at: _Table = np.arange(new, dtype=real)
    if mode == "tf_crop_and_resize":
        start, end = map(real, region)
        if new == 1:
            return at + (start + end) / 2 * (old - 1)
        return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and new == 1):
        return at * (old - 1) / max(new - 1, 1)
    if mode == "asymmetric":
        return at / scale
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    offset = old / 2 * (1 - new / (scale * old)) if mode == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / scale - 0.5


def cubic_weight(distance: Any, a: float, where: Callable[..., Any]) -> Any:
    """Keys' kernel, for distances from 0 to 2 in NumPy's arrays or in ours."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, a * (distance - 1) * (distance - 2) * (distance - 2))


def _taps(places: _Table, n: int, cubic: float | None, squeeze: float, excludes_outside: bool) -> tuple[_Table, _Table]:
    """The indices and the weights, as (taps, outputs). A `squeeze` below 1 widens the filter."""
    radius = 1 if cubic is None else 2
    reach = math.ceil(radius / squeeze)
    indices = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.minimum(np.abs(indices - places) * squeeze, radius)
    weights = 1 - distance if cubic is None else cubic_weight(distance, cubic, np.where)
    if excludes_outside:
        weights = np.where((indices >= 0) & (indices < n), weights, 0)
    totals, is_used = weights.sum(axis=0), weights.any(axis=1) | (np.arange(2 * reach) == reach - 1)
    return indices[is_used], weights[is_used] / np.where(totals == 0, 1, totals)


def _laid_along(table: _Table, x: Array, axis: int) -> _Table:
    return table.reshape(*table.shape[:-1], *[1] * axis, -1, *[1] * (x.ndim - axis - 1))


def _picked(x: Array, axis: int, indices: _Table) -> Array:
    """Leading axes of `indices` come first in the result. Indices outside the axis stand for its ends."""
    n, extra = int(x.shape[axis]), indices.ndim - 1
    index = vf.asarray(_laid_along(indices.clip(0, n - 1).astype(indexed.address_dtype(n)), x, axis))
    return wrap(indexed.take_along(x[(None,) * extra].node, index.node, axis + extra, check=False), x)


def _mixed(x: Array, axis: int, indices: _Table, weights: _Table) -> Array:
    shares = vf.asarray(_laid_along(weights.astype(x.dtype), x, axis))
    if len(indices) > _FEW_TAPS:
        return vf.sum(_picked(x, axis, indices) * shares, axis=0)
    return functools.reduce(operator.add, (_picked(x, axis, each) * shares[tap] for tap, each in enumerate(indices)))


def _fraction(along: _Axis, mode: _Coordinates) -> tuple[int, int, int] | None:
    """Integers with which output `at` lies at `(at * step + start) / parts`, if int32 holds that."""
    _, old, new, given = along
    if given is not None or mode == "tf_crop_and_resize" or (old + 1) * (new + 1) >= 1 << 30:
        return None
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and new == 1):
        return old - 1, 0, max(new - 1, 1)
    return 2 * old, 0 if mode == "asymmetric" else old if mode == "tf_half_pixel_for_nn" else old - new, 2 * new


def _interpolated(x: Array, along: _Axis, fraction: tuple[int, int, int], cubic: float | None) -> Array:
    (axis, old, new, _), (step, start, parts) = along, fraction
    places = (vf.arange(new, dtype=vf.int32) * step + start).reshape(*[1] * axis, new, *[1] * (x.ndim - axis - 1))
    before, beyond = places // parts, (places % parts).astype(x.dtype) / parts

    def term(offset: int) -> Array:
        index, distance = vf.clip(before + offset, 0, old - 1), offset - beyond if offset > 0 else beyond - offset
        picked = wrap(indexed.take_along(x.node, index.node, axis, check=False), x)
        return picked * (1 - distance if cubic is None else cubic_weight(distance, cubic, vf.where))

    return functools.reduce(operator.add, map(term, (0, 1) if cubic is None else (-1, 0, 1, 2)))


def _repeated(x: Array, resized: Sequence[_Axis]) -> Array:
    counts = {each.axis: each.new // each.old for each in resized}
    apart = x.reshape([each for n in x.shape for each in (n, 1)])
    spread = vf.broadcast_to(apart, [each for axis, n in enumerate(x.shape) for each in (n, counts.get(axis, 1))])
    return spread.reshape([n * counts.get(axis, 1) for axis, n in enumerate(x.shape)])


def _interpolates_floats(x: Typed, *_: object, mode: str = "nearest", **__: object) -> None:
    if mode != "nearest" and x.dtype is not None and dtypes.kind_of(x.dtype) != "f":
        raise Unsupported(f"with {mode} interpolation of {x.dtype}, whose rounding ONNX leaves open")


@limited(_interpolates_floats)
def resize(
    x: Array, roi: Known | None = None, scales: Known | None = None, sizes: Known | None = None, *,
    antialias: int = 0, axes: tuple[int, ...] = (), coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: _Policy = "stretch", mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Array:  # fmt: skip
    axes, coordinates = as_axes("Resize", axes or None, x.ndim), coordinate_transformation_mode
    factors, lengths = [] if scales is None else scales.ravel().tolist(), () if sizes is None else integers(sizes)
    if bool(factors) == bool(lengths):
        raise ValueError("Resize: takes either scales or sizes")
    resized = _by_scales(x, axes, factors) if factors else _by_sizes(x, axes, lengths, keep_aspect_ratio_policy)
    if not x.size or any(not each.new for each in resized):
        new = {each.axis: each.new for each in resized}
        return vf.zeros([new.get(axis, n) for axis, n in enumerate(x.shape)], x.dtype)
    regions, crops = dict.fromkeys(axes, (0.0, 1.0)), coordinates == "tf_crop_and_resize"
    if crops and roi is not None and roi.size:
        if roi.size != 2 * len(axes):
            raise ValueError(f"Resize: roi {roi.tolist()} must have a start and an end for each of {len(axes)} axes")
        regions = dict(zip(axes, map(tuple, roi.reshape(2, -1).T.tolist()), strict=True))
    resized = [each for each in resized if not each.is_kept or regions[each.axis] != (0, 1)]
    if mode == "nearest" and (coordinates, nearest_mode) in _REPEATING and all(each.is_multiplied for each in resized):
        return _repeated(x, resized)
    y, outside = x if mode == "nearest" else widened(x), []
    cubic = cubic_coeff_a if mode == "cubic" else None
    # Shrinking comes first, so that the later steps have the least to do.
    for along in sorted(resized, key=lambda each: (each.new > each.old, -each.axis)):
        is_plain = mode != "nearest" and not exclude_outside and not (antialias and along.new < along.old)
        if is_plain and (fraction := _fraction(along, coordinates)):
            y = _interpolated(y, along, fraction, cubic)
            continue
        # Nearest places are float32, as in ONNX Runtime and PyTorch, so that the same neighbour wins a tie.
        places = _places(along, coordinates, regions[along.axis], np.float32 if mode == "nearest" else np.float64)
        if mode == "nearest":
            y = _picked(y, along.axis, _ROUNDINGS[nearest_mode](places))
        else:
            squeeze = min(along.scale, 1) if antialias else 1
            y = _mixed(y, along.axis, *_taps(places, int(along.old), cubic, squeeze, bool(exclude_outside)))
        if crops:
            places = _places(along, coordinates, regions[along.axis], np.float32)
            outside.append(_laid_along((places < 0) | (places > int(along.old) - 1), x, along.axis))
    for is_outside in outside:
        y = vf.where(is_outside, np.array(extrapolation_value).astype(y.dtype), y)
    return cast(y, x.dtype)


@limited(_interpolates_floats)
def resize_10(x: Array, scales: Known, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    """The nearest element is the one before when enlarging, and the one after when shrinking."""
    resized = functools.partial(resize, coordinate_transformation_mode="asymmetric", mode=mode)
    if mode == "linear":
        return resized(x, None, scales)
    if (scales < 1).any():
        x = resized(x, None, np.minimum(scales, 1), nearest_mode="ceil")
    return resized(x, None, np.maximum(scales, 1), nearest_mode="floor")


@limited(_interpolates_floats)
def upsample_7(x: Array, *, scales: tuple[float, ...], mode: Literal["nearest", "linear"] = "nearest") -> Array:
    return resize_10(x, np.array(scales), mode=mode)


OPERATORS: Operators = {"Resize": {10: resize_10, 11: resize}, "Upsample": {7: upsample_7, 9: resize_10}}

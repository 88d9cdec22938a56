"""Padding, where a negative width crops. `vf.pad` cannot crop, and needs widths that are no symbols."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import along, as_axes
from vkfuse._functions.sorting import gathered
from vkfuse.onnx._operators.values import Known, Operators, integers

Mode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
# By axis, what goes before and what goes after.
Widths: TypeAlias = dict[int, tuple[int, int]]


def _filled(x: Array, widths: Widths, value: Array | float) -> Array:
    shape, source, target = list(x.shape), [slice(None)] * x.ndim, [slice(None)] * x.ndim
    for axis, (before, after) in widths.items():
        shape[axis] += before + after
        start = max(before, 0)
        stop = max(start, shape[axis] - max(after, 0))
        source[axis], target[axis] = slice(start - before, stop - before), slice(start, stop)
    if all(before <= 0 and after <= 0 for before, after in widths.values()) and min(shape, default=0) >= 0:
        return x[(*source, ...)]
    padded = vf.full(shape, value, x.dtype)
    padded[tuple(target)] = x[tuple(source)]
    return padded


def _extended(x: Array, axis: int, before: int, after: int, mode: Mode) -> Array:
    x = x[along(axis, slice(max(-before, 0), after if after < 0 else None))]
    if before <= 0 and after <= 0:
        return x
    if (n := x.shape[axis]) == 0:
        raise ValueError(f"Pad: empty axis {axis} cannot be extended in mode {mode!r}")
    index = vf.arange(-max(before, 0), n + max(after, 0), dtype=vf.int32 if n + before + after < 1 << 30 else vf.int64)
    if mode == "edge" or n == 1:
        return gathered(x, vf.clip(index, 0, n - 1), axis)
    return gathered(x, index % n if mode == "wrap" else n - 1 - abs(index % (2 * n - 2) - (n - 1)), axis)


def _pad(x: Array, pads: Sequence[int], axes: Sequence[int] | None, mode: Mode, value: Array | float) -> Array:
    axes = as_axes("Pad", axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"Pad: {len(pads)} pads must be two for each of {len(axes)} axes")
    widths = {axis: (pads[at], pads[at + len(axes)]) for at, axis in enumerate(axes)}
    if mode == "constant":
        return _filled(x, widths, value)
    for axis, (before, after) in widths.items():
        x = _extended(x, axis, before, after, mode)
    return x


def pad(
    x: Array, pads: Known, value: Array | None = None, axes: Known | None = None, *, mode: Mode = "constant"
) -> Array:
    filling = 0 if value is None or value.size == 0 else value.reshape(())
    return _pad(x, integers(pads), None if axes is None else integers(axes), mode, filling)


def pad_by_attributes(x: Array, *, pads: tuple[int, ...], mode: Mode = "constant", value: float = 0.0) -> Array:
    return _pad(x, pads, None, mode, value)


def center_crop_pad(x: Array, shape: Known, *, axes: tuple[int, ...] | None = None) -> Array:
    """Of an odd difference, the larger half is at the end."""
    widths: Widths = {}
    for axis, wanted in zip(as_axes("CenterCropPad", axes, x.ndim), integers(shape), strict=True):
        growth = wanted - x.shape[axis]
        before = growth // 2 if growth > 0 else -(-growth // 2)
        widths[axis] = before, growth - before
    return _filled(x, widths, 0)


_PADS: dict[int, Callable[..., Array]] = {2: pad_by_attributes, 11: pad}
OPERATORS: Operators = {"CenterCropPad": {18: center_crop_pad}, "Pad": _PADS}

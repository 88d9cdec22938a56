"""Resizing by nearest neighbours and by linear interpolation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse.nn._arguments import Lengths, Operands, lengths
from vkfuse_plan import graph
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape

# Where within an output element each nearest mode looks, and how many axes each linear mode resizes.
_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}
_LINEAR = {"linear": 1, "bilinear": 2, "trilinear": 3}


def _table(values: NDArray[Any], x: Node, axis: int) -> Node:
    return asarray(values.reshape([-1 if each == axis else 1 for each in range(len(x.shape))])).node


def _picked(x: Node, axis: int, indices: NDArray[Any]) -> Node:
    index = _table(indices.astype(indexed.address_dtype(x.shape[axis])), x, axis)
    return indexed.take_along(x, index, axis, check=False)


def _nearest(x: Node, size: Shape, steps: Sequence[float], offset: float) -> Node:
    """Positions are float32, as in PyTorch, so that the same neighbour wins a tie."""
    apart = list(x.shape[:2])
    repeated = apart.copy()
    for axis, count, step in zip(range(2, len(x.shape)), size, steps, strict=True):
        n = x.shape[axis]
        indices = np.minimum(np.floor((np.arange(count, dtype=np.float32) + offset) * np.float32(step)), n - 1)
        is_kept = count == n and not offset
        if not is_kept and (count % n or (indices != np.arange(count) // (count // n)).any()):
            x = _picked(x, axis, indices)
        apart += [x.shape[axis], 1]
        repeated += [x.shape[axis], count // x.shape[axis]]
    return graph.reshape(graph.broadcast_to(graph.reshape(x, tuple(apart)), tuple(repeated)), x.shape[:2] + size)


def _linear(x: Node, size: Shape, steps: Sequence[float], align_corners: bool) -> Node:
    # From the last axis: when enlarging, the elements that are gathered one by one are then the fewest.
    for axis in reversed(range(2, len(x.shape))):
        n, count, step = x.shape[axis], size[axis - 2], steps[axis - 2]
        if count == n:
            continue
        places = np.linspace(0, n - 1, count) if align_corners else (np.arange(count) + 0.5) * step - 0.5
        share, before = np.modf(places.clip(0, n - 1))
        # Exactly on an element, both halves are of that one: a weight of zero would make NaN of an infinity.
        after, share = before + (share > 0), np.where(share > 0, share, 0.5)
        first, second = (
            apply("multiply", _picked(x, axis, indices), _table(weights.astype(x.dtype), x, axis))
            for indices, weights in ((before, 1 - share), (after, share))
        )
        x = apply("add", first, second)
    return x


def _size_and_steps(
    old: Shape, size: Lengths | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[Shape, list[float]]:
    """The new lengths, and how far the input moves for each output element."""
    if size is not None and scale_factor is None:
        new = lengths("interpolate", "size", size, count=len(old))
        return new, [n / count for n, count in zip(old, new, strict=True)]
    if size is not None or scale_factor is None:
        raise ValueError("interpolate: give either size or scale_factor")
    factors = [float(each) for each in scale_factor] if np.iterable(scale_factor) else [float(scale_factor)] * len(old)
    if len(factors) != len(old):
        raise ValueError(f"interpolate: scale_factor {scale_factor} must be a number, or one for each of {old}")
    if not all(1 <= n * factor < math.inf for n, factor in zip(old, factors, strict=True)):
        raise ValueError(f"interpolate: scale_factor {scale_factor} must leave each of the lengths {old} at least 1")
    new = tuple(math.floor(n * factor) for n, factor in zip(old, factors, strict=True))
    return _size_and_steps(old, new, None, False) if recompute else (new, [1 / factor for factor in factors])


def interpolate(
    input: Like, size: Lengths | None = None, scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest", align_corners: bool | None = None, recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:  # fmt: skip
    """Resizes the axes after batch and channels. Nearest modes keep the dtype."""
    x = asarray(input)
    old = x.shape[2:]
    if mode not in _NEAREST and mode not in _LINEAR:
        raise ValueError(f"interpolate: mode must be one of {', '.join([*_NEAREST, *_LINEAR])}, not {mode!r}")
    if antialias:
        raise ValueError("interpolate: antialias must be False: to shrink smoothly, use adaptive_avg_pool2d")
    if not old or 0 in old or len(old) != _LINEAR.get(mode, len(old)):
        axes = f"{_LINEAR[mode]} axes" if mode in _LINEAR else "axes"
        raise ValueError(f"interpolate: for {mode}, input {x.shape} must be batch, channels and {axes} with elements")
    new, steps = _size_and_steps(old, size, scale_factor, bool(recompute_scale_factor))
    if mode in _LINEAR:
        given = Operands("interpolate", x)
        return given.result(_linear(given.x, new, steps, bool(align_corners)))
    if align_corners is not None:
        raise ValueError(f"interpolate: align_corners has no meaning for {mode}")
    return wrap(_nearest(x.node, new, steps, _NEAREST[mode]), x)

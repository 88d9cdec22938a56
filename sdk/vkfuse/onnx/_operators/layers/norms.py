"""Normalisations."""

import math
from typing import Literal

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array, wrap
from vkfuse._core.basic_indexing import as_axis
from vkfuse.nn._windows import Sweep, window_sums
from vkfuse.onnx._operators.layers.precision import cast, rounded_once, widened
from vkfuse.onnx._operators.limits import limited
from vkfuse.onnx._operators.values import Operators, Unsupported
from vkfuse_plan import dtypes


def _by_channel(parameter: Array, x: Array) -> Array:
    """It starts at the channels, and may go on over the axes after them."""
    return cast(parameter, x.dtype).reshape(*parameter.shape, *[1] * (x.ndim - 1 - parameter.ndim))


@rounded_once
def _standardized(x: Array, scale: Array, bias: Array, mean: Array, var: Array, epsilon: float) -> Array:
    scale, bias, mean, var = (_by_channel(each, x) for each in (scale, bias, mean, var))
    return (x - mean) * (scale / vf.sqrt(var + epsilon)) + bias


def _no_training(*_: object, output_count: int = 1, **__: object) -> None:
    if output_count > 1:
        raise Unsupported("in training, with more than one output, which is supported from opset 14")


@limited(_no_training)
def batch_normalization_7(
    x: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float = 1e-5, momentum: float = 0.9,
    spatial: int = 1, output_count: int = 1,
) -> Array:  # fmt: skip
    return _standardized(x, scale, bias, mean, var, epsilon)


def batch_normalization(
    x: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float = 1e-5, momentum: float = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:  # fmt: skip
    if not training_mode:
        return _standardized(x, scale, bias, mean, var, epsilon)
    wide, axes = widened(x), (0, *range(2, x.ndim))
    own = vf.mean(wide, axis=axes), vf.var(wide, axis=axes)
    running = (
        cast(widened(old) * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((mean, var), own, strict=True)
    )
    return _standardized(x, scale, bias, *own, epsilon), *running


def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return nn.group_norm(x, x.shape[1], scale, bias, epsilon)


def group_normalization_18(x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5) -> Array:
    """The parameters are for each group, and not for each channel."""
    grouped = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    return nn.group_norm(grouped, num_groups, scale, bias, epsilon).reshape(x.shape)


def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Array:
    return nn.group_norm(x, num_groups, scale, bias, epsilon)


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(as_axis("normalization", axis, x.ndim), x.ndim))


def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: Literal[1] = 1, output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    wide, axes = widened(x), _axes_from(axis, x)
    y = nn.layer_norm(wide, x.shape[axes[0] :], eps=epsilon) * scale
    y = cast(y if bias is None else y + bias, x.dtype)
    if output_count == 1:
        return (y,)
    mean, var = vf.mean(wide, axis=axes, keepdims=True), vf.var(wide, axis=axes, keepdims=True)
    return (y, cast(mean, dtypes.FLOAT32), cast(1 / vf.sqrt(var + epsilon), dtypes.FLOAT32))[:output_count]


def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1, output_count: int = 1
) -> tuple[Array, ...]:
    """Only SimplifiedLayerNormalization has the second output."""
    wide = widened(x)
    factor = 1 / vf.sqrt(vf.mean(vf.square(wide), axis=_axes_from(axis, x), keepdims=True) + epsilon)
    return (cast(wide * factor * scale, scale.dtype), cast(factor, dtypes.FLOAT32))[:output_count]


@rounded_once
def lp_normalization(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    total = vf.sum(vf.abs(x) if p == 1 else vf.square(x), axis=axis, keepdims=True)
    return vf.where(total == 0, 0, x / (total if p == 1 else vf.sqrt(total)))


@rounded_once
def mean_variance_normalization(x: Array, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    centred = x - vf.mean(x, axis=axes or None, keepdims=True)
    return centred / (vf.std(x, axis=axes or None, keepdims=True) + epsilon)


@rounded_once
def lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    (batch, channels), area = x.shape[:2], math.prod(x.shape[2:])
    sweeps = Sweep(channels, size, 1, (size - 1) // 2, size // 2, 1, channels), Sweep(area, 1, 1, 0, 0, 1, area)
    sums = wrap(window_sums(vf.square(x).reshape(batch, channels, area).node, sweeps), x).reshape(x.shape)
    return x / (sums * (alpha / size) + bias) ** beta


OPERATORS: Operators = {
    "BatchNormalization": {7: batch_normalization_7, 14: batch_normalization},
    "GroupNormalization": {18: group_normalization_18, 21: group_normalization},
    "InstanceNormalization": {6: instance_normalization},
    "LRN": {1: lrn},
    "LayerNormalization": {1: layer_normalization},  # ONNX Runtime's optimiser writes it into files of any opset
    "LpNormalization": {1: lp_normalization},
    "MeanVarianceNormalization": {9: mean_variance_normalization},
    "RMSNormalization": {23: rms_normalization},
    "SimplifiedLayerNormalization": {1: rms_normalization},  # ONNX Runtime's own, although in the default domain
}

"""Activations, and softmax and its kin."""

import math
from collections.abc import Callable
from typing import Literal

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse._core.basic_indexing import as_axis
from vkfuse.onnx._operators.layers.precision import rounded_once
from vkfuse.onnx._operators.values import Operators


def relu(x: Array) -> Array:
    return nn.relu(x)


def sigmoid(x: Array) -> Array:
    return nn.sigmoid(x)


def tanh(x: Array) -> Array:
    return vf.tanh(x)


@rounded_once
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return vf.where(x < 0, x * alpha, x)


def prelu(x: Array, slope: Array) -> Array:
    return vf.where(x < 0, x * slope, x)


def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return vf.where(x > alpha, x, 0)


@rounded_once
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return vf.clip(x * alpha + beta, 0, 1)


@rounded_once
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@rounded_once
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return vf.where(x < 0, vf.expm1(vf.minimum(x, 0)) * alpha, x)


@rounded_once
def selu(x: Array, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Array:
    return elu(x, alpha=alpha) * gamma


@rounded_once
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return vf.where(x < 0, vf.expm1(vf.minimum(x, 0) / alpha) * alpha, x)


@rounded_once
def softplus(x: Array) -> Array:
    return vf.logaddexp(x, 0)


@rounded_once
def softsign(x: Array) -> Array:
    return x / (vf.abs(x) + 1)


@rounded_once
def mish(x: Array) -> Array:
    return x * vf.tanh(softplus(x))


@rounded_once
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * nn.sigmoid(x * alpha)


def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha=alpha)


def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return nn.gelu(x, approximate)


@rounded_once
def bias_gelu(x: Array, bias: Array) -> Array:
    return nn.gelu(x + bias)


@rounded_once
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return nn.gelu(x if bias is None else x + bias, "tanh")


@rounded_once
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return vf.where(x < -lambd, x + bias, vf.where(x > lambd, x - bias, 0))


def softmax(x: Array, *, axis: int = -1) -> Array:
    return nn.softmax(x, axis)


def log_softmax(x: Array, *, axis: int = -1) -> Array:
    return nn.log_softmax(x, axis)


def hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = as_axis("Hardmax", axis, x.ndim)
    if not x.size:
        return x
    places = vf.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    return vf.equal(places, vf.argmax(x, axis=axis, keepdims=True)).astype(x.dtype)


def over_later_axes(function: Callable[[Array], Array]) -> Callable[..., Array]:
    """Before opset 13, the axes from `axis` on count as one."""

    def flattened(x: Array, *, axis: int = 1) -> Array:
        axis = as_axis(function.__name__, axis, x.ndim)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)

    return flattened


OPERATORS: Operators = {
    "Celu": {12: celu},
    "Elu": {6: elu},
    "Gelu": {20: gelu},
    "HardSigmoid": {6: hard_sigmoid},
    "HardSwish": {14: hard_swish},
    "Hardmax": {1: over_later_axes(hardmax), 13: hardmax},
    "LeakyRelu": {6: leaky_relu},
    "LogSoftmax": {1: over_later_axes(log_softmax), 13: log_softmax},
    "Mish": {18: mish},
    "PRelu": {7: prelu},
    "Relu": {6: relu},
    "Selu": {6: selu},
    "Shrink": {9: shrink},
    "Sigmoid": {6: sigmoid},
    "Softmax": {1: over_later_axes(softmax), 13: softmax},
    "Softplus": {1: softplus},
    "Softsign": {1: softsign},
    "Swish": {24: swish},
    "Tanh": {6: tanh},
    "ThresholdedRelu": {10: thresholded_relu},
    "com.microsoft.BiasGelu": {1: bias_gelu},
    "com.microsoft.FastGelu": {1: fast_gelu},
    "com.microsoft.Gelu": {1: gelu},
    "com.microsoft.QuickGelu": {1: quick_gelu},
}

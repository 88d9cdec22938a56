"""A convolution or a product with its activation, as ONNX Runtime writes them when it saves an optimised model."""

from collections.abc import Callable
from typing import Literal

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.layers import activations
from vkfuse.onnx._operators.layers.convolutions import conv, few_axes
from vkfuse.onnx._operators.layers.products import gemm
from vkfuse.onnx._operators.layers.windows import AutoPad, Ints
from vkfuse.onnx._operators.limits import limited
from vkfuse.onnx._operators.values import Operators


def _clip(x: Array, *, alpha: float, beta: float) -> Array:
    return vf.clip(x, alpha, beta)


_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "": lambda x: x, "Clip": _clip, "Elu": activations.elu, "HardSigmoid": activations.hard_sigmoid,
    "LeakyRelu": activations.leaky_relu, "Relu": activations.relu, "Selu": activations.selu,
    "Sigmoid": activations.sigmoid, "Softplus": activations.softplus, "Softsign": activations.softsign,
    "Tanh": activations.tanh, "ThresholdedRelu": activations.thresholded_relu,
}  # fmt: skip


@limited(few_axes)
def fused_conv(
    x: Array, w: Array, bias: Array | None = None, residual: Array | None = None, *,
    activation: Literal["", "Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"] = "",
    activation_params: tuple[float, ...] = (), auto_pad: AutoPad = "NOTSET", dilations: Ints = (), group: int = 1,
    kernel_shape: Ints = (), pads: Ints = (), strides: Ints = (),
) -> Array:  # fmt: skip
    y = conv(
        x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    parameters = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return _ACTIVATIONS[activation](y if residual is None else y + residual, **parameters)


def fused_gemm(
    a: Array, b: Array, c: Array | None = None, *,
    activation: Literal[
        "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"
    ],
    activation_alpha: float | None = None, activation_beta: float | None = None, activation_gamma: float | None = None,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Array:  # fmt: skip
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _ACTIVATIONS[activation](y, **{name: value for name, value in parameters.items() if value is not None})


OPERATORS: Operators = {"com.microsoft.FusedConv": {1: fused_conv}, "com.microsoft.FusedGemm": {1: fused_gemm}}

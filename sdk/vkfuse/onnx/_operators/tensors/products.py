"""Sums of products: contractions and determinants."""

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.tensors.precision import widened
from vkfuse.onnx._operators.values import Operators


def einsum(*inputs: Array, equation: str) -> Array:
    # `optimize` lets an output without "..." sum over those axes.
    return vf.einsum(equation, *inputs, optimize=True)


def det(x: Array) -> Array:
    return vf.linalg.det(widened(x)).astype(x.dtype, copy=False)


OPERATORS: Operators = {"Det": {11: det}, "Einsum": {12: einsum}}

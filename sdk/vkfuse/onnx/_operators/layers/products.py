"""Matrix products."""

import math

import numpy as np

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array
from vkfuse.onnx._operators.layers.precision import cast, widened
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan import dtypes


def matmul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:  # as one matrix, a batch shares its tiles of the weights
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return vf.matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return vf.matmul(a, b)


def _scaled(x: Array, factor: float) -> Array:
    """A whole factor keeps integers exact."""
    if dtypes.kind_of(x.dtype) != "f" and factor % 1 == 0:
        return vf.multiply(x, np.int64(factor).astype(x.dtype))
    return x if factor == 1 else x * factor


def gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Array:  # fmt: skip
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if b.ndim != 2:
        raise ValueError(f"Gemm: B has shape {b.shape}, but must be a matrix")
    c = c if beta else None
    if dtypes.kind_of(a.dtype) == "f" and alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[1:])):
        return nn.linear(a, b.mT, c)
    y = _scaled(matmul(widened(a), widened(b)), alpha)
    return cast(y if c is None else y + _scaled(vf.broadcast_to(widened(c), y.shape), beta), a.dtype)


def _arranged(x: Array, is_transposed: int, has_rows_first: int) -> Array:
    x = vf.moveaxis(x, 0, -2) if has_rows_first else x
    return x.mT if is_transposed and x.ndim > 1 else x


def fused_matmul(
    a: Array, b: Array, *, alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:  # fmt: skip
    a, b = _arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB)
    return matmul(a, b) if alpha == 1 else cast(matmul(widened(a), widened(b)) * alpha, a.dtype)


OPERATORS: Operators = {"Gemm": {7: gemm}, "MatMul": {1: matmul}, "com.microsoft.FusedMatMul": {1: fused_matmul}}

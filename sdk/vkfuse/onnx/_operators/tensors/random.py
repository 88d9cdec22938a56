"""Random numbers, which ONNX leaves to each runtime. A node with a seed draws the same in every run."""

import numpy as np

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.tensors.precision import ElementType, widened
from vkfuse.onnx._operators.values import Operators, dtype_of
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Shape


def _generator(seed: float | None) -> vf.random.Generator:
    return vf.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _dtype_or(element_type: int | None, like: Array) -> DType:
    return like.dtype if element_type is None else dtype_of(element_type)


def _normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Array:
    return (_generator(seed).standard_normal(shape, dtypes.working(dtype)) * scale + mean).astype(dtype, copy=False)


def _uniform(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Array:
    return (_generator(seed).random(shape, dtypes.working(dtype)) * (high - low) + low).astype(dtype, copy=False)


def random_normal(
    *, shape: Shape, dtype: ElementType = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _normal(shape, dtype_of(dtype), mean, scale, seed)


def random_normal_like(
    x: Array, *, dtype: ElementType | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return _normal(x.shape, _dtype_or(dtype, x), mean, scale, seed)


def random_uniform(
    *, shape: Shape, dtype: ElementType = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    return _uniform(shape, dtype_of(dtype), low, high, seed)


def random_uniform_like(
    x: Array, *, dtype: ElementType | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    return _uniform(x.shape, _dtype_or(dtype, x), low, high, seed)


def bernoulli(chances: Array, *, dtype: ElementType | None = None, seed: float | None = None) -> Array:
    draws = _generator(seed).random(chances.shape, dtypes.working(chances.dtype))
    return (draws < chances).astype(_dtype_or(dtype, chances))


def multinomial(logits: Array, *, dtype: ElementType = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    if logits.ndim != 2:
        raise ValueError(f"Multinomial: shape {logits.shape} must be (batch, classes)")
    wide = widened(logits)
    running = vf.cumsum(vf.exp(wide - wide.max(axis=1, keepdims=True)), 1)[:, None]
    draws = _generator(seed).random((logits.shape[0], sample_size, 1), wide.dtype)
    return vf.argmax(draws * running[..., -1:] < running, 2).astype(dtype_of(dtype), copy=False)


OPERATORS: Operators = {
    "Bernoulli": {15: bernoulli},
    "Multinomial": {7: multinomial},
    "RandomNormal": {1: random_normal},
    "RandomNormalLike": {1: random_normal_like},
    "RandomUniform": {1: random_uniform},
    "RandomUniformLike": {1: random_uniform_like},
}

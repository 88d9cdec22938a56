"""Elementwise arithmetic, comparisons, logic and bits."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.tensors.precision import floating, is_float, widened
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan import dtypes

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

# Those that mean in ONNX what they mean in NumPy.
_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": vf.abs, "Neg": vf.negative, "Sign": vf.sign, "Reciprocal": vf.reciprocal, "Sqrt": vf.sqrt,
    "Ceil": vf.ceil, "Floor": vf.floor, "Round": vf.round,
    "Exp": vf.exp, "Expm1": vf.expm1, "Log": vf.log, "Log1p": vf.log1p,
    "Sin": vf.sin, "Cos": vf.cos, "Tan": vf.tan, "Asin": vf.asin, "Acos": vf.acos, "Atan": vf.atan,
    "Sinh": vf.sinh, "Cosh": vf.cosh, "Asinh": vf.asinh, "Acosh": vf.acosh, "Atanh": vf.atanh,
    "IsNaN": vf.isnan, "Not": vf.logical_not, "BitwiseNot": vf.bitwise_invert,
}  # fmt: skip
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": vf.add, "Sub": vf.subtract, "Mul": vf.multiply,
    "Equal": vf.equal, "Less": vf.less, "LessOrEqual": vf.less_equal,
    "Greater": vf.greater, "GreaterOrEqual": vf.greater_equal,
    "And": vf.logical_and, "Or": vf.logical_or, "Xor": vf.logical_xor,
    "BitwiseAnd": vf.bitwise_and, "BitwiseOr": vf.bitwise_or, "BitwiseXor": vf.bitwise_xor,
}  # fmt: skip


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def operator(x: Array) -> Array:
        return function(x)

    return operator


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def operator(a: Array, b: Array) -> Array:
        return function(a, b)

    return operator


def div(a: Array, b: Array) -> Array:
    """Integers are rounded toward zero."""
    if is_float(a):
        return a / b
    floored = a // b
    return floored if dtypes.kind_of(a.dtype) == "u" else floored + ((floored < 0) & (floored * b != a))


def mod(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    """The result has the sign of `b`, or with `fmod` that of `a`."""
    if not fmod:
        return a % b
    return vf.copysign(abs(a) % abs(b), a) if is_float(a) else a - div(a, b) * b


def _whole_power(base: Array, exponent: Array) -> Array:
    """A negative exponent gives a fraction, which is truncated to 0, unless the base is 1 or -1."""
    size = abs(exponent.astype(dtypes.INT64)).astype(dtypes.UINT64)
    power = vf.pow(base.astype(dtypes.UINT64), size).astype(base.dtype)  # the low bits are those of the signed power
    return vf.where((exponent < 0) & (abs(base) != 1), 0, power)


def _float_power(base: Array, exponent: Array) -> Array:
    if isinstance(known := exponent.node.attr, np.generic) and float(known) in (0.5, 2, 3):
        # Norms and GELU are exported with these, and the general power costs tens of instructions.
        return base * base * base if known == 3 else base ** float(known)
    if is_float(exponent):
        return base**exponent
    # As a float, a large odd exponent would be even.
    size = abs(base) ** exponent.astype(base.dtype)
    return vf.where((exponent & 1) == 1, vf.copysign(size, base), size)


def power(base: Array, exponent: Array) -> Array:
    """The result has the dtype of `base`, whatever that of `exponent`."""
    if not is_float(base) and not is_float(exponent):
        return _whole_power(base, exponent)
    return _float_power(floating(base), exponent).astype(base.dtype, copy=False)


def erf(x: Array) -> Array:
    return vf.erf(floating(x)).astype(x.dtype, copy=False)


def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return vf.isinf(x) & vf.where(x < 0, bool(detect_negative), bool(detect_positive))


def bit_shift(x: Array, y: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << y if direction == "LEFT" else x >> y


def where(condition: Array, x: Array, y: Array) -> Array:
    return vf.where(condition, x, y)


def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    return vf.clip(x, *(None if bound is None else bound.reshape(()) for bound in (low, high)))


def clip_by_attributes(x: Array, *, min: float = -_LARGEST_FLOAT32, max: float = _LARGEST_FLOAT32) -> Array:
    return vf.clip(widened(x), min, max).astype(x.dtype, copy=False)


def maximum(*inputs: Array) -> Array:
    return functools.reduce(vf.maximum, inputs)


def minimum(*inputs: Array) -> Array:
    return functools.reduce(vf.minimum, inputs)


def total(*inputs: Array) -> Array:
    return functools.reduce(vf.add, map(widened, inputs)).astype(inputs[0].dtype, copy=False)


def mean(*inputs: Array) -> Array:
    return (total(*map(widened, inputs)) / len(inputs)).astype(inputs[0].dtype, copy=False)


# Before opset 7, operators of two inputs broadcast by other rules.
OPERATORS: Operators = {
    **{name: {1: _unary(function)} for name, function in _UNARY.items()},
    **{name: {7: _binary(function)} for name, function in _BINARY.items()},
    "BitShift": {11: bit_shift},
    "Clip": {6: clip_by_attributes, 11: clip},
    "Div": {7: div},
    "Erf": {9: erf},
    "IsInf": {10: is_inf},
    "Max": {6: maximum},
    "Mean": {6: mean},
    "Min": {6: minimum},
    "Mod": {10: mod},
    "Pow": {7: power},
    "Sum": {6: total},
    "Where": {9: where},
}

"""Lazy NumPy-style arrays, fused into plans and run by a daemon that owns the GPU."""

# isort: off
from vkfuse._array import Array
from vkfuse._client.connection import FallbackWarning
from vkfuse._control import Explanation, eval, explain, fusion, stats, sync
from vkfuse._creation import (
    arange, array, asarray, astype, e, empty, empty_like, eye, full, full_like, host_empty, inf, linspace, nan, newaxis,
    ones, ones_like, pi, zeros, zeros_like,
)  # fmt: skip
from vkfuse._elementwise import (
    abs, acos, add, asin, atan, atan2, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or,
    bitwise_right_shift, bitwise_xor, ceil, clip, conj, cos, cosh, divide, equal, exp, exp2, expm1, floor,
    floor_divide, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10,
    logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, not_equal, positive,
    pow, remainder, rint, round, sign, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from vkfuse._products import cov, dot, explained_variance, image_normalize, matmul, power_step
from vkfuse._reductions import all, any, max, mean, min, nanmax, nanmean, nanmin, nanstd, nansum, nanvar, std, sum, var
from vkfuse._shapes import (
    broadcast_to, diag, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, reshape, squeeze, swapaxes,
    transpose,
)  # fmt: skip
from vkfuse_plan.dtypes import DTYPES as _DTYPES
from vkfuse_plan.errors import ArrayLost, DaemonLost, Error, LimitExceeded, OutOfMemory

bool = _DTYPES["bool"]
int8 = _DTYPES["int8"]
int16 = _DTYPES["int16"]
int32 = _DTYPES["int32"]
int64 = _DTYPES["int64"]
uint8 = _DTYPES["uint8"]
uint16 = _DTYPES["uint16"]
uint32 = _DTYPES["uint32"]
uint64 = _DTYPES["uint64"]
float16 = _DTYPES["float16"]
float32 = _DTYPES["float32"]
float64 = _DTYPES["float64"]
complex64 = _DTYPES["complex64"]
complex128 = _DTYPES["complex128"]

# NumPy's older spellings.
arcsin, arccos, arctan, arctan2, power, absolute, mod = asin, acos, atan, atan2, pow, abs, remainder
amax, amin = max, min

__all__ = [  # noqa: RUF022
    "Array", "ArrayLost", "DaemonLost", "Error", "Explanation", "FallbackWarning", "LimitExceeded", "OutOfMemory",
    "abs", "absolute", "acos", "add", "all", "amax", "amin", "any", "arange", "arccos", "arcsin", "arctan", "arctan2",
    "array", "asarray", "asin", "astype", "atan", "atan2", "bitwise_and", "bitwise_invert", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_to", "ceil", "clip", "complex128",
    "complex64", "conj", "cos", "cosh", "cov", "diag", "divide", "dot", "e", "empty", "empty_like", "equal", "eval",
    "exp", "exp2", "expand_dims", "explain", "explained_variance", "expm1", "eye", "flip", "float16", "float32",
    "float64", "floor", "floor_divide", "full", "full_like", "fusion", "greater", "greater_equal", "host_empty",
    "image_normalize", "inf", "int16", "int32", "int64", "int8", "isfinite", "isinf", "isnan", "less", "less_equal",
    "linspace", "log", "log10", "log1p", "log2", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "min", "minimum", "mod", "moveaxis", "multiply", "nan", "nanmax",
    "nanmean", "nanmin", "nanstd", "nansum", "nanvar", "negative", "newaxis", "not_equal", "ones", "ones_like",
    "permute_dims", "pi", "positive", "pow", "power", "power_step", "remainder", "reshape", "rint", "round", "sign",
    "sin", "sinh", "sqrt", "square", "squeeze", "stats", "std", "subtract", "sum", "swapaxes", "sync", "tan", "tanh",
    "transpose", "trunc", "uint16", "uint32", "uint64", "uint8", "var", "where", "zeros", "zeros_like",
]  # fmt: skip

"""The functions on arrays, with the dtypes and constants, under their public names."""

# isort: off
from vkfuse._array import Array
from vkfuse._functions.contractions import cross, dot, einsum, inner, kron, outer, tensordot, trace, vdot, vecdot
from vkfuse._conversion import array, asarray, astype, copy, from_dlpack
from vkfuse._functions.creation import (
    arange, e, empty, empty_like, eye, full, full_like, host_empty, identity, inf, linspace, meshgrid, nan, newaxis,
    ones, ones_like, pi, tri, tril, triu, zeros, zeros_like,
)  # fmt: skip
from vkfuse._functions.elementwise import (
    abs, acos, acosh, add, angle, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift,
    bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign, cos, cosh, deg2rad, divide, divmod, equal,
    erf, exp, exp2, expm1, fabs, floor, floor_divide, fmax, fmin, greater, greater_equal, hypot, imag, isclose,
    isfinite, isinf, isnan, isneginf, isposinf, less, less_equal, log, log10, log1p, log2, logaddexp, logical_and,
    logical_not, logical_or, logical_xor, maximum, minimum, multiply, nan_to_num, negative, nextafter, not_equal,
    positive, pow, rad2deg, real, reciprocal, remainder, rint, round, sign, signbit, sin, sinh, sqrt, square, subtract,
    tan, tanh, trunc,
)  # fmt: skip
from vkfuse._functions.inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type
from vkfuse._functions.joining import (
    append, column_stack, concat, diff, dstack, hstack, pad, repeat, resize, roll, stack, tile, vstack,
)  # fmt: skip
from vkfuse._functions.products import explained_variance, image_normalize, matmul, power_step
from vkfuse._functions.covariance import cov
from vkfuse._functions.reductions import (
    all, any, argmax, argmin, count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, max, mean, min, nanmax,
    nanmean, nanmin, nanprod, nanstd, nansum, nanvar, prod, std, sum, var,
)  # fmt: skip
from vkfuse._functions.selection import flatnonzero, nonzero, put, put_along_axis, take, take_along_axis, where
from vkfuse._functions.sets import (
    argwhere, bincount, isin, unique, unique_all, unique_counts, unique_inverse, unique_values,
)  # fmt: skip
from vkfuse._functions.shapes import (
    array_split, ascontiguousarray, atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_shapes,
    broadcast_to, diag, diagonal, expand_dims, flip, fliplr, flipud, matrix_transpose, moveaxis, permute_dims, ravel,
    reshape, rot90, split, squeeze, swapaxes, transpose, unstack,
)  # fmt: skip
from vkfuse._functions.sorting import argpartition, argsort, partition, searchsorted, sort, topk
from vkfuse._functions.statistics import allclose, array_equal, average, median, percentile, ptp, quantile
from vkfuse_plan.dtypes import DTYPES

bool = DTYPES["bool"]
int8 = DTYPES["int8"]
int16 = DTYPES["int16"]
int32 = DTYPES["int32"]
int64 = DTYPES["int64"]
uint8 = DTYPES["uint8"]
uint16 = DTYPES["uint16"]
uint32 = DTYPES["uint32"]
uint64 = DTYPES["uint64"]
float16 = DTYPES["float16"]
float32 = DTYPES["float32"]
float64 = DTYPES["float64"]
complex64 = DTYPES["complex64"]
complex128 = DTYPES["complex128"]

# NumPy's spellings.
arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
power, absolute, mod, true_divide, conjugate, radians, degrees = pow, abs, remainder, divide, conj, deg2rad, rad2deg
invert, bitwise_not, left_shift, right_shift = bitwise_invert, bitwise_invert, bitwise_left_shift, bitwise_right_shift
amax, amin, around, concatenate, asanyarray = max, min, round, concat, asarray
ndarray, bool_, intp = Array, bool, int64

__all__ = [  # noqa: RUF022
    "__array_namespace_info__", "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin", "angle",
    "any", "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax",
    "argmin", "argpartition", "argsort", "argwhere", "around", "array", "array_equal", "array_split", "asanyarray",
    "asarray", "ascontiguousarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d",
    "atleast_3d", "average", "bincount", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "bool_", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "can_cast", "ceil", "clip", "column_stack", "complex128", "complex64", "concat", "concatenate",
    "conj", "conjugate", "copy", "copysign", "cos", "cosh", "count_nonzero", "cov", "cross", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "deg2rad", "degrees", "diag", "diagonal", "diff", "divide", "divmod", "dot",
    "dstack", "e", "einsum", "empty", "empty_like", "equal", "erf", "exp", "exp2", "expand_dims", "explained_variance",
    "expm1", "eye", "fabs", "finfo", "flatnonzero", "flip", "fliplr", "flipud", "float16", "float32", "float64",
    "floor", "floor_divide", "fmax", "fmin", "from_dlpack", "full", "full_like", "greater", "greater_equal",
    "host_empty", "hstack", "hypot", "identity", "iinfo", "imag", "image_normalize", "inf", "inner", "int16", "int32",
    "int64", "int8", "intp", "invert", "isclose", "isdtype", "isfinite", "isin", "isinf", "isnan", "isneginf",
    "isposinf", "kron", "left_shift", "less", "less_equal", "linspace", "log", "log10", "log1p", "log2", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "matrix_transpose", "max", "maximum", "mean",
    "median", "meshgrid", "min", "minimum", "mod", "moveaxis", "multiply", "nan", "nan_to_num", "nanmax", "nanmean",
    "nanmin", "nanprod", "nanstd", "nansum", "nanvar", "ndarray", "negative", "newaxis", "nextafter", "nonzero",
    "not_equal", "ones", "ones_like", "outer", "pad", "partition", "percentile", "permute_dims", "pi", "positive",
    "pow", "power", "power_step", "prod", "ptp", "put", "put_along_axis", "quantile", "rad2deg", "radians", "ravel",
    "real", "reciprocal", "remainder", "repeat", "reshape", "resize", "result_type", "right_shift", "rint", "roll",
    "rot90", "round", "searchsorted", "sign", "signbit", "sin", "sinh", "sort", "split", "sqrt", "square", "squeeze",
    "stack", "std", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "topk", "trace", "transpose", "tri", "tril", "triu", "true_divide", "trunc", "uint16", "uint32", "uint64", "uint8",
    "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var", "vdot", "vecdot",
    "vstack", "where", "zeros", "zeros_like",
]  # fmt: skip

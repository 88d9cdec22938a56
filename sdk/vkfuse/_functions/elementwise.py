"""Elementwise functions."""

import builtins
import math
import operator
from collections.abc import Callable

import numpy as np

from vkfuse._array import Array, Like, copy_of, wrap, wrap_in_order
from vkfuse._autodiff.rules.kinks import first_at_ties
from vkfuse._conversion import as_array, as_operand, asarray, in_usual_dtype, promoted
from vkfuse._core import memory_order, selections, views
from vkfuse._core.sizes import Size
from vkfuse._functions.shapes import broadcast_to
from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.graph import Node, Operand, apply, apply_to_one, apply_to_two

Unary = Callable[[Like], Array]
Binary = Callable[[Like, Like], Array]

_PAST_16_BITS = 2.0**17


def _named(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"NumPy's `{name}`, lazily."
    return function


def _unary(name: str) -> Unary:
    return _named(lambda x: wrap_in_order(apply_to_one(name, as_operand(x)), x), name)


def _binary(name: str) -> Binary:
    def function(x1: Like, x2: Like) -> Array:
        first = x1.node if type(x1) is Array else as_operand(x1, x2)
        second = x2.node if type(x2) is Array else as_operand(x2, x1)
        return wrap_in_order(apply_to_two(name, first, second), x1, x2)

    return _named(function, name)


def _threshold(number: Operand, array: Operand) -> Operand:
    """For a Python float beside 8-bit or 16-bit integers, a float32 that compares with each of them in the same way.

    NumPy compares them in float64, which would send `image > 127.5` to the CPU.
    """
    if type(number) is not float or not isinstance(array, Node) or not dtypes.is_small_integer(array.dtype):
        return number
    if math.isfinite(number):
        bounded = min(max(number, -_PAST_16_BITS), _PAST_16_BITS)
        number = (math.floor(bounded) + math.ceil(bounded)) / 2
    return graph.constant(number, dtypes.FLOAT32)


def _comparison(name: str) -> Binary:
    def compare(x1: Like, x2: Like) -> Array:
        first, second = as_operand(x1, x2), as_operand(x2, x1)
        operands = _threshold(first, second), _threshold(second, first)
        try:
            return wrap_in_order(apply_to_two(name, *operands), x1, x2)
        except OverflowError:
            # A Python integer outside the array's range compares the same way with every element.
            stand_ins = [np.zeros((), each.dtype) if isinstance(each, Node) else each for each in operands]
            shape = max(each.shape if isinstance(each, Node) else () for each in operands)
            return wrap(graph.full(shape, ops.UFUNCS[name].ufunc(*stand_ins), dtypes.BOOL), x1, x2)

    return _named(compare, name)


def _truth(x: Like) -> Node:
    return graph.cast(as_operand(asarray(x, dtypes.BOOL) if isinstance(x, list | tuple) else x), dtypes.BOOL)


def _logical(name: str, bitwise: str) -> Binary:
    return _named(lambda x1, x2: wrap_in_order(apply(bitwise, _truth(x1), _truth(x2)), x1, x2), name)


add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, atan2 = map(_binary, ("floor_divide", "remainder", "atan2"))
minimum, maximum, hypot, logaddexp = map(_binary, ("minimum", "maximum", "hypot", "logaddexp"))
copysign, nextafter = map(_binary, ("copysign", "nextafter"))
asinh, acosh, atanh, erf = map(_unary, ("asinh", "acosh", "atanh", "erf"))
reciprocal, signbit = map(_unary, ("reciprocal", "signbit"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
bitwise_left_shift, bitwise_right_shift = map(_binary, ("bitwise_left_shift", "bitwise_right_shift"))
negative, abs, sign, square, sqrt, conj = map(_unary, ("negative", "abs", "sign", "square", "sqrt", "conj"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, exp, exp2, expm1 = map(_unary, ("sinh", "cosh", "tanh", "exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_unary, ("log", "log2", "log10", "log1p"))
floor, ceil, trunc, bitwise_invert = map(_unary, ("floor", "ceil", "trunc", "bitwise_invert"))
isnan, isinf, isfinite = map(_unary, ("isnan", "isinf", "isfinite"))
equal, not_equal, less, less_equal = map(_comparison, ("equal", "not_equal", "less", "less_equal"))
greater, greater_equal = map(_comparison, ("greater", "greater_equal"))
logical_and = _logical("logical_and", "bitwise_and")
logical_or = _logical("logical_or", "bitwise_or")
logical_xor = _logical("logical_xor", "bitwise_xor")
logical_not: Unary = _named(lambda x: wrap_in_order(apply("bitwise_invert", _truth(x)), x), "logical_not")


def _may_be_negative_integer(node: Node) -> bool:
    if dtypes.kind_of(node.dtype) != "i":
        return False
    return not (node.op == ops.CAST and dtypes.kind_of(node.args[0].dtype) in "bu")


def pow(x1: Like, x2: Like, /) -> Array:
    """NumPy's `power`, lazily. As there, the exponents 2 and 0.5 are a square and a square root."""
    if type(x2) is int and x2 == 2 and type(x1) is Array and dtypes.kind_of(x1.node.dtype) == "f":  # the same, sooner
        return wrap_in_order(apply_to_one("square", x1.node), x1)
    x2 = x2.pinned() if isinstance(x2, Size) else x2
    base, exponent = as_operand(x1, x2), as_operand(x2, x1)
    node = apply("pow", base, exponent)
    base, exponent = node.args
    if isinstance(known := exponent.attr, np.generic):
        if isinstance(known, np.signedinteger) and known < 0 and node.size:
            kind, message = ops.FAULTS["negative_power"]
            raise kind(message)
        if known == 2:
            node = apply("square", base)
        elif known == 0.5:
            node = apply("sqrt", base)
    elif _may_be_negative_integer(exponent):
        is_negative = apply("less", exponent, 0)
        if (found := selections.all_rows([node, is_negative])) is not None:
            node = apply("pow", base, apply("maximum", exponent, 0))  # for the rows that the mask leaves out
            node = graph.checked(node, apply("bitwise_and", found[0].column, found[1][1]), "negative_power")
        elif node.size:
            node = graph.checked(node, is_negative, "negative_power")
    return wrap_in_order(node, x1, x2)


def positive(x: Like, /) -> Array:
    x = asarray(x)
    if x.dtype == dtypes.BOOL:
        raise TypeError("positive: not defined for (bool)")
    return wrap_in_order(x.node, x)


def round(x: Like, /, decimals: int = 0) -> Array:
    """To the nearest multiple of `10 ** -decimals`, ties to even."""
    x, decimals = asarray(x), operator.index(decimals)
    if dtypes.kind_of(x.dtype) in "iu" and decimals >= 0:
        return x.copy("K")
    if decimals == 0:
        return wrap_in_order(apply("round", x.node), x)
    scale, wide = 10.0 ** builtins.abs(decimals), in_usual_dtype(x)
    return (round(wide * scale) / scale if decimals > 0 else round(wide / scale) * scale).astype(x.dtype)


def rint(x: Like, /) -> Array:
    """To the nearest whole number, ties to even. Unlike `round`, it gives floats for integers."""
    return wrap_in_order(apply("round", as_operand(x)), x)


def where(condition: Like, x1: Like, x2: Like, /) -> Array:
    return wrap_in_order(graph.where(as_operand(condition), as_operand(x1, x2), as_operand(x2, x1)), condition, x1, x2)


def clip(
    x: Like,
    /,
    min: "Like | None" = None,
    max: "Like | None" = None,
    *,
    a_min: "Like | None" = None,
    a_max: "Like | None" = None,
) -> Array:
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise TypeError("clip: a bound was given twice: a_min and a_max are other names for min and max")
    min, max = a_min if min is None else min, a_max if max is None else max
    if type(x) is not Array:  # Python's floats must not be rounded on their way to wider bounds
        bounds = [each for each in (min, max) if each is not None]
        is_number = isinstance(x, float | Array)
        x = promoted(x, *bounds, are_numbers_weak=True)[0] if is_number else as_array(x, max if min is None else min)
    is_whole = dtypes.kind_of(x.dtype) in "biu"
    if is_whole and isinstance(max, Array | np.ndarray | np.generic) and dtypes.kind_of(max.dtype) == "f":
        x = x.astype(dtypes.result_type(x.dtype, max.dtype))  # or a float for `min` would choose the width
    if dtypes.kind_of(x.dtype) in "iu":  # a Python integer beyond the dtype's range bounds nothing
        min = None if isinstance(min, int) and min <= np.iinfo(x.dtype).min else min
        max = None if isinstance(max, int) and max >= np.iinfo(x.dtype).max else max
    node = x.node if min is None else first_at_ties(apply("maximum", x.node, as_operand(min, x)))
    node = node if max is None else first_at_ties(apply("minimum", node, as_operand(max, x)))
    return wrap_in_order(node, x, min, max)


def _part(name: str, x: Array) -> Array:
    view = copy_of(x, wrap(apply(name, x.node), x))
    views.adopt(x, view, layout.dense(x.shape), is_writable=True, part=name)
    if view.size > 1:  # the other half of each number lies between
        view.element_strides = tuple(2 * stride for stride in memory_order.layout_of(x).strides)
    return view


def real(x: Like, /) -> Array:
    x = asarray(x)
    return _part("real", x) if dtypes.kind_of(x.dtype) == "c" else x


def imag(x: Like, /) -> Array:
    x = asarray(x)
    return (
        _part("imag", x)
        if dtypes.kind_of(x.dtype) == "c"
        else broadcast_to(wrap(graph.constant(0, x.dtype), x), x.shape)
    )


def angle(z: Like, /, deg: bool = False) -> Array:
    z = asarray(z)
    radians = atan2(imag(z), real(z)) if dtypes.kind_of(z.dtype) == "c" else atan2(0, z)
    return rad2deg(radians) if deg else radians


def _floating(name: str, x: Like) -> Array:
    x = asarray(x)
    if dtypes.kind_of(x.dtype) == "c":
        raise TypeError(f"{name}: not defined for ({x.dtype})")
    return x if dtypes.kind_of(x.dtype) == "f" else x.astype(apply("sqrt", x.node).dtype)


def deg2rad(x: Like, /) -> Array:
    return _floating("deg2rad", x) * (math.pi / 180)


def rad2deg(x: Like, /) -> Array:
    return _floating("rad2deg", x) * (180 / math.pi)


def fabs(x: Like, /) -> Array:
    return abs(_floating("fabs", x))


def divmod(x1: Like, x2: Like, /) -> tuple[Array, Array]:
    return floor_divide(x1, x2), remainder(x1, x2)


def _unless_nan(extreme: str, x1: Like, x2: Like) -> Array:
    x1, x2 = promoted(x1, x2, are_numbers_weak=True)
    chosen = wrap_in_order(first_at_ties(apply(extreme, x1.node, x2.node)), x1, x2)
    return where(isnan(x2), x1, where(isnan(x1), x2, chosen))


def fmin(x1: Like, x2: Like, /) -> Array:
    return _unless_nan("minimum", x1, x2)


def fmax(x1: Like, x2: Like, /) -> Array:
    return _unless_nan("maximum", x1, x2)


def isposinf(x: Like, /) -> Array:
    return _floating("isposinf", x) == math.inf


def isneginf(x: Like, /) -> Array:
    return _floating("isneginf", x) == -math.inf


def nan_to_num(
    x: Like, /, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    if not copy and isinstance(x, np.ndarray):
        raise ValueError("nan_to_num: copy=False cannot change one of NumPy's arrays: use np.nan_to_num")
    x = asarray(x, copy=True if copy else None)
    if dtypes.kind_of(x.dtype) in "fc":
        largest = float(dtypes.finfo_of(x.dtype).max)
        for part in (x.real, x.imag) if dtypes.kind_of(x.dtype) == "c" else (x,):
            high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
            nan_, high_, low_ = (asarray(each, part.dtype) for each in (nan, high, low))
            part[...] = where(isnan(part), nan_, where(isinf(part), where(part > 0, high_, low_), part))
    return x


def isclose(a: Like, b: Like, /, rtol: Like = 1e-5, atol: Like = 1e-8, equal_nan: bool = False) -> Array:
    a, b = promoted(a, b, are_numbers_weak=True, at_least=float)
    close = ((abs(a - b) <= add(atol, multiply(rtol, abs(b)))) & isfinite(b)) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close

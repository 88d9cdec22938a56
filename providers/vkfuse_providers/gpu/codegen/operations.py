"""Each elementwise operation as a GLSL expression, on the functions in the shaders' libraries."""

from collections.abc import Sequence
from typing import NamedTuple

from vkfuse_plan import ops
from vkfuse_plan.dtypes import ROWS, DTypeName


class _Register(NamedTuple):
    """How a dtype is held. Its family picks the rules; narrow dtypes share the rules of their 32-bit family."""

    glsl: str
    family: str
    from_bits: str
    to_bits: str
    # Wraps or rounds a value of the family to this dtype.
    narrow: str = "{0}"
    # A narrow float has neighbours of its own.
    nextafter: str | None = None
    # The library that has these functions, if not every shader does.
    library: str | None = None


_INT_BITS = "uvec2(uint({0}), 0u)"
_REGISTERS: dict[DTypeName, _Register] = {
    "bool": _Register("bool", "bool", "({0}.x != 0u)", _INT_BITS),
    "int8": _Register("int", "i32", "bitfieldExtract(int({0}.x), 0, 8)", _INT_BITS, "bitfieldExtract({0}, 0, 8)"),
    "int16": _Register("int", "i32", "bitfieldExtract(int({0}.x), 0, 16)", _INT_BITS, "bitfieldExtract({0}, 0, 16)"),
    "int32": _Register("int", "i32", "int({0}.x)", _INT_BITS),
    "int64": _Register("uvec2", "i64", "{0}", "{0}"),
    "uint8": _Register("uint", "u32", "{0}.x", _INT_BITS, "({0} & 0xffu)"),
    "uint16": _Register("uint", "u32", "{0}.x", _INT_BITS, "({0} & 0xffffu)"),
    "uint32": _Register("uint", "u32", "{0}.x", _INT_BITS),
    "uint64": _Register("uvec2", "u64", "{0}", "{0}"),
    "float16": _Register(
        "float", "f32", "decode_f16({0}.x)", "uvec2(encode_f16({0}), 0u)", "round_f16({0})", "nextafter_f16({0}, {1})"
    ),
    "bfloat16": _Register(
        "float",
        "f32",
        "decode_bf16({0}.x)",
        "uvec2(encode_bf16({0}), 0u)",
        "round_bf16({0})",
        "nextafter_bf16({0}, {1})",
        "bfloat16.glsl",
    ),
    "float32": _Register("float", "f32", "uintBitsToFloat({0}.x)", "uvec2(floatBitsToUint({0}), 0u)"),
    "float64": _Register("double", "f64", "packDouble2x32({0})", "unpackDouble2x32({0})"),
    "complex64": _Register("vec2", "c64", "uintBitsToFloat({0})", "floatBitsToUint({0})"),
    "complex128": _Register("dvec2", "c128", "decode_c128({0})", "encode_c128({0})"),
}
# The dtype of each part of a complex number.
PARTS: dict[DTypeName, DTypeName] = {"complex64": "float32", "complex128": "float64"}
# For the steps that nan_signs.py finds. Its `to_bits` rounds too.
_PLAIN_FLOAT16 = _REGISTERS["float16"]._replace(
    from_bits="plainly_decode_f16({0}.x)", to_bits="uvec2(plainly_encode_f16({0}), 0u)", narrow="{0}"
)
TYPES: dict[DTypeName, str] = {dtype: register.glsl for dtype, register in _REGISTERS.items()}
LIBRARIES = {dtype: register.library for dtype, register in _REGISTERS.items() if register.library}


def _ordering(less: str, greater: str, equal: str = "{0} == {1}") -> dict[str, str]:
    """The six comparisons of a total order."""
    return {
        "equal": equal,
        "not_equal": f"!({equal})",
        "less": less,
        "less_equal": f"!({greater})",
        "greater": greater,
        "greater_equal": f"!({less})",
    }


_WHOLE = {"floor": "{0}", "ceil": "{0}", "trunc": "{0}", "isnan": "false", "isinf": "false", "isfinite": "true"}
_BOOL = {
    **_WHOLE,
    **_ordering("!{0} && {1}", "{0} && !{1}"),
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "{0} || {1}"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "{0} && {1}"),
    "abs": "{0}",
    "bitwise_xor": "{0} != {1}",
    "bitwise_invert": "!{0}",
}
_INTEGER = {
    **_WHOLE,
    "conj": "{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_invert": "~{0}",
}
_WORD = {
    **_INTEGER,
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "square": "{0} * {0}",
    **_ordering("{0} < {1}", "{0} > {1}"),
    "negative": "-{0}",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
}
_I32 = {
    **_WORD,
    "floor_divide": "divmod_i32({0}, {1}).x",
    "remainder": "divmod_i32({0}, {1}).y",
    "pow": "int(pow_u32(uint({0}), uint({1})))",
    # For zero, what NumPy's cast of infinity gives on x86-64.
    "reciprocal": "{0} == 0 ? int(F32_SIGN) : magnitude_i32({0}) == 1u ? {0} : 0",
    "abs": "int(magnitude_i32({0}))",
    "sign": "sign_i32({0})",
    "bitwise_left_shift": "int(shift_left_u32(uint({0}), uint({1})))",
    "bitwise_right_shift": "shift_right_i32({0}, uint({1}))",
}
_U32 = {
    **_WORD,
    "floor_divide": "divmod_u32({0}, {1}).x",
    "remainder": "divmod_u32({0}, {1}).y",
    "pow": "pow_u32({0}, {1})",
    "abs": "{0}",
    "sign": "min({0}, 1u)",
    "reciprocal": "uint({0} == 1u)",
    "normal": "normal_f32({0})",
    "bitwise_left_shift": "shift_left_u32({0}, {1})",
    "bitwise_right_shift": "shift_right_u32({0}, {1})",
}
_PAIR = {
    **_INTEGER,
    "add": "add_u64({0}, {1})",
    "subtract": "subtract_u64({0}, {1})",
    "multiply": "multiply_u64({0}, {1})",
    "square": "multiply_u64({0}, {0})",
    "negative": "negative_u64({0})",
    "pow": "pow_u64({0}, {1})",
    "bitwise_left_shift": "shift_left_u64({0}, shift_count_u64({1}))",
}
_I64 = {
    **_PAIR,
    **_ordering("less_i64({0}, {1})", "less_i64({1}, {0})"),
    "floor_divide": "floor_divide_i64({0}, {1})",
    "remainder": "remainder_i64({0}, {1})",
    "abs": "magnitude_i64({0})",
    "sign": "sign_i64({0})",
    "reciprocal": "{0} == uvec2(0u) ? uvec2(0u, F32_SIGN) : magnitude_i64({0}) == uvec2(1u, 0u) ? {0} : uvec2(0u)",
    "minimum": "less_i64({0}, {1}) ? {0} : {1}",
    "maximum": "less_i64({0}, {1}) ? {1} : {0}",
    "bitwise_right_shift": "shift_right_i64({0}, shift_count_u64({1}))",
}
_U64 = {
    **_PAIR,
    **_ordering("less_u64({0}, {1})", "less_u64({1}, {0})"),
    "floor_divide": "floor_divide_u64({0}, {1})",
    "remainder": "remainder_u64({0}, {1})",
    "abs": "{0}",
    "sign": "uvec2(uint({0} != uvec2(0u)), 0u)",
    "reciprocal": "uvec2(uint({0} == uvec2(1u, 0u)), 0u)",
    "minimum": "less_u64({0}, {1}) ? {0} : {1}",
    "maximum": "less_u64({0}, {1}) ? {1} : {0}",
    "bitwise_right_shift": "shift_right_u64({0}, shift_count_u64({1}))",
}
_MIXED_EQUAL = "{0} == {1} && !signbit_i64({0})"


def _floating(f: str) -> dict[str, str]:
    """The rules of the floating family whose functions end in `f`."""
    comparisons = {"equal": "==", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
    x, y = "{0}", "{1}"
    left, right = f"comparable_{f}({x}, {y})", f"comparable_{f}({y}, {x})"
    return {
        **{name: f"{name}_{f}({x}, {y})" for name in ("add", "subtract", "multiply")},
        "square": f"multiply_{f}({x}, {x})",
        **{name: f"{name}_{f}({x})" for name in ("abs", "sign", "sqrt", "isnan", "isinf", "isfinite")},
        **{name: f"{name}_{f}({x})" for name in ("cos", "acos", "atan", "cosh", "tanh")},
        **{name: f"through_zero_{f}({x}, {name}_{f}({x}))" for name in ("sin", "tan", "asin", "sinh")},
        **{name: f"{name}_{f}({x})" for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
        **{name: f"{name}_{f}({x})" for name in ("floor", "ceil", "round", "trunc", "signbit")},
        **{name: f"{name}_{f}({x})" for name in ("asinh", "acosh", "atanh", "erf")},
        **{name: f"{name}_{f}({x}, {y})" for name in ("copysign", "nextafter", "hypot", "logaddexp")},
        "reciprocal": f"divide_{f}(1.0, {x})",
        **{name: f"{name}_{f}({x}, {y})" for name in ("divide", "pow", "atan2", "minimum", "maximum")},
        "floor_divide": f"divmod_{f}({x}, {y}).x",
        "remainder": f"divmod_{f}({x}, {y}).y",
        "negative": f"flip_sign_{f}({x}, F32_SIGN)",
        "conj": x,
        "complex": f"{'vec2' if f == 'f32' else 'dvec2'}({x}, {y})",
        **{name: f"{left} {symbol} {right} && ordered_{f}({x}, {y})" for name, symbol in comparisons.items()},
        "not_equal": f"{left} != {right} || !ordered_{f}({x}, {y})",
    }


# Those of complex_functions.glsl.
COMPLEX_FUNCTIONS = frozenset({
    "abs", "sign", "sqrt", "pow", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p",
    "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh",
})  # fmt: skip


def _complex(c: str, f: str) -> dict[str, str]:
    """The rules of the complex family whose functions end in `c`, and those of its parts in `f`."""
    x, y = "{0}", "{1}"
    unary = (*COMPLEX_FUNCTIONS, "negative", "conj", "reciprocal", "round", "isnan", "isinf", "isfinite")
    binary = ("add", "subtract", "multiply", "divide", "pow", "minimum", "maximum", "equal", "less", "less_equal")
    return {
        **{name: f"{name}_{c}({x})" for name in unary},
        **{name: f"{name}_{c}({x}, {y})" for name in binary},
        "real": f"{x}.x",
        "imag": f"{x}.y",
        "abs": f"hypot_{f}({x}.x, {x}.y)",
        "square": f"multiply_{c}({x}, {x})",
        "not_equal": f"!equal_{c}({x}, {y})",
        "greater": f"less_{c}({y}, {x})",
        "greater_equal": f"less_equal_{c}({y}, {x})",
    }


# By the families of the first and the last operand.
_RULES: dict[tuple[str, str], dict[str, str]] = {
    ("bool", "bool"): _BOOL,
    ("i32", "i32"): _I32,
    ("u32", "u32"): _U32,
    ("i64", "i64"): _I64,
    ("u64", "u64"): _U64,
    ("f32", "f32"): _floating("f32"),
    ("f64", "f64"): _floating("f64"),
    ("c64", "c64"): _complex("c64", "f32"),
    ("c128", "c128"): _complex("c128", "f64"),
    ("i32", "u64"): {"philox": "philox_word(widen_i32({0}), {1}, {2})"},
    ("i64", "u64"): {
        **_ordering("less_i64_u64({0}, {1})", "less_u64_i64({1}, {0})", _MIXED_EQUAL),
        "philox": "philox_word({0}, {1}, {2})",
    },
    ("u64", "i64"): _ordering("less_u64_i64({0}, {1})", "less_i64_u64({1}, {0})", _MIXED_EQUAL),
}
# The libraries that not every shader has, by the operations that need them. special.glsl is made for each real dtype.
SPECIAL = frozenset({"asinh", "acosh", "atanh", "erf", "nextafter", "hypot", "logaddexp"})
# In float32 these are quicker in haste, as maths.glsl calls it.
HASTY = frozenset({"sin", "cos", "tan", "pow"})
RANDOM = frozenset({"philox", "normal"})
# These give a value that their operands' dtype holds already, so a narrow float needs no rounding.
_CLOSED = frozenset({"conj", "sign", "floor", "ceil", "round", "trunc", "minimum", "maximum", "copysign"})
# A plain float16 has these without a way through float32.
_IN_FLOAT16 = {name: f"{name}_f16({{0}}, {{1}})" for name in ("add", "subtract", "multiply")}
_IN_FLOAT16 |= {"square": "multiply_f16({0}, {0})"}

_FROM_PAIR = {"bool": "{0} != uvec2(0u)", "i32": "int({0}.x)", "u32": "{0}.x", "i64": "{0}", "u64": "{0}"}
_FROM_UNSIGNED = {
    "i32": "int({0})",
    "u32": "uint({0})",
    "i64": "uvec2(uint({0}), 0u)",
    "u64": "uvec2(uint({0}), 0u)",
    "f32": "float({0})",
    "f64": "double({0})",
}
# By the family cast from, then the family cast to.
_CASTS: dict[str, dict[str, str]] = {
    "bool": {**_FROM_UNSIGNED, "bool": "{0}"},
    "u32": {**_FROM_UNSIGNED, "bool": "{0} != 0u"},
    "i32": {**_FROM_UNSIGNED, "bool": "{0} != 0", "i64": "widen_i32({0})", "u64": "widen_i32({0})"},
    "i64": {**_FROM_PAIR, "f32": "f32_from_i64({0})", "f64": "f64_from_i64({0})"},
    "u64": {**_FROM_PAIR, "f32": "f32_from_u64({0})", "f64": "f64_from_u64({0})"},
    "f32": {
        "bool": "magnitude_f32({0}) != 0u",
        "i32": "i32_from_f32({0})",
        "u32": "i64_from_f32({0}).x",
        "i64": "i64_from_f32({0})",
        "u64": "u64_from_f32({0})",
        "f32": "{0}",
        "f64": "f64_from_f32({0})",
    },
    "f64": {
        "bool": "!iszero_f64({0})",
        "i32": "i32_from_f64({0})",
        "u32": "i64_from_f64({0}).x",
        "i64": "i64_from_f64({0})",
        "u64": "u64_from_f64({0})",
        "f32": "f32_from_f64({0})",
        "f64": "{0}",
    },
}
# A compiler may drop the rounding of these, if a cast back follows.
_ROUNDED_IN_FLOAT32 = frozenset({"int32", "uint32", "float64"})
_NARROW_CASTS: dict[tuple[str, DTypeName], str] = {
    # NumPy takes a float to a narrow unsigned integer by way of int32.
    ("f32", "uint8"): "uint(i32_from_f32({0}))",
    ("f32", "uint16"): "uint(i32_from_f32({0}))",
    ("f64", "uint8"): "uint(i32_from_f64({0}))",
    ("f64", "uint16"): "uint(i32_from_f64({0}))",
    # By way of the nearest float32, it would round twice.
    ("f64", "float16"): "sticky_f32_from_f64({0})",
    ("f64", "bfloat16"): "f32_from_f64(packDouble2x32(sticky_f64_bits(unpackDouble2x32({0}))))",
    ("i32", "bfloat16"): "sticky_f32_from_i64(widen_i32({0}))",
    ("u32", "bfloat16"): "sticky_f32_from_u64(uvec2({0}, 0u))",
    ("i64", "bfloat16"): "sticky_f32_from_i64({0})",
    ("u64", "bfloat16"): "sticky_f32_from_u64({0})",
}


def _register(dtype: DTypeName, is_plain: bool) -> _Register:
    return _PLAIN_FLOAT16 if is_plain and dtype == "float16" else _REGISTERS[dtype]


def is_left_unrounded(op: str) -> bool:
    """Whether the caller of `apply` has to round a plain float16 that the operation gives."""
    return op not in _CLOSED and op not in _IN_FLOAT16 and op not in (ops.WHERE, ops.TAKE)


def is_wide(dtype: DTypeName) -> bool:
    """Whether its bits are a uvec4 and four of it a `Wide`, in place of a uvec2 and a `Quad`."""
    return ROWS[dtype].itemsize > 8


def carriers(dtype: DTypeName) -> dict[str, str]:
    """GLSL's types for the bits of one element and of four, as holes."""
    return {"bits": "uvec4", "quad": "Wide"} if is_wide(dtype) else {"bits": "uvec2", "quad": "Quad"}


def from_bits(dtype: DTypeName, bits: str, *, is_plain: bool = False) -> str:
    """The element whose bytes, zero-extended, are the uvec2 `bits`. If `is_plain`, a NaN may lose its sign."""
    return _register(dtype, is_plain).from_bits.format(f"({bits})")


def to_bits(dtype: DTypeName, value: str, *, is_plain: bool = False) -> str:
    """A uvec2 that starts with the bytes of `value`. The bits above them may be anything."""
    return _register(dtype, is_plain).to_bits.format(f"({value})")


def order_flags(dtype: DTypeName, *, descends: bool = False, nan_first: bool = False) -> int:
    """For `order_key` in order.glsl."""
    return {"i": 1, "f": 2}.get(ROWS[dtype].kind, 0) + 4 * descends + 8 * nan_first


def hidden(dtype: DTypeName, value: str, place: int = 0) -> str:
    """A float as one that the compiler knows nothing of, not even that it equals itself at a neighbouring `place`."""
    family = _REGISTERS[dtype].family
    return f"hidden_{family}({value}, {'OTHER_' * (place % 2)}HIDDEN_ZERO)" if ROWS[dtype].kind in "fc" else value


def _complex_cast(name: str, given: DTypeName, dtype: DTypeName) -> str:
    """A real number has no imaginary part, and a real dtype takes none."""
    real, imag = (f"{name}.x", f"{name}.y") if given in PARTS else (name, None)
    if dtype == "bool":
        return f"(!iszero_{_REGISTERS[given].family}({name}))"
    parts = [
        "0.0" if part is None else apply(ops.CAST, PARTS.get(dtype, dtype), [(part, PARTS.get(given, given))])
        for part in (real, imag)
    ]
    return f"{TYPES[dtype]}({', '.join(parts)})" if dtype in PARTS else parts[0]


def apply(op: str, dtype: DTypeName, args: Sequence[tuple[str, DTypeName]], *, is_plain: bool = False) -> str:
    """`op` of the variables `args`, wrapped or rounded to `dtype`. For a plain float16, see `is_left_unrounded`."""
    names = [name for name, _ in args]
    result, first, last = _register(dtype, is_plain), _REGISTERS[args[0][1]], _REGISTERS[args[-1][1]]
    if op == ops.WHERE:
        return "({} ? {} : {})".format(*names)
    if result is _PLAIN_FLOAT16 and op in _IN_FLOAT16:
        return _IN_FLOAT16[op].format(*names)
    if (op, dtype) == ("divide", "float16"):
        return result.narrow.format("divide_f16({}, {})".format(*names))
    if op == "nextafter" and result.nextafter:
        return result.nextafter.format(*names)
    if op == ops.CAST and (dtype in PARTS or args[0][1] in PARTS):
        return _complex_cast(*args[0], dtype)
    if op == ops.CAST:
        rule = _NARROW_CASTS.get((first.family, dtype), _CASTS[first.family][result.family])
    else:
        rule = _RULES[first.family, last.family][op]
    value = f"({rule.format(*names)})"
    if op == ops.CAST and args[0][1] in _ROUNDED_IN_FLOAT32 and result.family == "f32":
        value = hidden(dtype, value)
    return value if op in _CLOSED else result.narrow.format(value)

"""The operation tables: what each primitive means, in NumPy's terms."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType, OperandType

# Leaves of a graph.
INPUT = "input"  # an array that the daemon holds
CONSTANT = "constant"  # a number
SCALAR = "scalar"  # a number bound anew for each run of a plan
POSITION = "position"  # 0, 1, 2, ...

VIEW = "view"
CAST = "cast"
WHERE = "where"
MATMUL = "matmul"
CONVOLUTION = "convolution"
ASSIGN = "assign"
CHECK = "check"
CONCAT = "concat"
FFT = "fft"
SCAN = "scan"
SCATTER = "scatter"
SORT = "sort"
COMPOSITE = "composite"  # an output of a composite
OUTPUT = "output"  # one of its arguments, which are all the outputs of one composite
# They read their operands from memory, and take an epilogue.
PRODUCTS = (MATMUL, CONVOLUTION)

# Rough instruction counts. They decide what is worth recomputing and how much goes into one group.
LIGHT, MEDIUM, HEAVY = 2, 6, 16


@dataclass(frozen=True)
class Elementwise:
    ufunc: np.ufunc
    cost: int = LIGHT


UFUNCS = {
    "add": Elementwise(np.add),
    "subtract": Elementwise(np.subtract),
    "multiply": Elementwise(np.multiply),
    "divide": Elementwise(np.divide, MEDIUM),
    "reciprocal": Elementwise(np.reciprocal, MEDIUM),
    "floor_divide": Elementwise(np.floor_divide, HEAVY),
    "remainder": Elementwise(np.remainder, HEAVY),
    "pow": Elementwise(np.power, 2 * HEAVY),
    "negative": Elementwise(np.negative),
    "abs": Elementwise(np.absolute),
    "sign": Elementwise(np.sign),
    "signbit": Elementwise(np.signbit),
    "copysign": Elementwise(np.copysign),
    "nextafter": Elementwise(np.nextafter, MEDIUM),
    "square": Elementwise(np.square),
    "conj": Elementwise(np.conjugate),
    "sqrt": Elementwise(np.sqrt, MEDIUM),
    "hypot": Elementwise(np.hypot, HEAVY),
    "sin": Elementwise(np.sin, HEAVY),
    "cos": Elementwise(np.cos, HEAVY),
    "tan": Elementwise(np.tan, HEAVY),
    "asin": Elementwise(np.arcsin, HEAVY),
    "acos": Elementwise(np.arccos, HEAVY),
    "atan": Elementwise(np.arctan, HEAVY),
    "atan2": Elementwise(np.arctan2, HEAVY),
    "sinh": Elementwise(np.sinh, HEAVY),
    "cosh": Elementwise(np.cosh, HEAVY),
    "tanh": Elementwise(np.tanh, HEAVY),
    "asinh": Elementwise(np.arcsinh, 2 * HEAVY),
    "acosh": Elementwise(np.arccosh, 2 * HEAVY),
    "atanh": Elementwise(np.arctanh, 2 * HEAVY),
    "exp": Elementwise(np.exp, HEAVY),
    "exp2": Elementwise(np.exp2, HEAVY),
    "expm1": Elementwise(np.expm1, HEAVY),
    "log": Elementwise(np.log, HEAVY),
    "log2": Elementwise(np.log2, HEAVY),
    "log10": Elementwise(np.log10, HEAVY),
    "log1p": Elementwise(np.log1p, HEAVY),
    "logaddexp": Elementwise(np.logaddexp, 4 * HEAVY),
    "floor": Elementwise(np.floor),
    "ceil": Elementwise(np.ceil),
    "round": Elementwise(np.rint),
    "trunc": Elementwise(np.trunc),
    "minimum": Elementwise(np.minimum),
    "maximum": Elementwise(np.maximum),
    "isnan": Elementwise(np.isnan),
    "isinf": Elementwise(np.isinf),
    "isfinite": Elementwise(np.isfinite),
    "equal": Elementwise(np.equal),
    "not_equal": Elementwise(np.not_equal),
    "less": Elementwise(np.less),
    "less_equal": Elementwise(np.less_equal),
    "greater": Elementwise(np.greater),
    "greater_equal": Elementwise(np.greater_equal),
    "bitwise_and": Elementwise(np.bitwise_and),
    "bitwise_or": Elementwise(np.bitwise_or),
    "bitwise_xor": Elementwise(np.bitwise_xor),
    "bitwise_invert": Elementwise(np.invert),
    "bitwise_left_shift": Elementwise(np.left_shift),
    "bitwise_right_shift": Elementwise(np.right_shift),
}
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})


@dataclass(frozen=True)
class Function:
    """An elementwise operation that is no NumPy ufunc. Each loop is NumPy's codes for its operands and its result."""

    loops: tuple[str, ...]
    cost: int = LIGHT


FUNCTIONS = {
    "erf": Function(("ee", "ff", "dd"), 2 * HEAVY),
    "real": Function(("Ff", "Dd")),
    "imag": Function(("Ff", "Dd")),
    "complex": Function(("ffF", "ddD")),
    # philox(n, key, draw): word n % 4 of Philox4x32-10 for the counter whose halves are n // 4 and draw.
    "philox": Function(("iLLI", "lLLI"), HEAVY),
    # A standard normal from 32 random bits: the top one is its sign, and the rest the chance of a larger size.
    "normal": Function(("If",), HEAVY),
}
ARITIES = {name: op.ufunc.nin for name, op in UFUNCS.items()} | {
    name: len(op.loops[0]) - 1 for name, op in FUNCTIONS.items()
}

# Elementwise in their first argument, and free to read any element of their second, the table.
TAKE = "take"  # the element at a flat address; the nearest one, if that is outside
SEARCH_LEFT = "search_left"  # how many elements of an ascending table are less than the argument
SEARCH_RIGHT = "search_right"  # and how many are not greater
LOOKUPS = {TAKE: MEDIUM, SEARCH_LEFT: 4 * HEAVY, SEARCH_RIGHT: 4 * HEAVY}

# Every elementwise operation.
COSTS = {
    **{name: op.cost for name, op in UFUNCS.items()},
    **{name: op.cost for name, op in FUNCTIONS.items()},
    **LOOKUPS,
    CAST: LIGHT,
    WHERE: LIGHT,
}


# Where an operation takes more work for complex operands.
_COMPLEX_COSTS = {
    **dict.fromkeys(("multiply", "square", "minimum", "maximum", *COMPARISONS), MEDIUM),
    **dict.fromkeys(("abs", "divide", "reciprocal"), 2 * HEAVY),
    **dict.fromkeys(("sign", "sqrt", "exp", "exp2", "log", "log2", "log10"), 4 * HEAVY),
    **dict.fromkeys(("expm1", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"), 6 * HEAVY),
    **dict.fromkeys(("asin", "acos", "atan", "asinh", "acosh", "atanh"), 12 * HEAVY),
    "pow": 24 * HEAVY,
}


def cost(op: str, operand: DType) -> int:
    """Of an elementwise operation whose first operand has this dtype."""
    return _COMPLEX_COSTS[op] if op in _COMPLEX_COSTS and dtypes.kind_of(operand) == "c" else COSTS[op]


@dataclass(frozen=True)
class Reducer:
    """`kinds` are the dtype kinds that it takes. Its result has its operand's dtype, unless it is an int64 index."""

    kinds: str
    gives_index: bool = False


REDUCERS = {
    "sum": Reducer("iufc"),
    "prod": Reducer("iufc"),
    "mean": Reducer("fc"),
    "var": Reducer("f"),
    "nanvar": Reducer("f"),
    "min": Reducer("biufc"),
    "max": Reducer("biufc"),
    # In C order over the reduced axes: that of the first NaN, or else of the first extreme.
    "argmin": Reducer("biufc", gives_index=True),
    "argmax": Reducer("biufc", gives_index=True),
    "nanmin": Reducer("fc"),
    "nanmax": Reducer("fc"),
    # The mean of finite values in two parts, so that (x - centre) - centre_error keeps a small spread about a
    # large mean.
    "centre": Reducer("f"),
    "centre_error": Reducer("f"),
}
# The reductions whose running values a scan can keep.
SCANS = ("sum", "prod", "min", "max")

# What a failed `check` group raises. `{found}` is a value that it read, and `{size}` one from the plan.
FAULTS: dict[str, tuple[type[Exception], str]] = {
    "negative_power": (ValueError, "pow: integers to negative integer powers are not allowed"),
    "index": (IndexError, "index {found} is out of bounds for an axis with size {size}"),
    "slice_length": (
        IndexError,
        "jit: a slice from {found} has to keep its length, but an axis with size {size} cuts it short",
    ),
    "flat_index": (ValueError, "unravel_index or ravel_multi_index: an index is out of bounds for the shape"),
    "no_such_choice": (ValueError, "choose: an index is not that of a choice"),
    "unordered_edges": (ValueError, "digitize: bins must be monotonically increasing or decreasing"),
    "mask_count": (ValueError, "cannot assign {size} values to the {found} places where the mask is true"),
    "zero_weights": (ZeroDivisionError, "average or cov: the weights add up to zero, so they cannot be normalized"),
    "bad_weights": (ValueError, "cov: weights must be finite and not negative"),
    "fractional_frequencies": (TypeError, "cov: fweights must be whole numbers: give other weights as aweights"),
    "few_observations": (
        ValueError,
        "cov: weights are frequencies, so they must add up to more than ddof: for shares of a whole, pass ddof=0, or "
        "call np.cov with aweights",
    ),
    "nan_as_integer": (ValueError, "cannot store NaN in an array of integers"),
    "number_past_dtype": (OverflowError, "a number does not fit into the array of integers that it was assigned to"),
    "negative_scale": (ValueError, "normal: scale must not be negative"),
    "negative_span": (ValueError, "uniform: high must not be less than low"),
    "endless_span": (OverflowError, "uniform: the range from low to high is not finite in the dtype drawn"),
    "bad_probabilities": (ValueError, "choice: p must add up to 1, with none negative and enough that are not zero"),
    "empty_range": (ValueError, "integers: no integer lies between low and high"),
    "range_past_dtype": (ValueError, "integers: low or high is out of bounds for the dtype"),
}


def _resolve(function: Function, types: tuple[OperandType, ...], as_numpy: bool) -> tuple[DType, ...]:
    """The first loop that takes `types`, after promotion to one dtype if all its operands share one."""
    loops = [tuple(map(np.dtype, loop)) for loop in function.loops]
    if dtypes.kind_of(loops[0][0]) == "f":
        common = dtypes.promotions(*types, float)[as_numpy]
        types = (common if common.char in "".join(function.loops) else dtypes.working(common),) * len(types)
    for loop in loops:
        if loop[:-1] == types and not any(isinstance(each, type) for each in types):
            return tuple(map(dtypes.supported, loop))
    raise TypeError(f"it takes {' or '.join(', '.join(each.name for each in loop[:-1]) for loop in loops)}")


def _signature(name: str, types: tuple[OperandType, ...], as_numpy: bool) -> tuple[DType, ...]:
    given, stands_for = dtypes.stand_ins(types)
    if all(isinstance(each, type) for each in types):
        given = (dtypes.promotions(*types)[as_numpy],) * len(types)
    try:
        if name in FUNCTIONS:
            return tuple(stands_for.get(each, each) for each in _resolve(FUNCTIONS[name], given, as_numpy))
        resolved = UFUNCS[name].ufunc.resolve_dtypes((*given, None))
    except TypeError as error:
        shown = ", ".join(each.__name__ if isinstance(each, type) else each.name for each in types)
        raise TypeError(f"{name}: not defined for ({shown}): {error}") from None
    if not as_numpy and dtypes.kind_of(resolved[-1]) == "f" and complex not in types and dtypes.prefers_float32(types):
        return (dtypes.FLOAT32,) * len(resolved)
    return tuple(dtypes.supported(stands_for.get(each, each)) for each in resolved)


# Typed, since np.dtype("float64") == float.
@lru_cache(maxsize=None, typed=True)
def signatures(name: str, *types: OperandType) -> tuple[tuple[DType, ...], tuple[DType, ...] | None]:
    """The dtypes that an operation's operands are cast to, followed by its result's. Then NumPy's, if they differ."""
    ours, numpys = _signature(name, types, False), _signature(name, types, True)
    return ours, None if numpys == ours else numpys


@lru_cache(maxsize=None, typed=True)
def uncast_result(name: str, *types: OperandType) -> DType | None:
    """The result's dtype if the operation takes its arrays as they are, all of one dtype, and its numbers in that."""
    (*operands, result), numpys = signatures(name, *types)
    taken = {*operands, *(each for each in types if not isinstance(each, type))}
    return result if numpys is None and len(taken) == 1 else None


def signature(name: str, *types: OperandType) -> tuple[DType, ...]:
    return signatures(name, *types)[0]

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
ASSIGN = "assign"
CHECK = "check"
COVARIANCE = "covariance"
IMAGE_NORMALIZE = "image_normalize"
POWER_STEP = "power_step"
EXPLAINED_VARIANCE = "explained_variance"

# Rough instruction counts. They decide what is worth recomputing and how much goes into one group.
LIGHT, MEDIUM, HEAVY = 2, 6, 16


@dataclass(frozen=True)
class Elementwise:
    name: str
    ufunc: np.ufunc
    cost: int = LIGHT


UFUNCS = {
    op.name: op
    for op in (
        Elementwise("add", np.add),
        Elementwise("subtract", np.subtract),
        Elementwise("multiply", np.multiply),
        Elementwise("divide", np.divide, MEDIUM),
        Elementwise("floor_divide", np.floor_divide, HEAVY),
        Elementwise("remainder", np.remainder, HEAVY),
        Elementwise("pow", np.power, 2 * HEAVY),
        Elementwise("negative", np.negative),
        Elementwise("abs", np.absolute),
        Elementwise("sign", np.sign),
        Elementwise("square", np.square),
        Elementwise("conj", np.conjugate),
        Elementwise("sqrt", np.sqrt, MEDIUM),
        Elementwise("sin", np.sin, HEAVY),
        Elementwise("cos", np.cos, HEAVY),
        Elementwise("tan", np.tan, HEAVY),
        Elementwise("asin", np.arcsin, HEAVY),
        Elementwise("acos", np.arccos, HEAVY),
        Elementwise("atan", np.arctan, HEAVY),
        Elementwise("atan2", np.arctan2, HEAVY),
        Elementwise("sinh", np.sinh, HEAVY),
        Elementwise("cosh", np.cosh, HEAVY),
        Elementwise("tanh", np.tanh, HEAVY),
        Elementwise("exp", np.exp, HEAVY),
        Elementwise("exp2", np.exp2, HEAVY),
        Elementwise("expm1", np.expm1, HEAVY),
        Elementwise("log", np.log, HEAVY),
        Elementwise("log2", np.log2, HEAVY),
        Elementwise("log10", np.log10, HEAVY),
        Elementwise("log1p", np.log1p, HEAVY),
        Elementwise("floor", np.floor),
        Elementwise("ceil", np.ceil),
        Elementwise("round", np.rint),
        Elementwise("trunc", np.trunc),
        Elementwise("minimum", np.minimum),
        Elementwise("maximum", np.maximum),
        Elementwise("isnan", np.isnan),
        Elementwise("isinf", np.isinf),
        Elementwise("isfinite", np.isfinite),
        Elementwise("equal", np.equal),
        Elementwise("not_equal", np.not_equal),
        Elementwise("less", np.less),
        Elementwise("less_equal", np.less_equal),
        Elementwise("greater", np.greater),
        Elementwise("greater_equal", np.greater_equal),
        Elementwise("bitwise_and", np.bitwise_and),
        Elementwise("bitwise_or", np.bitwise_or),
        Elementwise("bitwise_xor", np.bitwise_xor),
        Elementwise("bitwise_invert", np.invert),
        Elementwise("bitwise_left_shift", np.left_shift),
        Elementwise("bitwise_right_shift", np.right_shift),
    )
}
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
# Every elementwise operation: the ufuncs, and the two that NumPy spells otherwise.
COSTS = {name: op.cost for name, op in UFUNCS.items()} | {CAST: LIGHT, WHERE: LIGHT}


@dataclass(frozen=True)
class Reducer:
    """A reduction whose result has its operand's dtype. `kinds` are the dtype kinds it takes."""

    name: str
    kinds: str


REDUCERS = {
    reducer.name: reducer
    for reducer in (
        Reducer("sum", "iufc"),
        Reducer("mean", "fc"),
        Reducer("var", "f"),
        Reducer("nanvar", "f"),
        Reducer("min", "biufc"),
        Reducer("max", "biufc"),
        Reducer("nanmin", "fc"),
        Reducer("nanmax", "fc"),
        # The mean of finite values in two parts, so that (x - centre) - centre_error keeps a small spread about a
        # large mean.
        Reducer("centre", "f"),
        Reducer("centre_error", "f"),
    )
}

# What a failed `check` group raises.
FAULTS: dict[str, tuple[type[Exception], str]] = {
    "negative_power": (ValueError, "pow: integers to negative integer powers are not allowed"),
}


# Typed, since np.dtype("float64") == float.
@lru_cache(maxsize=None, typed=True)
def signature(name: str, *types: OperandType) -> tuple[DType, ...]:
    """The dtypes that a ufunc's operands are cast to, followed by its result's."""
    ufunc = UFUNCS[name].ufunc
    given = types
    if all(isinstance(each, type) for each in types):
        given = (dtypes.result_type(*types),) * len(types)
    try:
        resolved = ufunc.resolve_dtypes((*given, None))
    except TypeError as error:
        shown = ", ".join(each.__name__ if isinstance(each, type) else each.name for each in types)
        raise TypeError(f"{name}: not defined for ({shown}): {error}") from None
    if resolved[-1].kind == "f" and dtypes.prefers_float32(types):
        return (dtypes.FLOAT32,) * len(resolved)
    return tuple(dtypes.supported(each) for each in resolved)

"""Each reduction in GLSL: the state it keeps, and its result from that state."""

from typing import NamedTuple

import numpy as np

from vkfuse_plan import ops
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_providers.gpu import operations
from vkfuse_providers.gpu.codegen import REALS


class State(NamedTuple):
    """GLSL for a state, which is a Quad. `push` has `state` and the value `x`; `merge` has the states `a` and `b`."""

    push: str
    merge: str
    empty: str = "Quad(uvec4(0u), uvec4(0u))"
    # How many terms a thread may push in a row before rounding adds up.
    max_run: int = 1024


# `{f}` is f32 or f64, and `{real}` float or double.
_TOTAL = State("state = total_push_{f}(state, x);", "a = total_merge_{f}(a, b);")
_MOMENTS = State("state = moments_push_{f}(state, x);", "a = moments_merge_{f}(a, b);", max_run=64)
_NUMBER_MOMENTS = _MOMENTS._replace(push="state = moments_push_number_{f}(state, x);")

# Results are expressions of `state` and `ddof`.
FLOAT_REDUCERS = {
    "sum": (_TOTAL, "total_{f}(state)"),
    "mean": (_TOTAL, "divide_{f}(total_{f}(state), {real}(TERMS_IN_ALL))"),
    "var": (_MOMENTS, "variance_{f}(state, ddof)"),
    "nanvar": (_NUMBER_MOMENTS, "variance_of_numbers_{f}(state, ddof)"),
    "centre": (_MOMENTS, "values_{f}(state).y"),
    "centre_error": (_MOMENTS, "values_{f}(state).z"),
}
# The others fold their terms with one binary operation.
FOLDS = {"sum": "add", "min": "minimum", "max": "maximum", "nanmin": "least_number", "nanmax": "greatest_number"}


def _identity(op: str, name: DTypeName) -> str:
    dtype = DTYPES[name]
    if dtype.kind == "f":
        value: object = {"min": np.inf, "max": -np.inf}.get(op, np.nan)
    elif dtype.kind == "b" or op == "sum":
        value = op == "min"
    else:
        value = np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
    high, low = divmod(int.from_bytes(np.array(value, dtype).tobytes(), "little"), 1 << 32)
    return f"Quad(uvec4({low}u, {high}u, 0u, 0u), uvec4(0u))"


def clean_bits(dtype: DTypeName, bits: str) -> str:
    """`bits` from `operations.to_bits`, zero-extended as `operations.from_bits` wants them."""
    width = 8 * DTYPES[dtype].itemsize
    return bits if width == 64 else f"uvec2(({bits}).x & {(1 << width) - 1}u, 0u)"


def reducer(op: str, dtype: DTypeName) -> tuple[State, str]:
    """The state, and an expression for the result's bits."""
    if dtype in REALS and op in FLOAT_REDUCERS:
        (state, result), words = FLOAT_REDUCERS[op], REALS[dtype]._asdict()
        state = state._replace(push=state.push.format(**words), merge=state.merge.format(**words))
        return state, operations.to_bits(dtype, result.format(**words))
    kind = operations.TYPES[dtype]
    if FOLDS[op] in ops.UFUNCS:
        folded = operations.apply(FOLDS[op], dtype, [("y", dtype), ("x", dtype)])
    else:
        folded = f"{FOLDS[op]}_{REALS[dtype].f}(y, x)"

    def fold_into(state: str) -> str:
        held, bits = operations.from_bits(dtype, f"{state}.low.xy"), clean_bits(dtype, operations.to_bits(dtype, "y"))
        return f"{kind} y = {held}; y = {folded}; {state}.low.xy = {bits};"

    merge = f"{kind} x = {operations.from_bits(dtype, 'b.low.xy')}; {fold_into('a')}"
    return State(fold_into("state"), merge, _identity(op, dtype)), "state.low.xy"

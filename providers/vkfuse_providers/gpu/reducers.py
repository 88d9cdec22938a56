"""Each reduction in GLSL: the state it keeps, and its result from that state."""

from typing import NamedTuple

import numpy as np

from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_providers.gpu import operations


class State(NamedTuple):
    """GLSL for a state of four words. `push` has `state` and the value `x`; `merge` has the states `a` and `b`."""

    empty: str
    push: str
    merge: str
    # How many terms a thread may push in a row before rounding adds up.
    max_run: int = 1024


_TOTAL = State("uvec4(0u)", "state = total_push(state, x);", "a = total_merge(a, b);")
_MOMENTS = State("uvec4(0u)", "state = moments_push(state, x);", "a = moments_merge(a, b);", 64)
_NUMBER_MOMENTS = _MOMENTS._replace(push="state = moments_push_number(state, x);")

# Results are float expressions of `state` and `ddof`.
FLOAT_REDUCERS = {
    "sum": (_TOTAL, "total_of(state)"),
    "mean": (_TOTAL, "divide_f32(total_of(state), TERMS_IN_ALL)"),
    "var": (_MOMENTS, "variance_of(state, ddof)"),
    "nanvar": (_NUMBER_MOMENTS, "variance_of_numbers(state, ddof)"),
    "centre": (_MOMENTS, "uintBitsToFloat(state.y)"),
    "centre_error": (_MOMENTS, "uintBitsToFloat(state.z)"),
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
    return f"uvec4({low}u, {high}u, 0u, 0u)"


def clean_bits(dtype: DTypeName, bits: str) -> str:
    """`bits` from `operations.to_bits`, zero-extended as `operations.from_bits` wants them."""
    width = 8 * DTYPES[dtype].itemsize
    return bits if width == 64 else f"uvec2(({bits}).x & {(1 << width) - 1}u, 0u)"


def reducer(op: str, dtype: DTypeName) -> tuple[State, str]:
    """The state, and an expression for the result's bits."""
    if dtype == "float32" and op in FLOAT_REDUCERS:
        state, result = FLOAT_REDUCERS[op]
        return state, operations.to_bits(dtype, result)
    kind = operations.TYPES[dtype]
    folded = (
        f"{FOLDS[op]}(y, x)"
        if op.startswith("nan")
        else operations.apply(FOLDS[op], dtype, [("y", dtype), ("x", dtype)])
    )

    def fold_into(state: str) -> str:
        held = operations.from_bits(dtype, f"{state}.xy")
        return f"{kind} y = {held}; y = {folded}; {state}.xy = {clean_bits(dtype, operations.to_bits(dtype, 'y'))};"

    merge = f"{kind} x = {operations.from_bits(dtype, 'b.xy')}; {fold_into('a')}"
    return State(_identity(op, dtype), fold_into("state"), merge), "state.xy"

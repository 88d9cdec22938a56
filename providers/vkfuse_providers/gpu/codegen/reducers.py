"""Each reduction in GLSL: the state it keeps, and its result from that state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkfuse_plan import ops
from vkfuse_plan.dtypes import DTYPES, ROWS, DTypeName, kind_of
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.operations import PARTS
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.codegen.shader import REALS, Source
from vkfuse_providers.spec import Declined


class State(NamedTuple):
    """GLSL for a state, which is a Quad. `merge` has the states `a` and `b`.

    `push` has `state` and the value `x`, and in a reduction its number, `term`.
    """

    push: str
    merge: str
    empty: str = "Quad(uvec4(0u), uvec4(0u))"
    # How many terms a thread may push in a row before rounding adds up.
    max_run: int = 1024
    # What `state` needs after its last push.
    seal: str = ""


# `{f}` is f32 or f64, and `{real}` float or double.
_TOTAL = State("state = total_push_{f}(state, x);", "a = total_merge_{f}(a, b);")
_TOTAL_OF_HALVES = _TOTAL._replace(push="state = halves_push_{f}(state, x);", seal="state = halves_sealed_{f}(state);")
_MOMENTS = State(
    "state = moments_push_{f}(state, x);",
    "a = moments_merge_{f}(a, b);",
    max_run=64,
    seal="state = moments_sealed_{f}(state);",
)
_NUMBER_MOMENTS = _MOMENTS._replace(push="state = moments_push_number_{f}(state, x);")
_PRODUCT = State("state = product_push_{f}(state, x);", "a = product_merge_{f}(a, b);", "quad_{f}({real4}(1, 0, 0, 0))")

# Results are expressions of `state` and `ddof`.
FLOAT_REDUCERS = {
    "sum": (_TOTAL, "total_{f}(state)"),
    "mean": (_TOTAL, "mean_{f}(state, {real}(TERMS_IN_ALL))"),
    "prod": (_PRODUCT, "product_{f}(state)"),
    "var": (_MOMENTS, "variance_{f}(state, ddof)"),
    "nanvar": (_NUMBER_MOMENTS, "variance_of_numbers_{f}(state, ddof)"),
    "centre": (_MOMENTS, "2.0 * values_{f}(state).y"),
    "centre_error": (_MOMENTS, "2.0 * values_{f}(state).z"),
}
# The others fold their terms with one binary operation.
FOLDS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
FOLDS |= {"nanmin": "least_number", "nanmax": "greatest_number"}


def _identity(op: str, name: DTypeName) -> str:
    dtype = DTYPES[name]
    if kind_of(dtype) == "f":
        value: object = {"min": np.inf, "max": -np.inf}.get(op, np.nan)
    elif kind_of(dtype) == "b" or op in ("sum", "prod"):
        value = op in ("min", "prod")
    else:
        value = np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
    high, low = divmod(int.from_bytes(np.array(value, dtype).tobytes(), "little"), 1 << 32)
    return f"Quad(uvec4({low}u, {high}u, 0u, 0u), uvec4(0u))"


def clean_bits(dtype: DTypeName, bits: str) -> str:
    """`bits` from `operations.to_bits`, zero-extended as `operations.from_bits` wants them."""
    width = 8 * ROWS[dtype].itemsize
    return bits if width >= 64 else f"uvec2(({bits}).x & {(1 << width) - 1}u, 0u)"


def include_reducers(source: Source, dtypes: Sequence[DTypeName]) -> None:
    source.include("order.glsl")
    for dtype in dict.fromkeys(dtypes):
        if (real := PARTS.get(dtype, dtype)) in REALS:
            source.include("reals.glsl", real)
            source.include("reducers.glsl", real)
        if dtype in PARTS:
            source.include("complex.glsl", real)
            source.include("complex_reducers.glsl", real)


def has_wide_states(dtypes: Sequence[DTypeName]) -> bool:
    """Whether the high words of states are in use, in a kernel that reduces `dtypes`."""
    return any(each == "float64" or each in PARTS for each in dtypes)


def empty_state(source: Source, state: State) -> str:
    """Hidden where the driver would simplify arithmetic on its zeros."""
    return f"hidden_quad({state.empty})" if source.folds_floats else state.empty


def state_slot(program: Program, dtypes: Sequence[DTypeName], count: int) -> int:
    """Scratch for `count` states, in a kernel that reduces `dtypes`."""
    nbytes = (32 if has_wide_states(dtypes) else 16) * count
    if nbytes > program.limits.page_nbytes:
        raise Declined("its partial results are larger than one binding: split it to stay on the GPU")
    return program.new_slot(nbytes)


def _first_extreme(op: str, dtype: DTypeName) -> State:
    """The least key so far, and the least number of a term with that key."""
    order = operations.order_flags(dtype, descends=op == "argmax", nan_first=True)
    key = f"order_key({operations.to_bits(dtype, 'x')}, {ROWS[dtype].itemsize}u, {order}u)"
    push = f"state.low.xyz = first_entry(state.low.xyz, uvec3({key}, term));"
    return State(push, "a.low.xyz = first_entry(a.low.xyz, b.low.xyz);", "Quad(uvec4(~0u), uvec4(0u))")


def _complex_reducer(op: str, dtype: DTypeName) -> tuple[State, str]:
    _, real4, f, _, c, _ = REALS[PARTS[dtype]]
    if op == "prod":
        push, merge = (
            f"state = product_merge_{c}(state, product_of_{c}(long_{c}(x), 0.0));",
            f"a = product_merge_{c}(a, b);",
        )
        return State(push, merge, f"quad_{f}({real4}(1, 0, 0, 0))"), operations.to_bits(dtype, f"product_{c}(state)")
    gives_index, how = ops.REDUCERS[op].gives_index, f"{op.endswith('max')}, {op.startswith('nan')}".lower()
    push = f"state = extreme_{c}(state, candidate_{c}(x, {'term' if gives_index else '0u'}), {how});"
    result = "uvec2(state.low.z - 1u, 0u)" if gives_index else operations.to_bits(dtype, f"values_{f}(state).xy")
    return State(push, f"a = extreme_{c}(a, b, {how});"), result


def reducers(op: str, dtype: DTypeName, *, of_halves: bool = False) -> list[tuple[State, str]]:
    """Those whose results' bits, side by side, are the reduction's: a complex total has one for each part."""
    if dtype not in PARTS or op not in ("sum", "mean"):
        return [reducer(op, dtype, of_halves=of_halves)]
    state, result = reducer(op, PARTS[dtype])
    bits = result if operations.is_wide(dtype) else f"({result}).x"
    return [(state._replace(push=state.push.replace(", x)", f", x.{part})")), bits) for part in "xy"]


def reducer(op: str, dtype: DTypeName, *, of_halves: bool = False) -> tuple[State, str]:
    """The state, and an expression for the result's bits. Terms `of_halves` are casts of float16."""
    if dtype in PARTS:
        return _complex_reducer(op, dtype)
    if ops.REDUCERS[op].gives_index:
        return _first_extreme(op, dtype), "uvec2(state.low.z, 0u)"
    if dtype in REALS and op in FLOAT_REDUCERS:
        (state, result), words = FLOAT_REDUCERS[op], REALS[dtype]._asdict()
        state = _TOTAL_OF_HALVES if of_halves and state is _TOTAL else state
        push, merge, empty, seal = (each.format(**words) for each in (state.push, state.merge, state.empty, state.seal))
        state = State(push, merge, empty, state.max_run, seal)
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

"""The part of a kernel that keeps the states of its reductions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.reducers import (
    State,
    clean_bits,
    empty_state,
    has_wide_states,
    include_reducers,
    reducers,
)
from vkfuse_providers.gpu.codegen.shader import REALS, Source, quad_name, result_places


class States(NamedTuple):
    """states.glsl, filled in, and each state with the step whose values it takes."""

    text: str
    kept: list[tuple[State, int]]


def _was_float16(body: plan.Expression, index: int) -> bool:
    step = body.steps[index]
    if not isinstance(step, plan.Apply) or (step.op, step.dtype) != (ops.CAST, "float32"):
        return False
    return body.steps[step.args[0]].dtype == "float16"


def _by_which(statements: Sequence[str]) -> list[str]:
    """Equal ones are written once. A driver inlines all of them for each state before it drops the others."""
    chosen = {text: [f"which == {n}u" for n, each in enumerate(statements) if each == text] for text in statements}
    return [f"    if ({' || '.join(cases)}) {{ {text} }}" for text, cases in chosen.items()]


def write_states(source: Source, body: plan.Expression, reduces: Sequence[plan.Reduce]) -> States:
    """For reductions of the first outputs of `body`. Those of one value that keep the same state share it."""
    dtypes, outputs = body.dtypes[: len(reduces)], body.outputs[: len(reduces)]
    rules = [
        reducers(reduce.op, dtype, of_halves=_was_float16(body, step))
        for reduce, dtype, step in zip(reduces, dtypes, outputs, strict=True)
    ]
    states = list(dict.fromkeys((state, step) for own, step in zip(rules, outputs, strict=True) for state, _ in own))
    lines: dict[str, list[str]] = {"empty": [], "push": [], "seal": [], "merge": [], "conclude": []}
    for number, (state, step) in enumerate(states):
        dtype, held = body.steps[step].dtype, f"states.of[{number}]"
        bits = clean_bits(dtype, f"lane_of(values.{quad_name(outputs.index(step), dtype)}, lane)")
        term = f"{operations.TYPES[dtype]} x = {operations.from_bits(dtype, bits)};"
        lines["empty"].append(f"    {held} = {empty_state(source, state)};")
        lines["push"].append(f"    {{ Quad state = {held}; {term} {state.push} {held} = state; }}")
    lines["seal"], lines["merge"] = _by_which([x.seal for x, _ in states]), _by_which([x.merge for x, _ in states])
    result_dtypes = plan.reduced_dtypes(reduces, body)
    places = result_places(result_dtypes)
    for number, (reduce, dtype, step) in enumerate(zip(reduces, dtypes, outputs, strict=True)):
        given, kind = "", operations.carriers(result_dtypes[number])["bits"]
        if dtype in REALS:
            ddof = source.number(DTYPES[dtype].type(min(max(reduce.ddof, -1e30), 1e30)).tobytes())
            given = f"{REALS[dtype].real} ddof = {operations.from_bits(dtype, ddof)}; "
        parts = [re.sub(r"\bstate\b", f"states.of[{states.index((state, step))}]", x) for state, x in rules[number]]
        halves = zip(places[number], ("bits.xxxx, bits.yyyy", "bits.zzzz, bits.wwww"), strict=False)
        setting = " ".join(f"results[{place}] = Quad({half});" for place, half in halves)
        lines["conclude"].append(f"    {{ {given}{kind} bits = {kind}({', '.join(parts)}); {setting} }}")
    include_reducers(source, dtypes)
    source.want_subgroups()
    holes = {name: "\n".join(each) for name, each in lines.items()}
    holes["each"] = " ".join(f"AS_STATE({number}u, statements)" for number in range(len(states)))
    wide = str(has_wide_states(dtypes)).lower()
    text = vkfuse_shaders.source("states.glsl", states=len(states), results=sum(map(len, places)), wide=wide, **holes)
    return States(text, states)

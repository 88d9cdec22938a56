"""Dispatches for reduction groups."""

import math
import struct
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.layout import Strides
from vkfuse_providers.gpu import operations
from vkfuse_providers.gpu.codegen import Geometry, Mode, Source, dense_targets, expression_cost, loads_of, traffic
from vkfuse_providers.gpu.device import THREADS
from vkfuse_providers.gpu.program import Dispatch, Program, Slots
from vkfuse_providers.gpu.reducers import clean_bits, reducer

_STATE_NBYTES = 16
# About what the largest GPUs run at once, twice over.
_THREADS_TO_FILL = 1 << 19
# A thread's run of loads: long enough to outweigh the tree that follows, short enough to balance the load.
MIN_RUN, USUAL_RUN = 8, 64
# Threads that should stand side by side along the contiguous axis, for whole cache lines.
_ROW_ALONG, _ROW_ACROSS = 8, 32


class _Stage(NamedTuple):
    team: int
    chunk: int
    chunks: int
    tiles: int


def _power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()


def _stage(kept: int, terms: int, across: bool, max_run: int) -> _Stage:
    """How one pass shares `terms` for each of `kept` outputs among threads and workgroups."""
    outputs, steps = (-(-kept // 4), terms) if across else (kept, -(-terms // 4))
    run = min(max(outputs * steps // _THREADS_TO_FILL, MIN_RUN), USUAL_RUN)
    team = _power_of_two(steps / run)
    if across:
        team = max(min(team, THREADS // _ROW_ACROSS), THREADS // _power_of_two(outputs))
    else:
        team = min(max(team, min(_ROW_ALONG, _power_of_two(steps))), THREADS)
    tiles = -(-outputs // (THREADS // team))
    # A second pass costs a barrier and scratch: do without if the runs stay short, or the outputs alone fill the GPU.
    if steps <= team * (max_run if tiles * THREADS >= _THREADS_TO_FILL else USUAL_RUN):
        run = -(-steps // team)
    chunk = team * run * (1 if across else 4)
    return _Stage(team, chunk, -(-terms // chunk), tiles)


def _axis_order(group: plan.ReductionGroup) -> tuple[list[int], list[int], bool]:
    """The kept axes; the reduced ones in the memory order of the largest operand; whether a kept one is contiguous."""
    shape = group.shape
    kept = [axis for axis in range(len(shape)) if axis not in group.axes]

    def footprint(strides: Strides) -> int:
        return math.prod(n for n, step in zip(shape, strides, strict=True) if step)

    strides = max((step.strides for step in group.body.indexed), key=footprint, default=(0,) * len(shape))
    distance = [abs(step) or math.inf for step in strides]
    reduced = sorted(group.axes, key=lambda axis: -distance[axis])
    innermost_kept = next((distance[axis] for axis in reversed(kept) if shape[axis] > 1), math.inf)
    return kept, reduced, innermost_kept < min((distance[axis] for axis in reduced), default=math.inf)


def reduction(program: Program, group: plan.ReductionGroup, outputs: Slots) -> None:
    kept_axes, reduced_axes, across = _axis_order(group)
    body, epilogue = group.body, group.epilogue
    source = Source(loads_of(body, epilogue), list(zip(outputs, epilogue.dtypes, strict=True)))
    body_text = source.expression(
        "body", body, "Place", restride=lambda strides: tuple(strides[axis] for axis in kept_axes + reduced_axes)
    )
    body_accesses = len(source.accesses)
    epilogue_text = source.expression(
        "epilogue",
        epilogue,
        "uint",
        dense_targets(outputs, group.kept),
        result_dtypes=body.dtypes,
        lanes=1,
        restride=lambda strides: strides + (0,) * len(reduced_axes),
    )

    # Reductions of one value that keep the same state share it.
    rules = [reducer(reduce.op, dtype) for reduce, dtype in zip(group.reduces, body.dtypes, strict=True)]
    wanted = [(state, step) for (state, _), step in zip(rules, body.outputs, strict=True)]
    states = list(dict.fromkeys(wanted))
    empty, push, merge, finish = [], [], [], []
    for number, (state, step) in enumerate(states):
        dtype = body.steps[step].dtype
        bits = clean_bits(dtype, f"lane_of(values.quads[{body.outputs.index(step)}], lane)")
        term = f"{operations.TYPES[dtype]} x = {operations.from_bits(dtype, bits)};"
        empty.append(f"    states.of[{number}] = {state.empty};")
        push.append(f"    {{ uvec4 state = states.of[{number}]; {term} {state.push} states.of[{number}] = state; }}")
        merge.append(f"    if (which == {number}u) {{ {state.merge} }}")
    for number, (reduce, (_, result)) in enumerate(zip(group.reduces, rules, strict=True)):
        ddof = source.number(struct.pack("<f", min(max(reduce.ddof, -1e30), 1e30)))
        given = f"uvec4 state = states.of[{states.index(wanted[number])}]; float ddof = uintBitsToFloat({ddof}.x);"
        finish.append(f"        {{ {given} uvec2 bits = {result}; results[{number}] = Quad(bits.xxxx, bits.yyyy); }}")

    arrays = len(source.reads) + len(source.writes)
    is_light = expression_cost(body) * len(states) <= 2 * ops.HEAVY and body_accesses <= 4
    kernel_text = vkfuse_shaders.source(
        "reduce.comp",
        in_flight=4 if is_light else 1,
        states=len(states),
        results=len(rules),
        earlier=arrays,
        later=arrays + 1,
        body=body_text,
        epilogue=epilogue_text,
        **{
            name: "\n".join(lines)
            for name, lines in (("empty", empty), ("push", push), ("merge", merge), ("finish", finish))
        },
    )
    text = source.text(vkfuse_shaders.source("reducers.glsl"), kernel_text, extra_bindings=2)

    spaces = [tuple(group.shape[axis] for axis in axes) for axes in (kept_axes, reduced_axes)]
    geometry, lane_space = Geometry(spaces, source.accesses), 0 if across else 1
    modes = [geometry.mode(index, lane_space) for index in range(body_accesses)]
    # Single loads coalesce only if neighbouring threads take neighbouring elements.
    spaced = Mode.GATHER in modes and not {Mode.VECTOR, Mode.FLAT}.intersection(modes)
    if spaced:
        modes = [Mode.GATHER if any(each) else Mode.SPLAT for each in geometry.strides[lane_space][:body_accesses]]
    modes += [Mode.SPLAT] * len(epilogue.indexed) + [Mode.GATHER] * len(outputs)

    kept, terms = map(math.prod, spaces)
    (terms_in_all,) = struct.unpack("<I", struct.pack("<f", terms))
    work, earlier = traffic(body, group.shape), None
    while True:
        stage = _stage(kept, terms, across, min(state.max_run for state, _ in states))
        state_nbytes = _STATE_NBYTES * len(states) * kept * stage.chunks
        later = program.new_slot(state_nbytes) if stage.chunks > 1 else None
        flags = (across, spaced or earlier is not None, earlier is None, later is None)
        kernel = program.kernel(text, THREADS, *geometry.constants(modes), *flags)
        own = [kept, terms, stage.chunk, stage.chunks, stage.tiles, stage.team.bit_length() - 1, terms_in_all]
        # A stage that needs no scratch binds an output in its place.
        writes = (*source.writes, *(outputs[0] if slot is None else slot for slot in (earlier, later)))
        groups = stage.tiles * stage.chunks
        program.add(Dispatch(kernel, source.reads, writes, tuple(source.numbers), geometry.words(own), groups, work))
        if later is None:
            return
        terms, work, earlier = stage.chunks, state_nbytes, later

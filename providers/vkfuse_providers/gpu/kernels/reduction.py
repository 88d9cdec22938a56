"""Dispatches for reduction groups."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.layout import Strides
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import FAR, Geometry, Mode, power_of_two
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.reducers import has_wide_states, state_slot
from vkfuse_providers.gpu.codegen.shader import Source, dense_targets, expression_cost, loads_of, traffic
from vkfuse_providers.gpu.codegen.states import write_states

# A thread's run of loads: long enough to outweigh the tree that follows, short enough to balance the load.
_MIN_RUN, _USUAL_RUN = 8, 64
_MAX_RUN_COST = 4096
# Threads that should stand side by side along the contiguous axis, for whole cache lines.
SIDE_BY_SIDE, _ROW_ACROSS = 8, 32


class _Stage(NamedTuple):
    team: int
    chunk: int
    chunks: int
    tiles: int


def _stage(program: Program, kept: int, terms: int, across: bool, max_run: int) -> _Stage:
    """How one pass shares `terms` for each of `kept` outputs among threads and workgroups."""
    outputs, steps = (-(-kept // 4), terms) if across else (kept, -(-terms // 4))
    threads_to_fill, longest = program.speeds.threads_to_fill, _USUAL_RUN
    if outputs * steps > threads_to_fill * _MIN_RUN:
        longest = int(program.choices.pick("run", str(_USUAL_RUN), ("8", "16", "32", "64", "128")))
    team, run, tiles = _shares(outputs, steps, across, longest, max_run, program.threads, threads_to_fill)
    chunk = team * run * (1 if across else 4)
    return _Stage(team, chunk, -(-terms // chunk), tiles)


@opaque
def _shares(
    outputs: int, steps: int, across: bool, longest: int, max_run: int, threads: int, threads_to_fill: int
) -> tuple[int, int, int]:
    """The threads for each output, the steps of each thread, and the workgroups that cover the outputs."""
    run = min(max(outputs * steps // threads_to_fill, _MIN_RUN), longest, max_run)
    team = power_of_two(steps / run)
    if across:
        team = max(min(team, threads // _ROW_ACROSS), threads // power_of_two(outputs))
    else:
        team = min(max(team, min(SIDE_BY_SIDE, power_of_two(steps))), threads)
    tiles = -(-outputs // (threads // team))
    # A second pass costs a barrier and scratch: do without if the runs stay short, or the outputs alone fill the GPU.
    if steps <= team * (max_run if tiles * threads >= threads_to_fill else min(max_run, longest)):
        run = -(-steps // team)
    return team, run, tiles


def axis_order(
    group: plan.ReductionGroup | plan.RowwiseGroup, written: Sequence[Strides] = ()
) -> tuple[list[int], list[int], bool]:
    """The kept axes; the reduced ones in the memory order of the largest operand; whether a kept one is contiguous."""
    shape = group.shape
    kept = [axis for axis in range(len(shape)) if axis not in group.axes]

    def footprint(strides: Strides) -> int:
        return math.prod(n for n, step in zip(shape, strides, strict=True) if step)

    strides = max([*written, *(step.strides for step in group.body.indexed)], key=footprint, default=(0,) * len(shape))
    distance = [abs(step) or FAR for step in strides]
    # A term's number is its index, if an index is wanted.
    counts = any(ops.REDUCERS[reduce.op].gives_index for reduce in group.reduces)
    reduced = sorted(group.axes, key=lambda axis: axis if counts else -distance[axis])
    innermost_kept = next((distance[axis] for axis in reversed(kept) if shape[axis] > 1), FAR)
    return kept, reduced, innermost_kept < min((distance[axis] for axis in reduced), default=FAR)


def reduction(program: Program, group: plan.ReductionGroup, outputs: Slots) -> None:
    kept_axes, reduced_axes, across = axis_order(group)
    body, epilogue = group.body, group.epilogue
    source = Source(program, loads_of(body, epilogue), list(zip(outputs, epilogue.dtypes, strict=True)))
    body_text = source.expression(
        "body",
        body,
        "Place",
        terms=len(group.reduces),
        restride=lambda strides: tuple(strides[axis] for axis in kept_axes + reduced_axes),
    )
    epilogue_text = source.expression(
        "epilogue",
        epilogue,
        "uint",
        dense_targets(outputs, group.kept),
        result_dtypes=group.result_dtypes,
        lanes=1,
        restride=lambda strides: strides + (0,) * len(reduced_axes),
    )
    states_text, states = write_states(source, body, group.reduces)
    is_light = expression_cost(body) * len(states) <= 2 * ops.HEAVY and len(body.indexed) <= 4
    in_flight = int(program.choices.pick("loads", "4" if is_light else "1"))
    text = vkfuse_shaders.source(
        "reduce.comp",
        earlier=source.binding_count,
        later=source.binding_count + 1,
        body=body_text,
        epilogue=epilogue_text,
        states=states_text,
    )

    spaces = [tuple(group.shape[axis] for axis in axes) for axes in (kept_axes, reduced_axes)]
    geometry, lane_space = Geometry(spaces, source.accesses), 0 if across else 1
    modes = geometry.modes(lane_space)[: len(body.indexed)]
    # Single loads coalesce only if neighbouring threads take neighbouring elements.
    spaced = Mode.GATHER in modes and not {Mode.VECTOR, Mode.FLAT}.intersection(modes)
    if spaced:
        modes = geometry.single_modes(lane_space)[: len(modes)]
    modes += [Mode.SPLAT] * len(epilogue.indexed) + [Mode.GATHER] * len(outputs)

    kept, terms_in_all = map(math.prod, spaces)
    # Some operations loop, and lavapipe ends a thread's loops after 65,535 rounds in all.
    max_run = min(_MAX_RUN_COST // max(expression_cost(body), 1), *(state.max_run for state, _ in states))
    is_pooled = not across and len(states) > 1 and has_wide_states(body.dtypes)
    if is_pooled:
        max_run = min(max_run, *(state.max_run // 4 for state, _ in states))
    terms, work, earlier = terms_in_all, traffic(body, group.shape), None
    while True:
        stage = _stage(program, kept, terms, across, max(max_run, _MIN_RUN))
        state_count = len(states) * kept * stage.chunks
        later = state_slot(program, body.dtypes, state_count) if stage.chunks > 1 else None
        flags = (across, spaced or earlier is not None, earlier is None, later is None, in_flight, is_pooled)
        own = [kept, terms, stage.chunk, stage.chunks, stage.tiles, stage.team.bit_length() - 1, terms_in_all]
        constants, groups = geometry.constants(modes) + flags, stage.tiles * stage.chunks
        words = geometry.words(own)
        source.dispatch(text, constants, words, groups, work, scratch=(earlier, later), holds_parameters=True)
        if later is None:
            return
        terms, work, earlier = stage.chunks, 16 * state_count, later

"""Dispatches for rowwise groups."""

import math

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, power_of_two
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source, Target, expression_cost, loads_of, traffic
from vkfuse_providers.gpu.codegen.states import write_states
from vkfuse_providers.gpu.kernels.reduction import SIDE_BY_SIDE, axis_order

# A thread's share of a row. More spares joins, but takes registers, and lengthens the shader and a lone row's time.
_RUN, _CROWDED_RUN = 4, 8
_MAX_HELD_QUADS = 16
_MAX_HELD_COST = 64 * ops.HEAVY


def _levels(group: plan.RowwiseGroup) -> list[int]:
    """For each step, how many passes over the row must come before it."""
    levels: list[int] = []
    for step in group.body.steps:
        if isinstance(step, plan.Result):
            levels.append(levels[group.body.outputs[step.index]] + 1)
        else:
            levels.append(max(levels[arg] for arg in step.args) if isinstance(step, plan.Apply) else 0)
    return levels


@opaque
def _team(rows: int, quads: int, longest: int, across: bool, threads: int) -> int:
    """The threads that share a row."""
    team = power_of_two(quads / longest)
    if across:
        return min(team, threads // min(SIDE_BY_SIDE, power_of_two(rows)))
    return min(max(team, min(SIDE_BY_SIDE, power_of_two(quads))), threads)


def _can_hold(run: int, loads: int, body: plan.Expression) -> bool:
    return run * loads <= _MAX_HELD_QUADS and run * expression_cost(body) <= _MAX_HELD_COST


def rowwise(program: Program, group: plan.RowwiseGroup, outputs: Slots) -> None:
    body, shape = group.body, group.shape
    written = [layout.broadcast(layout.dense(each), shape).strides for each in group.stored_shapes]
    kept_axes, row_axes, across = axis_order(group, written)
    source = Source(program, loads_of(body), list(zip(outputs, group.stored.dtypes, strict=True)))
    targets = [
        Target(slot, Access(0, strides), "uint(place.starts_row)" if per_row else "count")
        for slot, strides, per_row in zip(outputs, written, group.per_row, strict=True)
    ]
    body_text = source.expression(
        "body",
        body,
        "Place",
        targets,
        result_dtypes=group.result_dtypes,
        terms=len(group.reduces),
        restride=lambda strides: tuple(strides[axis] for axis in kept_axes + row_axes),
    )
    states, step_levels = write_states(source, body, group.reduces), _levels(group)
    levels = [step_levels[step] for _, step in states.kept]
    text = vkfuse_shaders.source(
        "rowwise.comp",
        body=body_text,
        states=states.text,
        levels=sum(level << 4 * which for which, level in enumerate(levels[:8])),
        further_levels=sum(level << 4 * which for which, level in enumerate(levels[8:])),
        passes="\n".join(f"    reduce({level}u, team, states);" for level in sorted(set(levels))),
    )

    spaces = [tuple(shape[axis] for axis in axes) for axes in (kept_axes, row_axes)]
    geometry, (rows, length) = Geometry(spaces, source.accesses), map(math.prod, spaces)
    modes = geometry.modes(1)
    # A vector store past the end of a row would reach the next one.
    is_spaced = bool(length % 4) or not {Mode.VECTOR, Mode.FLAT}.intersection(modes)
    if is_spaced:
        modes = geometry.single_modes(1)
    for index, per_row in enumerate(group.per_row, -len(outputs)):
        modes[index] = Mode.GATHER if per_row else modes[index]

    quads = -(-length // 4)
    # Operands that every row shares, such as a norm's weights, need not be held.
    own_loads = sum(any(step.strides[axis] for axis in kept_axes) for step in body.indexed)
    can_hold_more = not is_spaced and _can_hold(_CROWDED_RUN, own_loads, body)
    is_crowded = can_hold_more and rows * quads >= program.speeds.threads_to_fill
    longest = int(program.choices.pick("run", str(_CROWDED_RUN if is_crowded else _RUN), ("1", "2", "4", "8")))
    loads_late = longest > _RUN
    team = _team(rows, quads, longest, across, program.threads)
    run = -(-quads // team)
    is_held = run <= max(longest, _RUN) and _can_hold(run, own_loads if loads_late else len(body.indexed), body)
    words, groups = geometry.words([rows, length, team.bit_length() - 1]), -(-rows // (program.threads // team))
    work = traffic(body, shape) * (1 if is_held else 1 + len(set(levels)))
    constants = (*geometry.constants(modes), across, is_spaced, run * is_held, loads_late)
    source.dispatch(text, constants, words, groups, work, holds_parameters=True)

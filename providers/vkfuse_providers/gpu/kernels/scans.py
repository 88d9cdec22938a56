"""Dispatches for scan groups."""

import math

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Geometry, Mode, least, power_of_two
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.reducers import (
    clean_bits,
    empty_state,
    has_wide_states,
    include_reducers,
    reducer,
    state_slot,
)
from vkfuse_providers.gpu.codegen.shader import Source, dense_targets, expression_cost, loads_of, quad_name, traffic

# Threads that should stand side by side across lines, for whole cache lines.
_ROW_ACROSS = 32
# Of a thread's neighbouring terms.
_RUN_NBYTES, _MAX_QUADS = 64, 4


def scan(program: Program, group: plan.ScanGroup, outputs: Slots) -> None:
    body, axis, (dtype,) = group.body, group.axis, group.body.dtypes
    source = Source(program, loads_of(body), [(outputs[0], dtype)])
    include_reducers(source, [dtype])
    state, result = reducer(group.op, dtype)
    can_stage = ROWS[dtype].itemsize in (4, 8)
    term = f"{operations.TYPES[dtype]} x = {operations.from_bits(dtype, clean_bits(dtype, 'bits'))};"
    targets = dense_targets(outputs, group.shape)
    text = vkfuse_shaders.source(
        "scan.comp",
        wide=str(has_wide_states([dtype])).lower(),
        held=quad_name(0, dtype),
        **operations.carriers(dtype),
        can_stage=int(can_stage),
        finer=source.binding_count,
        coarser=source.binding_count + 1,
        body=source.expression("body", body, "Place", targets, restride=lambda s: (*s[:axis], *s[axis + 1 :], s[axis])),
        push=f"{term} {state.push}",
        merge=state.merge,
        empty=empty_state(source, state),
        result=result,
    )
    kept, side_by_side = group.shape[:axis] + group.shape[axis + 1 :], math.prod(group.shape[axis + 1 :])
    geometry, lines = Geometry([kept, (group.shape[axis],)], source.accesses), math.prod(kept)
    modes = geometry.modes(1)
    if modes[-1] == Mode.SPLAT:
        modes[-1] = Mode.GATHER
    # Along a line, smaller workgroups wait less for their joins.
    threads = program.threads if side_by_side > 1 else program.threads // 2
    largest_team = threads // least(_ROW_ACROSS, power_of_two(side_by_side))
    most_quads = _MAX_QUADS if side_by_side > 1 else min(-(-_RUN_NBYTES // (4 * ROWS[dtype].itemsize)), _MAX_QUADS)
    is_light = expression_cost(body) <= 2 * ops.HEAVY and len(body.indexed) <= 4

    def level(terms: int, finer: int | None, work: float) -> None:
        """Scan the body's terms, or the totals in the slot `finer`."""
        quads = most_quads if is_light and finer is None else 1
        team = least(largest_team, power_of_two(-(-terms // (4 * quads))))
        chunks = -(-terms // (4 * quads * team))
        coarser = state_slot(program, [dtype], lines * chunks) if chunks > 1 else None
        words = geometry.words([lines, terms, chunks, team.bit_length() - 1, side_by_side > 1])
        groups = chunks * -(-lines * team // threads)

        def stage(*, totals: bool) -> None:
            is_staged = can_stage and quads > 1 and not totals and side_by_side == 1 and team == threads
            constants = (*geometry.constants(modes), finer is None, totals, quads, is_staged)
            source.dispatch(
                text, constants, words, groups, work, scratch=(finer, coarser), threads=threads, holds_parameters=True
            )

        if coarser is not None:
            stage(totals=True)
            level(chunks, coarser, 48 * lines * chunks)
        stage(totals=False)

    level(group.shape[axis], None, traffic(body, group.shape))

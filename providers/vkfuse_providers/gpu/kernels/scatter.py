"""Dispatches for scatter groups."""

import math
from enum import IntEnum

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Geometry, power_of_two
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source, expression_cost, loads_of, traffic
from vkfuse_providers.gpu.kernels.elementwise import copy

# An access to a place of its own takes about as long as this many bytes of traffic.
_SCATTERED_WORK = 64
# A word for each element keeps neighbours together and saves a dispatch, so only few updates to many elements hash.
_MIN_HASHED_SIZE, _MIN_ELEMENTS_AN_UPDATE = 1 << 22, 64
_ENTRIES_AN_UPDATE = 4
# Cells in shared memory pay with so many updates for each of them, and if they cover one in so many addresses.
_UPDATES_A_CELL, _MAX_ADDRESSES_A_CELL = 16, 4
_MIN_CELLS, _MAX_COPIES = 512, 32
# Some operations loop, and lavapipe ends a thread's loops after 65,535 rounds in all.
_MAX_ROUNDS, _MAX_RUN_COST = 64, 4096
# Few workgroups with that much shared memory run at once, so they are large.
_NEAR_THREADS = 1024


class _Phase(IntEnum):
    """As in scatter.comp."""

    WRITE = 0
    CLAIM = 1
    OUTBID = 2
    WRITE_OWNED = 3
    ADD_INTEGER = 4
    CLEAR = 5
    MEASURE = 6
    ADD_FIXED = 7
    SETTLE = 8
    EMPTY_TABLE = 9


_PHASES = {
    "unique": [_Phase.WRITE],
    "set": [_Phase.CLAIM, _Phase.OUTBID, _Phase.WRITE_OWNED],
    "add": [_Phase.ADD_INTEGER],
}
_FLOAT_PHASES = [_Phase.CLEAR, _Phase.MEASURE, _Phase.ADD_FIXED, _Phase.SETTLE]
_SUMMING = (_Phase.ADD_INTEGER, _Phase.MEASURE, _Phase.ADD_FIXED)


@opaque
def _near_cells(size: int, count: int, room: int, most_rounds: int, threads_to_fill: int) -> tuple[int, int, int]:
    """A workgroup's cells in shared memory, which has `room` for so many; its rounds; log2 of each cell's copies."""
    cells = min(max(power_of_two(size), _MIN_CELLS), room // _MIN_CELLS * _MIN_CELLS)
    if count < _UPDATES_A_CELL * max(size, _MIN_CELLS) or not 0 < size <= _MAX_ADDRESSES_A_CELL * cells:
        return 0, 1, 0
    rounds = min(max(count // (2 * threads_to_fill), -(-cells // _NEAR_THREADS)), most_rounds)
    return cells, rounds, min(max(cells // size, 1), _MAX_COPIES).bit_length() - 1


def scatter(program: Program, group: plan.ScatterGroup, outputs: Slots) -> None:
    copy(program, group.base, group.shape, outputs)
    body, dtype, width = group.body, group.base.dtype, ROWS[group.base.dtype].itemsize
    size, count = math.prod(group.shape), math.prod(group.updates)
    sums_floats = group.combine == "add" and dtype in REALS
    has_owners = count < size if sums_floats else group.combine == "set"
    is_hashed = has_owners and size >= _MIN_HASHED_SIZE and size >= _MIN_ELEMENTS_AN_UPDATE * count
    slots = {"out": outputs[0]}
    if is_hashed:
        slots["owners"] = program.new_slot(8 * _ENTRIES_AN_UPDATE * count)
    elif has_owners or sums_floats:
        slots["owners"] = program.new_slot(4 * size if has_owners else 4)
    cell_nbytes = 20 if width == 8 else 16
    if sums_floats:
        slots["cells"] = program.new_slot(cell_nbytes * min(size, count))
    writes: list[tuple[int, DTypeName]] = [(slot, dtype if hole == "out" else "uint32") for hole, slot in slots.items()]
    source = Source(program, loads_of(body), writes)
    held: DTypeName = dtype if sums_floats else "float32"
    source.include("reals.glsl", held)
    text = vkfuse_shaders.source(
        "scatter.comp",
        body=source.expression("body", body, "uvec4"),
        width=width,
        entries_an_update=_ENTRIES_AN_UPDATE,
        sums_floats=int(sums_floats),
        has_owners=int(has_owners and not sums_floats),
        has_long_addresses=str(body.dtypes[0] == "int64").lower(),
        power=operations.from_bits(held, "power"),
        before=operations.from_bits(held, "before"),
        total=operations.to_bits(held, "total"),
        **{hole: source.name(slots.get(hole, outputs[0])) for hole in ("out", "owners", "cells")},
        **REALS[held]._asdict(),
    )
    geometry = Geometry([group.updates], source.accesses)
    constants = geometry.constants(geometry.modes(0))
    most_rounds = min(max(_MAX_RUN_COST // max(expression_cost(body), 1), 1), _MAX_ROUNDS)
    for phase in [_Phase.EMPTY_TABLE] * is_hashed + (_FLOAT_PHASES if sums_floats else _PHASES[group.combine]):
        walked, work = count, traffic(body, group.updates) + _SCATTERED_WORK * count
        if phase in (_Phase.CLEAR, _Phase.SETTLE) and not has_owners:
            walked, work = size, 32 * size
        near, rounds, copy_bits, threads = 0, 1, 0, program.threads
        if phase in _SUMMING and not has_owners:
            room = program.limits.shared_nbytes // (cell_nbytes if phase == _Phase.ADD_FIXED else 4)
            near, rounds, copy_bits = _near_cells(size, count, room, most_rounds, program.speeds.threads_to_fill)
        if near := int(near):
            work = work if size > near else 2 * traffic(body, group.updates)
            threads = min(_NEAR_THREADS, program.limits.threads)
        words, groups = geometry.words([count, size, rounds, copy_bits]), -(-walked // (4 * threads * rounds))
        own = phase, has_owners, is_hashed, near
        source.dispatch(text, (*constants, *own), words, groups, work, threads=threads, holds_parameters=near > 0)

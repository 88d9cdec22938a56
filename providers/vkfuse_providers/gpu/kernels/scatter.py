"""Dispatches for scatter groups."""

import math
from enum import IntEnum

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Geometry
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS, Source, loads_of, traffic
from vkfuse_providers.gpu.kernels.elementwise import copy

# An access to a place of its own takes about as long as this many bytes of traffic.
_SCATTERED_WORK = 64
# A word for each element keeps neighbours together and saves a dispatch, so only few updates to many elements hash.
_MIN_HASHED_SIZE, _MIN_ELEMENTS_AN_UPDATE = 1 << 22, 64
_ENTRIES_AN_UPDATE = 4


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
    if sums_floats:
        slots["cells"] = program.new_slot((20 if width == 8 else 16) * min(size, count))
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
    words = geometry.words([count, size])
    for phase in [_Phase.EMPTY_TABLE] * is_hashed + (_FLOAT_PHASES if sums_floats else _PHASES[group.combine]):
        walked, work = count, traffic(body, group.updates) + _SCATTERED_WORK * count
        if phase in (_Phase.CLEAR, _Phase.SETTLE) and not has_owners:
            walked, work = size, 32 * size
        groups = -(-walked // (4 * program.threads))
        source.dispatch(text, (*constants, phase, has_owners, is_hashed), words, groups, work)

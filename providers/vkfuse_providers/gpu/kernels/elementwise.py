"""Dispatches for elementwise groups, assignments and concatenations."""

import math
from collections.abc import Sequence

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.layout import Layout, Shape
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, as_words, least
from vkfuse_providers.gpu.codegen.operations import carriers
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source, Target, dense_targets, expression_cost, loads_of, traffic

_MAX_ROUNDS, _MAX_LOADS_AHEAD = 8, 4
_PATCH_ROWS = 32
# With fewer rows or columns, a patch is mostly empty and the cache hides the transposition.
_MIN_PATCHED = 16


def _transposed(geometry: Geometry) -> tuple[int, int] | None:
    """The rows and columns of the matrices that an operand holds transposed, if one does."""
    (shape,), (strides,) = geometry.shapes, geometry.strides
    for each in strides:
        for axis, step in enumerate(each[:-1]):
            rows, columns = shape[axis], math.prod(shape[axis + 1 :])
            if abs(step) == 1 and abs(each[-1]) > 1 and least(rows, columns) >= _MIN_PATCHED:
                return rows, columns
    return None


def _map(program: Program, body: plan.Expression, shape: Shape, targets: Sequence[Target], *, is_padded: bool) -> None:
    source = Source(
        program, loads_of(body), [(target.slot, dtype) for target, dtype in zip(targets, body.dtypes, strict=True)]
    )
    text = vkfuse_shaders.source("elementwise.comp", body=source.expression("body", body, "uvec4", targets))
    geometry, count = Geometry([shape], source.accesses), math.prod(shape)
    modes = geometry.modes(0)
    for index in range(-len(targets), 0):
        if is_padded:
            modes[index] = Mode.FLAT
        elif count % 4:
            modes[index] = Mode.GATHER
    threads, pick = program.threads, program.choices.pick
    # Further rounds spread a thread's set-up over more elements, but only once there are threads to spare.
    rounds = min(max(count // 4 // (2 * program.speeds.threads_to_fill), 1), _MAX_ROUNDS)
    if rounds >= _MAX_ROUNDS // 2:
        has_set_up = expression_cost(body) >= ops.HEAVY or not {Mode.FLAT, Mode.SPLAT}.issuperset(modes)
        is_narrow = any(ROWS[step.dtype].itemsize < 4 for step in body.indexed)
        rounds = int(pick("run", str(_MAX_ROUNDS if has_set_up or is_narrow else 1), ("1", "2", "4", "8", "16", "32")))
    rows, columns, patch_rows = 1, count, 0
    if (matrix := _transposed(geometry)) is not None and pick("transpose", "tiled") == "tiled":
        (rows, columns), patch_rows = matrix, min(_PATCH_ROWS, threads // 4)
        if columns % 4:
            modes = geometry.single_modes(0)
    down = patch_rows or 1
    groups = count // (rows * columns) * -(-rows // down) * -(-columns // (4 * threads // down * rounds))
    loads_ahead = not patch_rows and len(body.indexed) <= _MAX_LOADS_AHEAD
    in_flight = int(pick("loads", "2" if loads_ahead else "1")) if rounds % 4 == 0 else 1
    constants = (*geometry.constants(modes), in_flight, patch_rows)
    words = geometry.words([count, rounds, rows, columns])
    source.dispatch(text, constants, words, groups, traffic(body, shape), holds_parameters=True)


def elementwise(program: Program, group: plan.ElementwiseGroup, outputs: Slots) -> None:
    _map(program, group.body, group.shape, dense_targets(outputs, group.shape), is_padded=True)


def copy(program: Program, values: plan.Load, shape: Shape, outputs: Slots) -> None:
    if values.operand != outputs[0]:  # or the write is in place
        elementwise(program, plan.ElementwiseGroup(shape, plan.Expression((values,), (0,))), outputs)


def in_order(program: Program, operand: plan.Operand, axes: Sequence[int]) -> plan.Load:
    """The operand as it lies with `axes` in C order. It is copied unless it does already."""
    load = operand.load
    shape, strides, _ = layout.permuted(Layout(operand.shape, load.strides), axes)
    if strides == (dense := layout.dense(shape).strides):
        return load
    slot = program.new_slot(math.prod(shape) * ROWS[load.dtype].itemsize)
    copy(program, plan.Load(load.dtype, load.operand, load.offset, strides), shape, [slot])
    return plan.Load(load.dtype, slot, 0, tuple(dense[axes.index(axis)] for axis in range(len(axes))))


def write_region(program: Program, values: plan.Load, region: Layout, slot: int) -> None:
    target = Target(slot, Access(region.offset, region.strides))
    _map(program, plan.Expression((values,), (0,)), region.shape, [target], is_padded=False)


def assign(program: Program, group: plan.AssignGroup, outputs: Slots) -> None:
    copy(program, group.base, group.shape, outputs)
    write_region(program, group.values, Layout(group.region, group.strides, group.offset), outputs[0])


def _concat_at_once(program: Program, group: plan.ConcatGroup, output: int) -> None:
    shape, axis, dtype = group.shape, group.axis, group.parts[0].load.dtype
    source = Source(program, [(part.load.operand, dtype) for part in group.parts], [(output, dtype)])
    source.access(Access(0, tuple(int(each == axis) for each in range(len(shape)))))
    lines, start, inner, in_quads = [], 0, math.prod(shape[axis + 1 :]), True
    for part in group.parts:
        load, length = part.load, part.shape[axis]
        access = source.access(Access(load.offset - start * load.strides[axis], load.strides))
        lines.append(f"    TAKE({source.name(load.operand)}, {access}u, {source.number(as_words(start, length))})")
        start, in_quads = start + length, in_quads and length * inner % 4 == 0
    text = vkfuse_shaders.source("concat.comp", parts="\n".join(lines), output=source.name(output), **carriers(dtype))
    geometry, count = Geometry([shape], source.accesses), math.prod(shape)
    modes = geometry.modes(0) if in_quads else geometry.single_modes(0)
    constants, groups = (*geometry.constants(modes), in_quads), -(-count // (4 * program.threads))
    work = count * 2 * ROWS[dtype].itemsize
    source.dispatch(text, constants, geometry.words([count]), groups, work, holds_parameters=True)


def concat(program: Program, group: plan.ConcatGroup, outputs: Slots) -> None:
    """In one dispatch, unless the parts are so large that each is better read in its own way."""
    slots = {*outputs, *(part.load.operand for part in group.parts)}
    can_bind = sum(len(program.pages[slot]) for slot in slots) < program.limits.bindings
    if can_bind and math.prod(group.shape) <= 4 * program.speeds.threads_to_fill:
        _concat_at_once(program, group, outputs[0])
        return
    with program.side_by_side():
        for part, region in group.regions():
            write_region(program, part.load, region, outputs[0])

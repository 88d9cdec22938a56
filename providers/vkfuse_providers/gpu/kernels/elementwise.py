"""Dispatches for elementwise groups, assignments and concatenations."""

import math
from collections.abc import Sequence

import vkfuse_shaders
from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.layout import Layout, Shape
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, least
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source, Target, dense_targets, expression_cost, loads_of, traffic

_MAX_ROUNDS = 8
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
    if rounds == _MAX_ROUNDS:
        has_set_up = expression_cost(body) >= ops.HEAVY or not {Mode.FLAT, Mode.SPLAT}.issuperset(modes)
        is_narrow = any(ROWS[step.dtype].itemsize < 4 for step in body.indexed)
        rounds = int(pick("run", str(rounds if has_set_up or is_narrow else 1), ("1", "2", "4", "8", "16", "32")))
    rows, columns, patch_rows = 1, count, 0
    if (matrix := _transposed(geometry)) is not None and pick("transpose", "tiled") == "tiled":
        (rows, columns), patch_rows = matrix, min(_PATCH_ROWS, threads // 4)
        if columns % 4:
            modes = geometry.single_modes(0)
    down = patch_rows or 1
    groups = count // (rows * columns) * -(-rows // down) * -(-columns // (4 * threads // down * rounds))
    fetches_ahead = rounds > 1 and pick("buffers", "single") == "double"
    constants = (*geometry.constants(modes), fetches_ahead, patch_rows)
    source.dispatch(text, constants, geometry.words([count, rounds, rows, columns]), groups, traffic(body, shape))


def elementwise(program: Program, group: plan.ElementwiseGroup, outputs: Slots) -> None:
    _map(program, group.body, group.shape, dense_targets(outputs, group.shape), is_padded=True)


def copy(program: Program, values: plan.Load, shape: Shape, outputs: Slots) -> None:
    if values.operand != outputs[0]:  # or the write is in place
        elementwise(program, plan.ElementwiseGroup(shape, plan.Expression((values,), (0,))), outputs)


def _write(program: Program, values: plan.Load, region: Layout, slot: int) -> None:
    target = Target(slot, Access(region.offset, region.strides))
    _map(program, plan.Expression((values,), (0,)), region.shape, [target], is_padded=False)


def assign(program: Program, group: plan.AssignGroup, outputs: Slots) -> None:
    copy(program, group.base, group.shape, outputs)
    _write(program, group.values, Layout(group.region, group.strides, group.offset), outputs[0])


def concat(program: Program, group: plan.ConcatGroup, outputs: Slots) -> None:
    for part, region in group.regions():
        _write(program, part.load, region, outputs[0])

"""Large products of complex matrices, on the kernels for real ones."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.layout import Layout, Shape
from vkfuse_providers.gpu.codegen.geometry import least
from vkfuse_providers.gpu.codegen.operations import PARTS
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Program, Slots
from vkfuse_providers.gpu.kernels.elementwise import elementwise
from vkfuse_providers.gpu.kernels.products.product import bare
from vkfuse_providers.spec import Declined

# Up to this many terms in all, one dispatch of a reduction is over before the several of a real product have begun.
_FEW_TERMS = 1 << 22
# With no more rows or columns than this, a reduction moves fewer bytes than spreading `b` out does.
_THIN = 8


def is_for_real_kernels(group: plan.MatmulGroup) -> bool:
    rows = group.m if any(group.b.strides[:-2]) else math.prod(group.shape[:-1])
    return group.a.dtype in PARTS and least(rows, group.n) > _THIN and math.prod(group.shape) * group.k > _FEW_TERMS


def _stored(program: Program, steps: Sequence[plan.Step], shape: Shape, rank: int) -> plan.Load:
    """The last of `steps` in a new slot. Of the first `rank` axes, those where nothing changes are stored once."""
    body = plan.Expression(tuple(steps), (len(steps) - 1,))
    lengths = tuple(n if any(step.strides[axis] for step in body.indexed) else 1 for axis, n in enumerate(shape[:rank]))
    group = plan.ElementwiseGroup((*lengths, *shape[rank:]), body)
    elementwise(program, group, [slot := program.new_slot(group.results()[0].nbytes)])
    return plan.Load(body.dtypes[0], slot, 0, layout.broadcast(layout.dense(group.shape), shape).strides)


def _as_reals(load: plan.Load, shape: Shape) -> plan.Load:
    """The parts of numbers that lie side by side along the last axis, which is then twice as long."""
    if 2 * layout.extent(Layout(shape, load.strides, load.offset))[1] >= MAX_INDEX:
        raise Declined(f"a complex operand has more than {MAX_INDEX // 2} elements: split it to stay on the GPU")
    return plan.Load(PARTS[load.dtype], load.operand, 2 * load.offset, (*[2 * x for x in load.strides[:-1]], 1))


def real_product(
    program: Program, group: plan.MatmulGroup, outputs: Slots, multiply: Callable[[plan.MatmulGroup, Slots], None]
) -> None:
    """One real product with twice the terms and columns. Each row of `b` is followed by itself times i."""
    a, b, dtype, real = group.a, group.b, group.a.dtype, PARTS[group.a.dtype]
    a_shape, b_shape = (*group.batch, group.m, group.k), (*group.batch, group.k, 2, group.n)
    if (a.strides[-1] != 1 and group.k > 1) or a.operand in program.computed:
        a = _stored(program, [a], a_shape, len(group.batch))
    steps: list[plan.Step] = [
        replace(b, strides=(*b.strides[:-1], 0, b.strides[-1])),
        plan.Position("int32", 0, (*[0] * len(group.batch), 0, 1, 0)),
        plan.Apply("bool", "cast", (1,)),
        plan.Apply(real, "real", (0,)),
        plan.Apply(real, "imag", (0,)),
        plan.Apply(real, "negative", (4,)),
        plan.Apply(dtype, "complex", (5, 3)),
        plan.Apply(dtype, "where", (2, 6, 0)),
    ]
    with program.preparation():
        b = _stored(program, steps, b_shape, len(group.batch))
    a, b = _as_reals(a, a_shape), _as_reals(b, b_shape)
    b = replace(b, strides=(*b.strides[:-3], 2 * group.n, 1))
    is_bare = group.epilogue == bare(dtype)
    slot = outputs[0] if is_bare else program.new_slot(math.prod(group.shape) * ROWS[dtype].itemsize)
    multiply(plan.MatmulGroup(group.batch, group.m, 2 * group.k, 2 * group.n, a, b, bare(real)), [slot])
    if not is_bare:
        product = plan.Load(dtype, slot, 0, layout.dense(group.shape).strides)
        steps = [product if isinstance(step, plan.Result) else step for step in group.epilogue.steps]
        elementwise(program, plan.ElementwiseGroup(group.shape, replace(group.epilogue, steps=tuple(steps))), outputs)

"""Groups of complex numbers as groups of their real and imaginary parts, for the kernels that take only real ones."""

import math
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.codegen.operations import PARTS
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.elementwise import copy, elementwise

Emit = Callable[[Program, plan.Group, Slots], None]


def running_sum(program: Program, group: plan.ScanGroup, outputs: Slots, emit: Emit) -> None:
    """One scan for each part."""
    body, (dtype,), dense = group.body, group.body.dtypes, layout.dense(group.shape).strides
    real, loads = PARTS[dtype], []
    for op in ("real", "imag"):
        part = plan.Expression((*body.steps, plan.Apply(real, op, body.outputs)), (len(body.steps),))
        slot = program.new_slot(math.prod(group.shape) * ROWS[real].itemsize)
        emit(program, replace(group, body=part), [slot])
        loads.append(plan.Load(real, slot, 0, dense))
    joined = plan.Expression((*loads, plan.Apply(dtype, "complex", (0, 1))), (2,))
    elementwise(program, plan.ElementwiseGroup(group.shape, joined), outputs)


def scatter_parts(program: Program, group: plan.ScatterGroup, outputs: Slots, emit: Emit) -> None:
    """The array is taken for twice as many real numbers, and each update for two."""
    copy(program, group.base, group.shape, outputs)
    body, real, size = group.body, PARTS[group.base.dtype], math.prod(group.shape)
    steps = list(body.restrided([(*step.strides, 0) for step in body.indexed]).steps)

    def add(step: plan.Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def whole(op: str, *args: int) -> int:
        return add(plan.Apply("int64", op, args))

    address, value = body.outputs
    which = add(plan.Position("int64", 0, (*[0] * len(group.updates), 1)))
    # Doubling must not bring a stray address back inside.
    least, most = (add(plan.Constant("int64", np.int64(end).tobytes())) for end in (-1, 1 << 40))
    address = whole("minimum", whole("maximum", whole("cast", address), least), most)
    parts = [add(plan.Apply(real, op, (value,))) for op in ("imag", "real")]
    value = add(plan.Apply(real, "where", (add(plan.Apply("bool", "cast", (which,))), *parts)))
    address = whole("add", whole("add", address, address), which)
    body, base = plan.Expression(tuple(steps), (address, value)), plan.Load(real, outputs[0], 0, (1,))
    emit(program, replace(group, shape=(2 * size,), base=base, updates=(*group.updates, 2), body=body), outputs)

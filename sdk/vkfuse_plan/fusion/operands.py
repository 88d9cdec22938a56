"""A product whose operands are expressions, as elementwise groups and a product that reads its operands from memory."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Expression

BYTES: tuple[DTypeName, ...] = ("int8", "uint8")
# The dtypes that hold every value of each, for those that products are summed in or tensor cores take.
_HOLDERS: dict[DTypeName, tuple[DTypeName, ...]] = {
    "int8": ("int16", "int32", "float16", "bfloat16", "float32", "float64"),
    "uint8": ("int16", "uint16", "int32", "uint32", "float16", "bfloat16", "float32", "float64"),
    "int16": ("int32", "float32", "float64"),
    "uint16": ("int32", "uint32", "float32", "float64"),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


def holds(wide: DTypeName, narrow: DTypeName) -> bool:
    return wide == narrow or wide in _HOLDERS.get(narrow, ())


def before_widening(expression: Expression, index: int) -> int:
    steps = expression.steps
    while isinstance(step := steps[index], plan.Apply) and step.op == ops.CAST:
        if not holds(step.dtype, steps[step.args[0]].dtype):
            break
        index = step.args[0]
    return index


def narrowest(expression: Expression) -> Expression:
    """Without the casts at its end that change no value."""
    return expression.only([before_widening(expression, expression.outputs[0])])


def along_k(load: plan.Load, terms: Shape) -> plan.Load | None:
    """With one stride for its last axes, which are `terms`, if one will do."""
    outer = len(load.strides) - len(terms)
    _, (strides,) = layout.collapse(terms, [load.strides[outer:]])
    return replace(load, strides=load.strides[:outer] + strides) if len(strides) == 1 else None


def as_load(operand: Expression, terms: Shape) -> plan.Load | None:
    """Over the outer axes and k, if the operand is only a copy."""
    step = operand.steps[operand.outputs[0]]
    while isinstance(step, plan.Apply) and step.op == ops.CAST and operand.steps[step.args[0]].dtype == step.dtype:
        step = operand.steps[step.args[0]]
    return along_k(step, terms) if isinstance(step, plan.Load) else None


def stored(operand: Expression, shape: Shape, terms: Shape) -> tuple[plan.ElementwiseGroup, layout.Strides]:
    """The group that stores an operand of this shape, and the strides of its result over the outer axes and k.

    The result lies as the largest array that it is computed from does, and what is only repeated is stored once.
    """
    outer, every = len(shape) - len(terms) - 1, [step.strides for step in operand.indexed]
    lengths = [n if axis > outer or any(each[axis] for each in every) else 1 for axis, n in enumerate(shape)]
    largest = max(every, key=lambda strides: sum([step != 0 for step in strides]), default=(0,) * len(shape))
    order = list(range(len(shape)))
    if is_across := all(0 < abs(largest[outer]) < abs(step) for step in largest[outer + 1 :] if step):
        order.append(order.pop(outer))
    body = operand.restrided([tuple([each[axis] for axis in order]) for each in every])
    matrix = (math.prod(terms), lengths[outer]) if is_across else (lengths[outer], math.prod(terms))
    *stack, first, second = layout.dense((*lengths[:outer], *matrix)).strides
    strides = (*stack, second, first) if is_across else (*stack, first, second)
    return plan.ElementwiseGroup(tuple([lengths[axis] for axis in order]), body), strides


def of_loads(group: plan.FusedMatmulGroup, a: plan.Load, b: plan.Load) -> plan.MatmulGroup:
    """The group, with operands that are loads over their outer axes and k."""
    b = replace(b, strides=(*b.strides[:-2], b.strides[-1], b.strides[-2]))
    return plan.MatmulGroup(group.batch, group.m, group.k, group.n, a, b, group.epilogue)


def in_memory(
    operand: Expression, shape: Shape, terms: Shape, store: Callable[[plan.ElementwiseGroup], int]
) -> plan.Load:
    """The operand as a load. If it has to be computed, `store` gets the group for that and gives the result's slot."""
    if (load := as_load(operand, terms)) is not None:
        return load
    group, strides = stored(operand, shape, terms)
    return plan.Load(operand.dtypes[0], store(group), 0, strides)

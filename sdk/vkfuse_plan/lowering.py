"""A pattern group as calls of elementwise, reduction and matmul groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkfuse_plan import formulas, graph, layout, ops, plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.fuse import write_calls
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Call, Pattern, Slot


def as_node(step: plan.Number, shape: Shape = ()) -> Node:
    """A group's operand as a graph, in which slots and scalars have the group's own numbers."""
    dtype = DTYPES[step.dtype]
    if isinstance(step, plan.Constant):
        return graph.constant(np.frombuffer(step.value, dtype)[0], dtype)
    if isinstance(step, plan.Scalar):
        return Node(ops.SCALAR, (), (), dtype, step.index)
    seen_as = layout.strided(shape, step.strides, step.offset)
    return graph.view(Node(ops.INPUT, (), (layout.extent(seen_as)[1] + 1,), dtype, step.operand), seen_as)


def _formula(group: Pattern) -> Node:
    match group:
        case plan.CovarianceGroup():
            x = as_node(group.x, (group.rows, group.columns))
            weights = None if group.weights is None else as_node(group.weights, (group.rows,))
            return formulas.covariance(x, weights, DTYPES[group.dtype], group.ddof, group.nan_policy)
        case plan.ImageNormalizeGroup():
            given = {"eps": group.eps, "gain": group.gain, "bias": group.bias, "gamma": group.gamma}
            numbers = {name: as_node(step) for name, step in given.items() if step is not None}
            return formulas.image_normalize(as_node(group.x, group.shape), DTYPES[group.dtype], group.axes, numbers)
        case plan.PowerStepGroup():
            a, b = as_node(group.a, (group.m, group.k)), as_node(group.b, (group.k, group.n))
            return formulas.power_step(a, b, as_node(group.eps))
        case plan.ExplainedVarianceGroup():
            q, g = as_node(group.q, (group.rows, group.columns)), as_node(group.g, (group.rows, group.rows))
            return formulas.explained_variance(q, g)


class Lowered(NamedTuple):
    """Calls whose slots are a group's inputs, then its outputs, then `temporaries`."""

    calls: list[Call]
    temporaries: list[Slot]


def renumber(call: Call, slots: Sequence[int], scalars: Sequence[int] | None = None) -> Call:
    inputs, outputs = (tuple(slots[index] for index in each) for each in (call.inputs, call.outputs))
    return Call(
        call.group, inputs, outputs, call.scalars if scalars is None else tuple(scalars[i] for i in call.scalars)
    )


def write_into(targets: Sequence[tuple[Node, int]], first_temporary: int) -> Lowered:
    """Calls that compute each node into the slot beside it. Slots from `first_temporary` on are free to use."""
    calls, slots, slot_of = write_calls([node for node, _ in targets], first_temporary)
    placed = {slot_of[node]: slot for node, slot in targets}
    numbers, temporaries = list(range(first_temporary)), []
    for index, slot in enumerate(slots, first_temporary):
        if index not in placed:
            temporaries.append(slot)
        numbers.append(placed.get(index, first_temporary + len(temporaries) - 1))
    return Lowered([renumber(call, numbers) for call in calls], temporaries)


def lower(group: Pattern) -> Lowered:
    return write_into([(_formula(group), group.input_count)], group.input_count + 1)

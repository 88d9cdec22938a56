"""A composite, a rowwise group, a fused product or an FFT as calls of primitive groups."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from vkfuse_plan import composites, graph, layout, ops, plan
from vkfuse_plan.attributes import Input, Scalar
from vkfuse_plan.composites import transforms
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.dtypes import DTYPES, NAMES
from vkfuse_plan.fusion import operands
from vkfuse_plan.fusion.fuse import write_calls
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Call, Pattern, Slot


def as_node(step: plan.Number, shape: Shape = ()) -> Node:
    """A group's operand as a graph, in which slots and scalars have the group's own numbers."""
    dtype = DTYPES[step.dtype]
    if isinstance(step, plan.Constant):
        return graph.constant(np.frombuffer(step.value, dtype)[0], dtype)
    if isinstance(step, plan.Scalar):
        return Node(ops.SCALAR, (), (), dtype, Scalar(step.index))
    seen_as = layout.strided(shape, step.strides, step.offset)
    return graph.view(Node(ops.INPUT, (), (layout.extent(seen_as)[1] + 1,), dtype, Input(step.operand)), seen_as)


def _rowwise(group: plan.RowwiseGroup) -> list[Node]:
    shape, axes = group.shape, group.axes

    def leaf(step: plan.Load | plan.Position) -> Node:
        """Only as large as the axes along which it varies, so that arithmetic on it stays as small."""
        lengths = tuple(n if stride else 1 for n, stride in zip(shape, step.strides, strict=True))
        if isinstance(step, plan.Load):
            return as_node(step, lengths)
        seen_as = layout.strided(lengths, step.strides, step.offset)
        return graph.view(graph.positions(layout.extent(seen_as)[1] + 1, DTYPES[step.dtype]), seen_as)

    nodes: list[Node] = []
    for step in group.body.steps:
        if isinstance(step, plan.Apply):
            args = tuple(nodes[arg] for arg in step.args)
            common = graph.common_shape(step.op, args)
            if isinstance(step, plan.Lookup):
                args += (Node(ops.INPUT, (), (step.size,), DTYPES[step.table.dtype], Input(step.table.operand)),)
            nodes.append(Node(step.op, args, common, DTYPES[step.dtype]))
        elif isinstance(step, plan.Result):
            reduce, terms = group.reduces[step.index], graph.broadcast_to(nodes[group.body.outputs[step.index]], shape)
            nodes.append(graph.reduce(reduce.op, terms, axes, keepdims=True, ddof=reduce.ddof))
        else:
            nodes.append(leaf(step) if isinstance(step, plan.Load | plan.Position) else as_node(step))
    strides = layout.dense(shape).strides
    return [
        graph.copy(graph.view(graph.broadcast_to(nodes[index], shape), layout.strided(wanted, strides)))
        for index, wanted in zip(group.stored.outputs, group.stored_shapes, strict=True)
    ]


def definition(group: plan.RowwiseGroup | plan.BaseComposite, *, as_formula: bool = False) -> list[Node]:
    """The group's results as a graph, in which slots and scalars have the group's own numbers."""
    if isinstance(group, plan.RowwiseGroup):
        return _rowwise(group)
    name, arrays, numbers, options, _ = group.signature()
    nodes = [as_node(each.load, each.shape) for each in arrays]
    define = (as_formula and COMPOSITES[name].formula) or COMPOSITES[name].define
    return composites.defined(define, nodes, {key: as_node(step) for key, step in numbers.items()}, options)


class Lowered(NamedTuple):
    """Calls whose slots are a group's inputs, then its outputs, then `temporaries`."""

    calls: list[Call]
    temporaries: list[Slot]


def renumber(call: Call, slots: Sequence[int], scalars: Sequence[int] | None = None) -> Call:
    inputs, outputs = (tuple(slots[index] for index in each) for each in (call.inputs, call.outputs))
    return Call(
        call.group, inputs, outputs, call.scalars if scalars is None else tuple(scalars[i] for i in call.scalars)
    )


def rebound(call: Call) -> plan.Group:
    """The call's group, with its operands and scalars under the numbers that the call gives them."""

    def renumbered(step: plan.Load | plan.Scalar) -> plan.Load | plan.Scalar:
        if isinstance(step, plan.Load):
            return replace(step, operand=call.inputs[step.operand])
        return replace(step, index=call.scalars[step.index])

    return plan.with_arguments(call.group, renumbered)


def write_into(targets: Sequence[tuple[Node, int]], first_temporary: int, *, rowwise: bool = False) -> Lowered:
    """Calls that compute each node into the slot beside it. Slots from `first_temporary` on are free to use."""
    calls, slots, slot_of = write_calls([node for node, _ in targets], first_temporary, rowwise=rowwise)
    placed = {slot_of[node]: slot for node, slot in targets}
    numbers, temporaries = list(range(first_temporary)), []
    for index, slot in enumerate(slots, first_temporary):
        if index not in placed:
            temporaries.append(slot)
        numbers.append(placed.get(index, first_temporary + len(temporaries) - 1))
    return Lowered([renumber(call, numbers) for call in calls], temporaries)


def _with_copies(group: plan.ChannelsLastGroup) -> Lowered:
    plain, results, first = group.plain(), group.results(), group.input_count
    scalars = 1 + max([step.index for step in group.epilogue.steps if isinstance(step, plan.Scalar)], default=-1)
    stored = range(first + len(results), first + 2 * len(results))
    calls = [Call(plain, tuple(range(first)), tuple(stored), tuple(range(scalars)))]
    for slot, result in zip(stored, results, strict=True):
        body = plan.Expression((plan.Load(result.dtype, 0, 0, layout.dense(plain.shape).strides),), (0,))
        calls.append(
            Call(plan.ElementwiseGroup(group.shape, body.permuted(group.AXES)), (slot,), (slot - len(results),), ())
        )
    return Lowered(calls, results)


def _call(group: plan.Group, outputs: Sequence[int]) -> Call:
    """For a group whose operands and scalars have the numbers of a plan. The opposite of `rebound`."""
    inputs, scalars = dict[int, int](), dict[int, int]()

    def renumbered(step: plan.Load | plan.Scalar) -> plan.Load | plan.Scalar:
        if isinstance(step, plan.Load):
            return replace(step, operand=inputs.setdefault(step.operand, len(inputs)))
        return replace(step, index=scalars.setdefault(step.index, len(scalars)))

    return Call(plan.with_arguments(group, renumbered), tuple(inputs), tuple(outputs), tuple(scalars))


def _store(lowered: Lowered, first_temporary: int, producer: plan.Group) -> int:
    """Adds a call whose one result is a temporary, and gives its slot."""
    lowered.calls.append(_call(producer, [slot := first_temporary + len(lowered.temporaries)]))
    lowered.temporaries.extend(producer.results())
    return slot


def _with_stored_operands(group: plan.FusedMatmulGroup) -> Lowered:
    outputs, lowered = range(group.input_count, group.input_count + len(group.results())), Lowered([], [])
    store = functools.partial(_store, lowered, outputs.stop)
    a, b = (operands.in_memory(*each, group.terms, store) for each in group.operands)
    lowered.calls.append(_call(operands.of_loads(group, a, b), outputs))
    return lowered


def _by_host(group: plan.FftGroup) -> Lowered:
    """A `host` group transforms the last axis of a stored array. Elementwise groups do the rest, if there is any."""
    outputs, lowered = range(group.input_count, group.input_count + len(group.results())), Lowered([], [])
    store = functools.partial(_store, lowered, outputs.stop)
    order = [*[axis for axis in range(len(group.shape)) if axis != group.axis], group.axis]
    if not isinstance(x := group.body.steps[group.body.outputs[0]], plan.Load):
        slot = store(plan.ElementwiseGroup(group.shape, group.body))
        x = plan.Load(x.dtype, slot, 0, layout.dense(group.shape).strides)
    shape, strides, _ = layout.permuted(layout.Layout(group.shape, x.strides), order)
    dtype, transformed = NAMES[transforms.result_dtype(group.name, DTYPES[x.dtype])], group.transformed
    operand, result = plan.Operand(shape, replace(x, strides=strides)), Slot(dtype, math.prod(transformed))
    host = plan.HostGroup((operand,), result, group.name, group.n, group.norm)
    written = layout.dense(tuple([transformed[axis] for axis in order]))
    seen_as = layout.permuted(written, [order.index(axis) for axis in range(len(order))])
    if seen_as == layout.dense(transformed) and group.epilogue == plan.Expression((plan.Result(dtype, 0),), (0,)):
        lowered.calls.append(_call(host, outputs))
    else:
        load = plan.Load(dtype, store(host), 0, seen_as.strides)
        steps = tuple([load if isinstance(step, plan.Result) else step for step in group.epilogue.steps])
        lowered.calls.append(_call(plan.ElementwiseGroup(transformed, replace(group.epilogue, steps=steps)), outputs))
    return lowered


def lower(group: Pattern, *, rowwise: bool = False, as_formula: bool = False) -> Lowered:
    """With `rowwise`, the calls may include rowwise groups. `as_formula` is for the oracle: see `Composite`."""
    if isinstance(group, plan.ChannelsLastGroup):
        return _with_copies(group)
    if isinstance(group, plan.FusedMatmulGroup):
        return _with_stored_operands(group)
    if isinstance(group, plan.FftGroup):
        return _by_host(group)
    targets = [(node, slot) for slot, node in enumerate(definition(group, as_formula=as_formula), group.input_count)]
    return write_into(targets, group.input_count + len(targets), rowwise=rowwise)

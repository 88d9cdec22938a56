"""From the user's graph to a plan. Its lengths, strides and offsets may be symbols."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from vkfuse_plan import graph, ops, symbols
from vkfuse_plan.attributes import Input, Output, Scalar
from vkfuse_plan.composites import Use
from vkfuse_plan.dtypes import NAMES, DTypeName
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.fusion.channels_last import put_channels_last
from vkfuse_plan.fusion.concats import flatten_concats
from vkfuse_plan.fusion.fields import join_fields
from vkfuse_plan.fusion.fuse import write_calls
from vkfuse_plan.fusion.patterns import find_patterns
from vkfuse_plan.fusion.traces import OP, Key, Trace
from vkfuse_plan.fusion.writes import reads_first, reads_to_store, replaced_inputs
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import MAX_ELEMENTS, MAX_PLAN_NBYTES, MAX_PLAN_NODES
from vkfuse_plan.plan import PLAN_VERSION, Plan, Slot
from vkfuse_plan.templates import Template


class Planned(NamedTuple):
    """If it was made on symbols, it has some among its numbers, and their formulas give the one for a run."""

    template: Template
    # The traced nodes that the plan stores anyway, consumers first, each with its slot.
    stored: tuple[tuple[int, int], ...]
    # The inputs that are worth donating.
    overwritable: tuple[int, ...]
    # What patterns asked about scalars: (which scalar, the value it was compared with, whether they were equal).
    conditions: tuple[tuple[int, Any, bool], ...]
    largest_nbytes: int
    # What fills the template's gaps.
    sizes: tuple[int, ...]
    # Whether it was made although there was a plan for the same graph with other numbers.
    is_for_new_size: bool = False
    # The traced nodes that it stores with their channels last, and so cannot hand out.
    reordered: tuple[int, ...] = ()

    @property
    def plan(self) -> Plan:
        return msgspec.msgpack.decode(self.template.filled(self.sizes), type=Plan)

    def suits(self, scalars: Sequence[np.generic]) -> bool:
        return not self.conditions or all(_equals(scalars[at], value) == equal for at, value, equal in self.conditions)


def _equals(scalar: np.generic, value: float) -> bool:
    return bool(scalar == scalar.dtype.type(value))


def _rebuild(key: Key) -> tuple[list[Node], list[Node], list[Slot], list[DTypeName]]:
    """A private copy of the traced graph in which equal subexpressions are one node, and the nodes to store."""
    rows, root_numbers, fused = key
    nodes: list[Node] = []
    outputs: list[Node] = []
    defined = None if fused else functools.cache(Use.defined)
    inputs: list[Slot] = []
    scalars: list[DTypeName] = []
    seen: dict[tuple[object, ...], Node] = {}
    for op, numbers, shape, dtype, attr in rows:
        if op == ops.INPUT:
            node = Node(op, (), shape, dtype, Input(len(inputs)))
            inputs.append(Slot(NAMES[dtype], node.size))
        elif op == ops.CONSTANT:
            node = Node(ops.SCALAR, (), shape, dtype, Scalar(len(scalars)))
            scalars.append(NAMES[dtype])
        elif type(attr) is Output:
            outputs += [nodes[number] for number in numbers if nodes[number].op == ops.COMPOSITE]
            node = nodes[numbers[attr.number]]
            if node.op == ops.INPUT and len(nodes) in root_numbers:
                node = graph.copy(node)
        else:
            parts = (op, tuple([nodes[number] for number in numbers]), shape, dtype, attr)
            node = seen.get(parts) or Node(*parts)
            if node.size > MAX_ELEMENTS:
                raise LimitExceeded(f"{op}: shape {shape} has more than {MAX_ELEMENTS} elements")
            if defined and isinstance(attr, Use) and attr.composite.define:
                node = defined(attr.of_output(0), parts[1])[attr.output]
            seen[parts] = node
        nodes.append(node)
    return nodes, list(dict.fromkeys([*(nodes[number] for number in root_numbers), *outputs])), inputs, scalars


_pauses: list[None] = []
# A child that is forked meanwhile does not have the thread that would start the collector again.
os.register_at_fork(after_in_child=lambda: gc.enable() if _pauses else None)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many objects and no cycles. Searching them for some takes a quarter of its time."""
    if not gc.isenabled():  # by the user, or by another thread, which may be about to start it again
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


@collector_paused()
def make_plan(traced: Trace, *, finds_largest: bool = True) -> Planned:
    """On symbols, `largest_nbytes` may narrow the class, so a caller that has no use for it can do without."""
    rows, _, fused = traced.key
    if len(rows) > MAX_PLAN_NODES:
        raise LimitExceeded(f"a plan has at most {MAX_PLAN_NODES} nodes, not {len(rows)}: evaluate it in parts")
    nodes, roots, inputs, scalars = _rebuild(traced.key)
    conditions = []

    def equals(node: Node, value: float) -> bool:
        if not isinstance(node.attr, Scalar):
            return False
        equal = _equals(traced.scalars[node.attr.number], symbols.example(value))
        conditions.append((node.attr.number, value, equal))
        return equal

    present = set(rows.column(OP))
    if fused and not present.isdisjoint((ops.MATMUL, ops.COMPOSITE, *ops.REDUCERS)):
        find_patterns(roots, equals)
    if fused and ops.CONCAT in present:
        join_fields(roots)
        flatten_concats(roots)
    if has_writes := not present.isdisjoint(graph.WRITES):
        roots += reads_to_store(roots)
    calls, slots, slot_of = write_calls(roots, len(inputs), fused=fused, producers=True)
    slots, moved = [*inputs, *slots], set[int]()
    if fused and ops.CONVOLUTION in present:
        calls, moved = put_channels_last(calls, slots, slot_of, roots)
    replaced = replaced_inputs(calls, slots, len(inputs))
    if (overwritable := tuple(sorted({slot for each in replaced for slot in each}))) or has_writes:
        calls = reads_first(calls, slots, replaced)
    plan = Plan(PLAN_VERSION, tuple(slots), len(inputs), tuple(scalars), tuple(calls))
    template, sizes = Template.of(plan)
    if template.nbytes > MAX_PLAN_NBYTES:
        raise LimitExceeded(f"a plan of {len(rows)} nodes passes {MAX_PLAN_NBYTES} bytes: evaluate it in parts")
    written = [(number, slot_of[node]) for number, node in enumerate(nodes) if node in slot_of]
    stored = tuple([each for each in reversed(written) if each[1] not in moved])
    reordered = tuple([number for number, slot in written if slot in moved])
    largest_nbytes = symbols.largest({slot.nbytes: None for slot in plan.slots}) if finds_largest else 0
    return Planned(template, stored, overwritable, tuple(conditions), largest_nbytes, tuple(sizes), reordered=reordered)

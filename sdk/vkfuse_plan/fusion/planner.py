"""From the user's graph to a plan, through a cache keyed by the graph's structure."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from vkfuse_plan import graph, ops, overwriting
from vkfuse_plan.attributes import Attribute, Input, Output, Scalar
from vkfuse_plan.composites import Use
from vkfuse_plan.dtypes import NAMES, DType, DTypeName
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.fusion.concats import flatten_concats
from vkfuse_plan.fusion.fuse import write_calls
from vkfuse_plan.fusion.patterns import find_patterns
from vkfuse_plan.fusion.writes import reads_first, reads_to_store
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.limits import MAX_ELEMENTS, MAX_PLAN_NBYTES, MAX_PLAN_NODES, MAX_PLANS
from vkfuse_plan.plan import PLAN_VERSION, Plan, Slot
from vkfuse_plan.recent import Recent

# A node without its values: op, the numbers of its arguments, shape, dtype, attr.
Row = tuple[str, tuple[int, ...], Shape, DType, Attribute]
Key = tuple[tuple[Row, ...], tuple[int, ...], bool]

_MAX_CACHED_ROWS = 1 << 17
_MAX_VARIANTS = 8


class Trace(NamedTuple):
    """A graph, split into its structure and what is bound for each run."""

    key: Key
    nodes: list[Node]
    inputs: list[Node]
    scalars: list[np.generic]


def trace(roots: Sequence[Node], *, fused: bool = True) -> Trace:
    nodes = graph.toposort(roots)
    number = {node: index for index, node in enumerate(nodes)}.__getitem__
    rows: list[Row] = []
    inputs, scalars = [], []
    for node in nodes:
        if (op := node.op) == ops.INPUT:
            inputs.append(node)
            rows.append((op, (), node.shape, node.dtype, None))
        elif op == ops.CONSTANT and isinstance(node.attr, np.generic):
            scalars.append(node.attr)
            rows.append((op, (), node.shape, node.dtype, None))
        else:
            rows.append((op, tuple(map(number, node.args)), node.shape, node.dtype, node.attr))
    return Trace((tuple(rows), tuple(map(number, roots)), fused), nodes, inputs, scalars)


@dataclass(frozen=True, eq=False)
class Planned:
    plan: Plan
    encoded: bytes
    # The traced nodes that the plan stores anyway, consumers first, each with its slot.
    stored: tuple[tuple[int, int], ...]
    # What patterns asked about scalars: (which scalar, the value it was compared with, whether they were equal).
    conditions: tuple[tuple[int, np.generic, bool], ...]

    @cached_property
    def largest_nbytes(self) -> int:
        return max(slot.nbytes for slot in self.plan.slots)

    @cached_property
    def overwritable(self) -> list[int]:
        """The inputs that are worth donating."""
        plan = self.plan
        found = {call.inputs[each] for call in plan.calls for each in overwriting.overwritable(call, plan.slots)}
        return sorted(slot for slot in found if slot < plan.input_count)

    def suits(self, scalars: Sequence[np.generic]) -> bool:
        return all((scalars[index] == value) == equal for index, value, equal in self.conditions)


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
def make_plan(traced: Trace) -> Planned:
    rows, _, fused = traced.key
    if len(rows) > MAX_PLAN_NODES:
        raise LimitExceeded(f"a plan has at most {MAX_PLAN_NODES} nodes, not {len(rows)}: evaluate it in parts")
    nodes, roots, inputs, scalars = _rebuild(traced.key)
    conditions = []

    def equals(node: Node, value: float) -> bool:
        if not isinstance(node.attr, Scalar):
            return False
        number, wanted = node.attr.number, node.dtype.type(value)
        conditions.append((number, wanted, equal := bool(traced.scalars[number] == wanted)))
        return equal

    present = {row[0] for row in rows}
    if fused and (ops.MATMUL in present or not present.isdisjoint(ops.REDUCERS)):
        find_patterns(roots, equals)
    if fused and ops.CONCAT in present:
        flatten_concats(roots)
    if has_writes := not present.isdisjoint(graph.WRITES):
        roots += reads_to_store(roots)
    calls, slots, slot_of = write_calls(roots, len(inputs), fused=fused)
    if has_writes:
        calls = reads_first(calls, [*inputs, *slots])
    plan = Plan(PLAN_VERSION, (*inputs, *slots), len(inputs), tuple(scalars), tuple(calls))
    encoded = msgspec.msgpack.encode(plan)
    if len(encoded) > MAX_PLAN_NBYTES:
        raise LimitExceeded(f"a plan of {len(rows)} nodes passes {MAX_PLAN_NBYTES} bytes: evaluate it in parts")
    stored = [(number, slot_of[node]) for number, node in enumerate(nodes) if node in slot_of]
    return Planned(plan, encoded, tuple(reversed(stored)), tuple(conditions))


class Planner:
    """Remembers recent plans, within a bound on their number and on their total size."""

    def __init__(self) -> None:
        self._cache = Recent[Key, list[Planned]](MAX_PLANS, _MAX_CACHED_ROWS)

    def plan(self, traced: Trace) -> Planned:
        if (variants := self._cache.get(traced.key)) is None:
            variants = self._cache.put(traced.key, [], len(traced.key[0]))
        for planned in variants:
            if planned.suits(traced.scalars):
                return planned
        variants.insert(0, make_plan(traced))
        del variants[_MAX_VARIANTS:]
        return variants[0]

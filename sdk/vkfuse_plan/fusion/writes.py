"""Letting a write be the last to read its array, so that it can be made in place."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vkfuse_plan import graph, ops, overwriting
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Call, Slot


class Sides(NamedTuple):
    """The large writes that some work should run before, and those that it has to run after, with a bit for each."""

    before: int = 0
    after: int = 0

    def joined(self, other: "Sides") -> "Sides":
        return Sides(self.before | other.before, self.after | other.after)

    def suit(self, other: "Sides") -> bool:
        """Whether one group can do the work of both without making a write copy its array."""
        return not (self.before & other.after or self.after & other.before)


class LargeWrites:
    """The writes among some nodes for which a copy costs more than a further group."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        writes = [node for node in nodes if node.op in graph.WRITES and node.nbytes >= overwriting.LARGE_NBYTES]
        self.bits = {base: 1 << n for n, base in enumerate(map(graph.written, writes)) if base is not None}

    def sides(self, node: Node, loads: Iterable[Node], producers: Iterable[Sides]) -> Sides:
        before, after = 0, 0 if (base := graph.written(node)) is None else self.bits.get(base, 0)
        for each in loads:
            before |= self.bits.get(each, 0)
        for producer in producers:
            after |= producer.after
        return Sides(before & ~after, after)


def reads_to_store(roots: Sequence[Node]) -> list[Node]:
    """The small parts of written arrays that would otherwise be read during the write or after it."""
    order = graph.toposort(roots)
    written_at = {base: at for at, node in enumerate(order) if (base := graph.written(node)) is not None}
    # For each node, the last place in the order where it is computed, if it is inlined wherever it can be.
    read_at: dict[Node, int] = {}
    stored, found = set(roots), []
    for at, node in reversed(list(enumerate(order))):
        is_inlined = node.op == ops.VIEW or (node.op in ops.COSTS and node not in stored)
        when = read_at.get(node, at) if is_inlined else at
        if is_inlined and (node.op == ops.VIEW or node.op in ops.LOOKUPS):
            base = node.args[-1]
            if when >= written_at.get(base, len(order)) and 2 * node.size <= base.size:
                found.append(node)
                when = at
        if node.op == ops.ASSIGN:
            stored.add(graph.peel(node.args[1])[0])
        for arg in node.args:
            read_at[arg] = max(read_at.get(arg, 0), when)
    for node in found:
        if node.op == ops.VIEW:  # a view's readers would look through it
            node.become(ops.CAST, (Node(ops.VIEW, node.args, node.shape, node.dtype, node.attr),), None)
    return found


def replaced_inputs(calls: Sequence[Call], slots: Sequence[Slot], input_count: int) -> list[list[int]]:
    """For each call, the inputs of the plan whose memory it could take over."""
    return [[call.inputs[each] for each in overwriting.overwritable(call, slots, input_count)] for call in calls]


def reads_first(calls: Sequence[Call], slots: Sequence[Slot], replaced: Sequence[Sequence[int]]) -> list[Call]:
    """The same calls. A write waits for the other readers of its array, unless nothing else can run.

    So does a call that may replace inputs and that no other call needs, such as the update of a parameter.
    """
    readers, made = defaultdict[int, set[int]](set), {slot for call in calls for slot in call.outputs}
    for number, call in enumerate(calls):
        for slot in call.inputs:
            readers[slot].add(number)
    bases = [each if readers.keys().isdisjoint(x.outputs) else () for x, each in zip(calls, replaced, strict=True)]
    for number, call in enumerate(calls):
        if (base := overwriting.written(call, slots)) is not None:
            bases[number] = [base]
    missing = [len(made.intersection(call.inputs)) for call in calls]
    ready = [number for number, count in enumerate(missing) if not count]
    waiting, ordered = dict[int, None](), list[Call]()
    while ready or waiting:
        if not ready:
            del waiting[number := next(iter(waiting))]
        elif (own := bases[number := heapq.heappop(ready)]) and any(len(readers[base]) > 1 for base in own):
            waiting[number] = None
            continue
        ordered.append(call := calls[number])
        for slot in set(call.inputs):
            readers[slot].remove(number)
            if len(readers[slot]) == 1 and (last := min(readers[slot])) in waiting and slot in bases[last]:
                del waiting[last]
                heapq.heappush(ready, last)
        for reader in [each for slot in call.outputs for each in readers[slot]]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, reader)
    return ordered

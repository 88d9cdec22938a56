"""The one rule for what is evaluated although nobody asked for it. This module decides, and `ageing.py` evaluates.

A lazy array has a history: the operations behind it, and the inputs that the user has dropped and only it keeps
resident. New history may grow until its `_weight` nears MAX_NODES. History that a plan has already been through has no
such allowance: what stands on it is stored.

Walking a graph for every operation would be quadratic. Instead a clock ticks for each operation and for the bytes of
each new array, every array remembers when its graph began, and only one that is old enough to be heavy is weighed.

A long graph in which a loop's rounds repeat is evaluated sooner, in equal blocks, and from then on every few blocks.
"""

import operator
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vkfuse._client.lease import Handle, handle_of
from vkfuse._client.session import session
from vkfuse._core import rounds, small_results
from vkfuse._core.loop_plans import LoopPlans
from vkfuse._core.small_results import LARGE_NBYTES
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.fusion.traces import Trace
from vkfuse_plan.graph import Node, Unknown

MAX_NODES = 4096
# A graph is looked at when it has this age: soon enough that a loop's first rounds do not fill the garbage collector's
# oldest generation, which would have it search the whole process.
DUE_AGE = MAX_NODES // 2
# Arrays that are used at this age will soon be weighed. They may be the other variables of a loop.
AGEING = DUE_AGE - 128
# The age of a loop's variables after a cut.
LOOP_AGE = DUE_AGE - 6 * rounds.BLOCK_LENGTH
_MAX_DROPPED_NBYTES = 128 << 20
# A few arrays are just the operands of one expression, whatever their size.
_FEW_ARRAYS = 3
_ALWAYS_STORABLE_NBYTES = 64 << 20
# A chain of lazy operations this long is not computed again and again.
_LONG_CHAIN = 32
_MIN_CHECKPOINTS = 4

# The large resident arrays that plans have read or made.
_used: set[weakref.ref[Node]] = set()
# What loops have carried from one block to the next.
carried: dict[weakref.ref[Node], LoopPlans] = {}


class Block(list[Node]):
    """The nodes that end some rounds of a loop."""

    def __init__(self, nodes: Iterable[Node], plans: LoopPlans, motions: rounds.Motions | None = None) -> None:
        super().__init__(nodes)
        self.plans, self.motions = plans, motions


@dataclass(slots=True)
class _Clock:
    now: int = 0
    # When all dropped inputs were last weighed together.
    swept_at: int = 0


clock = _Clock()


def ticks(nbytes: int) -> int:
    """As much data as graphs may keep resident counts as MAX_NODES operations."""
    limit = session.memory_limit
    return nbytes * MAX_NODES // (_MAX_DROPPED_NBYTES if limit is None else min(_MAX_DROPPED_NBYTES, limit // 4 + 1))


def _weight(operation_count: int, dropped: Sequence[Node]) -> int:
    return operation_count + (ticks(sum(each.nbytes for each in dropped)) if len(dropped) > _FEW_ARRAYS else 0)


def _storable_nbytes(inputs: Iterable[Node]) -> int:
    return max([_ALWAYS_STORABLE_NBYTES, *(4 * each.nbytes for each in inputs)])


def may_store(node: Node, inputs: Iterable[Node]) -> bool:
    """Whether to evaluate a node that nobody asked for. A broadcast on its way to a reduction may be far too large."""
    return node.nbytes <= _storable_nbytes(inputs)


def unknown(nodes: Sequence[Node]) -> set[Node]:
    """The nodes of a sorted graph that depend on a traced function's arguments, and so cannot be evaluated."""
    found: set[Node] = set()
    for node in nodes:
        if type(node.attr) is Unknown or (found and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def was_carried(node: Node) -> bool:
    return not node.args and weakref.ref(node) in carried


def _walk(roots: Iterable[Node]) -> tuple[list[Node], set[Node], int]:
    """A graph's operations in no order, its inputs and the count of its constants, in half the time of sorting it."""
    seen, inputs, constant_count = set[Node](), set[Node](), 0
    found = [Node(ops.OUTPUT, tuple(roots), (), dtypes.BOOL)]
    for node in found:
        for arg in node.args:
            if arg.args:
                if arg not in seen:
                    seen.add(arg)
                    found.append(arg)
            elif arg.op == ops.INPUT:
                inputs.add(arg)
            else:
                constant_count += 1
    return found[1:], inputs, constant_count


def blocks(roots: Sequence[Node], *, may_begin: bool) -> list[Block]:
    """If their graph is that of a long loop, what to evaluate, one list after the other.

    Without `may_begin`, only a loop that has been cut before counts.
    """
    operations, inputs, constant_count = _walk(roots)
    is_long = len(operations) + len(inputs) + constant_count >= DUE_AGE
    latest = max(filter(was_carried, inputs), key=lambda node: node.serial, default=None)
    if not (may_begin and is_long) and latest is None:
        return []
    if small_results.unavailable(list(inputs), session.lease):
        return []
    cuts = rounds.cuts(operations, roots, _storable_nbytes(inputs), goes_on=may_begin)
    plans = LoopPlans() if latest is None else carried[weakref.ref(latest)]
    carried.update([(weakref.ref(node, carried.pop), plans) for cut in cuts for node in cut.nodes])
    return [Block(cut.nodes, plans, cut.motions) for cut in cuts]


def weigh(roots: Sequence[Node]) -> tuple[Sequence[Node], int]:
    """`roots` if they are to be evaluated, and the age that their graph has from now on."""
    operations, leaves, constant_count = _walk(roots)
    if any(type(each.attr) is Unknown for each in leaves):
        return (), 0
    count = len(operations) + len(leaves) + constant_count
    inputs = {each: handle for each in leaves if type(handle := each.attr) is Handle}
    dropped = [each for each, handle in inputs.items() if handle.owner is None or handle.owner() is None]
    # A light graph is due again before it can pass the limit, and yet not for a quarter of that.
    if (weight := _weight(len(operations), dropped)) < 3 * MAX_NODES // 4:
        return (), max(0, weight - DUE_AGE)
    if not may_store(max(roots, key=lambda root: root.nbytes), inputs) and count < 4 * MAX_NODES:
        return (), DUE_AGE - count % 61 - 8  # look again a few operations later
    return roots, 0


def storable(nodes: Iterable[Node]) -> list[Node]:
    """For a long backward pass, which counts its own operations: what to evaluate so that `nodes` start afresh."""
    bases = list(dict.fromkeys(graph.peel(node)[0] for node in nodes))
    largest = sorted((x for x in graph.toposort(bases) if x.op == ops.INPUT), key=lambda node: node.nbytes)[-1:]
    return [node for node in bases if node.args and may_store(node, largest)]


def last_readers() -> list[Node]:
    """The small results to evaluate so that dropped inputs go: the used ones, and all if they are heavy together."""
    exits = small_results.exits(session.current_lease())
    if _weight(0, dropped := list(exits)) < MAX_NODES // 2:
        # What is lazy over a persisted array outlasts a restart, and its name keeps that array resident anyway.
        dropped = [node for node in dropped if weakref.ref(node) in _used and not handle_of(node).origins]
    return list(dict.fromkeys(each for node in dropped for each in exits[node]))


def is_new(nodes: Sequence[Node]) -> bool:
    """Whether no plan has computed any of the lazy nodes. Then none of them is overdue or a checkpoint."""
    for node in nodes:  # noqa: SIM110 - a generator takes twice as long
        if node.layers and node.args:
            return False
    return True


def overdue(nodes: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The lazy nodes of a sorted graph that a plan should store, because history is piling up behind them.

    A loop that reads `x.sum()` each time round never asks for `x`. Left alone, each read would compute all earlier
    rounds again, in a new and longer kernel. An array that is merely used many times stays lazy.
    """
    found = [arg for node in nodes if not node.layers for arg in node.args if arg.layers > 1 and arg.args]
    return found and [node for node in dict.fromkeys(found) if may_store(node, inputs)]


def _longest_chain(nodes: Sequence[Node]) -> int:
    """Of the nodes in a sorted graph that a plan has computed before."""
    lengths: dict[Node, int] = {}
    for node in nodes:
        if node.layers and node.args:
            lengths[node] = 1 + max([lengths.get(arg, 0) for arg in node.args])
    return max(lengths.values(), default=0)


def checkpoints(traced: Trace) -> list[Node]:
    """The steps to store along a long chain that is computed a second time: those that something else needs.

    Otherwise each read of a step would compute all that led to it. If they are heavy together, some stand for the rest.
    """
    if len(traced.nodes) <= _LONG_CHAIN or _longest_chain(traced.nodes) < _LONG_CHAIN:
        return []
    held = small_results.held_outside(traced)
    steps = [x for x in traced.nodes if x in held and x.layers and x.args and x.op != ops.VIEW]
    steps = [node for node in steps if may_store(node, traced.inputs)]
    spacing = min(ticks(2 * sum(node.nbytes for node in steps)) // MAX_NODES, len(steps) // _MIN_CHECKPOINTS)
    return steps[spacing :: spacing + 1]


def mark(nodes: Sequence[Node]) -> None:
    """Note that a plan computes a sorted graph: its new nodes lie one layer above those that earlier plans computed."""
    if is_new(nodes):
        for node in nodes:
            if node.args:
                node.layers = 1
        return
    fresh = set()
    for node in nodes:
        if node.args and not node.layers:
            layers = 1
            for arg in node.args:
                if arg.layers >= layers and arg.args:
                    layers = arg.layers + (arg not in fresh)
            node.layers = layers
            fresh.add(node)


def mark_resident(nodes: Sequence[Node]) -> bool:
    """Note that a plan reads or makes these arrays. Returns whether that is news for a large one."""
    fresh = [node for node in nodes if node.nbytes >= LARGE_NBYTES and weakref.ref(node) not in _used]
    _used.update([weakref.ref(node, _used.discard) for node in fresh])
    return bool(fresh)


def has_used_and_dropped() -> bool:
    """Whether the user's array for one of those has gone, or has another value by now."""
    for node in filter(None, map(operator.call, list(_used))):
        owner = handle.owner() if type(handle := node.attr) is Handle and handle.owner is not None else None
        if owner is None or owner.node is not node:
            return True
    return False

"""Lazy results that may be far smaller than their operands, and which of them alone keep large arrays resident.

Nodes do not know who reads them, so such results are listed as they are made. Whether anything else needs an array is
told by reference counts. A wrong count can cost memory or work, but never changes a value.
"""

import functools
import itertools
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vkfuse._client.lease import Handle, Lease
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.fusion.traces import FIRST, OP, SECOND, Trace
from vkfuse_plan.graph import Node, Unknown

# Besides reductions and products, whose makers list them.
SHRINKING = frozenset({*ops.LOOKUPS, ops.VIEW, ops.SCATTER, ops.SORT, ops.COMPOSITE, ops.OUTPUT})
# From this size on, an array that plans have used does not stay resident for the sake of small lazy results.
LARGE_NBYTES = 512 << 10
_MAX_EXAMINED = 1 << 14

# Oldest first, and each for as long as it lives.
_listed: dict[weakref.ref[Node], None] = {}
_unlist = _listed.pop


def summary(node: Node) -> Node:
    _listed[weakref.ref(node, _unlist)] = None
    return node


def _latest(count: int) -> list[Node]:
    """The latest summaries, newest first."""
    return list(filter(None, map(operator.call, list(itertools.islice(reversed(_listed), count)))))


def since(serial: int, earlier_count: int) -> list[Node]:
    """Those that are still lazy among the summaries made after a node, and at least so many before it."""
    count = 2 * earlier_count
    while len(found := _latest(count)) == count and found[-earlier_count].serial > serial and count < _MAX_EXAMINED:
        count *= 2
    return [node for node in reversed(found) if node.args]


def _reference_counts(nodes: list[Node]) -> list[int]:
    """How many references there are to each node, besides that from this list."""
    unreferenced = [Node(ops.INPUT, (), (), dtypes.BOOL)]
    (least,) = map(sys.getrefcount, unreferenced)
    return [count - least for count in map(sys.getrefcount, nodes)]


@functools.lru_cache(maxsize=32)
def _inner_counts(names: tuple[str, ...], firsts: tuple[Any, ...], seconds: tuple[int | None, ...]) -> list[int]:
    """For each row of a trace, the references to its node from other rows and from the list of inputs."""
    counts = [int(op == ops.INPUT) for op in names]
    for each in (*firsts, *seconds):
        for number in each if type(each) is tuple else () if each is None else (each,):
            counts[number] += 1
    return counts


def held_outside(traced: Trace) -> set[Node]:
    """The nodes that something outside the traced graph refers to."""
    inner = _inner_counts(*map(traced.key[0].column, (OP, FIRST, SECOND)))
    return set(itertools.compress(traced.nodes, map(operator.gt, _reference_counts(traced.nodes), inner)))


def unavailable(nodes: Sequence[Node], lease: Lease) -> set[Node]:
    """The nodes of a sorted graph that need a traced function's argument, or an array of another daemon."""
    found: set[Node] = set()
    for node in nodes:
        is_lost = type(attr := node.attr) is Handle and attr.lease is not lease and attr.values is None
        if is_lost or type(attr) is Unknown or not found.isdisjoint(node.args):
            found.add(node)
    return found


def _exits_of(
    array: Node, readers: Mapping[Node, Sequence[Node]], held: Collection[Node], unavailable: Collection[Node]
) -> list[Node]:
    """The small nodes whose evaluation would free `array`, if there are such and they take far less together."""
    found, waiting, seen, nbytes = [], [array], {array}, array.nbytes
    while waiting:
        if (node := waiting.pop()) in unavailable:
            return []
        if 4 * node.nbytes <= nbytes and (node in held or node.nbytes < LARGE_NBYTES):
            found.append(node)
        elif node in held:
            return []
        else:
            waiting += (unseen := [each for each in dict.fromkeys(readers[node]) if each not in seen])
            seen.update(unseen)
    return found if 2 * sum(each.nbytes for each in found) <= nbytes else []


def exits(lease: Lease) -> dict[Node, list[Node]]:
    """For each resident array that only small results need, the nodes to evaluate so that it goes."""
    counts = _reference_counts(nodes := graph.toposort([x for x in reversed(_latest(_MAX_EXAMINED)) if x.args]))
    readers, unusable = defaultdict[Node, list[Node]](list), unavailable(nodes, lease)
    for node in nodes:
        for arg in node.args:
            readers[arg].append(node)
    held = {node for node, count in zip(nodes, counts, strict=True) if count > len(readers[node])}
    resident = (node for node in nodes if type(node.attr) is Handle and node.attr.lease is lease)
    return {node: found for node in resident if (found := _exits_of(node, readers, held, unusable))}

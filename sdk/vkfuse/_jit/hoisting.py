"""The work in a traced graph that does not depend on the arguments, and so need not be done in every call."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

from vkfuse._array import Array, wrap
from vkfuse._core import history, runs
from vkfuse._core.runs import settle
from vkfuse._core.sizes import sizes_in
from vkfuse._core.tracing import Tracer
from vkfuse_plan import graph, ops
from vkfuse_plan.fusion.producers import is_quantised
from vkfuse_plan.graph import Node, Unknown

# Graphs of at most this many nodes and without data, such as `zeros` and `arange`, cost less to compute than to read.
_FREE_NODES = 16


def _worth_storing(nodes: Sequence[Node], varying: Collection[Node]) -> list[Node]:
    """Of a sorted graph, the nodes that varying ones use and that cost more to compute than to read."""
    weights: dict[Node, int] = {}
    for node in nodes:
        if node not in varying:
            is_free = node.op in (ops.CONSTANT, ops.POSITION, ops.VIEW, ops.CAST) or node.op in ops.ARITIES
            weights[node] = min(sum(map(weights.__getitem__, node.args)), _FREE_NODES) + (1 if is_free else _FREE_NODES)
    edge = dict.fromkeys(graph.peel(x)[0] for node in nodes if node in varying for x in node.args if x not in varying)
    inputs = [node for node in nodes if node.op == ops.INPUT]
    factors = {graph.peel(x)[0] for node in nodes if node.op == ops.MATMUL for x in node.args}
    costly = [x for x in edge if x.args and weights[x] >= _FREE_NODES and not (x in factors and is_quantised(x))]
    return [x for x in costly if history.may_store(x, inputs)]


def _varying(nodes: Sequence[Node], varies: Callable[[Node], bool]) -> set[Node]:
    found = set[Node]()
    for node in nodes:
        if varies(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def sized(roots: Sequence[Node]) -> set[Node]:
    """The nodes that have symbols in them."""
    return {x for x in graph.toposort(roots) if sizes_in((x.shape, x.attr))}


def evaluate_fixed(roots: Sequence[Node], sized: Collection[Node]) -> None:
    """What depends on nothing that is live is computed now. The `sized` nodes have symbols in them."""
    nodes = graph.toposort(roots)
    runs.evaluate(_worth_storing(nodes, _varying(nodes, lambda x: x in sized or type(x.attr) is Unknown)))


def of_captured_alone(roots: Sequence[Node], sized: Collection[Node]) -> list[Node]:
    """What depends on captured arrays, whose numbers are negative, and on nothing else that is live."""
    nodes = graph.toposort(roots)
    varying = _varying(nodes, lambda x: x in sized or (type(x.attr) is Unknown and x.attr.number >= 0))
    return [node for node in _worth_storing(nodes, varying) if node.size]


@contextlib.contextmanager
def as_inputs(tracer: Tracer, numbers: dict[Node, int]) -> Iterator[None]:
    """Inside the block, these nodes are a call's values. The function may have kept them, so they change back."""
    graphs = [(node, node.op, node.args, node.attr) for node in numbers]
    for node, number in numbers.items():
        node.become(ops.INPUT, (), Unknown(tracer, number))
    try:
        yield
    finally:
        for node, op, args, attr in graphs:
            node.become(op, args, attr)


class Derived:
    """Arrays that are computed from captured ones, again only when one of those has another value."""

    def __init__(self, compute: Callable[[Sequence[Array]], list[Node]]) -> None:
        self._compute = compute
        # The sources' values, and what was made of them. That goes as soon as one of those does.
        self.kept: tuple[list[weakref.ref[Node]], list[Array]] | None = None

    def __call__(self, *sources: Array) -> list[Array]:
        if (kept := self.kept) is not None and [value() for value in kept[0]] == [each.node for each in sources]:
            return kept[1]
        self.kept = kept = None
        arrays = list(map(wrap, self._compute(sources)))
        for each in arrays:
            settle(each)
        owner = weakref.ref(self)  # or the arrays would wait for the cycle collector

        def forget(_: object) -> None:
            if (derived := owner()) is not None:
                derived.kept = None

        self.kept = [weakref.ref(source.node, forget) for source in sources], arrays
        return arrays

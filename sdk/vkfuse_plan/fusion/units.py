"""Fusion, first part: choose the nodes that reach memory, and inline every other node into its consumers.

One pass from the roots down. By the time a node is reached, all that want it have said so, and with what index map.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.composites import Use
from vkfuse_plan.expressions import refs
from vkfuse_plan.expressions.refs import Ref
from vkfuse_plan.fusion.producers import Intake, intake
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_GROUP_COST, MAX_GROUP_OPERANDS

GENERATED = (*refs.NUMBERS, ops.POSITION)
_ELEMENTWISE = frozenset({*ops.COSTS, ops.VIEW, *GENERATED})
# How many leading arguments of each other operation are evaluated inside its group, over one shape.
BODY_ARGS = dict.fromkeys((*ops.REDUCERS, ops.SCAN, ops.FFT), 1) | {ops.SCATTER: 2}
# Recomputing this much in each consumer is cheaper than a trip through memory.
_RECOMPUTE_COST = 24
# Below this many elements a launch costs more than any arithmetic that broadcasting repeats.
_SMALL_SIZE = 1 << 18
# A GPU takes dozens of steps for a float64 quotient or root. From here on, a launch costs less than repeating even one.
_HUGE_SIZE = 1 << 22
# A long chain is cut only where its side branches up to this price still fit. Otherwise each would go through memory.
_BRANCH_COST = MAX_GROUP_COST // 4


@dataclass(eq=False, slots=True)
class Unit:
    """A node that may reach memory, with all that is inlined into it."""

    node: Node
    # What the node reads: its own value if it is elementwise, else its arguments.
    sources: tuple[Ref, ...]
    # Inlined nodes and their operands, consumers first.
    inlined: list[tuple[Ref, tuple[Ref, ...]]] = field(default_factory=list)
    # What it needs from outside, numbers apart, and whether that must be in memory even if it could be generated.
    loads: dict[Ref, bool] = field(default_factory=dict)
    cost: int = 0
    # The price of the side branches among its loads that are still to be inlined.
    reserved: int = 0
    # For a product that computes its operands. Nothing else is inlined into it.
    intake: Intake | None = None

    @property
    def is_elementwise(self) -> bool:
        return self.node.op in _ELEMENTWISE

    @property
    def shape(self) -> Shape:
        """The shape that the inlined nodes are evaluated over."""
        return self.sources[0].layout.shape


def _cost(node: Node) -> int:
    return ops.cost(node.op, node.args[0].dtype)


def _narrowed_products(order: Sequence[Node], readers: Counter[Node]) -> set[Node]:
    """The casts that end a product's own epilogue. If a later group takes over from there, it reads fewer bytes."""
    products, found = dict[Node, Node](), set[Node]()
    for node in order:
        if node.op in ops.PRODUCTS:
            products[node] = node
        elif products.keys().isdisjoint(node.args):
            pass
        elif node.op in ops.COSTS and node.op not in ops.LOOKUPS:
            own = [
                products[arg]
                for arg in node.args
                if arg in products and products[arg].size == node.size and readers[arg] == 1
            ]
            if len(own) == 1 and node.op == ops.CAST and node.dtype.itemsize < own[0].dtype.itemsize:
                found.add(node)
            elif len(own) == 1:
                products[node] = own[0]
        elif node.op == ops.VIEW and readers[base := node.args[0]] == 1 and node.attr == layout.dense(node.shape):
            products[node] = products[base]
    return found


class _Inliner:
    def __init__(self, order: list[Node], roots: Sequence[Node], *, producers: bool) -> None:
        self.stored = set(roots)
        self.producers = producers
        self.wanted: defaultdict[Node, list[tuple[Unit, Layout]]] = defaultdict(list)
        # What recomputing each node from memory costs, and the nodes that could run in another group's epilogue.
        self.price: dict[Node, int] = {}
        self.follows_group: set[Node] = set()
        for node in order:
            if node.op in ops.COSTS or node.op == ops.VIEW:
                args = refs.pointwise_args(node)
                price = (0 if node.op == ops.VIEW else _cost(node)) + sum(self.price.get(arg, 0) for arg in set(args))
                self.price[node] = min(price, MAX_GROUP_COST)
                if any(arg in self.follows_group and arg.size == node.size for arg in args):
                    self.follows_group.add(node)
            elif node.op in ops.REDUCERS or node.op in ops.PRODUCTS or node.op == ops.FFT:
                self.follows_group.add(node)
        self.readers = readers = Counter([arg for node in order for arg in set(node.args)] + [*roots])
        self.branches = {node: n for node, n in self.price.items() if n <= _BRANCH_COST and readers[node] == 1}
        self.narrowed = _narrowed_products(order, readers)

    def is_private(self, node: Node) -> bool:
        return self.readers[node] == 1 and node not in self.stored

    def want(self, unit: Unit, wanted: Sequence[Ref]) -> None:
        for ref in wanted:
            if ref.layout is refs.TABLE:
                self.want_stored(unit, ref)
            elif ref.node.op not in refs.NUMBERS and ref not in unit.loads:
                unit.loads[ref] = False
                unit.reserved += self.branches.get(ref.node, 0)
                self.wanted[ref.node].append((unit, ref.layout))

    def want_stored(self, unit: Unit, ref: Ref) -> None:
        self.stored.add(ref.node)
        unit.loads[ref] = True

    def absorb(self, unit: Unit, ref: Ref, operands: tuple[Ref, ...]) -> None:
        unit.inlined.append((ref, operands))
        unit.cost += _cost(ref.node)
        unit.loads.pop(ref, None)
        self.want(unit, operands)

    def inline(self, node: Node) -> bool:
        """Inline an elementwise node into all that want it, if that pays and fits."""
        uses = self.wanted[node]
        is_branch = node in self.branches
        for unit, _ in uses if is_branch else ():
            unit.reserved -= self.branches[node]
        cheap = self.price[node] <= _RECOMPUTE_COST
        if (len(uses) > 1 and not cheap) or node in self.narrowed:
            return False
        size, cost = node.size, _cost(node)
        is_emulated = cost > ops.LIGHT and node.dtype == dtypes.FLOAT64 and node.op not in ops.LOOKUPS
        growth: dict[Unit, tuple[int, int]] = {}
        planned = []
        for unit, seen_as in uses:
            count = math.prod(seen_as.shape)
            if unit.intake is not None:
                if node not in unit.intake.nodes:
                    return False
            elif (count > size and (node in self.follows_group or not (cheap or count <= _SMALL_SIZE))) or (
                is_emulated and count > size and count > _HUGE_SIZE
            ):
                return False
            ref = Ref(node, seen_as)
            operands = refs.operands(ref)
            if operands is None:
                return False
            loads, total = growth.get(unit, (len(unit.loads), unit.cost))
            loads += sum(not refs.is_number(each) and each not in unit.loads for each in operands) - 1
            ahead = 0 if is_branch else unit.reserved + sum([self.branches.get(each.node, 0) for each in operands])
            if loads >= MAX_GROUP_OPERANDS or total + cost + ahead > MAX_GROUP_COST:
                return False
            growth[unit] = loads, total + cost
            planned.append((unit, ref, operands))
        for unit, ref, operands in planned:
            self.absorb(unit, ref, operands)
        return True

    def store(self, node: Node) -> Unit:
        if node.op in ops.COSTS:
            unit = Unit(node, (Ref(node, layout.dense(node.shape)),))
            operands = refs.operands(unit.sources[0])
            assert operands is not None  # a dense map composes with anything of its own shape
            self.absorb(unit, unit.sources[0], operands)
        elif node.op in _ELEMENTWISE:
            unit = Unit(node, (refs.ref_to(node),))
            self.want(unit, unit.sources)
        elif self.producers and node.op == ops.MATMUL and (found := intake(node, self.is_private, self.follows_group)):
            unit = Unit(node, found.sources, intake=found)
            self.want(unit, [ref for ref in unit.sources if ref.node in found.nodes])
            for ref in unit.sources:
                if ref.node not in found.nodes:
                    self.want_stored(unit, ref)
        else:
            unit, body = Unit(node, tuple(map(refs.ref_to, node.args))), BODY_ARGS.get(node.op, 0)
            self.want(unit, unit.sources[:body])
            use = node.attr
            arrays, numbers = use.bound(unit.sources) if isinstance(use, Use) else (unit.sources[body:], {})
            for ref in (*arrays, *filterfalse(refs.is_number, numbers.values())):
                self.want_stored(unit, ref)
        return unit


def choose_units(roots: Sequence[Node], *, fused: bool, producers: bool) -> list[Unit]:
    """The units that compute `roots`, each after those it reads. With `producers`, products may take theirs in."""
    order = graph.toposort(roots)
    inliner = _Inliner(order, roots, producers=fused and producers)
    units = []
    for node in reversed(order):
        if node not in inliner.stored:
            if node.op == ops.VIEW or node.op in GENERATED:
                continue
            if fused and node.op in ops.COSTS and inliner.inline(node):
                continue
        if node.op != ops.INPUT:
            units.append(inliner.store(node))
    return units[::-1]

"""Fusion, second part: merge units into clusters, each of which becomes one group.

Clusters are kept in an order that can be run. A unit joins a cluster only if the cluster comes after all else that
the unit reads, or nothing reads the cluster yet and it can move to the end. So no merge makes a cycle, and none needs
a search.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from vkfuse_plan import dtypes, layout, ops
from vkfuse_plan.attributes import Moving, Reduction
from vkfuse_plan.expressions.refs import TABLE, Ref
from vkfuse_plan.fusion.units import GENERATED, Unit
from vkfuse_plan.fusion.writes import LargeWrites, Sides
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_GROUP_COST, MAX_GROUP_OPERANDS

MAX_REDUCTIONS = 8
_WIDE = frozenset({dtypes.FLOAT64, dtypes.COMPLEX64, dtypes.COMPLEX128})
_NO_SIDES = Sides()
_RANK = operator.attrgetter("rank")


@dataclass(eq=False, slots=True)
class Cluster:
    # The shape that results and epilogues are indexed by; None for a group that takes no epilogue.
    shape: Shape | None
    # Whether it holds a dtype that may send it to the CPU.
    wide: bool
    # Stands for the checks that it depends on. A group fails as a whole, so all its units must share them.
    checks: int
    rank: int = 0
    units: list[Unit] = field(default_factory=list)
    loads: set[Ref] = field(default_factory=set)
    # The nodes that something outside the cluster needs.
    stores: dict[Node, None] = field(default_factory=dict)
    cost: int = 0
    reductions: int = 0
    is_read: bool = False
    # Whether it has been joined with others along its rows. See rows.py.
    is_rowwise: bool = False
    sides: Sides = _NO_SIDES


def refit(seen_as: Layout, shape: Shape) -> Layout | None:
    """The same map, from another shape with as many elements."""
    return seen_as if seen_as.shape == shape or seen_as is TABLE else layout.compose(layout.dense(shape), seen_as)


def _is_wide(unit: Unit) -> bool:
    held = [unit.node.dtype, *[ref.node.dtype for ref in unit.loads], *[ref.node.dtype for ref, _ in unit.inlined]]
    return not _WIDE.isdisjoint(held)


def _result_shape(unit: Unit) -> Shape | None:
    if isinstance(attr := unit.node.attr, Reduction):
        return layout.kept(unit.shape, attr.axes)
    return unit.node.shape if unit.is_elementwise or unit.node.op in (*ops.PRODUCTS, ops.FFT) else None


def is_moving(unit: Unit) -> bool:
    """Whether it belongs to one round of a loop. Rounds that shared a group would each need code of their own there."""
    return any(type(ref.node.attr) is Moving for ref, _ in unit.inlined)


def _sibling_keys(unit: Unit) -> list[Hashable]:
    """Units with a key in common read the same elements in the same way, and can share the pass."""
    in_step = [ref for ref in unit.loads if ref.layout is not TABLE]
    if isinstance(attr := unit.node.attr, Reduction):
        return [(ref, attr.axes) for ref in in_step]
    size = unit.node.size
    return [ref for ref in in_step if ref.node.size == size] if unit.is_elementwise else []


class _Merger:
    def __init__(self, units: Sequence[Unit], roots: Sequence[Node]) -> None:
        self.clusters: list[Cluster] = []
        self.home: dict[Node, Cluster] = {}
        self.siblings: dict[Hashable, Cluster] = {}
        self.writes = LargeWrites([unit.node for unit in units])
        self.ranks = itertools.count()
        self.check_numbers: dict[Hashable, int] = {}
        self.readers = Counter([node for unit in units for node in {ref.node for ref in unit.loads}] + [*roots])

    def producers(self, unit: Unit) -> dict[Cluster, list[Ref]]:
        """The clusters that `unit` reads, each with what it reads there."""
        found: dict[Cluster, list[Ref]] = {}
        for ref, from_memory in unit.loads.items():
            if ref.node in self.home and (from_memory or ref.node.op not in GENERATED):
                found.setdefault(self.home[ref.node], []).append(ref)
        return found

    def fits(self, unit: Unit, cluster: Cluster, inside: Sequence[Ref]) -> bool:
        """`inside` is what the unit reads from the cluster itself."""
        shape = cluster.shape
        if shape is None or cluster.cost + unit.cost > MAX_GROUP_COST:
            return False
        loads = len(cluster.loads.union(unit.loads).difference(inside))
        stores = len(cluster.stores) + 1 - sum([self.readers[ref.node] == 1 for ref in inside])
        if loads + stores > MAX_GROUP_OPERANDS:
            return False
        if not unit.is_elementwise:
            return not inside and cluster.reductions < MAX_REDUCTIONS
        size, in_step = unit.node.size, layout.dense(shape)
        return (
            math.prod(shape) == size
            and all(ref.node.size == size and refit(ref.layout, shape) == in_step for ref in inside)
            and (unit.node.shape == shape or all(refit(ref.layout, shape) is not None for ref in unit.loads))
        )

    def checks(self, unit: Unit, needs: Iterable[Cluster]) -> int:
        """Equal numbers mean equal sets of checks, and 0 means none."""
        inherited = {cluster.checks for cluster in needs if cluster.checks}
        if unit.node.op != ops.CHECK and len(inherited) < 2:
            return max(inherited, default=0)
        key = unit.node if unit.node.op == ops.CHECK else frozenset(inherited)
        return self.check_numbers.setdefault(key, len(self.check_numbers) + 1)

    def choose(
        self, unit: Unit, needs: dict[Cluster, list[Ref]], keys: list[Hashable], wide: bool, checks: int, sides: Sides
    ) -> Cluster | None:
        producers = sorted(needs, key=_RANK, reverse=True)
        latest = producers[0].rank if producers else -1
        siblings = [self.siblings[key] for key in keys if key in self.siblings]
        for cluster in dict.fromkeys(producers + siblings if unit.is_elementwise else siblings):
            can_follow = cluster.rank >= latest or not cluster.is_read
            is_alike = cluster.checks == checks and (cluster.wide or not wide) and cluster.sides.suit(sides)
            if can_follow and is_alike and self.fits(unit, cluster, needs.get(cluster, ())):
                return cluster
        return None

    def place(self, unit: Unit, *, fused: bool) -> None:
        needs, moves, wide = self.producers(unit), is_moving(unit), _is_wide(unit)
        keys = [] if moves else _sibling_keys(unit)
        checks, sides = self.checks(unit, needs), _NO_SIDES
        if self.writes.bits:
            sides = self.writes.sides(unit.node, [ref.node for ref in unit.loads], [each.sides for each in needs])
        cluster = self.choose(unit, needs, keys, wide, checks, sides) if fused else None
        if cluster is None or (moves and cluster.units[0].is_elementwise):
            cluster = Cluster(_result_shape(unit), wide, checks)
            self.clusters.append(cluster)
        if not cluster.is_read:
            cluster.rank = next(self.ranks)
        inside = needs.pop(cluster, ())
        for other in needs:
            other.is_read = True
        for node in {ref.node for ref in inside}:
            self.readers[node] -= 1
            if not self.readers[node]:
                del cluster.stores[node]
        cluster.loads.update(unit.loads)
        cluster.loads.difference_update(inside)
        if self.writes.bits:
            cluster.sides = cluster.sides.joined(sides)
        cluster.units.append(unit)
        cluster.stores[unit.node] = None
        cluster.cost += max(unit.cost, ops.LIGHT)
        cluster.reductions += unit.node.op in ops.REDUCERS
        self.home[unit.node] = cluster
        for key in keys:
            self.siblings[key] = cluster


def merge_units(units: Sequence[Unit], roots: Sequence[Node], *, fused: bool) -> list[Cluster]:
    """Clusters in an order that can be run."""
    merger = _Merger(units, roots)
    for unit in units:
        merger.place(unit, fused=fused)
    return sorted(merger.clusters, key=_RANK)

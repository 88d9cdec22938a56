"""Fusion, second half: merge units into clusters, each of which becomes one group.

Clusters are kept in an order that can be run. A unit joins a cluster only if the cluster comes after all else that
the unit reads, or nothing reads the cluster yet and it can move to the end. So no merge makes a cycle, and none needs
a search.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from vkfuse_plan import dtypes, layout, ops
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_GROUP_COST, MAX_GROUP_OPERANDS
from vkfuse_plan.refs import Ref
from vkfuse_plan.units import GENERATED, Unit

_MAX_REDUCTIONS = 8
_WIDE = (dtypes.FLOAT64, dtypes.COMPLEX64, dtypes.COMPLEX128)


@dataclass(eq=False)
class Cluster:
    # The shape that results and epilogues are indexed by; None for a group that takes no epilogue.
    shape: Shape | None
    # Whether it holds a dtype that may send it to the CPU.
    wide: bool
    rank: int = 0
    units: list[Unit] = field(default_factory=list)
    loads: set[Ref] = field(default_factory=set)
    # The nodes that something outside the cluster needs.
    stores: dict[Node, None] = field(default_factory=dict)
    cost: int = 0
    reductions: int = 0
    is_read: bool = False


def refit(seen_as: Layout, shape: Shape) -> Layout | None:
    """The same map, from another shape with as many elements."""
    return seen_as if seen_as.shape == shape else layout.compose(layout.dense(shape), seen_as)


def _is_wide(unit: Unit) -> bool:
    nodes = itertools.chain([unit.node], (ref.node for ref in unit.loads), (ref.node for ref, _ in unit.inlined))
    return any(node.dtype in _WIDE for node in nodes)


def _result_shape(unit: Unit) -> Shape | None:
    if unit.node.op in ops.REDUCERS:
        return layout.kept(unit.shape, unit.node.attr[0])
    return unit.node.shape if unit.is_elementwise or unit.node.op == ops.MATMUL else None


def _sibling_keys(unit: Unit) -> list[Hashable]:
    """Units with a key in common read the same elements in the same way, and can share the pass."""
    if unit.node.op in ops.REDUCERS:
        return [(ref, unit.node.attr[0]) for ref in unit.loads]
    return [ref for ref in unit.loads if ref.node.size == unit.node.size] if unit.is_elementwise else []


class _Merger:
    def __init__(self, units: Sequence[Unit], roots: Sequence[Node]) -> None:
        self.clusters: list[Cluster] = []
        self.home: dict[Node, Cluster] = {}
        self.siblings: dict[Hashable, Cluster] = {}
        self.ranks = itertools.count()
        self.readers = Counter(node for unit in units for node in {ref.node for ref in unit.loads})
        self.readers.update(roots)

    def producer(self, unit: Unit, ref: Ref) -> Cluster | None:
        generated_in_place = ref.node.op in GENERATED and _result_shape(unit) is not None and unit.node.op != ops.MATMUL
        return None if generated_in_place else self.home.get(ref.node)

    def fits(self, unit: Unit, cluster: Cluster, needs: list[Cluster], wide: bool) -> bool:
        if cluster.shape is None or (wide and not cluster.wide) or cluster.cost + unit.cost > MAX_GROUP_COST:
            return False
        if cluster.is_read and any(other.rank > cluster.rank for other in needs):
            return False
        inside = [ref for ref in unit.loads if self.producer(unit, ref) is cluster]
        if unit.is_elementwise:
            if math.prod(cluster.shape) != unit.node.size:
                return False
            fitted = {ref: refit(ref.layout, cluster.shape) for ref in unit.loads}
            in_step = all(fitted[ref] == layout.dense(cluster.shape) for ref in inside)
            if None in fitted.values() or not in_step or any(ref.node.size != unit.node.size for ref in inside):
                return False
        elif inside or cluster.reductions == _MAX_REDUCTIONS:
            return False
        loads = len(cluster.loads.union(unit.loads).difference(inside))
        stores = len(cluster.stores) + 1 - sum(self.readers[ref.node] == 1 for ref in inside)
        return loads + stores <= MAX_GROUP_OPERANDS

    def place(self, unit: Unit, *, fused: bool) -> None:
        needs = list(dict.fromkeys(filter(None, (self.producer(unit, ref) for ref in unit.loads))))
        keys, wide = _sibling_keys(unit), _is_wide(unit)
        candidates = sorted(needs, key=lambda cluster: -cluster.rank) if unit.is_elementwise else []
        candidates += [self.siblings[key] for key in keys if key in self.siblings]
        cluster = next((each for each in candidates if fused and self.fits(unit, each, needs, wide)), None)
        if cluster is None:
            cluster = Cluster(_result_shape(unit), wide)
            self.clusters.append(cluster)
        if not cluster.is_read:
            cluster.rank = next(self.ranks)
        for other in needs:
            other.is_read |= other is not cluster
        for node in {ref.node for ref in unit.loads if self.producer(unit, ref) is cluster}:
            self.readers[node] -= 1
            if not self.readers[node]:
                del cluster.stores[node]
        cluster.loads.update(ref for ref in unit.loads if self.producer(unit, ref) is not cluster)
        cluster.units.append(unit)
        cluster.stores[unit.node] = None
        cluster.cost += max(unit.cost, ops.LIGHT)
        cluster.reductions += unit.node.op in ops.REDUCERS
        self.home[unit.node] = cluster
        self.siblings.update(dict.fromkeys(keys, cluster))


def merge_units(units: Sequence[Unit], roots: Sequence[Node], *, fused: bool) -> list[Cluster]:
    """Clusters in an order that can be run."""
    merger = _Merger(units, roots)
    for unit in units:
        merger.place(unit, fused=fused)
    return sorted(merger.clusters, key=lambda cluster: cluster.rank)

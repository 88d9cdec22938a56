"""Fusion, last part: join short reductions with what surrounds them, so that each row is read once.

Clusters are taken in the order that they run. One may move up into the last of its producers, and may take in those
that nothing else has read yet. Neither passes a cluster that it depends on, or that depends on it.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vkfuse_plan import layout
from vkfuse_plan.attributes import Reduction
from vkfuse_plan.expressions.refs import TABLE, Ref
from vkfuse_plan.fusion.clusters import MAX_REDUCTIONS, Cluster, is_moving
from vkfuse_plan.fusion.units import GENERATED, Unit
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_GROUP_COST, MAX_GROUP_OPERANDS

# Joining the work on a single row only saves some dispatches. In float64, more than this takes seconds to compile.
_MAX_LONE_ROW_COST = 40


class Rows(NamedTuple):
    """A shape, as rows along `axes`."""

    shape: Shape
    axes: tuple[int, ...]

    def frame(self, size: int) -> Layout | None:
        """Where each index finds its element of an array that has one for each index, or one for each row."""
        for count, frame in _frames(self):
            if count == size:  # not a dict, which would miss a symbol that is equal only for these sizes
                return frame
        return None

    def refit(self, seen_as: Layout) -> Layout | None:
        """The same map from the whole shape, if it is one from either kind of array."""
        frame = None if seen_as is TABLE else self.frame(math.prod(seen_as.shape))
        return None if frame is None else layout.compose(frame, seen_as)

    def suit(self, unit: Unit) -> bool:
        """Whether `unit` can be computed along with these rows."""
        if unit.is_elementwise:
            is_shaped = self.frame(unit.node.size) is not None
        else:
            is_shaped = isinstance(attr := unit.node.attr, Reduction) and (unit.shape, attr.axes) == self
        return is_shaped and all(ref.layout is TABLE or self.refit(ref.layout) is not None for ref in unit.loads)


@functools.lru_cache(maxsize=1024)
def _frames(rows: Rows) -> list[tuple[int, Layout]]:
    kept = layout.kept(rows.shape, rows.axes, keepdims=True)
    return [(math.prod(each), layout.broadcast(layout.dense(each), rows.shape)) for each in (rows.shape, kept)]


def rows_of(cluster: Cluster) -> Rows | None:
    """The rows that the cluster's reductions run along."""
    for unit in cluster.units if cluster.reductions else ():
        if isinstance(attr := unit.node.attr, Reduction):
            return Rows(unit.shape, attr.axes)
    return None


class _Joiner:
    def __init__(self, clusters: Sequence[Cluster], roots: Sequence[Node], rows: dict[Cluster, Rows]) -> None:
        self.rows = rows
        self.home = {node: cluster for cluster in clusters for node in cluster.stores}
        # What each cluster reads of other clusters' results, and how.
        self.reads: dict[Cluster, dict[Node, list[Ref]]] = {cluster: {} for cluster in clusters}
        for cluster, found in self.reads.items():
            for ref, from_memory in (each for unit in cluster.units for each in unit.loads.items()):
                if self.home.get(ref.node, cluster) is not cluster and (from_memory or ref.node.op not in GENERATED):
                    found.setdefault(ref.node, []).append(ref)
        self.readers = Counter([*roots, *(node for found in self.reads.values() for node in found)])

    def producers(self, cluster: Cluster) -> list[Cluster]:
        return list(dict.fromkeys(map(self.home.__getitem__, self.reads[cluster])))

    def suits(self, cluster: Cluster, rows: Rows) -> bool:
        return self.rows[cluster] == rows if cluster.is_rowwise else all(map(rows.suit, cluster.units))

    def take_in(self, cluster: Cluster, producer: Cluster) -> bool:
        rows = self.rows.get(cluster) or self.rows.get(producer)
        cost, reductions = cluster.cost + producer.cost, cluster.reductions + producer.reductions
        if rows is None or cluster.wide != producer.wide or cost > MAX_GROUP_COST or reductions > MAX_REDUCTIONS:
            return False
        if cluster.wide and cost > _MAX_LONE_ROW_COST and math.prod(layout.kept(*rows)) == 1:
            return False
        if not cluster.sides.suit(producer.sides) or any(map(is_moving, (*cluster.units, *producer.units))):
            return False
        reads, earlier = self.reads[cluster], self.reads[producer]
        read = [node for node in reads if node in producer.stores]
        inside = {ref for node in read for ref in reads[node]}
        kept = [node for node in producer.stores if self.readers[node] > (node in reads)]
        loads = producer.loads | (cluster.loads - inside)
        if max(len(loads), reductions) + len(kept) + len(cluster.stores) > MAX_GROUP_OPERANDS:
            return False
        if kept and producer.checks != cluster.checks:  # they would fail for no fault of theirs
            return False
        is_in_step = all(rows.refit(ref.layout) == rows.frame(ref.node.size) for ref in inside)
        if not (is_in_step and self.suits(producer, rows) and self.suits(cluster, rows)):
            return False
        for node in read:
            del reads[node]
            self.readers[node] -= 1
        for node, refs in earlier.items():
            self.readers[node] -= node in reads
            reads.setdefault(node, []).extend(refs)
        self.home.update(dict.fromkeys(kept, cluster))
        self.rows[cluster], cluster.is_rowwise = rows, True
        cluster.units, cluster.stores = producer.units + cluster.units, dict.fromkeys(kept) | cluster.stores
        cluster.loads, cluster.cost, cluster.reductions = loads, cost, reductions
        cluster.sides = cluster.sides.joined(producer.sides)
        return True


def join_rows(clusters: Sequence[Cluster], roots: Sequence[Node]) -> list[Cluster]:
    """The clusters that are left, still in an order that can be run."""
    short = {cluster: rows for cluster in clusters if (rows := rows_of(cluster)) and layout.has_short_rows(*rows)}
    if not short:
        return list(clusters)
    joiner, places, is_read = _Joiner(clusters, roots, short), dict[Cluster, int](), set[Cluster]()
    for place, cluster in enumerate(clusters):
        # Reductions first, since they say what the rows are.
        for producer in sorted(joiner.producers(cluster), key=lambda each: not each.reductions):
            if producer not in is_read and joiner.take_in(cluster, producer):
                del places[producer]
        latest = max(joiner.producers(cluster), key=places.__getitem__, default=None)
        if latest is not None and latest in is_read and joiner.take_in(cluster, latest):
            place = places.pop(latest)
            is_read.add(cluster)
        is_read.update(joiner.producers(cluster))
        places[cluster] = place
    return sorted(places, key=places.__getitem__)

"""Fusion, last part: join short reductions with what surrounds them, so that each row is read once.

Clusters are taken in the order that they run. One may move up into the last of its producers, and may take in those
that nothing else has read yet. Neither passes a cluster that it depends on, or that depends on it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vkfuse_plan import layout, ops
from vkfuse_plan.clusters import MAX_REDUCTIONS, Cluster
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.limits import MAX_GROUP_COST, MAX_GROUP_OPERANDS
from vkfuse_plan.refs import TABLE, Ref
from vkfuse_plan.units import GENERATED, Unit

# What one workgroup takes well. If a row's elements lie apart, neighbouring threads must take neighbouring rows, and
# fewer are left for each.
_MAX_LENGTH, _MAX_SPREAD_LENGTH = 1 << 14, 1 << 9


class Rows(NamedTuple):
    """A shape, as rows along `axes`."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def are_short(self) -> bool:
        length = math.prod([self.shape[axis] for axis in self.axes])
        first = min([axis for axis in self.axes if self.shape[axis] > 1], default=0)
        return 1 < length <= (_MAX_LENGTH if math.prod(self.shape[first:]) == length else _MAX_SPREAD_LENGTH)

    def frame(self, size: int) -> Layout | None:
        """Where each index finds its element of an array that has one for each index, or one for each row."""
        if size == math.prod(self.shape):
            return layout.dense(self.shape)
        kept = layout.kept(self.shape, self.axes, keepdims=True)
        return layout.broadcast(layout.dense(kept), self.shape) if size == math.prod(kept) else None

    def refit(self, seen_as: Layout) -> Layout | None:
        """The same map from the whole shape, if it is one from either kind of array."""
        frame = None if seen_as is TABLE else self.frame(math.prod(seen_as.shape))
        return None if frame is None else layout.compose(frame, seen_as)

    def suit(self, unit: Unit) -> bool:
        """Whether `unit` can be computed along with these rows."""
        if unit.is_elementwise:
            is_shaped = self.frame(unit.node.size) is not None
        else:
            is_shaped = unit.node.op in ops.REDUCERS and (unit.shape, unit.node.attr[0]) == self
        return is_shaped and all(ref.layout is TABLE or self.refit(ref.layout) is not None for ref in unit.loads)


def rows_of(cluster: Cluster) -> Rows | None:
    """The rows that the cluster's reductions run along."""
    for unit in cluster.units if cluster.reductions else ():
        if not unit.is_elementwise:
            return Rows(unit.shape, unit.node.attr[0])
    return None


def _reads(cluster: Cluster) -> list[Ref]:
    """What it reads from memory."""
    loads = (each for unit in cluster.units for each in unit.loads.items())
    return [ref for ref, from_memory in loads if ref in cluster.loads and (from_memory or ref.node.op not in GENERATED)]


def _take_in(cluster: Cluster, producer: Cluster, readers: Counter[Node]) -> bool:
    rows = rows_of(cluster) or rows_of(producer)
    if rows is None or cluster.wide != producer.wide or not rows.are_short:
        return False
    if not all(map(rows.suit, producer.units + cluster.units)):
        return False
    inside = {ref for ref in _reads(cluster) if ref.node in producer.stores}
    if any(rows.refit(ref.layout) != rows.frame(ref.node.size) for ref in inside):
        return False
    read = {ref.node for ref in inside}
    stores = {node: None for node in producer.stores if readers[node] > (node in read)} | cluster.stores
    if producer.checks != cluster.checks and len(stores) > len(
        cluster.stores
    ):  # they would fail for no fault of theirs
        return False
    loads = producer.loads | (cluster.loads - inside)
    cost, reductions = cluster.cost + producer.cost, cluster.reductions + producer.reductions
    is_too_wide = max(len(loads), reductions) + len(stores) > MAX_GROUP_OPERANDS
    if is_too_wide or cost > MAX_GROUP_COST or reductions > MAX_REDUCTIONS:
        return False
    readers.subtract(read)
    readers.subtract({ref.node for ref in _reads(producer)} & {ref.node for ref in _reads(cluster)})
    cluster.units = producer.units + cluster.units
    cluster.loads, cluster.stores, cluster.cost, cluster.reductions = loads, stores, cost, reductions
    cluster.is_rowwise = True
    return True


def join_rows(clusters: Sequence[Cluster], roots: Sequence[Node]) -> list[Cluster]:
    """The clusters that are left, still in an order that can be run."""
    if not any(cluster.reductions for cluster in clusters):
        return list(clusters)
    readers = Counter([*roots, *(node for cluster in clusters for node in {ref.node for ref in _reads(cluster)})])
    home: dict[Node, Cluster] = {}
    places: dict[Cluster, int] = {}
    is_read: set[Cluster] = set()

    def producers(cluster: Cluster) -> list[Cluster]:
        return list(dict.fromkeys([home[ref.node] for ref in _reads(cluster) if ref.node in home]))

    for place, cluster in enumerate(clusters):
        # Reductions first, since they say what the rows are.
        for producer in sorted(producers(cluster), key=lambda each: not each.reductions):
            if producer not in is_read and _take_in(cluster, producer, readers):
                del places[producer]
        latest = max(producers(cluster), key=places.__getitem__, default=None)
        if latest is not None and latest in is_read and _take_in(cluster, latest, readers):
            place = places.pop(latest)
            is_read.add(cluster)
        is_read.update(producers(cluster))
        home.update(dict.fromkeys(cluster.stores, cluster))
        places[cluster] = place
    return sorted(places, key=places.__getitem__)

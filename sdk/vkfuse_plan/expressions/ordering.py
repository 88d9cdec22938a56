"""Sorting and searching. Every sort is stable, and takes -0 and +0 as equal."""

from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Order


def _sorted(x: Node, axis: int, keep: int, order: Order, *, gives_indices: bool) -> Node:
    last, dtype = len(x.shape) - 1, dtypes.INT64 if gives_indices else x.dtype
    rows = graph.move_axis(x, axis, last)
    shape = (*rows.shape[:-1], keep)
    result = (
        graph.full(shape, 0, dtype) if 0 in shape else Node(ops.SORT, (rows,), shape, dtype, (order, gives_indices))
    )
    return graph.move_axis(result, last, axis)


def sort(x: Node, axis: int, *, descending: bool = False) -> Node:
    """NaN is last either way."""
    return _sorted(x, axis, x.shape[axis], "descending" if descending else "ascending", gives_indices=False)


def argsort(x: Node, axis: int, *, descending: bool = False) -> Node:
    return _sorted(x, axis, x.shape[axis], "descending" if descending else "ascending", gives_indices=True)


def topk(x: Node, k: int, axis: int) -> tuple[Node, Node]:
    """The `k` largest along `axis` and their indices: descending, NaN largest, ties by lowest index."""
    indices = _sorted(x, axis, k, "largest", gives_indices=True)
    return indexed.take_along(x, indices, axis, check=False), indices


def searchsorted(table: Node, values: Node, *, right: bool = False) -> Node:
    """Where each value would go into the ascending vector `table`, which has their dtype."""
    if table.size == 0 or values.size == 0:
        return graph.full(values.shape, 0, dtypes.INT64)
    return Node(ops.SEARCH_RIGHT if right else ops.SEARCH_LEFT, (values, table), values.shape, dtypes.INT64)

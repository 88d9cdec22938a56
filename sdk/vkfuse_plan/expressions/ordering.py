"""Sorting and searching. Every sort is stable, and takes -0 and +0 as equal. Its kernels know no extra dtype."""

from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.attributes import Sort
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Order


def _sorted(x: Node, axis: int, keep: int, order: Order, *, gives_indices: bool) -> Node:
    last = len(x.shape) - 1
    rows = graph.move_axis(graph.cast(x, dtypes.usual(x.dtype)), axis, last)
    dtype = dtypes.INT64 if gives_indices else rows.dtype
    shape = (*rows.shape[:-1], keep)
    result = (
        graph.full(shape, 0, dtype) if 0 in shape else Node(ops.SORT, (rows,), shape, dtype, Sort(order, gives_indices))
    )
    return graph.move_axis(result if gives_indices else graph.cast(result, x.dtype), last, axis)


def sort(x: Node, axis: int, *, descending: bool = False) -> Node:
    """NaN is last either way."""
    return _sorted(x, axis, x.shape[axis], "descending" if descending else "ascending", gives_indices=False)


def argsort(x: Node, axis: int, *, descending: bool = False) -> Node:
    return _sorted(x, axis, x.shape[axis], "descending" if descending else "ascending", gives_indices=True)


def largest(x: Node, k: int, axis: int) -> Node:
    """The indices of the `k` largest along `axis`: descending, NaN largest, ties by lowest index."""
    return _sorted(x, axis, k, "largest", gives_indices=True)


def searchsorted(table: Node, values: Node, *, right: bool = False) -> Node:
    """Where each value would go into the ascending vector `table`, which has their dtype."""
    if table.size == 0 or values.size == 0:
        return graph.full(values.shape, 0, dtypes.INT64)
    args = tuple(graph.cast(each, dtypes.usual(table.dtype)) for each in (values, table))
    return Node(ops.SEARCH_RIGHT if right else ops.SEARCH_LEFT, args, values.shape, dtypes.INT64)

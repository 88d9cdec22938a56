"""NumPy's `shuffle` swaps the rows of any array but its own by `x[i], x[j] = x[j], x[i]`. With views that loses one."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vkfuse._core import views
from vkfuse._core.array_base import ArrayBase
from vkfuse_plan import graph, layout
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout


class _Half(NamedTuple):
    """An assignment of one row to another, which may be the first half of a swap."""

    read: Layout | None
    written: Layout | None
    lost: Node


# By the array's value after the assignment.
_halves: WeakKeyDictionary[Node, _Half] = WeakKeyDictionary()


def assign(x: ArrayBase, row: Layout, source: ArrayBase, values: Node, write: Callable[[Node], None]) -> None:
    """Native code sets `row` of `x` to `source`, a view of the same memory. `write` puts values into that row."""
    read, written = views.layout_of(source), layout.compose(row, views.layout_of(x))
    half = _halves.pop(x.node, None)
    if half is not None and (half.read, half.written) == (written, read):
        return write(half.lost)
    lost = graph.view(x.node, row)
    write(values)
    _halves[x.node] = _Half(read, written, lost)

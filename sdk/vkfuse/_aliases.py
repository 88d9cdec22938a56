"""Views that write through: arrays that share memory in NumPy form a family, and a write rebuilds them all."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

if TYPE_CHECKING:
    from vkfuse._array import Array


class Family:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.members: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class Alias(NamedTuple):
    """An array's place in its family's memory. `part` is "real" or "imag" for a view of half of each number."""

    family: Family
    layout: Layout
    is_writable: bool
    part: str | None = None


def _join(array: "Array", alias: Alias) -> None:
    array._alias = alias
    alias.family.members[id(array)] = array


def adopt(parent: "Array", view: "Array", chosen: Layout, *, is_writable: bool, part: str | None = None) -> None:
    """Make `view` share memory with `parent`, unless NumPy too would have had to copy."""
    if parent._alias is None:
        _join(parent, Alias(Family(parent._node), layout.dense(parent.shape), True))
    assert parent._alias is not None
    family, within, parent_is_writable, parent_part = parent._alias
    if (composed := layout.compose(chosen, within)) is not None:
        _join(view, Alias(family, composed, is_writable and parent_is_writable, part or parent_part))


def layout_of(array: "Array") -> Layout:
    """Where NumPy would have the array's elements in the memory that it shares."""
    return layout.dense(array.shape) if array._alias is None else array._alias.layout


def is_writable(array: "Array") -> bool:
    return array._alias is None or array._alias.is_writable


def leave_if_alone(array: "Array") -> None:
    """An evaluated view that nothing else shares need not keep the rest of its base alive."""
    alias = array._alias
    if alias is not None and len(alias.family.members) == 1 and array._node.op == ops.INPUT:
        array._alias = None
        if not alias.is_writable:
            _join(array, Alias(Family(array._node), layout.dense(array.shape), False))


def is_region_of(view: "Array", array: "Array", region: Layout) -> bool:
    """Whether `view` is the very memory that `region` picks from a writable `array`."""
    if view._alias is None or array._alias is None:
        return False
    family, within, is_writable, part = array._alias
    return is_writable and view._alias == (family, layout.compose(region, within), True, part)


def write(array: "Array", region: Layout, change: Callable[[Node, Layout], Node], born: int) -> None:
    """Write into a region of `array`. `change` makes the new value of a base from the old and the region within it."""
    if array._alias is None:
        array._node, array._born = change(array._node, region), born
        return
    family, within, is_writable, part = array._alias
    if not is_writable:
        raise ValueError("assignment destination is read-only")
    target = layout.compose(region, within)
    assert target is not None  # indexing a strided view gives a strided view
    if part is None:
        family.node = change(family.node, target)
    else:
        halves = {name: graph.apply(name, family.node) for name in ("real", "imag")}
        halves[part] = change(halves[part], target)
        family.node = graph.apply("complex", *halves.values())
    for member in list(family.members.values()):
        assert member._alias is not None
        node = graph.view(family.node, member._alias.layout)
        member._node = node if member._alias.part is None else graph.apply(member._alias.part, node)
        member._born = born

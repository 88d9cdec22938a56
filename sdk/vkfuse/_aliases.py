"""Views that write through: arrays that share memory in NumPy form a family, and a write rebuilds them all."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import vkfuse as vf
from vkfuse import _memory_order
from vkfuse._memory_order import Order
from vkfuse._tracing import Tracer, tracing
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

if TYPE_CHECKING:
    from vkfuse._array import Array


class Source(NamedTuple):
    """A family's memory is `parent[key]`, where the key holds an integer that only the daemon knows."""

    parent: "Array"
    key: tuple[Any, ...]


class Family:
    def __init__(self, node: Node, source: Source | None = None, order: Order | None = None) -> None:
        self.node = node
        # The order of the node's axes in NumPy's memory, unless that is C order.
        self.order = order
        self.source = source
        # The families whose source is a member of this one.
        self.children: weakref.WeakSet[Family] | tuple[()] = ()
        self.members: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    @property
    def whole(self) -> Layout:
        """Where the node's own elements are in the memory."""
        shape = self.node.shape
        strides = None if self.order is None else _memory_order.dense_in(shape, self.order)
        return layout.dense(shape) if strides is None else Layout(shape, strides)

    @property
    def memory(self) -> Node:
        """What the members' layouts pick from."""
        return self.node if self.order is None else _permuted(self.node, self.order)


class Alias(NamedTuple):
    """An array's place in its family's memory. `part` is "real" or "imag" for a view of half of each number."""

    family: Family
    layout: Layout
    is_writable: bool
    part: str | None = None


def _join(array: "Array", alias: Alias) -> None:
    array._alias = alias
    alias.family.members[id(array)] = array


def _found_family(array: "Array", *, is_writable: bool, source: Source | None = None) -> Family:
    family = Family(array._node, source, None if array._strides is None else _memory_order.order_of(array))
    _join(array, Alias(family, family.whole, is_writable))
    return family


def alias_of(array: "Array") -> Alias:
    if array._alias is None:
        _found_family(array, is_writable=True)
    assert array._alias is not None
    return array._alias


def adopt(parent: "Array", view: "Array", chosen: Layout, *, is_writable: bool, part: str | None = None) -> None:
    """Make `view` share memory with `parent`, unless NumPy too would have had to copy."""
    family, within, parent_is_writable, parent_part = parent._alias or alias_of(parent)
    placed = chosen if parent._strides is None else layout.compose(chosen, Layout(parent.shape, parent._strides))
    if placed is not None and (composed := layout.compose(chosen, within)) is not None:
        _join(view, Alias(family, composed, is_writable and parent_is_writable, part or parent_part))
        view._strides = _memory_order.unless_c(placed)


def derive(view: "Array", source: Source) -> None:
    """Make `view`, which was gathered from its source, share memory with it."""
    above = alias_of(source.parent)
    family = _found_family(view, is_writable=above.is_writable, source=source)
    above.family.children = children = above.family.children or weakref.WeakSet()
    children.add(family)


def memory_of(array: "Array") -> object:
    """Arrays can share elements only if this is the same for both."""
    while array._alias is not None and array._alias.family.source is not None:
        array = array._alias.family.source.parent
    return array if array._alias is None else array._alias.family


def layout_of(array: "Array") -> Layout:
    """Where the array's elements are in the memory that it shares."""
    return alias_of(array).layout


def is_writable(array: "Array") -> bool:
    return array._alias is None or array._alias.is_writable


def _is_alone(family: Family, child_count: int = 0) -> bool:
    if len(family.members) != 1 or len(family.children) != child_count:
        return False
    return family.source is None or _is_alone(alias_of(family.source.parent).family, 1)


def leave_if_alone(array: "Array") -> None:
    """An evaluated view that nothing else shares need not keep the rest of its base alive."""
    alias = array._alias
    if alias is not None and array._node.op == ops.INPUT and _is_alone(alias.family):
        array._alias = None
        if not alias.is_writable:
            _found_family(array, is_writable=False)


def is_region_of(view: "Array", array: "Array", region: Layout) -> bool:
    """Whether `view` is the very memory that `region` picks from a writable `array`."""
    if view._alias is None or array._alias is None:
        return False
    family, within, is_writable, part = array._alias
    return is_writable and view._alias == (family, layout.compose(region, within), True, part)


def views_of(arrays: Sequence["Array"]) -> Iterator[tuple["Array", Node]]:
    """The other arrays that have only elements of one of these, each with its value as a view of that one."""
    given, bases = set(map(id, arrays)), dict[Family, list[tuple[int, int, Alias, Node]]]()
    for each in arrays:
        if each._alias is not None and each.size:
            bases.setdefault(each._alias.family, []).append(
                (*layout.extent(each._alias.layout), each._alias, each._node)
            )
    for family, candidates in bases.items():
        for view in [each for each in family.members.values() if id(each) not in given and each.size]:
            _, seen_as, _, part = alias_of(view)
            first, last = layout.extent(seen_as)
            for low, high, base, node in candidates:
                may_hold = low <= first and last <= high and base.part in (None, part)
                if may_hold and (chosen := layout.relative(seen_as, base.layout)) is not None:
                    picked = graph.view(node, chosen)
                    yield view, picked if part is None or base.part else graph.apply(part, picked)
                    break


def _is_captured(array: "Array", tracer: Tracer) -> bool:
    return array._alias is not None and memory_of(array) in tracer.captured_memory


def write(array: "Array", region: Layout, change: Callable[[Node, Layout], Node], born: int) -> None:
    """Write into a region of `array`. `change` makes the new value of a base from the old and the region within it."""
    tracer = tracing.get()
    if tracer is not None and (array._made_in is not tracer or _is_captured(array, tracer)):
        raise TracingError("jit: the function writes to an array that it captured: pass that array as an argument")
    if array._alias is None:
        array._node, array._born = change(array._node, region), born
        return
    family, within, is_writable, part = array._alias
    if not is_writable:
        raise ValueError("assignment destination is read-only")
    target = layout.compose(region, within)
    assert target is not None  # indexing a strided view gives a strided view
    if family.order is not None:
        change = functools.partial(_changed_in_order, change, family.order)
    if part is None:
        whole = change(family.node, target)
    else:
        halves = {name: graph.apply(name, family.node) for name in ("real", "imag")}
        halves[part] = change(halves[part], target)
        whole = graph.apply("complex", *halves.values())
    if family.source is None:
        _rebuild(family, whole, born)
    else:
        family.source.parent[family.source.key] = vf.Array(whole, born)


def _permuted(node: Node, order: Sequence[int]) -> Node:
    return graph.view(node, layout.permuted(layout.dense(node.shape), order))


def _changed_in_order(change: Callable[[Node, Layout], Node], order: Order, base: Node, target: Layout) -> Node:
    """Only a region that runs across axes, such as a part of `x.ravel("F")`, needs the base transposed."""
    if (direct := layout.compose(target, layout.permuted(layout.dense(base.shape), order))) is not None:
        return change(base, direct)
    return _permuted(change(_permuted(base, order), target), [order.index(axis) for axis in range(len(order))])


def _rebuild(family: Family, whole: Node, born: int) -> None:
    family.node = whole
    memory = family.memory
    for member in list(family.members.values()):
        assert member._alias is not None
        node = graph.view(memory, member._alias.layout)
        member._node = node if member._alias.part is None else graph.apply(member._alias.part, node)
        member._born = born
    for child in list(family.children):
        assert child.source is not None
        _rebuild(child, vf._selection.pick(*child.source)._node, born)

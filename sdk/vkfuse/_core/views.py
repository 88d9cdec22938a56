"""Views that write through: arrays that share memory in NumPy form a family, and a write rebuilds them all."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

from vkfuse._core import memory_order
from vkfuse._core.array_base import Alias, ArrayBase, Family, Order, Source
from vkfuse._core.small_results import summary
from vkfuse._core.tracing import Tracer, tracing
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.dtypes import DType, finfo_of, kind_of
from vkfuse_plan.errors import TracingError
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape

# What has lately been written to, by id.
_written: dict[int, weakref.ref[ArrayBase] | weakref.ref[Family]] = {}
_MAX_WRITTEN = 256


def _value(family: Family) -> Node:
    """Once that has gone, it is pieced together from the members. The other elements are zero, and none reads them."""
    if (kept := family.kept_node) is not None:
        return kept
    shown = [(alias_of(each), each.node) for each in family.living() if each.size]
    shape = family.shape if family.order is None else tuple(family.shape[axis] for axis in family.order)
    if kind_of(family.dtype) == "c":
        memory = graph.apply("complex", *(_scattered(shape, family.dtype, shown, x) for x in ("real", "imag")))
    else:
        memory = _scattered(shape, family.dtype, shown, None)
    return memory if family.order is None else _unpermuted(memory, family.order)


def whole_layout(family: Family) -> Layout:
    """Where the elements of its value are in the memory."""
    if family.order is None:
        assert family.dense is not None
        return family.dense
    strides = memory_order.dense_in(family.shape, family.order)
    return layout.dense(family.shape) if strides is None else Layout(family.shape, strides)


def memory_node(family: Family) -> Node:
    """What the members' layouts pick from."""
    return _value(family) if family.order is None else _permuted(_value(family), family.order)


def _scattered(shape: Shape, dtype: DType, shown: Sequence[tuple[Alias, Node]], part: str | None) -> Node:
    """A memory, or one `part` of its numbers, from views of it."""
    memory = graph.full(shape, 0, dtype if part is None else finfo_of(dtype).dtype)
    positions = graph.positions(memory.size, indexed.address_dtype(memory.size))
    addresses, values = list[Node](), list[Node]()
    for alias, node in shown:
        if alias.part in (None, part):
            lengths = [n if stride else 1 for n, stride in zip(node.shape, alias.layout.strides, strict=True)]
            once = layout.strided(lengths, layout.dense(node.shape).strides)  # of what a broadcast repeats
            numbers = node if alias.part or part is None else graph.apply(part, node)
            for found, each in ((addresses, graph.view(positions, alias.layout)), (values, numbers)):
                found.append(graph.reshape(graph.view(each, once), (math.prod(lengths),)))
    return indexed.put(memory, graph.concat(addresses, 0), graph.concat(values, 0), "set") if values else memory


def join(array: ArrayBase, alias: Alias) -> None:
    array.alias = alias
    members, key = alias.family.members, id(array)
    members[key] = weakref.ref(array, functools.partial(members.pop, key))


def _composed(outer: Layout, inner: Layout) -> Layout | None:
    """`layout.compose`, at once if either is all of an array."""
    if 0 not in outer.shape:
        if inner is (whole := layout.dense(inner.shape)):
            return outer
        if outer is whole:
            return inner
    return layout.compose(outer, inner)


def _found_family(array: ArrayBase, *, is_writable: bool, source: Source | None = None) -> Family:
    family = Family(array, source, None if array.element_strides is None else memory_order.order_of(array))
    join(array, Alias(family, whole_layout(family), is_writable))
    return family


def alias_of(array: ArrayBase) -> Alias:
    if array.alias is None:
        _found_family(array, is_writable=True)
    assert array.alias is not None
    return array.alias


def adopt(parent: ArrayBase, view: ArrayBase, chosen: Layout, *, is_writable: bool, part: str | None = None) -> None:
    """Make `view` share memory with `parent`, unless NumPy too would have had to copy."""
    if parent.alias is not None and parent.alias.family.base() is None:
        leave_if_alone(parent)
    family, within, parent_is_writable, parent_part = parent.alias or alias_of(parent)
    composed, strides = _composed(chosen, within), parent.element_strides
    if strides is None:
        placed: Layout | None = chosen
    else:  # its offset goes unused
        placed = composed if strides == within.strides else layout.compose(chosen, Layout(parent.shape, strides))
    if placed is not None and composed is not None:
        fields = family, composed, is_writable and parent_is_writable, part or parent_part
        join(view, tuple.__new__(Alias, fields))  # in half the time
        view.element_strides = memory_order.unless_c(placed)


def share(array: ArrayBase, family: Family, within: Layout, *, is_writable: bool) -> None:
    """Make `array`, which has those very values, a view of a family's memory."""
    array.is_scalar = False
    join(array, Alias(family, within, is_writable))


def become(array: ArrayBase, view: ArrayBase) -> None:
    """Turn `array` into `view`, which nothing else refers to."""
    if (tracer := tracing.get()) is not None and array.made_in is not tracer:
        raise TracingError("jit: the function sets the shape or dtype of a captured array: use reshape or view")
    alias = alias_of(view)
    del alias.family.members[id(view)]
    if array.alias is not None:
        del array.alias.family.members[id(array)]
    array.node, array.element_strides = view.node, view.element_strides
    join(array, alias)
    is_whole = alias.part is None and array.size == math.prod(alias.family.shape)
    if is_whole and alias.is_writable and not is_shared(array):
        array.alias = None


def is_shared(array: ArrayBase) -> bool:
    """Whether another array has any of the memory that this one has."""
    family = None if array.alias is None else array.alias.family
    return family is not None and not (family.source is None and _is_alone(family, len(family.members)))


def derive(view: ArrayBase, picked_from: ArrayBase, source: Source) -> None:
    """Make `view` share memory with the array that it was gathered from, of which the source's parent is a view."""
    above = alias_of(source.parent)
    family = _found_family(view, is_writable=above.is_writable, source=source)
    above.family.children = children = above.family.children or weakref.WeakSet()
    children.add(family)
    detach = functools.partial(_detach_if_alone, weakref.ref(family))
    founder = above.family.living()[0]
    family.watchers = [weakref.ref(each, detach) for each in (founder, picked_from)]


def _detach_if_alone(reference: "weakref.ref[Family]", _dropped: object) -> None:
    """This runs at any point in any thread. What nothing else shares need not keep its source resident."""
    family = reference()
    if family is None or (source := family.source) is None or tracing.get() is not None:  # a trace would capture it
        return
    above = alias_of(source.parent).family
    # The array that is just going still counts for `len(above.members)`.
    if _is_alone(above, len(above.living()), 1):
        family.source = None


def memory_of(array: ArrayBase) -> object:
    """Arrays can share elements only if this is the same for both."""
    while array.alias is not None and (source := array.alias.family.source) is not None:
        array = source.parent
    return array if array.alias is None else array.alias.family


def layout_of(array: ArrayBase) -> Layout:
    """Where the array's elements are in the memory that it shares."""
    return alias_of(array).layout


def is_writable(array: ArrayBase) -> bool:
    return array.alias is None or array.alias.is_writable


def _is_alone(family: Family, member_count: int, child_count: int = 0) -> bool:
    if member_count != 1 or len(family.children) != child_count:
        return False
    above = None if (source := family.source) is None else alias_of(source.parent).family
    return above is None or _is_alone(above, len(above.members), 1)


def leave_if_alone(array: ArrayBase) -> None:
    """An evaluated view that nothing else shares is written to without the rest of its base."""
    alias = array.alias
    if alias is not None and array.node.op == ops.INPUT and _is_alone(alias.family, len(alias.family.members)):
        array.alias = None
        if not alias.is_writable:
            _found_family(array, is_writable=False)


def whole_graph(array: ArrayBase) -> Node:
    """The node to evaluate so that `array` starts afresh: for a lazy view, that of all its memory."""
    alias, node = array.alias, array.node
    return node if alias is None or node.op == ops.INPUT else alias.family.kept_node or node


def is_region_of(view: ArrayBase, array: ArrayBase, region: Layout) -> bool:
    """Whether `view` is the very memory that `region` picks from a writable `array`."""
    if view.alias is None or array.alias is None:
        return False
    family, within, is_writable, part = array.alias
    return view.alias.family is family and is_writable and view.alias[1:] == (_composed(region, within), True, part)


def views_of(arrays: Sequence[ArrayBase]) -> Iterator[tuple[ArrayBase, Node]]:
    """The other arrays that have only elements of one of these, each with its value as a view of that one."""
    given, bases = set(map(id, arrays)), dict[Family, list[tuple[int, int, Alias, Node]]]()
    for each in arrays:
        if each.alias is not None and each.size:
            bases.setdefault(each.alias.family, []).append((*layout.extent(each.alias.layout), each.alias, each.node))
    for family, candidates in bases.items():
        for view in [each for each in family.living() if id(each) not in given and each.size]:
            _, seen_as, _, part = alias_of(view)
            first, last = layout.extent(seen_as)
            for low, high, base, node in candidates:
                may_hold = low <= first and last <= high and base.part in (None, part)
                if may_hold and (chosen := layout.relative(seen_as, base.layout)) is not None:
                    picked = graph.view(node, chosen)
                    yield view, picked if part is None or base.part else graph.apply(part, picked)
                    break


def _is_captured(array: ArrayBase, tracer: Tracer) -> bool:
    return array.alias is not None and memory_of(array) in tracer.captured_memory


def write(array: ArrayBase, region: Layout, change: Callable[[Node, Layout], Node], born: int) -> None:
    """Write into a region of `array`. `change` makes the new value of a base from the old and the region within it."""
    tracer = tracing.get()
    if len(_written) > _MAX_WRITTEN:
        _written.clear()
    if tracer is not None and (array.made_in is not tracer or _is_captured(array, tracer)):
        raise TracingError("jit: the function writes to an array that it captured: pass that array as an argument")
    if array.alias is not None and array.alias.family.base() is None:
        leave_if_alone(array)
    if array.alias is None:
        array.node, array.born = change(array.node, region), born
        if tracer is None:
            _written[id(array)] = weakref.ref(array)
        return
    family, within, is_writable, part = array.alias
    if tracer is None:
        _written[id(family)] = weakref.ref(family)
    if not is_writable:
        raise ValueError("assignment destination is read-only")
    target = region if within is family.dense else _composed(region, within)
    assert target is not None  # indexing a strided view gives a strided view
    if family.order is not None:
        change = functools.partial(_changed_in_order, change, family.order)
    if part is None:
        whole = change(_value(family), target)
    else:
        node = _value(family)
        halves = {name: graph.apply(name, node) for name in ("real", "imag")}
        halves[part] = change(halves[part], target)
        whole = graph.apply("complex", *halves.values())
    _rebuild(family, whole, born)
    if (source := family.source) is not None:
        source.write(whole, born)


def take_written() -> list[ArrayBase]:
    """The arrays that have been written to since the last call, or some of them if they are many."""
    found = [each() for each in _written.copy().values()]
    _written.clear()
    return [x for each in found if each is not None for x in (each.living() if isinstance(each, Family) else [each])]


def _permuted(node: Node, order: Sequence[int]) -> Node:
    return graph.view(node, layout.permuted(layout.dense(node.shape), order))


def _unpermuted(node: Node, order: Order) -> Node:
    return _permuted(node, [order.index(axis) for axis in range(len(order))])


def _changed_in_order(change: Callable[[Node, Layout], Node], order: Order, base: Node, target: Layout) -> Node:
    """Only a region that runs across axes, such as a part of `x.ravel("F")`, needs the base transposed."""
    if (direct := layout.compose(target, layout.permuted(layout.dense(base.shape), order))) is not None:
        return change(base, direct)
    return _unpermuted(change(_permuted(base, order), target), order)


def _rebuild(family: Family, whole: Node, born: int) -> None:
    family.take_value(whole)
    memory, all_of_it = (whole, family.dense) if family.dense else (memory_node(family), whole_layout(family))
    for each in family.members.copy().values():
        if (member := each()) is None or member.alias is None:
            continue
        _, seen_as, _, part = member.alias
        node = whole if seen_as is all_of_it or seen_as == all_of_it else summary(graph.view(memory, seen_as))
        member.node, member.born = node if part is None else graph.apply(part, node), born
    for child in list(family.children) if family.children else ():
        if (source := child.source) is not None:
            _rebuild(child, source.read(), born)

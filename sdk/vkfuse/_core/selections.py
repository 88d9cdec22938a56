"""`x[mask]`, and elementwise work on it, before the mask's true elements have been counted.

Such a node is an ordinary one but for its shape, and asking for that counts the mask. What can do without the count,
such as a sum or an assignment through the same mask, asks for `rows`: the value as if all of the mask were true.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vkfuse._client.session import session
from vkfuse._core import tape
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.live_nodes import are_equal
from vkfuse._core.small_results import LARGE_NBYTES, summary, unavailable
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.attributes import Attribute
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Unsized
from vkfuse_plan.layout import Shape

# The operation of `x[mask]` itself. It is replaced before any plan sees it.
_SELECT = "select"
# Each use of `rows` goes through all the operations behind it.
_MAX_DEPTH = 64
# How many selections may keep an array resident that the user has dropped: large ones, and those of any size.
_FEW_LARGE, _MAX_WAITING = 3, 256
# The place of a node's shape, which for a `Selected` holds its `_Outline`.
_SHAPE_FIELD: Any = vars(Node)["shape"]


class Extent(NamedTuple):
    """The shape is (*before, count of the mask, *after)."""

    before: Shape
    mask: Node
    after: Shape

    @property
    def column(self) -> Node:
        """The mask, as it broadcasts against the rows."""
        return graph.reshape(self.mask, (*self.mask.shape, *[1] * len(self.after)))

    def takes(self, node: Node) -> bool:
        """Whether `node` combines elementwise with such a selection, whatever the count is."""
        if type(node) is Selected:
            other = extent_of(node)
            return other is not None and len(other.after) == len(self.after) and are_equal(other.mask, self.mask)
        return len(node.shape) <= len(self.after) or node.shape[-1 - len(self.after)] == 1


class _Outline(NamedTuple):
    before: Shape
    after: Shape
    # For `x[mask]` itself: gives it from its rows and its mask, and waits for the count.
    compact: Callable[[Node, Node], Node] | None
    # For the others: one such that they were made from. Only that holds the mask, and only until it is counted.
    origin: Node | None = None
    depth: int = 0


class Selected(Unsized):
    @property  # type: ignore[misc]
    def shape(self) -> Shape:  # type: ignore[override]
        count(self)
        shape: Shape = _SHAPE_FIELD.__get__(self)
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape) if (own := _outline(self)) is None else len(own.before) + 1 + len(own.after)

    def elementwise(self, op: str, args: tuple[Node, ...], dtype: DType) -> Node | None:
        own, extent = _outline(self), extent_of(self)
        if own is None or extent is None or not all(each is self or extent.takes(each) for each in args):
            return None
        shape: Shape | None = (first := (*own.before, 1, *own.after))
        depth = 0
        for each in args:
            if (other := _outline(each)) is not None:
                depth = max(depth, other.depth + 1)
            lengths = each.shape if other is None else (*other.before, 1, *other.after)
            if shape is not None and lengths and lengths != shape:
                shape = layout.broadcast_shapes(shape, lengths)
        # Rows that grow could be far larger than the selection.
        if shape is None or ((depth > _MAX_DEPTH or shape != first) and tracing.get() is None):
            return None
        place = len(shape) - len(own.after) - 1
        return _selected(op, args, _Outline(shape[:place], shape[place + 1 :], None, own.origin or self, depth), dtype)


def _selected(op: str, args: tuple[Node, ...], outline: _Outline, dtype: DType) -> Node:
    return Selected(op, args, outline, dtype)  # type: ignore[arg-type]


def _outline(node: Node) -> _Outline | None:
    return found if type(node) is Selected and type(found := _SHAPE_FIELD.__get__(node)) is _Outline else None


def extent_of(node: Node) -> Extent | None:
    """None unless it is a selection whose mask is still to be counted."""
    if (outline := _outline(node)) is None:
        return None
    origin = outline.origin or node
    args = origin.args  # first, since another thread may be counting it
    return Extent(outline.before, args[1], outline.after) if origin.op is _SELECT else None


def are_alike(first: Node, second: Node) -> bool:
    """Whether both are still to be counted, and will have one shape."""
    a, b = extent_of(first), extent_of(second)
    return a is not None and b is not None and (a.before, a.after) == (b.before, b.after) and a.takes(second)


def select(rows: Node, extent: Extent, compact: Callable[[Node, Node], Node]) -> Node:
    return _selected(_SELECT, (rows, extent.mask), _Outline(extent.before, extent.after, compact), rows.dtype)


def _unsized(root: Node) -> list[tuple[Node, tuple[Node, ...], _Outline]]:
    """The nodes under `root` that have no shape yet, each after its arguments."""
    found, waiting = {}, [root]
    with session.lock:
        while waiting:
            if (node := waiting.pop()) not in found and (outline := _outline(node)) is not None:
                found[node] = node, node.args, outline
                waiting += node.args
    return sorted(found.values(), key=lambda each: each[2].depth)


def count(root: Node) -> None:
    """Makes an ordinary node of `root`."""
    for node, args, outline in _unsized(root) if type(root) is Selected else ():
        made = None if outline.compact is None else outline.compact(*args)
        shape = graph.common_shape(node.op, args) if made is None else made.shape
        with session.lock:
            if type(node) is Selected:
                if made is not None:
                    summary(node).become(*_definition(made))
                node.serial = graph.next_serial()
                _SHAPE_FIELD.__set__(node, shape)
                node.__class__ = Node  # type: ignore[assignment]


def _definition(node: Node) -> tuple[str, tuple[Node, ...], Attribute]:
    """What another node has to be to have its value."""
    return (node.op, node.args, node.attr) if node.op in (ops.TAKE, ops.VIEW) else (ops.CAST, (node,), None)


def _held_outside(column: Node, node: Node) -> Node:
    """An infinite derivative in a row that is left out would make NaN of its gradient of zero."""
    return graph.where(column, node, tape.held(node)) if tape.is_followed(node) else node


def rows(root: Node) -> Node | None:
    """Of shape (*before, *the mask's shape, *after). None if any of what it was made from has been counted."""
    if (extent := extent_of(root)) is None:
        return None
    made: dict[Node, Node] = {}
    for node, args, outline in _unsized(root):
        if outline.origin is None:
            made[node] = args[0]
            continue
        if not all(each in made or extent.takes(each) for each in args):
            return None
        spread = [made.get(each) or _over_mask(each, extent) for each in args]
        if tape.tapes:
            spread = [_held_outside(extent.column, each) for each in spread]
        made[node] = Node(node.op, tuple(spread), graph.common_shape(node.op, spread), node.dtype)
        if made[node].shape != (shape := (*outline.before, *extent.mask.shape, *outline.after)):
            made[node] = graph.broadcast_to(made[node], shape)
    return made.get(root)


def _over_mask(node: Node, extent: Extent) -> Node:
    """An operand that is the same for all rows, with an axis for each of the mask's."""
    if (place := len(node.shape) - len(extent.after) - 1) <= 0:
        return node
    return graph.reshape(node, (*node.shape[:place], *[1] * len(extent.mask.shape), *node.shape[place + 1 :]))


def all_rows(nodes: Sequence[Node]) -> tuple[Extent, list[Node]] | None:
    """For operands of which the first is a selection, and the others combine with it."""
    if (extent := extent_of(nodes[0])) is None or not all(map(extent.takes, nodes[1:])):
        return None
    found = [rows(each) if type(each) is Selected else _over_mask(each, extent) for each in nodes]
    return (extent, list(filter(None, found))) if all(found) else None


class _Waiting(NamedTuple):
    """A selection keeps all of its source's value, where a counted one is a small result that lets go of it."""

    selection: weakref.ref[Node]
    source: weakref.ref[ArrayBase]
    value: weakref.ref[Node]
    is_large: bool

    @property
    def is_stranded(self) -> bool:
        return self.is_large and ((source := self.source()) is None or source.node is not self.value())


_waiting = deque[_Waiting]()


def watch(selection: Node, source: ArrayBase) -> None:
    is_large = source.node.nbytes >= LARGE_NBYTES
    with session.lock:
        _waiting.append(_Waiting(weakref.ref(selection), weakref.ref(source), weakref.ref(source.node), is_large))
    if is_large or len(_waiting) > _MAX_WAITING:
        _count_stranded(_FEW_LARGE)


def _count_stranded(spared: int) -> None:
    """Counts the selections that may be all that keeps their sources, but for the latest few."""
    due = []
    with session.lock:
        left = [each for each in list(_waiting) if type(each.selection()) is Selected]
        _waiting.clear()
        for each in reversed(left):
            spared -= (is_stranded := each.is_stranded)
            if (is_stranded and spared < 0) or len(_waiting) >= _MAX_WAITING:
                due.append(each.selection)
            else:
                _waiting.appendleft(each)
    for selection in due:
        if (node := selection()) is not None and not unavailable(graph.toposort([node]), session.current_lease()):
            with contextlib.suppress(Exception):  # a failure is for whoever reads it
                count(node)


def let_go() -> None:
    """Before dropped inputs are freed. The rows and the mask of an uncounted selection may be small results."""
    _count_stranded(0)
    for each in list(_waiting):
        for part in node.args if (node := each.selection()) is not None else ():
            summary(part)

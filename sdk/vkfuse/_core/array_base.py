"""What an array consists of: a node of the lazy graph, and its place among the arrays that share its memory."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from vkfuse._core.tracing import tracing
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Operand, Unsized
from vkfuse_plan.layout import Layout, Shape, Strides

# Axes from the slowest to the fastest.
Order: TypeAlias = tuple[int, ...]


class ArrayBase:
    """The fields of `Array`. Those in `__slots__` are for vkfuse's own modules, and may change in any release."""

    __slots__ = ("__weakref__", "alias", "born", "element_strides", "follows_numpy", "is_scalar", "made_in", "node")

    def __init__(self, node: Node, born: int, follows_numpy: bool = False) -> None:
        self.node = node
        self.born = born
        # It comes from `vkfuse.numpy`, or from such an array. Its operators and methods then give NumPy's dtypes.
        self.follows_numpy = follows_numpy
        self.alias: Alias | None = None
        # A 0-d result is a scalar in NumPy, which `+=` replaces and does not change. See `mutable` for the others.
        self.is_scalar = not node.shape if type(node) is Node else not isinstance(node, Unsized) and not node.shape
        self.made_in = tracing.get()
        self.element_strides: Strides | None = None

    def as_operand(self) -> Operand:
        return self.node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(node.shape) if type(node := self.node) is Node else node.ndim

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def itemsize(self) -> int:
        return self.node.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.node.nbytes


class Source(NamedTuple):
    """A family's memory is `parent[key]`, where the key holds an integer that only the daemon knows."""

    parent: ArrayBase
    key: tuple[Any, ...]
    read: Callable[[], Node]
    # Takes the new value, and when its graph began.
    write: Callable[[Node, int], None]


class Family:
    """Only its members keep its value alive, so views that have been evaluated do not keep a dropped base resident."""

    def __init__(self, founder: ArrayBase, source: Source | None = None, order: Order | None = None) -> None:
        self.founder, node = weakref.ref(founder), founder.node
        self.shape, self.dtype = node.shape, node.dtype
        # The layout of the member that founded it, if that is in C order.
        self.dense = layout.dense(node.shape) if order is None else None
        self.take_value(node)
        # The order of the node's axes in NumPy's memory, unless that is C order.
        self.order = order
        self.source = source
        # The families whose source is a member of this one.
        self.children: weakref.WeakSet[Family] | tuple[()] = ()
        # By their ids. Each takes itself out as it goes.
        self.members: dict[int, weakref.ref[ArrayBase]] = {}
        # They call back when an array goes that the source may be kept for.
        self.watchers: Sequence[weakref.ref[ArrayBase]] = ()

    def take_value(self, node: Node) -> None:
        self._value = self.base = weakref.ref(node)
        if node.op == ops.VIEW:  # views of a view skip it
            base, self._seen_as = graph.peel(node)
            self.base = weakref.ref(base)

    def living(self) -> list[ArrayBase]:
        """The members, oldest first."""
        return [member for each in self.members.copy().values() if (member := each()) is not None]

    @property
    def kept_node(self) -> Node | None:
        """None once no member needs more than its own elements."""
        return self._value() or (None if (base := self.base()) is None else graph.view(base, self._seen_as))


class Alias(NamedTuple):
    """An array's place in its family's memory. `part` is "real" or "imag" for a view of half of each number."""

    family: Family
    layout: Layout
    is_writable: bool
    part: str | None = None

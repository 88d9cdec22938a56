"""Arrays that a traced function uses without being given them. They are inputs of its plan, as its arguments are.

A graph does not say which array a node came from: two arrays may share one, and a view of a view skips it. So while any
thread traces, `Array`'s slots are properties, which lead that thread from an older array to its stand-in.
"""

import contextlib
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from vkfuse._array import Array, view_of, wrap
from vkfuse._core import history, runs, views
from vkfuse._core.array_base import ArrayBase, Order
from vkfuse._core.runs import stored
from vkfuse._core.tracing import Tracer, tracing
from vkfuse._traced_numbers import LiveNumber
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.graph import Node, Unknown

signature_of = operator.attrgetter("node.shape", "node.dtype", "is_scalar", "element_strides", "follows_numpy")

_SLOTS = {name: vars(ArrayBase)[name] for name in ("node", "alias")}
_own_node = _SLOTS["node"].__get__
_lock = threading.RLock()
_open: dict[Tracer | None, "Captures"] = {}


def have_signatures(arrays: Sequence[Array], signatures: Sequence[tuple[Any, ...]]) -> bool:
    """Comparing field by field is quicker than making their signatures."""
    for array, (shape, dtype, is_scalar, strides, follows_numpy) in zip(arrays, signatures, strict=True):
        node = array.node
        if node.shape != shape or (node.dtype is not dtype and node.dtype != dtype):
            return False
        if array.is_scalar is not is_scalar or array.element_strides != strides:
            return False
        if array.follows_numpy is not follows_numpy:
            return False
    return True


def stand_in_for(tracer: Tracer, number: int, original: Array) -> Array:
    node = _own_node(original)
    array = wrap(Node(ops.INPUT, (), node.shape, node.dtype, Unknown(tracer, number) if node.size else None))
    array.made_in, array.is_scalar, array.element_strides = tracer, original.is_scalar, original.element_strides
    array.follows_numpy = original.follows_numpy
    return array


def as_memory(x: Array, order: Order | None) -> Array:
    """The view of `x` that the layouts of its family pick from, if its axes lie in this order."""
    return x if order is None else view_of(x, layout.permuted(layout.dense(x.shape), order))


class Captures:
    """The captured arrays are the last of a call's values, and are numbered from the end."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.arrays: list[Array] = []
        self.stand_ins: dict[int, Array] = {}
        # Those whose very values the trace depends on, by their number.
        self.pinned: dict[int, weakref.ref[Node]] = {}
        self.by_id: dict[int, Array] = {}

    def stand_in(self, array: Array) -> Array:
        """`array` itself if it depends on the arguments of some trace, as one from a worker thread may."""
        if (found := self.by_id.get(id(array))) is not None:
            return found
        # `isinstance` would ask for its `__class__`, which reads the slots that lead here.
        if issubclass(type(array), LiveNumber) or history.unknown(nodes := graph.toposort([node := _own_node(array)])):
            return array
        number = -1 - len(self.arrays)
        found = stand_in_for(self._tracer, number, array)
        if not history.may_store(node, [each for each in nodes if each.op == ops.INPUT]):
            found.node, self.pinned[number] = node, weakref.ref(node)
        elif type(unknown := found.node.attr) is Unknown:
            unknown.reveal = lambda: self._reveal(number, node)
        self._tracer.captured_memory.add(views.alias_of(found).family)
        self.arrays.append(array)
        self.stand_ins[number] = self.by_id[id(array)] = found
        return found

    def stand_in_if_older(self, value: Any) -> Any:
        return self.stand_in(value) if type(value) is Array and value.made_in is not self._tracer else value

    def _reveal(self, number: int, node: Node) -> Node:
        self.pinned[number] = weakref.ref(node)
        runs.evaluate([node])
        return stored(node)

    def close(self) -> None:
        """What the function has kept of its stand-ins becomes what it would have made of the arrays."""
        pairs = zip(self.arrays, self.stand_ins.values(), strict=True)
        for array, stand_in in pairs if self._tracer.sizes is None else ():  # a trace on symbols keeps nothing
            if type(stand_in.node.attr) is Unknown:
                stand_in.node.become(ops.CAST, (array.node,), None)
            for view in views.alias_of(stand_in).family.living():
                if view is not stand_in:
                    alias, view.alias = views.alias_of(view), None
                    memory = as_memory(array, alias.family.order)
                    views.adopt(memory, view, alias.layout, is_writable=alias.is_writable, part=alias.part)
        self._tracer.captured_memory.clear()

    @contextlib.contextmanager
    def redirecting(self) -> Iterator[None]:
        """Traces inside the block."""
        with _lock:
            _open[self._tracer] = self
            for name, redirected in _PROPERTIES.items():
                setattr(ArrayBase, name, redirected)
        token = tracing.set(self._tracer)
        try:
            yield
        finally:
            tracing.reset(token)
            with _lock:
                del _open[self._tracer]
                for name, slot in () if _open else _SLOTS.items():
                    setattr(ArrayBase, name, slot)


def _redirected(slot: Any) -> property:
    read, write = slot.__get__, slot.__set__

    def get(array: Array) -> Any:
        tracer = tracing.get()
        return read(array if array.made_in is tracer or tracer not in _open else _open[tracer].stand_in(array))

    def put(array: Array, value: Any) -> None:
        captures = _open.get(tracing.get())
        write(array if captures is None else captures.by_id.get(id(array), array), value)

    return property(get, put)


_PROPERTIES = {name: _redirected(slot) for name, slot in _SLOTS.items()}

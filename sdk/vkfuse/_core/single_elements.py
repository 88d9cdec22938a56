"""A loop that branches on single elements would wait for the daemon in each round. This answers such reads here.

It keeps copies of the small arrays that are read again and again, and follows their writes of single elements. It only
does arithmetic that is exact or correctly rounded everywhere, so a value does not depend on who computed it.
"""

import contextlib
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import dtypes, ops
from vkfuse_plan.attributes import Assign
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout

_EXACT = {
    name: ops.UFUNCS[name].ufunc
    for name in (
        "add", "subtract", "multiply", "negative", "abs", "equal", "not_equal", "less", "less_equal", "greater",
        "greater_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_left_shift",
        "bitwise_right_shift",
    )
}  # fmt: skip
_EXACT_FOR_INTEGERS = {name: ops.UFUNCS[name].ufunc for name in ("floor_divide", "remainder", "minimum", "maximum")}
_WHOLE = frozenset(map(np.dtype, "?" + np.typecodes["AllInteger"]))
_PLAIN = _WHOLE | {dtypes.FLOAT32, dtypes.FLOAT64}
_ENDS = frozenset({*_EXACT, *_EXACT_FOR_INTEGERS, ops.VIEW, ops.CAST, ops.CONSTANT})
# It begins after so many reads of single elements in a row.
_MIN_STREAK = 16
# An array of at most this size is copied when so many reads have needed it, or the array that it was written from.
_MAX_NBYTES, _MIN_MISSES = 1 << 20, 3
_MAX_DEPTH, _MAX_WRITES = 32, 256


class _NotHere(Exception):
    pass


class SingleElements:
    def __init__(self, download: Callable[[Node], NDArray[Any]]) -> None:
        self._download, self._streak = download, 0
        # Whoever uses a copy takes it out meanwhile, since a write moves it on to the array's next value.
        self._copies = WeakKeyDictionary[Node, NDArray[Any]]()
        self._misses = WeakKeyDictionary[Node, int]()

    def value(self, node: Node) -> Any:
        """None if the daemon has to be asked. Otherwise the node is a constant from now on."""
        self._streak = self._streak + 1 if not node.shape and node.op in _ENDS else 0
        if self._streak < _MIN_STREAK:
            return None
        try:
            with np.errstate(all="ignore"):
                return self._value(node, _MAX_DEPTH)
        except _NotHere:
            return None

    def _value(self, node: Node, depth: int) -> Any:
        args, op, attr = node.args, node.op, node.attr  # another thread may be evaluating it
        if isinstance(attr, np.generic):
            return attr
        if not depth:
            raise _NotHere
        if type(attr) is Layout:
            found = self._element(args[0], attr.offset, depth)
        elif op in _EXACT and args[0].dtype in _PLAIN:
            found = _EXACT[op](*[self._value(arg, depth - 1) for arg in args])
        elif op in _EXACT_FOR_INTEGERS and args[0].dtype in _WHOLE:
            found = _EXACT_FOR_INTEGERS[op](*[self._value(arg, depth - 1) for arg in args])
        elif op == ops.CAST and args[0].dtype in _WHOLE and node.dtype in _PLAIN:
            found = self._value(args[0], depth - 1).astype(node.dtype)
        else:
            return self._element(node, 0, depth)
        node.become(ops.CONSTANT, (), found)
        return found

    def _element(self, array: Node, offset: int, depth: int) -> Any:
        copy = self._take_copy(array, depth)
        found, self._copies[array] = copy[offset], copy
        return found

    def _take_copy(self, array: Node, depth: int) -> NDArray[Any]:
        if (copy := self._copies.pop(array, None)) is not None:
            return copy
        writes, base = list[tuple[int, Node, Node]](), array
        while base not in self._copies and len(writes) < _MAX_WRITES:
            args, attr = base.args, base.attr
            if type(attr) is not Assign or args[1].shape:
                break
            writes.append((attr.offset, args[1], base))
            base = args[0]
        misses = self._misses.get(base, 0) + 1
        with contextlib.suppress(_NotHere, KeyError):
            for offset, value, written in reversed(writes if base in self._copies else ()):
                found = self._value(value, depth - 1)  # which may read the array as it is now
                copy = self._copies.pop(base)
                copy[offset] = found
                self._copies[base := written] = copy
            return self._copies.pop(array)
        if misses < _MIN_MISSES or array.nbytes > _MAX_NBYTES:
            self._misses[array] = misses
            raise _NotHere
        return self._download(array).reshape(-1)

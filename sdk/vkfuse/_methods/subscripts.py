"""`x[key]`, `x[key] = value` and iteration. Keys with arrays in them go on to `_functions/selection.py`."""

import functools
import sys
from collections.abc import Iterator
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from vkfuse._array import Array, Like, extend_array, fitted, view_of, wrap, write_into
from vkfuse._conversion import storable
from vkfuse._core import callers, row_swaps, views
from vkfuse._core.basic_indexing import select, select_plainly
from vkfuse._core.sizes import INTS, NumPySize, Size
from vkfuse._core.tape import tapes
from vkfuse._core.tracing import tracing
from vkfuse._functions import selection
from vkfuse._functions.live_slices import has_live_bound
from vkfuse_plan import graph
from vkfuse_plan.dtypes import kind_of

_BASIC_INDICES = frozenset({int, slice, EllipsisType, NoneType, np.intp, Size, NumPySize})


def _is_basic(indices: tuple[Any, ...]) -> bool:
    if not _BASIC_INDICES.issuperset(map(type, indices)):
        return False
    return tracing.get() is None or not any(map(has_live_bound, indices))


@extend_array
class Subscripts(Array):
    def __iter__(self) -> Iterator[Array]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        if kind_of(self.dtype) in "iu" and self.itemsize > 1 and callers.wants_bytes(self, sys._getframe(1)):
            raise BufferError("a vkfuse array has no buffer: pass x.tobytes() or np.asarray(x)")
        is_line = self.follows_numpy and self.ndim == 1 and tracing.get() is None and not tapes
        if is_line and callers.is_library(sys._getframe(1)):  # it expects numbers, and one read gives them all
            return iter(self.numpy())
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        indices = key if isinstance(key, tuple) else (key,)
        if tracing.get() is not None or (chosen := select_plainly(self.node.shape, indices)) is None:
            if not _is_basic(indices):
                return selection.subscript(self, indices)
            chosen = select(self.shape, indices)
        # NumPy gives a scalar here, which later writes do not reach.
        if not chosen.shape and Ellipsis not in indices:
            return wrap(graph.view(self.node, chosen), self)
        return view_of(self, chosen)

    def __setitem__(self, key: Any, value: Like) -> None:
        indices = key if isinstance(key, tuple) else (key,)
        dtype = self.node.dtype
        source = value if type(value) is Array and value.node.dtype is dtype else storable(value, dtype)
        if tracing.get() is not None or (region := select_plainly(self.node.shape, indices)) is None:
            if not _is_basic(indices):
                return selection.store(self, indices, source)
            region = select(self.shape, indices)
        if (node := source.node).dtype is not dtype or node.shape != region.shape:
            node = fitted(graph.cast(node, dtype), region.shape)
        # Python ends `x[0] += 1` by assigning the view to itself, which would copy all of x once more.
        if source.alias is not None and views.is_region_of(source, self, region):
            return
        is_own_row = type(key) in INTS and views.memory_of(source) is views.memory_of(self)
        if is_own_row and not callers.is_assignment(sys._getframe(1)):
            return row_swaps.assign(self, region, source, node, functools.partial(write_into, self, region, source))
        write_into(self, region, source, node)

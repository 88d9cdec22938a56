"""What NumPy's arrays say about their memory, and the methods that work on its bytes.

The answers are for the memory that NumPy would have used. A library that asks takes them for those of `np.asarray(x)`,
which is a copy in C order. So libraries are told that there are no such attributes.
"""

import pickle
import sys
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, extend_array, mutable, view_of, wrap
from vkfuse._core import callers, memory_order, views
from vkfuse._core.array_base import Source
from vkfuse._core.basic_indexing import ShapeLike, as_shape
from vkfuse._functions import namespace as xp
from vkfuse._numpy.host import through_host
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.graph import Node

_FLAG_LETTERS = {"c": "c_contiguous", "f": "f_contiguous", "w": "writeable", "o": "owndata", "a": "aligned"}


def _refuse_library(name: str) -> None:
    if callers.is_library(sys._getframe(2)):
        raise AttributeError(f"a vkfuse array has no {name} that hold for its copy on the host: pass x.numpy()")


def _base(x: Array) -> Array | None:
    """None once the rest of a view's memory has been freed."""
    if x.alias is None:
        return None
    family = x.alias.family
    if family.source is not None:
        return cast(Array, family.source.parent) if (base := _base(cast(Array, family.source.parent))) is None else base
    if (founder := family.founder()) is not None:
        return None if founder is x else cast(Array, founder)
    if family.kept_node is None:
        return None
    views.share(memory := wrap(views.memory_node(family), x), family, layout.dense(memory.shape), is_writable=True)
    return memory


class Flags:
    """`x.flags`. Only `writeable` can be set."""

    aligned, writebackifcopy = True, False

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return self._array.element_strides is None

    contiguous = c_contiguous

    @property
    def f_contiguous(self) -> bool:
        return memory_order.is_fortran(self._array)

    @property
    def owndata(self) -> bool:
        return _base(self._array) is None

    @property
    def writeable(self) -> bool:
        return views.is_writable(self._array)

    @writeable.setter
    def writeable(self, value: bool) -> None:
        alias, base = views.alias_of(self._array), _base(self._array)
        if value and (layout.may_overlap(alias.layout) or not (base is None or views.is_writable(base))):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        self._array.alias = alias._replace(is_writable=bool(value))

    def __getitem__(self, key: str) -> bool:
        return bool(getattr(self, _FLAG_LETTERS.get(key.lower(), key.lower())))

    def __setitem__(self, key: str, value: bool) -> None:
        if key not in ("W", "WRITEABLE"):
            raise KeyError(f"flags: {key!r} cannot be set")
        self.writeable = value

    def __repr__(self) -> str:
        names = "C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA", "WRITEABLE", "ALIGNED", "WRITEBACKIFCOPY"
        return "".join(f"  {name} : {self[name]}\n" for name in names)


def _bytes_as(x: Array, dtype: DType) -> Node:
    """No primitive reads a float's bits, or splits a word. Those go through the host."""
    kinds = kind_of(x.dtype) + kind_of(dtype)
    if x.itemsize == dtype.itemsize and set(kinds) <= set("biu"):
        return graph.cast(x.node, dtype)
    if kinds == "cf" and x.itemsize == 2 * dtype.itemsize and x.ndim:
        return xp.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], 2 * x.shape[-1]).node
    if kinds == "fc" and dtype.itemsize == 2 * x.itemsize and x.ndim and x.shape[-1] % 2 == 0:
        return graph.apply("complex", x[..., ::2].node, x[..., 1::2].node)

    def __call__(values: Any) -> Any:  # by this name, bfloat16 is not widened first
        return values.copy().view(dtype)

    return cast(Array, through_host(__call__, [x], {}, lacking=f"view of {x.dtype} as {dtype}")).node


def _reinterpreted(x: Array, dtype: DType) -> Array:
    if dtype.itemsize != x.itemsize and x.element_strides and x.element_strides[-1] != 1 and x.shape[-1] != 1:
        raise ValueError("view: to change to a dtype of a different size, the last axis must be contiguous")
    view = wrap(_bytes_as(x, dtype), x)
    if not x.is_scalar:
        parent = view_of(x, layout.dense(x.shape))

        def write(node: Node, born: int) -> None:
            parent[...] = Array(_bytes_as(Array(node, born), parent.dtype), born)

        views.derive(mutable(view), x, Source(parent, (), lambda: _bytes_as(parent, dtype), write))
    return view


@extend_array
class Memory(Array):
    @property
    def shape(self) -> layout.Shape:
        return self.node.shape

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        view = xp.reshape(self, shape)
        if view.alias is None:
            raise AttributeError(f"shape: this view of shape {self.shape} cannot take shape {view.shape}: use reshape")
        views.become(self, view)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @dtype.setter
    def dtype(self, dtype: DTypeLike) -> None:
        views.become(self, self.view(dtypes.supported(dtype)))

    @property
    def strides(self) -> tuple[int, ...]:
        _refuse_library("strides")
        if not self.size:
            return np.empty(self.shape, self.dtype).strides
        given, following, found = memory_order.layout_of(self).strides, 1, []
        for n, stride in zip(self.shape[::-1], given[::-1], strict=True):
            found.append((stride := following if n == 1 else stride) * self.itemsize)
            following = stride * n
        return tuple(found[::-1])

    @property
    def flags(self) -> Flags:
        _refuse_library("flags")
        return Flags(self)

    @property
    def base(self) -> Array | None:
        _refuse_library("base and offset")
        return _base(self)

    @property
    def data(self) -> memoryview:
        """A read-only copy. Other vkfuse arrays have none, since libraries may take it for the array in a wrapper."""
        if not self.follows_numpy:
            raise AttributeError("a vkfuse array has no data in this process: pass x.numpy()")
        return self.numpy().data.toreadonly()

    def setflags(self, write: bool | None = None) -> None:
        if write is not None:
            Flags(self).writeable = write

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        """Another array over the same bytes. As a subclass of NumPy's array, or with records, it is a copy there."""
        if hasattr(dtype, "__array_function__") and hasattr(dtype, "__mro__"):
            dtype, type = None, dtype
        wanted = self.dtype if dtype is None else dtypes.as_dtype(dtype)
        if type is not None and type not in (np.ndarray, Array):
            return self.numpy().view(wanted, type)
        if not dtypes.is_supported(wanted):
            return np.asarray(self).view(wanted)
        return self[...] if wanted == self.dtype else _reinterpreted(self, wanted)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """In place. New elements are zero."""
        lengths = as_shape(shape[0] if len(shape) == 1 else shape)
        order = memory_order.letter("resize", "A", self)
        if not memory_order.fits("resize", self, order):
            raise ValueError("resize: only works on an array whose elements lie together")
        flat, size = self.ravel(order), np.prod(lengths, dtype=int).item()
        if size != self.size:
            flat = xp.pad(flat[:size], (0, max(0, size - self.size)))
            if views.is_shared(self):
                raise ValueError("resize: cannot resize an array that shares memory with another: use np.resize")
        views.become(self, flat.reshape(lengths, order=order))

    def byteswap(self, inplace: bool = False) -> Array:
        swapped = through_host(np.ndarray.byteswap, [self], {}, lacking=None)
        if inplace:
            self[...] = swapped
        return self if inplace else cast(Array, swapped)

    def tofile(self, fid: Any, /, sep: str = "", format: str = "%s") -> None:
        self.numpy().tofile(fid, sep=sep, format=format)

    def dump(self, file: Any) -> None:
        self.numpy().dump(file)

    def dumps(self) -> bytes:
        return pickle.dumps(self.numpy())

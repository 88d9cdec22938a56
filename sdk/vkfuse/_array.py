"""The lazy array: its operators and methods are the public functions under NumPy's other spelling."""

import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import EllipsisType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

import vkfuse as vf
from vkfuse import _aliases, _callers, _flush, _foreign, _memory_order, _swaps
from vkfuse._client.lease import LARGE_NBYTES, Handle
from vkfuse._client.session import session
from vkfuse._device import DEVICE, check_device
from vkfuse._exports import Exports
from vkfuse._flush import MAX_NODES, Clock
from vkfuse._indexing import select, select_row
from vkfuse._methods import Methods
from vkfuse._summaries import SHRINKING, summary
from vkfuse._tracing import tracing
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Operand
from vkfuse_plan.layout import Layout, Shape, Strides

Like: TypeAlias = "Array | ArrayLike"

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_WEAK = frozenset({bool, int, float, complex})
_USUAL_OPERANDS = _WEAK | {np.ndarray, list, tuple, *(each.type for each in dtypes.NAMES)}
_MADE_LIKE = frozenset({np.empty_like, np.zeros_like, np.ones_like, np.full_like})
_NUMPYS_OWN = np.ndarray.__array_function__
_BASIC_INDICES = frozenset({int, slice, EllipsisType, NoneType, np.intp})


def _forward(short: str, name: str) -> Callable[["Array", Like], "Array"]:
    def method(self: "Array", other: Like) -> Any:
        if type(other) is Array or type(other) in _USUAL_OPERANDS:
            if self._node.dtype.itemsize <= 2 and _callers.is_dask(sys._getframe().f_back):
                return _with_numpys_dtypes(vf.__dict__[name], self, other)
            return vf.__dict__[name](self, other)
        return _foreign.operate(vf.__dict__[name], short, self, other, is_reflected=False)

    return method


def _reflected(short: str, name: str) -> Callable[["Array", Like], "Array"]:
    def method(self: "Array", other: Like) -> Any:
        if type(other) in _USUAL_OPERANDS:
            if self._node.dtype.itemsize <= 2 and _callers.is_dask(sys._getframe().f_back):
                return _with_numpys_dtypes(vf.__dict__[name], other, self)
            return vf.__dict__[name](other, self)
        return _foreign.operate(vf.__dict__[name], short, self, other, is_reflected=True)

    return method


def _in_place(name: str) -> Callable[["Array", Like], "Array"]:
    def method(self: "Array", other: Like) -> "Array":
        result = vf.__dict__[name](self, other)
        if self._is_scalar:
            return result  # type: ignore[no-any-return]
        if result.shape != self.shape:
            raise ValueError(f"{name}: a result of shape {result.shape} does not fit in place into {self.shape}")
        if result.dtype != self.dtype and not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{name}: cannot cast the result from {result.dtype} to {self.dtype} in place")
        self[...] = result
        return self

    return method


def _operators(short: str, name: str) -> tuple[Callable[["Array", Like], "Array"], ...]:
    return _forward(short, name), _reflected(short, name), _in_place(name)


def _unless_repeating(multiply: Callable[["Array", Like], "Array"]) -> Callable[["Array", Like], "Array"]:
    """`[0] * n` repeats the list if `n` is one of NumPy's integers, and so if it is one of ours."""

    def method(self: "Array", other: Any) -> Any:
        if self._is_scalar and self.dtype.kind in "iu" and isinstance(other, Sequence) and hasattr(other, "__mul__"):
            return operator.mul(other, operator.index(self))
        return multiply(self, other)

    return method


def _with_numpys_dtypes(call: Callable[..., Any], *args: Any) -> Any:
    token = dtypes.follows_numpy.set(True)
    try:
        return call(*args)
    finally:
        dtypes.follows_numpy.reset(token)


class Array(Methods, Exports):
    """An array that lives in the daemon, or a recipe for one. Make them with `asarray` and the other functions."""

    __slots__ = ("__weakref__", "_alias", "_born", "_is_scalar", "_made_in", "_node", "_strides")
    # Dask picks the library for mixed chunks by this: above NumPy's 0, below its own 11.
    __array_priority__ = 1.0

    def __init__(self, node: Node, born: int) -> None:
        self._node = node
        self._born = born
        self._alias: _aliases.Alias | None = None
        # A 0-d result is a scalar in NumPy, which `+=` replaces and does not change. See `mutable` for the others.
        self._is_scalar = not node.shape
        self._made_in = tracing.get()
        self._strides: Strides | None = None

    def _as_operand(self) -> Operand:
        return self._node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def itemsize(self) -> int:
        return self._node.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    @property
    def device(self) -> str:
        return DEVICE

    @property
    def real(self) -> "Array":
        return vf.real(self)

    @real.setter
    def real(self, value: Like) -> None:
        vf.real(self)[...] = value

    @property
    def imag(self) -> "Array":
        return vf.imag(self)

    @imag.setter
    def imag(self, value: Like) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"a {self.dtype} array has no imaginary part to set")
        vf.imag(self)[...] = value

    @property
    def T(self) -> "Array":
        return vf.transpose(self)

    @property
    def mT(self) -> "Array":
        return vf.matrix_transpose(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        if self.dtype.kind in "iu" and self.itemsize > 1 and _callers.wants_bytes(self, sys._getframe(1)):
            raise BufferError("a vkfuse array has no buffer: pass x.tobytes() or np.asarray(x)")
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(vf.any(self == value))

    def __getitem__(self, key: Any) -> "Array":
        indices = key if isinstance(key, tuple) else (key,)
        if type(key) is int:
            chosen = select_row(self._node.shape, key)
        elif _BASIC_INDICES.issuperset(map(type, indices)):
            chosen = select(self.shape, indices)
        else:
            return vf._selection.subscript(self, indices)
        # NumPy gives a scalar here, which later writes do not reach.
        if not chosen.shape and Ellipsis not in indices:
            return wrap(graph.view(self._node, chosen), self)
        return view_of(self, chosen)

    def __setitem__(self, key: Any, value: Like) -> None:
        indices = key if isinstance(key, tuple) else (key,)
        source = vf._conversion.storable(value, self.dtype)
        if not _BASIC_INDICES.issuperset(map(type, indices)):
            return vf._selection.store(self, indices, source)
        region = select(self.shape, indices)
        node = fitted(graph.cast(source._node, self.dtype), region.shape)
        # Python ends `x[0] += 1` by assigning the view to itself, which would copy all of x once more.
        if _aliases.is_region_of(source, self, region):
            return

        def write(values: Node) -> None:
            born = wrap(values, self, source)._born
            _aliases.write(self, region, lambda base, target: graph.assign(base, target, values), born)

        is_own_row = type(key) is int and _aliases.memory_of(source) is _aliases.memory_of(self)
        if is_own_row and not _callers.is_assignment(sys._getframe(1)):
            return _swaps.assign(self, region, source, node, write)
        write(node)

    def _values(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """For reads that need no gradient, such as text and branches."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        session.read(self._node, out)
        settle(self)
        return out

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        if foreign := [each for each in (*inputs, *outputs) if _foreign.has_own_ufuncs(each)]:
            if not all(map(_foreign.is_pandas, foreign)):
                return NotImplemented
            # pandas would only defer back. With the values, it keeps its labels.
            if method != "at" and not any(isinstance(each, Array) for each in outputs):
                named = {name: _foreign.on_host(each) for name, each in options.items()}
                return getattr(ufunc, method)(*map(_foreign.on_host, inputs), **named)
        return _with_numpys_dtypes(vf._numpy.call_ufunc, ufunc, method, inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(not issubclass(each, Array) and each.__array_function__ is not _NUMPYS_OWN for each in types):
            return NotImplemented  # another library's arrays, whose units or chunks we would drop
        if function in _MADE_LIKE and args and args[0] is self and _callers.is_in(sys._getframe(1), "skimage."):
            # It makes its outputs so, and fills them in compiled loops.
            return function(np.empty(self.shape, self.dtype), *map(_foreign.on_host, args[1:]), **kwargs)
        return _with_numpys_dtypes(vf._numpy.call_function, function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"array API version {api_version!r} is not among {', '.join(API_VERSIONS)}")
        return vf

    def to_device(self, device: str, /, *, stream: None = None) -> "Array":
        check_device(device)
        if stream is not None:
            raise ValueError(f"to_device: vkfuse has no streams, so stream must be None, not {stream!r}")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_scalar:
            return scalar, (self.numpy(),)
        return vf.asarray, (self.numpy(), None, _memory_order.letter("pickle", "A", self))

    def copy(self, order: str = "C") -> "Array":
        copy = copy_of(self, wrap(self._node, self))
        return copy if order == "C" else _memory_order.arranged("copy", copy, order, self)

    def __copy__(self) -> "Array":
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Array":
        return self.copy("K")

    __add__, __radd__, __iadd__ = _operators("add", "add")
    __sub__, __rsub__, __isub__ = _operators("sub", "subtract")
    __mul__, __rmul__, __imul__ = map(_unless_repeating, _operators("mul", "multiply"))
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv", "divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv", "floor_divide")
    __mod__, __rmod__, __imod__ = _operators("mod", "remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow", "pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul", "matmul")
    __and__, __rand__, __iand__ = _operators("and", "bitwise_and")
    __or__, __ror__, __ior__ = _operators("or", "bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("xor", "bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift", "bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift", "bitwise_right_shift")
    __divmod__, __rdivmod__ = _forward("divmod", "divmod"), _reflected("divmod", "divmod")
    __eq__ = _forward("eq", "equal")  # type: ignore[assignment]
    __hash__ = Exports.__hash__  # a class that defines `==` inherits none
    __ne__ = _forward("ne", "not_equal")  # type: ignore[assignment]
    __lt__ = _forward("lt", "less")
    __le__ = _forward("le", "less_equal")
    __gt__ = _forward("gt", "greater")
    __ge__ = _forward("ge", "greater_equal")

    def __neg__(self) -> "Array":
        return vf.negative(self)

    def __pos__(self) -> "Array":
        return vf.positive(self)

    def __abs__(self) -> "Array":
        return vf.abs(self)

    def __invert__(self) -> "Array":
        return vf.bitwise_invert(self)

    def __round__(self, ndigits: int | None = None) -> "Array | int":
        """As for NumPy's scalars, one number rounded without `ndigits` is a Python integer."""
        is_whole = ndigits is None and not self.shape
        return round(self._only_element(TypeError)) if is_whole else vf.round(self, ndigits or 0)


def wrap(node: Node, *sources: object) -> Array:
    """A new array for `node`, which was built from `sources`. Any of those whose graph has grown large is evaluated."""
    Clock.now = born = now = Clock.now + 1
    for source in sources:
        if type(source) is Array:
            if now - source._born > MAX_NODES:
                source._born = now - _flush.tend(_aliases.whole_graph(source))
                settle(source)
            if source._born < born:
                born = source._born
    return Array(summary(node) if node.op in SHRINKING else node, born)


def wrap_in_order(node: Node, *operands: object) -> Array:
    """`wrap` for a result that NumPy would keep in the order of its operands."""
    result = wrap(node, *operands)
    for each in operands:
        if each._strides if type(each) is Array else type(each) is np.ndarray and not each.flags.c_contiguous:
            placed = [
                (x._node.shape, x._strides) if type(x) is Array else _memory_order.layout_of(x)[:2]
                for x in operands
                if type(x) is Array or type(x) is np.ndarray
            ]
            result._strides = _memory_order.following(node.shape, *placed)
            break
    return result


def settle(array: Array) -> None:
    """Bookkeeping for an array that may just have become resident."""
    handle = array._node.attr if array._node.op == ops.INPUT else None
    if type(handle) is Handle and handle.owner is None:
        nbytes = array.nbytes
        handle.owner = weakref.ref(array, handle.lease.suspect_leftovers if nbytes >= LARGE_NBYTES else None)
        Clock.now += _flush.ticks(nbytes)
        array._born = Clock.now
        _aliases.leave_if_alone(array)


def mutable(x: Array) -> Array:
    """Marks a view or a newly made array, which is an array even without dimensions."""
    x._is_scalar = False
    return x


def scalar(value: Like) -> Array:
    """What stands for one of NumPy's scalars."""
    x = vf.asarray(value)
    return wrap(x._node, x)


def copy_of(original: Array, x: Array) -> Array:
    """Marks a copy or a cast, which is a scalar only if the original is one."""
    x._is_scalar = original._is_scalar
    return x


def view_of(x: Array, chosen: Layout, *, is_writable: bool = True) -> Array:
    """As in NumPy, a scalar shares with nothing, and stays a scalar until it gets dimensions."""
    view = wrap(graph.view(x._node, chosen), x)
    if x._is_scalar:
        if is_writable:
            return view
        x = x.copy()
    view._is_scalar = False
    _aliases.adopt(x, view, chosen, is_writable=is_writable)
    return view


def fitted(values: Node, shape: Shape) -> Node:
    """`values` broadcast for assignment to `shape`, which may also drop leading axes of length one."""
    while len(values.shape) > len(shape) and values.shape[0] == 1:
        values = graph.reshape(values, values.shape[1:])
    return graph.broadcast_to(values, shape)


def as_array(x: Like, beside: object = None) -> Array:
    """`asarray` for an operand. Python floats are not rounded to float32 where `beside` widens or would blur them."""
    return vf._conversion.list_beside(x, beside) if isinstance(x, list | tuple) else vf.asarray(x)


def as_operand(x: Like, beside: object = None) -> Operand:
    """The node of an array or anything like one; a Python number stays weak."""
    if type(x) is Array:
        return x._node
    if type(x) in _WEAK:
        return x  # type: ignore[return-value]
    if isinstance(x, np.generic):
        return graph.constant(x, dtypes.supported(x.dtype))
    return (x if isinstance(x, Array) else as_array(x, beside))._as_operand()

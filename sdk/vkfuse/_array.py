"""The lazy array: its operators and methods are the public functions under NumPy's other spelling."""

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import vkfuse as vf
from vkfuse import _aliases, _flush
from vkfuse._client.session import session
from vkfuse._flush import MAX_NODES, Clock
from vkfuse._indexing import Axis, Key, ShapeLike, select
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Operand
from vkfuse_plan.layout import Layout, Shape

Like: TypeAlias = "Array | ArrayLike"

_WEAK = frozenset({bool, int, float, complex})
_OPERAND_TYPES = (np.ndarray, np.generic, int, float, complex, list, tuple, range)
_BY_UFUNC = {op.ufunc: op.name for op in ops.UFUNCS.values()} | {np.matmul: "matmul", np.rint: "rint"}
_MAX_SHOWN_NBYTES = 1 << 20


def _forward(name: str) -> Callable[["Array", Like], "Array"]:
    def method(self: "Array", other: Like) -> "Array":
        if type(other) is Array or isinstance(other, _OPERAND_TYPES):
            return vf.__dict__[name](self, other)  # type: ignore[no-any-return]
        return NotImplemented  # type: ignore[no-any-return]

    return method


def _reflected(name: str) -> Callable[["Array", Like], "Array"]:
    def method(self: "Array", other: Like) -> "Array":
        return vf.__dict__[name](other, self) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    return method


def _in_place(name: str) -> Callable[["Array", Like], "Array"]:
    def method(self: "Array", other: Like) -> "Array":
        result = vf.__dict__[name](self, other)
        if result.shape != self.shape:
            raise ValueError(f"{name}: a result of shape {result.shape} does not fit in place into {self.shape}")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{name}: cannot cast the result from {result.dtype} to {self.dtype} in place")
        self[...] = result
        return self

    return method


def _operators(name: str) -> tuple[Callable[["Array", Like], "Array"], ...]:
    return _forward(name), _reflected(name), _in_place(name)


def _no_out(out: None) -> None:
    if out is not None:
        raise TypeError("out= is not supported: assign the result instead")


class Array:
    """An array that lives in the daemon, or a recipe for one. Make them with `asarray` and the other functions."""

    __slots__ = ("__weakref__", "_alias", "_born", "_node")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Node, born: int) -> None:
        self._node = node
        self._born = born
        self._alias: _aliases.Alias | None = None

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
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Key) -> "Array":
        chosen = select(self.shape, key)
        # NumPy gives a scalar here, which later writes do not reach.
        if not chosen.shape and not any(index is Ellipsis for index in (key if isinstance(key, tuple) else (key,))):
            return wrap(graph.view(self._node, chosen), self)
        return view_of(self, chosen)

    def __setitem__(self, key: Key, value: Like) -> None:
        region = select(self.shape, key)
        source = value if isinstance(value, Array) else vf.asarray(value, dtype=self.dtype)
        node = graph.cast(source._node, self.dtype)
        while len(node.shape) > len(region.shape) and node.shape[0] == 1:
            node = graph.reshape(node, node.shape[1:])
        node = graph.broadcast_to(node, region.shape)
        # Python ends `x[0] += 1` by assigning the view to itself, which would copy all of x once more.
        if _aliases.is_region_of(source, self, region):
            return
        _aliases.write(self, region, node, wrap(node, self, source)._born)

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Wait for the values and copy them into a new NumPy array, or into `out`."""
        if out is None:
            out = np.empty(self.shape, self.dtype)
        elif (out.shape, out.dtype) != (self.shape, self.dtype) or not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError(f"numpy: out must be a writable, C-contiguous {self.dtype} array of shape {self.shape}")
        session.read(self._node, out)
        settle(self)
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a vkfuse array lives in the daemon: reading it always copies")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc in _BY_UFUNC:
            return vf.__dict__[_BY_UFUNC[ufunc]](*inputs)
        if any(isinstance(each, Array) for each in (*options.get("out", ()), *inputs[: method == "at"])):
            return NotImplemented
        on_host = {name: each.numpy() if isinstance(each, Array) else each for name, each in options.items()}
        return getattr(ufunc, method)(*(x.numpy() if isinstance(x, Array) else x for x in inputs), **on_host)

    def _only_element(self, error: type[Exception]) -> Any:
        if self.size != 1:
            raise error(f"an array of shape {self.shape} is not one number: reduce it first, as with any() or sum()")
        return self.numpy().item()

    def item(self) -> Any:
        return self._only_element(ValueError)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self._only_element(ValueError))

    def __int__(self) -> int:
        return int(self._only_element(TypeError))

    def __float__(self) -> float:
        return float(self._only_element(TypeError))

    def __complex__(self) -> complex:
        return complex(self._only_element(TypeError))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.item())

    def __repr__(self) -> str:
        if self.nbytes > _MAX_SHOWN_NBYTES:
            return f"Array(shape={self.shape}, dtype={self.dtype})"
        return f"Array({np.array2string(self.numpy(), separator=', ', prefix='Array(')}, dtype={self.dtype})"

    def __str__(self) -> str:
        return repr(self) if self.nbytes > _MAX_SHOWN_NBYTES else str(self.numpy())

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return vf.asarray, (self.numpy(),)

    def copy(self) -> "Array":
        return wrap(self._node, self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Array":
        return self.copy()

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __eq__ = _forward("equal")  # type: ignore[assignment]
    __ne__ = _forward("not_equal")  # type: ignore[assignment]
    __lt__ = _forward("less")
    __le__ = _forward("less_equal")
    __gt__ = _forward("greater")
    __ge__ = _forward("greater_equal")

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
        return round(self.item()) if ndigits is None and not self.shape else vf.round(self, ndigits or 0)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Array":
        return vf.astype(self, dtype, copy=copy)

    def reshape(self, *shape: Any, order: str = "C") -> "Array":
        lengths: ShapeLike = shape[0] if len(shape) == 1 else shape
        return vf.reshape(self, lengths, order)

    def ravel(self) -> "Array":
        flat = vf.reshape(self, -1)
        is_contiguous = flat._alias is None or flat.size < 2 or flat._alias.layout.strides == (1,)
        return flat if is_contiguous else flat.copy()

    def flatten(self) -> "Array":
        return vf.reshape(self, -1).copy()

    def transpose(self, *axes: Any) -> "Array":
        return vf.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex) -> "Array":
        return vf.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axis = None) -> "Array":
        return vf.squeeze(self, axis)

    def diagonal(self, offset: int = 0) -> "Array":
        if self.ndim != 2:
            raise ValueError(f"diagonal: shape {self.shape} must have two dimensions")
        return vf.diag(self, offset)

    def dot(self, b: Like, out: None = None) -> "Array":
        _no_out(out)
        return vf.dot(self, b)

    def clip(self, min: "Like | None" = None, max: "Like | None" = None, out: None = None) -> "Array":
        _no_out(out)
        return vf.clip(self, min, max)

    def round(self, decimals: int = 0, out: None = None) -> "Array":
        _no_out(out)
        return vf.round(self, decimals)

    def sum(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Array":
        _no_out(out)
        return vf.sum(self, axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Array":
        _no_out(out)
        return vf.mean(self, axis, dtype=dtype, keepdims=keepdims)

    def var(self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, **options: Any) -> "Array":
        _no_out(out)
        return vf.var(self, axis, dtype=dtype, **options)

    def std(self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, **options: Any) -> "Array":
        _no_out(out)
        return vf.std(self, axis, dtype=dtype, **options)

    def min(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Array":
        _no_out(out)
        return vf.min(self, axis, keepdims=keepdims)

    def max(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Array":
        _no_out(out)
        return vf.max(self, axis, keepdims=keepdims)

    def any(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Array":
        _no_out(out)
        return vf.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Array":
        _no_out(out)
        return vf.all(self, axis, keepdims=keepdims)


def wrap(node: Node, *sources: object) -> Array:
    """A new array for `node`, which was built from `sources`. Any of those whose graph has grown large is evaluated."""
    Clock.now = born = now = Clock.now + 1
    for source in sources:
        if type(source) is Array:
            if now - source._born > MAX_NODES:
                source._born = now - _flush.tend(source._alias.family.node if _is_lazy_view(source) else source._node)  # type: ignore[union-attr]
                settle(source)
            if source._born < born:
                born = source._born
    return Array(node, born)


def _is_lazy_view(array: Array) -> bool:
    return array._alias is not None and array._node.op != ops.INPUT


def settle(array: Array) -> None:
    """Bookkeeping for an array that may just have become resident."""
    handle = array._node.attr if array._node.op == ops.INPUT else None
    if handle is not None and handle.owner is None:
        handle.owner = weakref.ref(array)
        Clock.now += _flush.ticks(array.nbytes)
        array._born = Clock.now
        _aliases.leave_if_alone(array)


def view_of(x: Array, chosen: Layout, *, is_writable: bool = True) -> Array:
    view = wrap(graph.view(x._node, chosen), x)
    _aliases.adopt(x, view, chosen, is_writable=is_writable)
    return view


def as_array(x: Like, beside: object = None) -> Array:
    """`asarray` for an operand. Python floats are not rounded to float32 where `beside` would widen them again."""
    if isinstance(x, list | tuple) and isinstance(beside, Array | np.ndarray | np.generic):
        is_wide = dtypes.result_type(beside.dtype, dtypes.FLOAT32) in (dtypes.FLOAT64, dtypes.COMPLEX128)
        return vf.asarray(np.asarray(x) if is_wide else x)
    return vf.asarray(x)


def as_operand(x: Like, beside: object = None) -> Operand:
    """The node of an array or anything like one; a Python number stays weak."""
    if type(x) is Array:
        return x._node
    if type(x) in _WEAK:
        return x  # type: ignore[return-value]
    if isinstance(x, np.generic):
        return graph.constant(x, dtypes.supported(x.dtype))
    return as_array(x, beside)._node

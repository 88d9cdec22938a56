"""The lazy array, and the ways to make one for a node."""

import math
import sys
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from vkfuse._core import callers, memory_order, views
from vkfuse._core.ageing import attend
from vkfuse._core.array_base import Alias
from vkfuse._core.basic_indexing import ShapeLike
from vkfuse._core.device import DEVICE, check_device
from vkfuse._core.history import AGEING, clock
from vkfuse._core.small_results import SHRINKING, summary
from vkfuse._core.to_host.exports import Exports
from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape, Strides

Like: TypeAlias = "Array | ArrayLike"
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class _HiddenFromXarray:
    """xarray keeps an array of the standard to less than it lets NumPy's functions and indexing do on any other."""

    def __init__(self, method: Callable[..., ModuleType]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., ModuleType]:
        if callers.is_in(sys._getframe(1), "xarray."):
            raise AttributeError(self._method.__name__)
        return self._method if instance is None else MethodType(self._method, instance)


class Array(Exports):
    """An array that lives in the daemon, or a recipe for one. Make them with `asarray` and the other functions."""

    __slots__ = ()
    # Dask picks the library for mixed chunks by this: above NumPy's 0, below its own 11.
    __array_priority__ = 1.0

    @property
    def device(self) -> str:
        return DEVICE

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @_HiddenFromXarray
    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"array API version {api_version!r} is not among {', '.join(API_VERSIONS)}")
        return sys.modules["vkfuse"]

    def to_device(self, device: str, /, *, stream: None = None) -> "Array":
        check_device(device)
        if stream is not None:
            raise ValueError(f"to_device: vkfuse has no streams, so stream must be None, not {stream!r}")
        return self

    def copy(self, order: str = "C") -> "Array":
        copy = copy_of(self, wrap(self.node, self))
        return copy if order == "C" else memory_order.arranged("copy", copy, order, self)

    def __copy__(self) -> "Array":
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Array":
        return self.copy("K")

    # These are spellings of vkfuse's functions, which are built on this class. So `extend_array` adds them later.
    if TYPE_CHECKING:
        # fmt: off
        def _unary(self) -> "Array": ...
        def _binary(self, other: Like) -> "Array": ...
        def _method(self, *args: Any, **kwargs: Any) -> "Array": ...
        __neg__ = __pos__ = __abs__ = __invert__ = conj = conjugate = _unary
        __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __mul__ = __rmul__ = __imul__ = _binary
        __truediv__ = __rtruediv__ = __itruediv__ = __floordiv__ = __rfloordiv__ = __ifloordiv__ = _binary
        __mod__ = __rmod__ = __imod__ = __pow__ = __rpow__ = __ipow__ = __divmod__ = __rdivmod__ = _binary
        __matmul__ = __rmatmul__ = __imatmul__ = __and__ = __rand__ = __iand__ = __or__ = __ror__ = __ior__ = _binary
        __xor__ = __rxor__ = __ixor__ = __lshift__ = __rlshift__ = __ilshift__ = _binary
        __rshift__ = __rrshift__ = __irshift__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]
        sum = prod = mean = var = std = min = max = argmin = argmax = any = all = cumsum = cumprod = clip = _method
        round = dot = trace = ravel = swapaxes = squeeze = diagonal = repeat = take = argsort = argpartition = _method
        searchsorted = _method
        @property
        def shape(self) -> Shape: ...
        @shape.setter
        def shape(self, shape: ShapeLike) -> None: ...
        @property
        def dtype(self) -> dtypes.DType: ...
        @dtype.setter
        def dtype(self, dtype: DTypeLike) -> None: ...
        @property
        def real(self) -> "Array": ...
        @real.setter
        def real(self, value: Like) -> None: ...
        @property
        def imag(self) -> "Array": ...
        @imag.setter
        def imag(self, value: Like) -> None: ...
        @property
        def T(self) -> "Array": ...
        @property
        def mT(self) -> "Array": ...
        flat: Any
        def __round__(self, ndigits: int | None = None) -> "Array | int": ...
        def __contains__(self, value: Any) -> bool: ...
        def __iter__(self) -> Iterator["Array"]: ...
        def __getitem__(self, key: Any) -> "Array": ...
        def __setitem__(self, key: Any, value: Like) -> None: ...
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any: ...
        def __array_function__(
            self, function: Callable[..., Any], types: Collection[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any: ...
        def astype(
            self, dtype: DTypeLike, order: str = "K", casting: Casting = "unsafe", subok: bool = True, copy: bool = True
        ) -> "Array": ...
        def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> "Array": ...
        def flatten(self, order: str = "C") -> "Array": ...
        def transpose(self, *axes: Any) -> "Array": ...
        def view(self, dtype: Any = None, type: Any = None) -> Any: ...
        @property
        def strides(self) -> tuple[int, ...]: ...
        @property
        def flags(self) -> Any: ...
        @property
        def base(self) -> "Array | None": ...
        @property
        def data(self) -> memoryview: ...
        def setflags(self, write: bool | None = None) -> None: ...
        def resize(self, *shape: Any, refcheck: bool = True) -> None: ...
        def byteswap(self, inplace: bool = False) -> "Array": ...
        def tofile(self, fid: Any, /, sep: str = "", format: str = "%s") -> None: ...
        def dump(self, file: Any) -> None: ...
        def dumps(self) -> bytes: ...
        def is_integer(self) -> bool: ...
        def as_integer_ratio(self) -> tuple[int, int]: ...
        @property
        def numerator(self) -> int: ...
        @property
        def denominator(self) -> int: ...
        def nonzero(self) -> tuple["Array", ...]: ...
        def compress(self, condition: Any, axis: int | None = None) -> "Array": ...
        def choose(self, choices: Any, **options: Any) -> "Array": ...
        def item(self, *index: Any) -> Any: ...
        def fill(self, value: Like) -> None: ...
        def put(self, indices: Any, values: Like, mode: Literal["raise", "wrap", "clip"] = "raise") -> None: ...
        def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None: ...
        def partition(self, kth: Any, axis: int = -1) -> None: ...
        # fmt: on


def extend_array(methods: type[Array]) -> None:
    """Gives `Array` the methods and properties of a subclass, which mypy has held against the declarations above."""
    for name, member in vars(methods).items():
        if isinstance(member, FunctionType):
            member.__qualname__ = f"Array.{name}"  # for messages and pickles
        if isinstance(member, FunctionType | property):
            setattr(Array, name, member)


def wrap(node: Node, *sources: object) -> Array:
    """A new array for `node`, which was built from `sources`. Any of those whose graph has grown large is evaluated."""
    clock.now = born = now = clock.now + 1
    follows_numpy = False
    for source in sources:
        if type(source) is Array:
            if source.follows_numpy:
                follows_numpy = True
            if now - source.born > AGEING:
                attend(source)
            if source.born < born:
                born = source.born
    return Array(summary(node) if node.op in SHRINKING else node, born, follows_numpy)


def wrap_in_order(node: Node, *operands: object) -> Array:
    """`wrap` for a result that NumPy would keep in the order of its operands. Most operations end here."""
    clock.now = born = now = clock.now + 1
    follows_numpy = is_strided = False
    for each in operands:
        if type(each) is Array:
            if now - each.born > AGEING:
                attend(each)
            if each.born < born:
                born = each.born
            if each.follows_numpy:
                follows_numpy = True
            if each.element_strides and memory_order.may_reorder(each.element_strides):
                is_strided = True
        elif type(each) is np.ndarray and not each.flags.c_contiguous:
            is_strided = True
    result = Array(summary(node) if node.op in SHRINKING else node, born, follows_numpy)
    # The long axis of an uncounted selection is the slowest, whatever is broadcast along that.
    if is_strided and not isinstance(node, graph.Unsized) and len(node.shape) > 1:
        placed: list[tuple[Shape, Strides | None]] = []
        for each in operands:
            if type(each) is Array:
                placed.append((each.node.shape, each.element_strides))
            elif type(each) is np.ndarray:
                placed.append(memory_order.layout_of(each)[:2])
        result.element_strides = memory_order.following(node.shape, *placed)
    return result


def mutable(x: Array) -> Array:
    """Marks a view or a newly made array, which is an array even without dimensions."""
    x.is_scalar = False
    return x


def following_numpy(result: Any) -> Any:
    """Marks the arrays in `result`, so that their operators and methods give NumPy's dtypes."""
    if type(result) is Array:
        result.follows_numpy = True
    elif isinstance(result, tuple | list):
        for each in result:
            following_numpy(each)
    return result


def pickled(x: Array, rebuild: Callable[..., Array], *arguments: Any) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """What `pickle` is told about `x`, which `rebuild` makes again but for whether it follows NumPy."""
    return (rebuilt_following_numpy, (rebuild, *arguments)) if x.follows_numpy else (rebuild, arguments)


def rebuilt_following_numpy(rebuild: Callable[..., Array], *arguments: Any) -> Array:
    """Users' pickles name this."""
    x = rebuild(*arguments)
    x.follows_numpy = True
    return x


def scalar(value: np.generic | NDArray[Any]) -> Array:
    """What stands for one of NumPy's scalars."""
    return wrap(graph.constant(np.asarray(value)[()], dtypes.supported(value.dtype)))


def copy_of(original: Array, x: Array) -> Array:
    """Marks a copy or a cast, which is a scalar only if the original is one."""
    x.is_scalar, x.follows_numpy = original.is_scalar, original.follows_numpy
    return x


def view_of(x: Array, chosen: Layout, *, is_writable: bool = True) -> Array:
    """As in NumPy, a scalar shares with nothing, and stays a scalar until it gets dimensions."""
    node, alias = x.node, x.alias
    if (
        alias is not None and alias.layout is alias.family.dense and x.element_strides is None
        and is_writable and not x.is_scalar and node.op != ops.VIEW and alias.family.base() is not None
        and clock.now - x.born < AGEING and 0 not in (shape := chosen.shape) and chosen != alias.layout
    ):  # fmt: skip
        # Loops make so many parts of whole arrays that the general steps below would take a third of their time.
        clock.now += 1
        view = Array(part := Node(ops.VIEW, (node,), shape, node.dtype, chosen), x.born, x.follows_numpy)
        if view.made_in is not None or 4 * math.prod(shape) <= math.prod(node.shape):  # a trace may have symbols
            summary(part)
        view.is_scalar = False
        if chosen.strides != layout.dense(shape).strides:
            view.element_strides = chosen.strides
        views.join(view, tuple.__new__(Alias, (alias.family, chosen, alias.is_writable, alias.part)))
        return view
    view = wrap(graph.view(node, chosen), x)
    if x.is_scalar:
        if is_writable:
            return view
        x = x.copy()
    view.is_scalar = False
    views.adopt(x, view, chosen, is_writable=is_writable)
    return view


def fitted(values: Node, shape: Shape) -> Node:
    """`values` broadcast for assignment to `shape`, which may also drop leading axes of length one."""
    while len(values.shape) > len(shape) and values.shape[0] == 1:
        values = graph.reshape(values, values.shape[1:])
    return graph.broadcast_to(values, shape)


def write_into(x: Array, region: Layout, source: Array, values: Node) -> None:
    """`values` have the dtype of `x` and the shape of `region`, and were made from `source`."""
    clock.now += 1
    if clock.now - (born := x.born if x.born < source.born else source.born) > AGEING:
        born = wrap(values, x, source).born
    views.write(x, region, lambda base, target: graph.assign(base, target, values), born)

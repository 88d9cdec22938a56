"""Making arrays from what users have: NumPy's arrays, Python's numbers and lists, and other libraries' values."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like, copy_of, mutable, wrap
from vkfuse._client.lease import ARGUMENTS, Handle
from vkfuse._core import memory_order
from vkfuse._core.ageing import sweep
from vkfuse._core.basic_indexing import as_shape
from vkfuse._core.device import DLPACK_HOST, check_device
from vkfuse._core.runs import settle, upload
from vkfuse._core.sizes import Size
from vkfuse._core.to_host import dlpack
from vkfuse._core.to_host.foreign import has_units
from vkfuse._traced_numbers import LiveFloat, holds_for
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import DType, OperandType
from vkfuse_plan.graph import Operand, apply
from vkfuse_plan.limits import INLINE_NBYTES, MAX_RANK

_NUMBERS = frozenset({bool, int, float, complex, Size})
_PYTHON_TYPES = _NUMBERS | {range}
_REFUSED_KINDS = {
    "O": "object", "U": "string", "S": "string", "T": "string", "M": "datetime", "m": "timedelta", "V": "structured",
}  # fmt: skip


class NotNumbers(TypeError):
    """Values that only NumPy's arrays can hold."""


def leaf_types(value: object) -> set[type]:
    """The types of all that `value` holds in nested lists and tuples."""
    found: set[type] = set()
    level = [value]
    for _ in range(MAX_RANK + 1):
        kinds = set(map(type, level))
        leaves = {kind for kind in kinds if not issubclass(kind, list | tuple)}
        found |= leaves
        if leaves == kinds:
            return found
        nested = {id(each): each for each in level if isinstance(each, list | tuple)}  # once each: a list may recur
        level = list(itertools.chain.from_iterable(nested.values()))
    raise ValueError(f"an array has at most {MAX_RANK} dimensions: these lists are nested deeper")


def holds_arrays(value: object) -> bool:
    """Whether `value` is one of our arrays, or has one in nested lists and tuples."""
    return any(issubclass(kind, Array) for kind in leaf_types(value))


def _is_a(kind: type, library: str, name: str) -> bool:
    """`issubclass` without importing the library."""
    return any(each.__name__ == name and each.__module__.partition(".")[0] == library for each in kind.__mro__)


def _numbers_only(values: NDArray[Any], source: str) -> NDArray[Any]:
    if (kind := _REFUSED_KINDS.get(dtypes.kind_of(values.dtype))) is not None:
        raise NotNumbers(f"asarray: {kind} arrays are not supported, only numbers: {source} has dtype {values.dtype}")
    return values


def _dtype_of(values: NDArray[Any] | np.generic) -> DType:
    try:
        return dtypes.supported(values.dtype)
    except TypeError as error:  # dates and long doubles
        raise NotNumbers(*error.args) from None


def refuse_masked(obj: object) -> None:
    if type(obj) is not np.ndarray and _is_a(type(obj), "numpy", "MaskedArray"):
        raise TypeError("masked arrays are not supported: pass x.filled(np.nan)")


def _through_dlpack(obj: Any) -> NDArray[Any]:
    """Only data on a device is asked to move, since exporters from before DLPack 1.0 do not know that request."""
    is_on_host = not hasattr(obj, "__dlpack_device__") or obj.__dlpack_device__()[0] == DLPACK_HOST[0]
    return dlpack.imported(obj, None if is_on_host else "cpu")


def _from_torch(tensor: Any) -> NDArray[Any]:
    name: Any = str(tensor.dtype).removeprefix("torch.")
    if name in dtypes.EXTRA:  # it gives NumPy only NumPy's own dtypes
        bits = getattr(sys.modules["torch"], f"int{8 * dtypes.ROWS[name].itemsize}")
        return np.asarray(tensor.detach().resolve_neg().view(bits).numpy(force=True).view(dtypes.DTYPES[name]))
    is_foreign = tensor.is_floating_point() and name not in dtypes.ROWS  # a float8, which float32 holds exactly
    return np.asarray((tensor.float() if is_foreign else tensor).numpy(force=True))


def on_host(obj: Any) -> NDArray[Any]:
    """The numbers in anything that is not one of our arrays."""
    kind = type(obj)
    refuse_masked(obj)
    if kind is np.ndarray:
        values = obj
    elif has_units(obj):
        raise TypeError(
            f"asarray: a vkfuse array would drop the units of this {kind.__name__}: pass its magnitude in the units "
            "that you mean, or use an operator that makes a new quantity, as in x = x * q"
        )
    elif _is_a(kind, "torch", "Tensor"):
        values = _from_torch(obj)
    elif _is_a(kind, "pandas", "DataFrame") and obj.shape[1]:  # as a whole, columns of mixed kinds become objects
        columns = [_numbers_only(np.asarray(column), f"column {name!r}") for name, column in obj.items()]
        values = np.stack(columns).T
    elif hasattr(kind, "__dlpack__") and not hasattr(kind, "__array__"):
        values = _through_dlpack(obj)
    else:
        values = np.asarray(obj)
    if values.dtype == dtypes.BOOL and values.view(np.uint8).max(initial=0) > 1:  # as in PIL's one-bit images
        return np.asarray(values.view(np.uint8) != 0)
    return _numbers_only(values, f"this {kind.__name__}")


def as_numpy(x: Any) -> Any:
    """The values of one of our arrays, and anything else as it is."""
    return x.numpy() if isinstance(x, Array) else x


def in_usual_dtype(x: Any) -> Any:
    """An array or a scalar of bfloat16 as float32, for code that would round at each step. Anything else as it is."""
    if isinstance(x, Array | np.ndarray | np.generic) and (wide := dtypes.usual(x.dtype)) != x.dtype:
        return x.astype(wide)
    return x


def _from_python(obj: Any, wanted: DType | None) -> NDArray[Any]:
    if wanted is not None:
        return np.asarray(obj, wanted)  # integers that do not fit raise here
    values = _numbers_only(np.asarray(obj), f"this {type(obj).__name__}")
    if values.dtype not in dtypes.NARROWED:
        return values
    return values.astype(dtypes.for_python_floats(obj if type(obj) is float else values), copy=False)


def asarray(
    obj: Like, /, dtype: DTypeLike | None = None, order: str | None = None, *,
    device: str | None = None, copy: bool | None = None,
) -> Array:  # fmt: skip
    """A snapshot of `obj` in the daemon. It keeps its dtype; Python floats become float32 if that holds them."""
    if type(obj) is Array and dtype is None and order is None and device is None and not copy:
        return obj
    if device is not None:
        check_device(device)
    wanted = None if dtype is None else dtypes.supported(dtype)
    if isinstance(obj, Array):
        if copy is False and wanted is not None and wanted != obj.dtype:
            raise ValueError(f"asarray: a cast from {obj.dtype} to {wanted} cannot be made without a copy")
        fits = memory_order.fits("asarray", obj, order)
        if copy is False and not fits:
            raise ValueError(f"asarray: this array cannot be put in order {order!r} without a copy")
        result = astype(obj, obj.dtype if wanted is None else wanted, copy=bool(copy) or not fits)
        return result if result is obj else memory_order.arranged("asarray", result, order, obj)
    if copy is False:
        raise ValueError("asarray: host data cannot reach the daemon without a copy")
    if issubclass(type(obj), Size):
        return mutable(wrap(graph.constant(obj, getattr(obj, "dtype", dtypes.INT64) if wanted is None else wanted)))
    leaves = leaf_types(obj) if isinstance(obj, list | tuple) else {type(obj)}
    if leaves <= _PYTHON_TYPES:
        values = _from_python(obj, wanted)
    elif isinstance(obj, list | tuple) and not all(map(_is_numpys, leaves - _PYTHON_TYPES)):
        if wanted is None and leaves - _PYTHON_TYPES == {LiveFloat}:
            wanted = dtypes.result_type(complex if complex in leaves else float)
            wanted = wanted if holds_for(dtypes.float32_holds, obj) else dtypes.WIDENED.get(wanted, wanted)
        rows = promoted(*obj) if wanted is None else [astype(storable(each, wanted), wanted) for each in obj]
        return memory_order.arranged("asarray", whole := stacked(rows, 0), "F" if order == "F" else "C", whole)
    else:
        values = on_host(obj)
        if wanted is not None and dtypes.kind_of(wanted) in "iu" and isinstance(obj, list | tuple):
            values = np.asarray(obj, wanted)  # scalars that do not fit raise here
    wanted = _dtype_of(values) if wanted is None else wanted
    dense = np.asarray(values, wanted, order="C")
    if dense.ndim == 0:
        return mutable(wrap(graph.constant(dense[()], wanted), obj))
    sweep()
    settle(array := wrap(upload(dense.view(wanted))))
    is_in_order = order is None and values.flags.c_contiguous
    return array if is_in_order else memory_order.arranged("asarray", array, order, values)


asarray.__module__ = "vkfuse"  # for pickles


def as_argument(obj: NDArray[Any]) -> Array:
    """`asarray` for a jitted call. A small snapshot stays in this process, and travels with the run."""
    is_plain = type(obj) is np.ndarray and obj.dtype in dtypes.NAMES and obj.flags.c_contiguous
    if not (is_plain and obj.ndim and 0 < obj.nbytes <= INLINE_NBYTES):
        return asarray(obj)
    dtype, handle = dtypes.supported(obj.dtype), Handle(ARGUMENTS)
    handle.values = (on_host(obj) if dtype is dtypes.BOOL else obj).copy()
    return wrap(graph.Node(ops.INPUT, (), obj.shape, dtype, handle))


def stacked(parts: Sequence[Array], axis: int) -> Array:
    """Arrays of one dtype along a new axis."""
    shape = parts[0].shape
    for each in parts:
        if each.shape != shape:
            raise ValueError(f"stack: all arrays must have one shape, not {shape} and {each.shape}")
    layer = as_shape((*shape[:axis], 1, *shape[axis:]))
    return wrap(graph.concat([graph.reshape(each.node, layer) for each in parts], axis), *parts)


def _is_numpys(kind: type) -> bool:
    return kind is np.ndarray or issubclass(kind, np.generic)


def array(obj: Like, /, dtype: DTypeLike | None = None, *, copy: bool | None = True, ndmin: int = 0) -> Array:
    """`asarray` that by default never shares with `obj`."""
    x = asarray(obj, dtype, copy=copy)
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def copy(x: Like, /, order: str = "K") -> Array:
    return asarray(x, order=order, copy=True)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise BufferError("from_dlpack: another library's data cannot reach the daemon without a copy")
    return asarray(_through_dlpack(x), device=device)


def storable(value: Like, dtype: DType) -> Array:
    """`value` on its way into an array of `dtype`. As in NumPy, arrays are cast blindly but a scalar has to fit."""
    if type(value) in (float, int) and dtype in (dtypes.FLOAT64, dtypes.FLOAT32):
        return wrap(graph.constant(value, dtype))
    if dtypes.kind_of(dtype) in "iu" and isinstance(value, np.generic | Array) and _may_not_fit(value, dtype):
        if isinstance(value, np.generic):
            return asarray(value.item(), dtype)
        if isinstance(known := value.node.attr, np.generic):
            return asarray(known.item(), dtype)
        return _checked_to_fit(value, dtype)
    return value if isinstance(value, Array) else asarray(value, dtype)


def _may_not_fit(value: "np.generic | Array", dtype: DType) -> bool:
    """An integer wraps round in an unsigned dtype, which programs rely on."""
    is_scalar = isinstance(value, np.generic) or value.is_scalar
    kinds = "f" if dtypes.kind_of(dtype) == "u" else "fiu"
    return is_scalar and dtypes.kind_of(value.dtype) in kinds and not np.can_cast(value.dtype, dtype)


def _checked_to_fit(value: Array, dtype: DType) -> Array:
    limits, node = np.iinfo(dtype), graph.cast(value.as_operand(), dtype)
    if dtypes.kind_of(value.dtype) == "f":
        wide = dtypes.FLOAT64 if type(value) is LiveFloat else dtypes.working(value.dtype)
        whole = apply("trunc", graph.cast(value.as_operand(), wide))
        node = graph.checked(node, apply("isnan", whole), "nan_as_integer")
        sides = apply("less", whole, float(limits.min)), apply("greater_equal", whole, float(limits.max + 1))
    else:
        whole, own = value.node, np.iinfo(value.dtype)
        sides = apply("less", whole, max(limits.min, own.min)), apply("greater", whole, min(limits.max, own.max))
    return wrap(graph.checked(node, apply("bitwise_or", *sides), "number_past_dtype"), value)


def astype(x: Like, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None) -> Array:
    if device is not None:
        check_device(device)
    x = x if isinstance(x, Array) else asarray(x, dtype if leaf_types(x) <= _PYTHON_TYPES else None)
    wanted = x.dtype if dtype is x.dtype else dtypes.supported(dtype)
    if wanted == x.dtype and not copy and type(x) is Array:
        return x
    result = copy_of(x, wrap(graph.cast(x.as_operand(), wanted), x))
    return result if x.element_strides is None else memory_order.arranged("astype", result, None, x)


def _floats_among(values: Iterable[Like]) -> NDArray[Any] | None:
    """All of Python's floats and complex numbers, bare or in lists, with the integers in the same lists."""
    found = []
    for each in values:
        leaves = leaf_types(each) if isinstance(each, list | tuple) else {type(each)}
        if leaves <= _PYTHON_TYPES and not leaves.isdisjoint((float, complex)):
            found.append(np.ravel(each))
    return np.concatenate(found) if found else None


def _need_float64(values: Sequence[Like], types: Collection[OperandType]) -> bool:
    """Whether Python's floats among `values` need float64 together, or beside the small integers among `types`."""
    if (floats := _floats_among(values)) is None or dtypes.kind_of(floats.dtype) not in "fc":
        return False
    if any(not isinstance(each, type) and dtypes.is_small_integer(each) for each in types):
        floats = np.concatenate([floats, floats + 1]) if dtypes.float32_holds(floats) else floats
    return not dtypes.float32_holds(floats)


def _list_beside(items: Any, other: Any) -> Array:
    """A list as an operand whose partner is `other`."""
    if isinstance(other, Array | np.ndarray | np.generic):
        is_wide = dtypes.result_type(other.dtype, dtypes.FLOAT32) in dtypes.NARROWED
        is_wide = is_wide or (dtypes.is_small_integer(other.dtype) and holds_for(_need_float64, [items], [other.dtype]))
    else:
        is_wide = other is not None and holds_for(_need_float64, [items, other], [])
    if is_wide and not holds_arrays(items):
        return asarray(on_host(items))
    x = asarray(items)
    needs_widening = is_wide and dtypes.kind_of(x.dtype) in "fc"
    return asarray(items, dtypes.result_type(x.dtype, dtypes.FLOAT64)) if needs_widening else x


def as_array(x: Like, beside: object = None) -> Array:
    """`asarray` for an operand. Python floats are not rounded to float32 where `beside` widens or would blur them."""
    return x if type(x) is Array else _list_beside(x, beside) if isinstance(x, list | tuple) else asarray(x)


def as_operand(x: Like, beside: object = None) -> Operand:
    """The node of an array or anything like one; a Python number stays weak."""
    if type(x) is Array:
        return x.node
    if type(x) in _NUMBERS:
        return x  # type: ignore[return-value]
    if type(x) is np.float64:
        return graph.Node(ops.CONSTANT, (), (), dtypes.FLOAT64, x)
    if isinstance(x, np.generic):
        return graph.constant(x, _dtype_of(x))
    return (x if isinstance(x, Array) else as_array(x, beside)).as_operand()


def promoted(*values: Like, are_numbers_weak: bool = False, at_least: OperandType = dtypes.BOOL) -> list[Array]:
    """`values` as arrays of one dtype. Python's floats go straight to it, without a stop at float32."""
    arrays_only = [each for each in values if type(each) is Array]
    if len(arrays_only) == len(values) and at_least is dtypes.BOOL and len({x.node.dtype for x in arrays_only}) == 1:
        return arrays_only
    kinds: list[Any] = [graph.type_of(x.as_operand()) if isinstance(x, Array) else x.__class__ for x in values]
    arrays = [
        None if isinstance(kind, type) and kind in _NUMBERS else asarray(x)
        for x, kind in zip(values, kinds, strict=True)
    ]
    types: list[OperandType] = [
        x.dtype if x is not None else kind if are_numbers_weak else dtypes.result_type(kind)
        for x, kind in zip(arrays, kinds, strict=True)
    ]
    if at_least is not dtypes.BOOL:
        types.append(at_least)
    dtype = dtypes.result_type(*{(type(each), each): each for each in types}.values())
    if dtype in dtypes.WIDENED and not all(isinstance(kind, np.dtype) for kind in kinds):
        give_way = are_numbers_weak and not dtypes.prefers_float32(types)
        strong = [each for each in values if not (give_way and type(each) in (*_NUMBERS, LiveFloat))]
        if holds_for(_need_float64, strong, types):
            dtype = dtypes.WIDENED[dtype]
    return [
        asarray(value if x is None or (x.dtype != dtype and isinstance(value, list | tuple)) else x, dtype)
        for x, value in zip(arrays, values, strict=True)
    ]


def with_numpys_dtypes(call: Callable[..., Any], *args: Any) -> Any:
    token = dtypes.follows_numpy.set(True)
    try:
        return call(*args)
    finally:
        dtypes.follows_numpy.reset(token)

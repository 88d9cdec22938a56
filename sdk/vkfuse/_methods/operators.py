"""Python's operators on arrays, and on the numbers that stand in for floats under `jit`."""

import numbers
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from vkfuse._array import Array, Like, wrap, write_into
from vkfuse._conversion import as_numpy, with_numpys_dtypes
from vkfuse._core import callers, selections
from vkfuse._core.history import AGEING, clock
from vkfuse._core.memory_order import may_reorder
from vkfuse._core.reading import read
from vkfuse._core.sizes import NumPySize, Size
from vkfuse._core.to_host.foreign import has_own_ufuncs, is_pandas
from vkfuse._core.tracing import tracing
from vkfuse._functions import namespace as xp
from vkfuse._traced_numbers import LiveInt, LiveNumber
from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.dtypes import FLOAT32, FLOAT64
from vkfuse_plan.graph import Node

Function: TypeAlias = Callable[..., Any]

# By their names in `operator`. The first also have a reflected and an in-place form.
_ARITHMETIC: dict[str, Function] = {
    "add": xp.add, "sub": xp.subtract, "mul": xp.multiply, "truediv": xp.divide, "floordiv": xp.floor_divide,
    "mod": xp.remainder, "pow": xp.pow, "and": xp.bitwise_and, "or": xp.bitwise_or, "xor": xp.bitwise_xor,
    "lshift": xp.bitwise_left_shift, "rshift": xp.bitwise_right_shift, "matmul": xp.matmul,
}  # fmt: skip
_COMPARISONS: dict[str, Function] = {
    "eq": xp.equal, "ne": xp.not_equal, "lt": xp.less, "le": xp.less_equal, "gt": xp.greater, "ge": xp.greater_equal,
}  # fmt: skip
_UNARY: dict[str, Function] = {"neg": xp.negative, "pos": xp.positive, "abs": xp.abs, "invert": xp.bitwise_invert}
_ONLY_FOR_ARRAYS = "lshift", "rshift", "matmul"

_USUAL_OPERANDS = frozenset(
    {bool, int, float, complex, np.ndarray, list, tuple, Size, NumPySize, *(each.type for each in dtypes.NAMES)}
)
# Only beside these and small integers may vkfuse prefer float32 to NumPy's dtype.
_LISTS = frozenset({list, tuple})
_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__array_struct__", "__dlpack__"
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _is_array_like(other: object) -> bool:
    """Whether NumPy would make more of it than an array of one object."""
    if isinstance(other, str | bytes | Mapping | type):
        return False
    if hasattr(type(other), "__len__") and hasattr(type(other), "__getitem__"):
        return True
    return isinstance(other, int | float | complex) or any(hasattr(other, each) for each in _ARRAY_PROTOCOLS)


def _is_left_to_numpy(other: object) -> bool:
    """Masked arrays and other subclasses keep their kind. Dates, fractions and the like give what we cannot hold."""
    if isinstance(other, np.ndarray | np.generic) and not dtypes.is_supported(other.dtype.newbyteorder("=")):
        return True
    if isinstance(other, np.ndarray):
        return type(other) not in (np.ndarray, np.memmap)
    return isinstance(other, numbers.Number) and not isinstance(other, Array | np.generic | int | float | complex)


def _compares(other: object) -> bool:
    return any("__eq__" in vars(each) for each in type(other).__mro__[:-1])


def _beside_foreign(function: Callable[..., Any], name: str, x: Array, other: Any, *, is_reflected: bool) -> Any:
    """Python's operator `name`, which is our `function`, as NumPy's arrays answer it beside `other`.

    Python takes an `==` that neither side answers for a test of identity, so that one is always answered.
    """
    operands = (other, x) if is_reflected else (x, other)
    if isinstance(other, np.matrix):  # its `*` is a matrix product
        return xp.asarray(getattr(operator, f"__{name}__")(*map(as_numpy, operands)))
    if x.follows_numpy and _is_left_to_numpy(other):
        return getattr(operator, f"__{name}__", divmod)(*map(as_numpy, operands))
    if isinstance(other, Array | np.ndarray | np.generic) and not has_own_ufuncs(other):
        return function(*operands)
    if is_pandas(other):  # it would take a matrix of ours for a list of rows
        return getattr(operator, f"__{name}__", divmod)(*map(as_numpy, operands))
    goes_first = has_own_ufuncs(other) or getattr(type(other), "__array_priority__", 0) > x.__array_priority__
    if _is_array_like(other) and not goes_first:
        return function(*operands)
    mirror = None if is_reflected else getattr(type(other), f"__{_MIRRORED.get(name, f'r{name}')}__", None)
    if mirror is not None and not isinstance(other, Sequence) and (answer := mirror(other, x)) is not NotImplemented:
        return answer
    if _is_array_like(other) and not has_own_ufuncs(other):
        return function(*operands)
    if name not in ("eq", "ne"):
        return NotImplemented
    if isinstance(other, str | bytes) or not (goes_first or _compares(other)):
        answer = xp.full(x.shape, name == "ne")
    else:
        answer = getattr(operator, name)(read(x), other)
    return wrap(xp.asarray(answer).node, x) if isinstance(answer, Array | np.ndarray | np.bool_) else answer


def _follows_numpy(x: Array, other: Any) -> bool:
    """Dask predicts an operator's dtype by NumPy's rules, and then leaves out any cast to that dtype."""
    if x.follows_numpy or (type(other) is Array and other.follows_numpy):
        return True
    caller = sys._getframe(1)
    while caller.f_globals is globals() and caller.f_back is not None:  # one operator wraps another
        caller = caller.f_back
    return callers.is_in(caller, "dask.")


def _unary(function: Function) -> Function:
    return lambda self: function(self)


def _forward(name: str, function: Function) -> Function:
    def method(self: Array, other: Like) -> Any:
        if type(other) is Array or type(other) in _USUAL_OPERANDS:
            if type(other) is np.ndarray and self.follows_numpy and _is_left_to_numpy(other):
                return _beside_foreign(function, name, self, other, is_reflected=False)
            if (self.node.dtype.itemsize <= 2 or type(other) in _LISTS) and _follows_numpy(self, other):
                if name == "pow" and type(other) is int and other == 2 and not self.is_scalar:  # booleans give int8
                    return np.square(self)
                return with_numpys_dtypes(function, self, other)
            return function(self, other)
        return _beside_foreign(function, name, self, other, is_reflected=False)

    return method


def _reflected(name: str, function: Function) -> Function:
    def method(self: Array, other: Like) -> Any:
        if type(other) in _USUAL_OPERANDS:
            if (self.node.dtype.itemsize <= 2 or type(other) in _LISTS) and _follows_numpy(self, other):
                return with_numpys_dtypes(function, other, self)
            return function(other, self)
        return _beside_foreign(function, name, self, other, is_reflected=True)

    return method


def _hastened(op: str, general: Function, *, is_reflected: bool = False) -> Function:
    """`general` in half its time, for floats beside their like or a number. Most operations of a loop are such."""

    def method(self: Array, other: Any) -> Any:
        a, born, follows_numpy, strides = self.node, self.born, self.follows_numpy, self.element_strides
        dtype = a.dtype
        if (dtype is not FLOAT64 and dtype is not FLOAT32) or type(a) is not Node or type(self) is not Array:
            return general(self, other)
        if type(other) is Array:
            if (b := other.node).dtype is not dtype or type(b) is not Node or (b.shape != a.shape and b.shape):
                return general(self, other)
            if other.element_strides and may_reorder(other.element_strides):
                return general(self, other)
            if other.born < born:
                born = other.born
            follows_numpy = follows_numpy or other.follows_numpy
        elif type(other) is float or type(other) is int:
            b = Node(ops.CONSTANT, (), (), dtype, dtype.type(other))
        else:
            return general(self, other)
        if (now := clock.now + 1) - born > AGEING or (strides and may_reorder(strides)):
            return general(self, other)
        clock.now = now
        return Array(Node(op, (b, a) if is_reflected else (a, b), a.shape, dtype), born, follows_numpy)

    return method


def _in_place(function: Function) -> Function:
    name = function.__name__

    def method(self: Array, other: Like) -> Any:
        if self.follows_numpy and (self.node.dtype.itemsize <= 2 or type(other) in _LISTS):
            result = with_numpys_dtypes(function, self, other)
        else:
            result = function(self, other)
        if self.is_scalar:
            return result
        dtype = self.node.dtype
        is_uncounted = type(self.node) is not Node and selections.are_alike(self.node, result.node)
        if not is_uncounted and result.node.shape != (shape := self.node.shape):
            raise ValueError(f"{name}: a result of shape {result.shape} does not fit in place into {shape}")
        if (needs_cast := result.node.dtype != dtype) and not np.can_cast(result.dtype, dtype, "same_kind"):
            raise TypeError(f"{name}: cannot cast the result from {result.dtype} to {dtype} in place")
        if self.alias is None and not needs_cast and tracing.get() is None:  # no view has to follow
            self.node, self.born = result.node, result.born
        elif is_uncounted and self.made_in is tracing.get():
            self.node, self.born = graph.cast(result.node, dtype), result.born
        elif type(self) is Array and type(result) is Array and not needs_cast:
            write_into(self, layout.dense(self.node.shape), result, result.node)
        else:
            self[...] = result
        return self

    return method


def _unless_repeating(multiply: Function) -> Function:
    """`[0] * n` repeats the list if `n` is one of NumPy's integers, and so if it is one of ours."""

    def method(self: Array, other: Any) -> Any:
        is_count = self.is_scalar and dtypes.kind_of(self.dtype) in "iu"
        if is_count and isinstance(other, Sequence) and hasattr(other, "__mul__"):
            return operator.mul(other, operator.index(self))
        return multiply(self, other)

    return method


def _widened_int(x: Any, other: Any, name: str) -> Any:
    """An int takes the dtype of the array that it meets, where that loses nothing."""
    if type(x) is not LiveInt or not isinstance(other, Array | np.ndarray | np.generic):
        return x
    kinds = "fciu" if name in ("add", "sub", "mul") else "fc"
    return x.astype(other.dtype) if dtypes.kind_of(other.dtype) in kinds else x


def _live(name: str, function: Function, *, is_reflected: bool = False) -> Function:
    on_numbers, step = getattr(operator, f"__{name}__"), -1 if is_reflected else 1

    def method(*operands: Any) -> Any:
        if operands[-1] is None or isinstance(operands[-1], str):  # as in `rate == "auto"`
            return NotImplemented
        if (result := operands[0].on_host(on_numbers, *operands[::step])) is not None:
            return result
        return function(*[_widened_int(operands[0], operands[-1], name), *operands[1:]][::step])

    return method


def _add_operators() -> None:
    of_arrays = {name: _unary(function) for name, function in _UNARY.items()}
    of_arrays |= {name: _forward(name, function) for name, function in _COMPARISONS.items()}
    of_arrays |= {"divmod": _forward("divmod", xp.divmod), "rdivmod": _reflected("divmod", xp.divmod)}
    of_numbers = {name: _live(name, function) for name, function in (_UNARY | _COMPARISONS).items()}
    for name, function in _ARITHMETIC.items():
        names = name, f"r{name}", f"i{name}"
        forms = _forward(name, function), _reflected(name, function), _in_place(function)
        of_arrays.update(zip(names, map(_unless_repeating, forms) if name == "mul" else forms, strict=True))
        if name in ("add", "sub", "mul", "truediv"):
            of_arrays[name] = _hastened(function.__name__, of_arrays[name])
            of_arrays[f"r{name}"] = _hastened(function.__name__, of_arrays[f"r{name}"], is_reflected=True)
        if name not in _ONLY_FOR_ARRAYS:
            forms = _live(name, function), _live(name, function, is_reflected=True), _live(name, function)
            of_numbers.update(zip(names, forms, strict=True))
    for kind, methods in ((Array, of_arrays), (LiveNumber, of_numbers)):
        for name, method in methods.items():
            method.__name__ = method.__qualname__ = f"__{name}__"
            setattr(kind, method.__name__, method)


_add_operators()

"""What a traced function gets in the place of the lengths and the ints that differ from call to call.

A trace on these counts only if nothing has pinned one of them. So what is not followed need only pin, or raise.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from vkfuse._core.callers import is_in
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Unknown
from vkfuse_plan.symbols import Formulas, Symbol

# Values of no significance, so that formulas are equal in all cases only if they are the same.
_ODD_VALUE, _ODD_STEP = 1_000_003, 7_919


class Abandoned(BaseException):
    """Ends a trace on symbols before one of them is stored outside. The user's `except Exception` lets it pass."""


class Sizes(Formulas):
    """`as_unknown` makes a function of a symbol a value of each call."""

    def __init__(self, examples: Sequence[int], as_unknown: Callable[["Size", Callable[[int], Any]], Unknown]) -> None:
        super().__init__(Size)
        self.as_unknown = as_unknown
        self.is_running = True
        # The variables that have to be plain integers for this function.
        self.pinned: set[int] = set()
        self.variables: list[Size] = []
        # After the example, a case in which all variables differ from it, and one for each in which only that does.
        for number, example in enumerate(examples):
            other = example + _ODD_VALUE + _ODD_STEP * number**2
            alone = [other + 1 if each == number else example for each in range(len(examples))]
            self.variables.append(self.variable([example, other, *alone]))

    def pin(self, size: "Size") -> None:
        example, _, *alone = size.values
        self.pinned.update([number for number, value in enumerate(alone) if value != example] or range(len(alone)))

    def pin_all(self) -> None:
        self.pinned.update(range(len(self.variables)))

    def close(self) -> None:
        """Caches keep symbols, which must not keep the trace."""
        super().close()
        self.is_running = False
        del self.as_unknown

    def before_run(self, key: object) -> None:
        """Raises if the key of a graph that is about to be evaluated has symbols."""
        for size in sizes_in(key):
            self.pin(size)
            raise Abandoned


class Size(Symbol):
    """It stands for a Python int. One that outlives its trace, as in a log record, acts as the example's."""

    __slots__ = ()
    formulas: Sizes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        self.formulas.pin(self)
        return self.values[0]

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __str__(self) -> str:
        return str(self.pinned())

    def __hash__(self) -> int:
        """Our own caches go by identity. Any other would keep the symbol, and what was made with it."""
        if is_in(sys._getframe(1), ("vkfuse.", "vkfuse_plan.")):
            return super().__hash__()
        if not self.formulas.is_running:
            return hash(self.values[0])
        self.formulas.pin(self)
        raise Abandoned

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Any:
        return np.asarray(self.pinned(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, (self.__index__(),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)
        return getattr(self.pinned(), name)

    def pinned(self) -> Any:
        return self.__class__(self.__index__())

    def as_scalar(self, dtype: DType) -> Any:
        limits = np.iinfo(dtype if dtypes.kind_of(dtype) in "iu" else dtypes.INT64)
        is_live = not self.formulas.is_closed and limits.min <= self <= limits.max
        return self.formulas.as_unknown(self, int) if is_live else self.pinned()


class NumPySize(Size):
    """It stands for one of NumPy's integers, whose value is `plain`."""

    __slots__ = ("dtype", "plain")
    shape, ndim, size = (), 0, 1

    def __init__(self, plain: Size, dtype: DType) -> None:
        super().__init__(plain.formulas, plain.name, plain.values)
        self.plain, self.dtype = plain, dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def item(self) -> Size:
        return self.plain

    def as_scalar(self, dtype: DType) -> Any:
        return self.plain.as_scalar(dtype)


# The types of what is, or stands for, a Python int.
INTS = frozenset({int, Size})


def as_index(n: Any) -> Any:
    """`operator.index`, which lets a symbol through."""
    if type(n) is int:
        return n
    if not issubclass(type(n), Size) or n.formulas.is_closed:
        return operator.index(n)
    return n if type(n) is Size else n.plain


def float_of(function: Callable[[int], float], n: Any) -> float:
    """`function(n)` as an operand in a graph, without pinning `n`."""
    return cast(float, n.formulas.as_unknown(n, function)) if type(n) is Size else function(n)


def sizes_in(part: Any) -> list[Size]:
    """The symbols in nested tuples and in the attributes of nodes."""
    if isinstance(part, Size):
        return [part]
    items = part if isinstance(part, tuple) else [getattr(part, x) for x in getattr(part, "__struct_fields__", ())]
    return [size for each in items if type(each) is not int for size in sizes_in(each)]


def _beside_others(name: str) -> Callable[..., Any]:
    inherited = getattr(Symbol, name)

    def method(self: Size, *others: Any) -> Any:
        if any(type(each) is NumPySize or hasattr(type(each), "as_operand") for each in others):  # one of our arrays
            return NotImplemented
        return inherited(self, *others)

    return method


def _in_dtype(name: str) -> Callable[..., Any]:
    def method(self: NumPySize, *others: Any) -> Any:
        if any(each is ... or hasattr(type(each), "as_operand") for each in others):
            return NotImplemented
        numbers = [each.plain if type(each) is NumPySize and each.dtype == self.dtype else each for each in others]
        limits = np.iinfo(self.dtype)
        if all(type(each) in INTS and limits.min <= each <= limits.max for each in numbers):
            result = getattr(self.plain, name)(*numbers)
            if type(result) is bool:
                return np.bool(result)
            if type(result) in INTS and limits.min <= result <= limits.max:
                return NumPySize(result, self.dtype) if type(result) is Size else self.dtype.type(result)
        return getattr(self.pinned(), name)(*others)

    return method


def _add_operators() -> None:
    arithmetic = "add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "and", "or", "xor", "lshift", "rshift"
    for name in (*arithmetic, *(f"r{each}" for each in arithmetic), "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Size, f"__{name}__", _beside_others(f"__{name}__"))
        setattr(NumPySize, f"__{name}__", _in_dtype(f"__{name}__"))


_add_operators()

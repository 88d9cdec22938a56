"""`x[mask]` under `jit`, where the number of its elements is not known. It can be computed with and assigned back."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from vkfuse._array import Array, wrap
from vkfuse._conversion import as_array
from vkfuse._core.live_nodes import are_equal
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph
from vkfuse_plan.errors import TracingError
from vkfuse_plan.graph import Node

UNCOUNTED = (
    "jit: the length of x[mask] depends on the arguments, so it only takes operators and NumPy's ufuncs, and can only "
    "be assigned through the same mask: use vf.where"
)


class Masked(Array):
    """`rows` is what it would be if all of the mask were true. `axis` is the mask's there, from the end."""

    __slots__ = ("axis", "mask", "rows")

    def __init__(self, rows: Array, mask: Node, axis: int) -> None:
        self.rows, self.mask, self.axis = rows, mask, axis
        self.alias, self.is_scalar, self.element_strides, self.made_in = None, False, None, tracing.get()

    @property
    def node(self) -> Node:  # type: ignore[override]
        raise TracingError(UNCOUNTED)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rows.dtype

    def rows_for(self, mask: Node, axis: int) -> Array:
        if axis != self.axis or not are_equal(mask, self.mask):
            raise TracingError(UNCOUNTED)
        return self.rows

    def _operand(self, x: Any) -> Any:
        """The rows that the mask leaves out become ones, so that no error or gradient comes of them."""
        if type(x) is Masked:
            rows = x.rows_for(self.mask, self.axis)
            column = graph.reshape(self.mask, (self.mask.size, *[1] * (-1 - self.axis)))
            return wrap(graph.where(column, rows.node, graph.constant(1, rows.dtype)), rows)
        shape = (x if isinstance(x, Array) else np.asarray(x) if np.isscalar(x) else as_array(x)).shape
        if len(shape) >= -self.axis and shape[self.axis] != 1:
            raise TracingError(UNCOUNTED)
        return x

    def apply(self, function: Callable[..., Any], *operands: Any) -> "Masked":
        return Masked(function(*map(self._operand, operands)), self.mask, self.axis)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.signature or ufunc.nout > 1:
            raise TracingError(UNCOUNTED)
        return self.apply(ufunc, *inputs)

    def astype(self, *args: Any, **options: Any) -> Array:
        if self.rows.astype(*args, **options) is self.rows:
            return self
        return self.apply(lambda rows: rows.astype(*args, **options), self)


def _forward(name: str) -> Callable[..., Masked]:
    return lambda self, *others: self.apply(getattr(operator, f"__{name}__"), self, *others)


def _reflected(name: str) -> Callable[..., Masked]:
    return lambda self, other: self.apply(getattr(operator, f"__{name}__"), other, self)


def _in_place(name: str) -> Callable[..., Masked]:
    def method(self: Masked, other: Any) -> Masked:
        self.rows = _forward(f"i{name}")(self, other).rows
        return self

    return method


def _add_operators() -> None:
    for name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Masked, f"__{name}__", _forward(name))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
        for prefix, form in (("", _forward), ("r", _reflected), ("i", _in_place)):
            setattr(Masked, f"__{prefix}{name}__", form(name))


_add_operators()

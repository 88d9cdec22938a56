"""What a traced function gets in the place of a Python float, and of what Python would make of it."""

import operator
import sys
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import numpy as np

from vkfuse._array import Array, wrap
from vkfuse._core.callers import is_in
from vkfuse._core.history import clock
from vkfuse._core.tracing import Tracer, tracing
from vkfuse._core.trees import Outline, flatten, leaves_of, mapped_in_sequences, unflatten
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.graph import Node, Unknown


class LiveNumber(Array):
    """Among numbers, each call does the arithmetic again on the host, by Python's rules."""

    __slots__ = ("number", "tracer")
    sample: ClassVar[float]

    def __init__(self, tracer: Tracer, number: int, node: Node) -> None:
        super().__init__(node, clock.now)
        self.tracer = self.made_in = tracer
        self.number = number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the user's `isinstance(2 * dt, float)` has the answer that it has without `jit`."""
        return type(self if is_in(sys._getframe(1), ("vkfuse.", "vkfuse_plan.", "numpy.")) else self.sample)

    def on_host(self, function: Callable[..., Any], *operands: Any) -> Array | None:
        """None unless all operands are numbers."""
        tracer = self.tracer
        if not all(x.tracer is tracer if isinstance(x, LiveNumber) else isinstance(x, int | float) for x in operands):
            return None
        with np.errstate(all="ignore"):
            sample = function(*(x.sample if isinstance(x, LiveNumber) else x.__class__(1) for x in operands))
        if isinstance(sample, tuple):
            return None
        if function is operator.pow and type(sample) is int:
            exponent = Unknown(tracer, x.number) if isinstance(x := operands[1], LiveNumber) else x
            sample = 1.0 if graph.require(operator.lt, exponent, 0) else 1
        number = tracer.step(function, *(x.number if isinstance(x, LiveNumber) else tracer.fixed(x) for x in operands))
        if type(sample) is float:
            return LiveFloat(tracer, number)
        node = tracer.scalar(number, np.dtype(type(sample)))
        if isinstance(sample, int):
            return (LiveBool if type(sample) is bool else LiveInt)(tracer, number, node)
        return wrap(node)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        result = self.on_host(ufunc, *inputs) if method == "__call__" and not options else None
        return super().__array_ufunc__(ufunc, method, *inputs, **options) if result is None else result

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Among numbers alone, as in `np.clip(dt, 0, 1)`, NumPy takes a float for float64."""
        if function is np.result_type:
            return function(*[each.sample if isinstance(each, LiveNumber) else each for each in args])
        if not any(map(_is_array, leaves_of((args, kwargs)))):
            args, kwargs = tuple(map(_widened, args)), {name: _widened(each) for name, each in kwargs.items()}
        return super().__array_function__(function, types, args, kwargs)

    def __round__(self, ndigits: int | None = None) -> Array | int:
        result = None if ndigits is None else self.on_host(round, self, ndigits)
        return super().__round__(ndigits) if result is None else result

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


class LiveFloat(LiveNumber):
    """Beside arrays it is weak, as a float is.

    It is no subclass of `float`, whose value functions such as `math.sqrt` would take without asking.
    """

    __slots__ = ("_narrow", "_wide")
    sample = 1.0
    shape, ndim, size = (), 0, 1  # type: ignore[override]

    def __init__(self, tracer: Tracer, number: int) -> None:
        super().__init__(tracer, number, Node(ops.INPUT, (), (), dtypes.FLOAT32, Unknown(tracer, number, is_weak=True)))

    @property
    def node(self) -> Node:
        """As an array, it has the dtype that its value would get."""
        is_narrow = not dtypes.follows_numpy.get() and graph.require(dtypes.float32_holds, self.as_operand())
        return self._narrow if is_narrow else self._wide

    @node.setter
    def node(self, node: Node) -> None:
        self._narrow, self._wide = node, Node(ops.INPUT, (), (), dtypes.FLOAT64, node.attr)

    def as_operand(self) -> Unknown:
        assert type(self._narrow.attr) is Unknown
        return self._narrow.attr


class LiveBool(LiveNumber):
    __slots__ = ()
    sample = True


class LiveInt(LiveNumber):
    """Made of bools, as `1 - (t > 0)` is."""

    __slots__ = ()
    sample = 1


def holds_for(test: Callable[..., bool], *given: Any) -> bool:
    """`test(*given)`. Under `jit` it gets each call's floats, also in lists, and of arrays only the dtype."""
    if tracing.get() is None:
        return test(*given)
    leaves: list[Any] = []
    outline = flatten(given, leaves)
    return graph.require(_of_leaves, test, dtypes.follows_numpy.get(), outline, *map(_for_test, leaves))


def _for_test(x: Any) -> Any:
    if type(x) is LiveFloat:
        return x.as_operand()
    return np.empty(0, x.dtype) if isinstance(x, Array | np.ndarray) else x


def _of_leaves(test: Callable[..., bool], follows_numpy: bool, outline: Outline, *leaves: Any) -> bool:
    token = dtypes.follows_numpy.set(follows_numpy)
    try:
        return test(*unflatten(outline, iter(leaves)))
    finally:
        dtypes.follows_numpy.reset(token)


def _is_array(x: Any) -> bool:
    """Whether `x` would be an array without jit too."""
    if isinstance(x, Array):
        return type(x.node.attr) is not Unknown or not x.node.attr.is_scalar
    return isinstance(x, np.ndarray | np.generic)


def _widened(x: Any) -> Any:
    return mapped_in_sequences(lambda each: each.astype(dtypes.FLOAT64) if type(each) is LiveFloat else each, x)

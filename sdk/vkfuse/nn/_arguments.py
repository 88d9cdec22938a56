"""Reading and checking the arguments of a layer."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import as_array, asarray, holds_arrays, on_host
from vkfuse._functions.products import as_number, real_dtypes
from vkfuse._traced_numbers import LiveFloat
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape

Lengths: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

# What the axes after the channels are called, by their number.
AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class Operands:
    """A layer's input and parameters. The result has their common floating dtype, and is computed in `working`."""

    def __init__(self, name: str, input: Like, **others: "Like | None") -> None:
        self.name = name
        self.input = first = input if type(input) is Array else asarray(input)
        numbers = {key: each for key, each in others.items() if type(each) in (int, float, LiveFloat)}
        arrays = {key: as_array(each, first) for key, each in others.items() if each is not None and key not in numbers}
        self.dtype, self.working = real_dtypes(name, first, *arrays.values())
        # Python's numbers are weak, as they are in arithmetic.
        self.others = arrays | {key: wrap(self.number(key, each), each) for key, each in numbers.items()}
        self.x = graph.cast(first.node, self.working)

    def needed(self, key: str, dtype: DType) -> Node:
        if key not in self.others:
            raise TypeError(f"{self.name}: {key} must be an array, not None")
        return graph.cast(self.others[key].node, dtype)

    def parameter(self, key: str, shape: Shape, laid_out: Shape | None = None) -> Node | None:
        """The parameter in the working dtype, if it was given. It must have `shape`."""
        if (found := self.others.get(key)) is None:
            return None
        if found.shape != shape:
            raise ValueError(f"{self.name}: {key} has shape {found.shape}, but input {self.x.shape} needs {shape}")
        return graph.cast(found.node if laid_out is None else graph.reshape(found.node, laid_out), self.working)

    def number(self, key: str, value: "Like | None") -> Node:
        if value is None:
            raise TypeError(f"{self.name}: {key} must be a number, not None")
        return as_number(f"{self.name}: {key}", value, self.working)

    def share(self, key: str, value: Like) -> Node:
        """A number from 0 to 1."""
        node, what = self.number(key, value), f"{self.name}: {key}"

        def check(number: Any) -> None:
            if not 0 <= float(number) <= 1:
                raise ValueError(f"{what} must lie between 0 and 1, not {number}")

        if type(value) is LiveFloat:
            value.tracer.step(check, value.number)
        elif not isinstance(value, Array):
            check(value)
        return node

    def result(self, node: Node) -> Array:
        return wrap(graph.cast(node, self.dtype), self.input, *self.others.values())


def delivered(name: str, y: Array, input: Like, inplace: bool) -> Array:
    """`y`, which with `inplace` is also written to the caller's own array."""
    if not inplace:
        return y
    if not isinstance(input, Array | np.ndarray):
        raise TypeError(
            f"{name}: cannot write in place to a {type(input).__name__}: leave out inplace, and use the result"
        )
    if y.dtype != input.dtype:
        raise TypeError(f"{name}: a {y.dtype} result does not fit in place into {input.dtype}")
    input[...] = y
    return input if isinstance(input, Array) else y


def lengths(name: str, key: str, value: Lengths, least: int = 1, count: int = 2) -> Shape:
    """One whole number for each of `count` axes."""
    try:
        found = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise TypeError(f"{name}: {key} takes whole numbers, not {value!r}") from None
    if len(found) not in (1, count) or min(found) < least:
        raise ValueError(f"{name}: {key} must be one or {count} numbers of at least {least}, not {value!r}")
    return found * (count // len(found))


def image_size(name: str, shape: Shape, rank: int) -> Shape:
    if len(shape) not in (rank + 1, rank + 2):
        raise ValueError(f"{name}: input {shape} must be (batch, channels, {AXES[rank]}), with or without the batch")
    return shape[-rank:]


def checked_indices(name: str, indices: Like, n: int, ignored: int | None = None) -> tuple[Array, Node | None]:
    """Indices from 0 to `n - 1`, or `ignored`. Those on the host are checked at once, others by the node."""
    values = asarray(indices) if holds_arrays(indices) else on_host(indices)
    if dtypes.kind_of(values.dtype) not in "iu" and values.size:
        raise TypeError(f"{name}: takes integers as indices, not {values.dtype}")
    if not isinstance(values, Array):
        if (stray := values[((values < 0) | (values >= n)) & (values != ignored)]).size:
            raise IndexError(f"{name}: " + ops.FAULTS["index"][1].format(found=stray[0], size=n))
        return asarray(values, dtypes.INT64), None
    if not values.size:
        return values.astype(dtypes.INT64), None
    wide, axes = graph.cast(values.node, dtypes.INT64), tuple(range(values.ndim))
    is_stray = apply("greater_equal", graph.cast(wide, dtypes.UINT64), n)
    if ignored is not None:
        is_stray = apply("bitwise_and", is_stray, apply("not_equal", wide, ignored))
    found = graph.reduce("max", graph.where(is_stray, wide, -(1 << 63)), axes)
    return wrap(wide, values), graph.check(graph.reduce("max", is_stray, axes), "index", found, n)

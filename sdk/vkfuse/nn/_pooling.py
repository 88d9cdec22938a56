"""Pooling over height and width."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._core.tape import with_gradient
from vkfuse.nn._arguments import Lengths, Operands, image_size, lengths
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions import convolution, indexed
from vkfuse_plan.graph import Node, Operand, apply
from vkfuse_plan.layout import Layout
from vkfuse_plan.plan import Window

# Up to this many taps, one thread does best to take a whole window, as a chain of elementwise steps.
_FEW_TAPS = 16
_BINARY = {"max": "maximum", "min": "minimum", "sum": "add"}


class _Sweep(NamedTuple):
    """Windows along one axis of `length`."""

    length: int
    taps: int
    stride: int
    padding: int
    dilation: int
    outputs: int

    @property
    def overhangs(self) -> bool:
        return self.padding > 0 or (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation >= self.length

    @property
    def tiles(self) -> bool:
        return self.taps == self.stride and not self.padding and self.taps * self.outputs == self.length


def _sweeps(
    name: str, x: Node, kernel: Lengths, stride: Lengths | None, padding: Lengths, dilation: Lengths, ceil_mode: bool
) -> list[_Sweep]:
    is_default = stride is None or (isinstance(stride, Sequence) and not stride)
    image, taps = image_size(name, x.shape), lengths(name, "kernel_size", kernel)
    strides = taps if stride is None or is_default else lengths(name, "stride", stride)
    given = image, taps, strides, lengths(name, "padding", padding, 0), lengths(name, "dilation", dilation)
    sweeps = []
    for length, count, step, pad, gap in zip(*given, strict=True):
        span = (count - 1) * gap + 1
        if 2 * pad > count:
            raise ValueError(f"{name}: padding {padding} must be at most half of kernel_size {kernel}")
        outputs = (length + 2 * pad - span + (step - 1) * bool(ceil_mode)) // step + 1
        outputs -= (outputs - 1) * step >= length + pad  # the last window has to start within the image
        if outputs < 1 or not length:
            raise ValueError(f"{name}: the kernel spans {span}, more than the padded input's {length + 2 * pad}")
        sweeps.append(_Sweep(length, count, step, pad, gap, outputs))
    return sweeps


class _Windows:
    """What lies under taps of all windows, over (taps down, taps along, planes, rows, columns)."""

    def __init__(self, x: Node, sweeps: Sequence[_Sweep]) -> None:
        self._x = x
        self._sweeps = down, along = sweeps
        self.shape = (*x.shape[:-2], down.outputs, along.outputs)
        self._is_unrolled = down.taps * along.taps <= _FEW_TAPS
        taps = (1, 1) if self._is_unrolled else (down.taps, along.taps)
        self._space = (*taps, math.prod(x.shape[:-2]), down.outputs, along.outputs)
        width, area = along.length, down.length * along.length
        strides = down.dilation * width, along.dilation, area, down.stride * width, along.stride
        self._addresses = layout.strided(self._space, strides)
        self.index_dtype = indexed.address_dtype(2 * max(x.size, layout.extent(self._addresses)[1]))
        self._first_addresses = self._positions(self._addresses)
        self._is_within: dict[tuple[int, int], Node] = {}

    def _positions(self, seen_as: Layout) -> Node:
        return graph.view(graph.positions(layout.extent(seen_as)[1] + 1, self.index_dtype), seen_as)

    def _shift(self, tap: tuple[int, int]) -> int:
        row, column = (index * each.dilation - each.padding for index, each in zip(tap, self._sweeps, strict=True))
        return row * self._sweeps[1].length + column

    def address(self, tap: tuple[int, int]) -> Node:
        return apply("add", self._first_addresses, self._shift(tap))

    def _within(self, axis: int, index: int) -> Node:
        if (axis, index) not in self._is_within:
            sweep, strides = self._sweeps[axis], [0] * 5
            strides[axis], strides[3 + axis] = sweep.dilation, sweep.stride
            shape = [n if stride else 1 for n, stride in zip(self._space, strides, strict=True)]
            place = apply(
                "add", self._positions(layout.strided(shape, strides)), index * sweep.dilation - sweep.padding
            )
            unsigned = graph.cast(place, np.dtype(f"u{self.index_dtype.itemsize}"))  # places before the image wrap
            self._is_within[axis, index] = apply("less", unsigned, sweep.length)
        return self._is_within[axis, index]

    def inside(self, tap: tuple[int, int], node: Node, otherwise: Operand) -> Node:
        tests = [self._within(axis, tap[axis]) for axis in (0, 1) if self._sweeps[axis].overhangs]
        if not tests:
            return node
        return graph.where(functools.reduce(functools.partial(apply, "bitwise_and"), tests), node, otherwise)

    def values(self, tap: tuple[int, int], padding: Operand) -> Node:
        if any(each.overhangs for each in self._sweeps):
            return self.inside(tap, indexed.take(self._x, self.address(tap)), padding)
        return graph.view(self._x, self._addresses._replace(offset=self._shift(tap)))

    def beside(self, pooled: Node) -> Node:
        return graph.reshape(pooled, self._space[2:])

    def fold(self, op: str, term: Callable[[tuple[int, int]], Node], dtype: DType) -> Node:
        if 0 in self.shape:
            return graph.full(self.shape, 0, dtype)
        if not self._is_unrolled:
            return graph.reshape(graph.reduce(op, term((0, 0)), (0, 1)), self.shape)
        terms = map(term, itertools.product(range(self._sweeps[0].taps), range(self._sweeps[1].taps)))
        return graph.reshape(functools.reduce(functools.partial(apply, _BINARY[op]), terms), self.shape)


def _lowest(dtype: DType) -> float:
    if dtypes.kind_of(dtype) == "c":
        raise TypeError(f"max_pool2d: takes real numbers, not {dtype}")
    return -math.inf if dtypes.kind_of(dtype) == "f" else dtypes.kind_of(dtype) == "i" and np.iinfo(dtype).min


def _winners(x: Node, sweeps: Sequence[_Sweep], largest: Node) -> Node:
    """The address of each window's first largest element."""
    windows = _Windows(x, sweeps)

    def address_if_largest(tap: tuple[int, int]) -> Node:
        value = windows.values(tap, False)
        wins = apply("bitwise_or", apply("equal", value, windows.beside(largest)), apply("isnan", value))
        return windows.inside(tap, graph.where(wins, windows.address(tap), x.size), x.size)

    return windows.fold("min", address_if_largest, windows.index_dtype)


@overload
def max_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def max_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = ...,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
def max_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, dilation: Lengths = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Array | tuple[Array, Array]:  # fmt: skip
    """The first of equal elements wins a window: it gets the gradient, and its place in its plane is the index."""
    images = asarray(input)
    x, lowest = images.node, _lowest(images.dtype)
    sweeps = _sweeps("max_pool2d", x, kernel_size, stride, padding, dilation, ceil_mode)
    windows = _Windows(x, sweeps)

    def gradient(g: Node, out: Node, x: Node) -> list[Node]:
        zeros, overlap = graph.full(x.shape, 0, x.dtype), any((s.taps - 1) * s.dilation >= s.stride for s in sweeps)
        return [indexed.put(zeros, _winners(x, sweeps, out), g, "add" if overlap else "unique") if x.size else zeros]

    largest = with_gradient(windows.fold("max", lambda tap: windows.values(tap, lowest), x.dtype), [x], gradient)
    if not return_indices:
        return wrap(largest, images)
    places = apply("remainder", _winners(x, sweeps, largest), math.prod(x.shape[-2:]))
    return wrap(largest, images), wrap(graph.cast(places, dtypes.INT64), images)


def _picked_sums(x: Node, axis: int, places: NDArray[Any], is_own: NDArray[Any]) -> Node:
    """Over the columns of `places`, then the other axes: the sum of what each names along `axis`, where `is_own`."""
    index = asarray(places.clip(0, x.shape[axis] - 1)).node
    taken = indexed.gather(graph.move_axis(x, axis, 0), [index], check=False)
    counts = asarray(is_own.reshape(places.shape + (1,) * (len(x.shape) - 1))).node
    return graph.reduce("sum", graph.where(counts, taken, 0), (0,))


def _spread_along(pooled: Node, axis: int, sweep: _Sweep) -> Node:
    """For each element of an axis, the sum of `pooled` over the windows that cover it."""
    at = np.arange(sweep.length) + sweep.padding
    windows = np.minimum(at // sweep.stride, sweep.outputs - 1)
    windows = windows - np.arange(min(-(-sweep.taps // sweep.stride), sweep.outputs))[:, None]
    covers = (windows >= 0) & (at - windows * sweep.stride < sweep.taps)
    return graph.move_axis(_picked_sums(pooled, axis, windows, covers), 0, axis)


def _window_sums(x: Node, sweeps: Sequence[_Sweep]) -> Node:
    windows, (down, along), planes = _Windows(x, sweeps), sweeps, math.prod(x.shape[:-2])

    def gradient(g: Node, _: Node, x: Node) -> list[Node]:
        if down.tiles and along.tiles:
            apart = graph.reshape(g, (planes, down.outputs, 1, along.outputs, 1))
            spread = graph.broadcast_to(apart, (planes, down.outputs, down.taps, along.outputs, along.taps))
        elif down.taps * along.taps > _FEW_TAPS:  # a convolution would try every tap for every element
            rank = len(g.shape)
            spread = _spread_along(_spread_along(g, rank - 1, along), rank - 2, down)
        else:
            spread = convolution.transposed(
                graph.reshape(g, (planes, 1, 1, down.outputs, along.outputs)),
                graph.full((1, 1, 1, down.taps, along.taps), 1, x.dtype),
                [Window(each.stride, each.padding, 1) for each in sweeps],
                x.shape[-2:],
            )
        return [graph.reshape(spread, x.shape)]

    return with_gradient(windows.fold("sum", lambda tap: windows.values(tap, 0), x.dtype), [x], gradient)


def _covered(sweep: _Sweep, with_padding: bool, dtype: DType) -> Node:
    """How much of the image, or of the padded image, each window covers."""
    margin = sweep.padding if with_padding else 0
    if margin == sweep.padding and (sweep.outputs - 1) * sweep.stride + sweep.taps <= sweep.length + 2 * margin:
        return graph.constant(sweep.taps, dtype)
    starts = apply("subtract", apply("multiply", graph.positions(sweep.outputs), sweep.stride), sweep.padding)
    ends = apply("minimum", apply("add", starts, sweep.taps), sweep.length + margin)
    return graph.cast(apply("subtract", ends, apply("maximum", starts, -margin)), dtype)


def avg_pool2d(
    input: Like, kernel_size: Lengths, stride: Lengths | None = None, padding: Lengths = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Array:  # fmt: skip
    given = Operands("avg_pool2d", input)
    sweeps = _sweeps("avg_pool2d", given.x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override is None:
        rows, columns = (_covered(each, count_include_pad, given.working) for each in sweeps)
        divisor = apply("multiply", graph.reshape(rows, (rows.size, 1)), columns)
    elif operator.index(divisor_override):
        divisor = graph.constant(operator.index(divisor_override), given.working)
    else:
        raise ValueError("avg_pool2d: divisor_override must not be 0")
    return given.result(apply("divide", _window_sums(given.x, sweeps), divisor))


def _means_along(x: Node, axis: int, count: int) -> Node:
    """The means of `count` stretches that cover an axis as evenly as whole elements can."""
    n, rank = x.shape[axis], len(x.shape)
    starts, ends = np.arange(count) * n // count, -(-np.arange(1, count + 1) * n // count)
    places = starts + np.arange((ends - starts).max())[:, None]
    sizes = asarray((ends - starts).reshape(count, *[1] * (rank - 1)), x.dtype).node
    return graph.move_axis(apply("divide", _picked_sums(x, axis, places, places < ends), sizes), 0, axis)


def adaptive_avg_pool2d(input: Like, output_size: SupportsIndex | Sequence[SupportsIndex | None]) -> Array:
    """A length of None stays as it is."""
    name = "adaptive_avg_pool2d"
    given = Operands(name, input)
    x, image = given.x, image_size(name, given.x.shape)
    if 0 in image:
        raise ValueError(f"{name}: the images of input {x.shape} are empty")
    if isinstance(output_size, Sequence) and len(output_size) == 2:
        output_size = [n if wanted is None else wanted for n, wanted in zip(image, output_size, strict=True)]
    size = lengths(name, "output_size", output_size)  # type: ignore[arg-type]
    if not any(map(operator.mod, image, size)):
        return avg_pool2d(given.input, list(map(operator.floordiv, image, size)))
    rank = len(x.shape)
    return given.result(_means_along(_means_along(x, rank - 2, size[0]), rank - 1, size[1]))

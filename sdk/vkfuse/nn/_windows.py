"""The largest element and the sum of each window that slides over the last axes of an array."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse._conversion import asarray
from vkfuse._core.tape import with_gradient
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.attributes import Within
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions import convolution, indexed
from vkfuse_plan.graph import Node, Operand, apply
from vkfuse_plan.plan import Window

# Up to this many taps, one thread does best to take a whole window, as a chain of elementwise steps.
_FEW_TAPS = 16
_BINARY = {"max": "maximum", "min": "minimum", "sum": "add"}

_Tap: TypeAlias = tuple[int, ...]


class Sweep(NamedTuple):
    """Windows along one axis of `length`, which is padded `before` and `after`."""

    length: int
    taps: int
    stride: int
    before: int
    after: int
    dilation: int
    outputs: int

    @classmethod
    def fitted(
        cls, name: str, length: int, taps: int, stride: int, before: int, after: int, dilation: int, ceil_mode: bool
    ) -> "Sweep":
        """As many windows as fit. With `ceil_mode`, the last may pass the padding if it starts before that."""
        span, padded = (taps - 1) * dilation + 1, before + length + after
        outputs = (padded - span + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode and (outputs - 1) * stride >= before + length:
            outputs -= 1
        if outputs < 1 or not length:
            raise ValueError(f"{name}: the kernel spans {span}, more than the padded input's {padded}")
        return cls(length, taps, stride, before, after, dilation, outputs)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def end(self) -> int:
        """The place after the last window."""
        return (self.outputs - 1) * self.stride + self.span - self.before

    @property
    def overhangs(self) -> bool:
        return self.before > 0 or self.end > self.length

    @property
    def tiles(self) -> bool:
        return self.taps == self.stride and not self.before and self.taps * self.outputs == self.length


class _Windows:
    """What lies under taps of all windows, over (*taps, planes, *outputs)."""

    def __init__(self, x: Node, sweeps: Sequence[Sweep]) -> None:
        self._x, self._sweeps, rank = x, sweeps, len(sweeps)
        taps, outputs = [each.taps for each in sweeps], [each.outputs for each in sweeps]
        self.shape = (*x.shape[:-rank], *outputs)
        self._is_unrolled = math.prod(taps) <= _FEW_TAPS
        self._space = (*([1] * rank if self._is_unrolled else taps), math.prod(x.shape[:-rank]), *outputs)
        area, *self._steps = (math.prod(each.length for each in sweeps[axis:]) for axis in range(rank + 1))
        of_taps = (each.dilation * step for each, step in zip(sweeps, self._steps, strict=True))
        of_outputs = (each.stride * step for each, step in zip(sweeps, self._steps, strict=True))
        self._addresses = layout.strided(self._space, (*of_taps, area, *of_outputs))
        self.index_dtype = indexed.address_dtype(2 * max(x.size, layout.extent(self._addresses)[1]))
        self._plane = Within(area)
        planes = self._positions([*[0] * rank, area, *[0] * rank])
        strides = self._addresses.strides
        self._first_addresses = apply("add", planes, self._positions([*strides[:rank], 0, *strides[rank + 1 :]]))
        self._is_within: dict[tuple[int, int], Node] = {}

    def _positions(self, strides: Sequence[int]) -> Node:
        """Only as large as the axes along which they vary."""
        seen_as = layout.strided([n if stride else 1 for n, stride in zip(self._space, strides, strict=True)], strides)
        return graph.view(graph.positions(layout.extent(seen_as)[1] + 1, self.index_dtype), seen_as)

    def _shift(self, tap: _Tap) -> int:
        places = (index * each.dilation - each.before for index, each in zip(tap, self._sweeps, strict=True))
        return sum(map(operator.mul, places, self._steps))

    def address(self, tap: _Tap) -> Node:
        return apply("add", self._first_addresses, self._shift(tap))

    def _within(self, axis: int, index: int) -> Node:
        if (axis, index) not in self._is_within:
            sweep, strides = self._sweeps[axis], [0] * len(self._space)
            strides[axis], strides[axis - len(self._sweeps)] = sweep.dilation, sweep.stride
            place = apply("add", self._positions(strides), index * sweep.dilation - sweep.before)
            unsigned = graph.cast(place, np.dtype(f"u{self.index_dtype.itemsize}"))  # places before the image wrap
            self._is_within[axis, index] = apply("less", unsigned, sweep.length)
        return self._is_within[axis, index]

    def inside(self, tap: _Tap, node: Node, otherwise: Operand) -> Node:
        tests = [self._within(axis, tap[axis]) for axis, each in enumerate(self._sweeps) if each.overhangs]
        if not tests:
            return node
        return graph.where(functools.reduce(functools.partial(apply, "bitwise_and"), tests), node, otherwise)

    def values(self, tap: _Tap, padding: Operand) -> Node:
        if any(each.overhangs for each in self._sweeps):
            return self.inside(tap, indexed.take(self._x, self.address(tap), self._plane), padding)
        return graph.view(self._x, self._addresses._replace(offset=self._shift(tap)))

    def beside(self, pooled: Node) -> Node:
        return graph.reshape(pooled, self._space[len(self._sweeps) :])

    def fold(self, op: str, term: Callable[[_Tap], Node], dtype: DType) -> Node:
        if 0 in self.shape:
            return graph.full(self.shape, 0, dtype)
        if not self._is_unrolled:
            rank = len(self._sweeps)
            return graph.reshape(graph.reduce(op, term((0,) * rank), tuple(range(rank))), self.shape)
        terms = map(term, itertools.product(*(range(each.taps) for each in self._sweeps)))
        return graph.reshape(functools.reduce(functools.partial(apply, _BINARY[op]), terms), self.shape)


def winners(x: Node, sweeps: Sequence[Sweep], largest: Node) -> Node:
    """The address of each window's first largest element."""
    windows = _Windows(x, sweeps)

    def address_if_largest(tap: _Tap) -> Node:
        value = windows.values(tap, False)
        wins = apply("bitwise_or", apply("equal", value, windows.beside(largest)), apply("isnan", value))
        return windows.inside(tap, graph.where(wins, windows.address(tap), x.size), x.size)

    return windows.fold("min", address_if_largest, windows.index_dtype)


def window_maxima(x: Node, sweeps: Sequence[Sweep]) -> Node:
    windows, kind = _Windows(x, sweeps), dtypes.kind_of(x.dtype)
    lowest = -math.inf if kind == "f" else kind == "i" and np.iinfo(x.dtype).min

    def gradient(g: Node, out: Node, x: Node) -> list[Node]:
        zeros, overlap = graph.full(x.shape, 0, x.dtype), any(each.span > each.stride for each in sweeps)
        return [indexed.put(zeros, winners(x, sweeps, out), g, "add" if overlap else "unique") if x.size else zeros]

    return with_gradient(windows.fold("max", lambda tap: windows.values(tap, lowest), x.dtype), [x], gradient)


def picked_sums(x: Node, axis: int, places: NDArray[Any], is_own: NDArray[Any]) -> Node:
    """Over the columns of `places`, then the other axes: the sum of what each names along `axis`, where `is_own`."""
    index = asarray(places.clip(0, x.shape[axis] - 1)).node
    taken = indexed.gather(graph.move_axis(x, axis, 0), [index], check=False)
    counts = asarray(is_own.reshape(places.shape + (1,) * (len(x.shape) - 1))).node
    return graph.reduce("sum", graph.where(counts, taken, 0), (0,))


def _spread_along(pooled: Node, axis: int, sweep: Sweep) -> Node:
    """For each element of an axis, the sum of `pooled` over the windows that cover it."""
    at = np.arange(sweep.length) + sweep.before
    windows = np.minimum(at // sweep.stride, sweep.outputs - 1)
    windows = windows - np.arange(min(-(-sweep.span // sweep.stride), sweep.outputs))[:, None]
    tap, between = np.divmod(at - windows * sweep.stride, sweep.dilation)
    covers = (windows >= 0) & (tap < sweep.taps) & (between == 0)
    return graph.move_axis(picked_sums(pooled, axis, windows, covers), 0, axis)


def window_sums(x: Node, sweeps: Sequence[Sweep]) -> Node:
    windows, first = _Windows(x, sweeps), len(x.shape) - len(sweeps)
    planes, taps = math.prod(x.shape[:first]), [each.taps for each in sweeps]

    def gradient(g: Node, _: Node, x: Node) -> list[Node]:
        if all(each.tiles for each in sweeps):
            apart = graph.reshape(g, (planes, *(n for each in sweeps for n in (each.outputs, 1))))
            g = graph.broadcast_to(apart, (planes, *(n for each in sweeps for n in (each.outputs, each.taps))))
        elif len(sweeps) != 2 or math.prod(taps) > _FEW_TAPS:  # a convolution would try every tap for every element
            for axis in reversed(range(len(sweeps))):
                g = _spread_along(g, first + axis, sweeps[axis])
        else:
            g = convolution.transposed(
                graph.reshape(g, (planes, 1, 1, *g.shape[first:])),
                graph.full((1, 1, 1, *taps), 1, x.dtype),
                [Window(each.stride, each.before, each.dilation) for each in sweeps],
                x.shape[first:],
            )
        return [graph.reshape(g, x.shape)]

    return with_gradient(windows.fold("sum", lambda tap: windows.values(tap, 0), x.dtype), [x], gradient)


def _covered(sweep: Sweep, with_padding: bool, dtype: DType) -> Node:
    """How many taps of each window lie on the image, or on the padded image."""
    low, high = (-sweep.before, sweep.length + sweep.after) if with_padding else (0, sweep.length)
    if low == -sweep.before and sweep.end <= high:
        return graph.constant(sweep.taps, dtype)
    starts = apply("subtract", apply("multiply", graph.positions(sweep.outputs), sweep.stride), sweep.before)

    def taps_before(place: int) -> Node:
        count = apply("subtract", place + sweep.dilation - 1, starts)
        count = count if sweep.dilation == 1 else apply("floor_divide", count, sweep.dilation)
        return apply("minimum", apply("maximum", count, 0), sweep.taps)

    return graph.cast(apply("subtract", taps_before(high), taps_before(low)), dtype)


def window_means(x: Node, sweeps: Sequence[Sweep], with_padding: bool) -> Node:
    counts = [_covered(each, with_padding, x.dtype) for each in sweeps]
    apart = (graph.reshape(each, (each.size, *[1] * later)) for later, each in enumerate(reversed(counts)))
    return apply("divide", window_sums(x, sweeps), functools.reduce(functools.partial(apply, "multiply"), apart))

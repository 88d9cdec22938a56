"""A window's sum or rank, a block at a time. The block is copied with its margins, and each tap is a view of that."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkfuse_plan import dtypes, plan
from vkfuse_plan.composites.windows import HIGHEST, NEGLIGIBLE, PAIRINGS, extremes, schedule
from vkfuse_plan.dtypes import DTYPES, DType, kind_of
from vkfuse_plan.expressions.borders import Folding
from vkfuse_plan.layout import Shape
from vkfuse_providers.cpu.blocks import Block, Threads, blocks, registers, shape_of
from vkfuse_providers.cpu.expression import Bound, Values
from vkfuse_providers.cpu.turns import checkpoint
from vkfuse_providers.selection import network

_BLOCK_NBYTES = 1 << 18
# Of all a block's windows side by side, as a rank needs them.
_WINDOWS_NBYTES = 1 << 22
# A block's rows are kept about so much longer than its other axes, for NumPy's inner loops.
_ROW_PREFERENCE = 16
# A network of NumPy's minima and maxima beats its partition for windows of up to so many bytes.
_MAX_NETWORK_NBYTES = 256
# A call of NumPy takes as long as a step for so many elements.
_CALL_STEPS = 4000


def _block_shape(shape: Shape, size: Shape, most: int) -> Shape:
    """Halves the axis that is longest beside its window until the block has at most `most` elements."""
    lengths, row = list(shape), len(shape) - 1
    while row and math.prod(shape[row:]) < _ROW_PREFERENCE:
        row -= 1
    scales = [(taps - 1 or 1 / most) + _ROW_PREFERENCE * (axis >= row) for axis, taps in enumerate(size)]
    while math.prod(lengths) > most:
        axis = max((each for each, n in enumerate(lengths) if n > 1), key=lambda each: lengths[each] / scales[each])
        lengths[axis] = -(-lengths[axis] // 2)
    return tuple(lengths)


class Windows:
    def __init__(self, group: plan.CompositeGroup) -> None:
        name, (self._x, *table), self._numbers, options, (self._result,) = group.signature()
        self._table = table[0] if table else None
        self._options: dict[str, Any] = dict(options)
        self._size: Shape = self._options.get("size") or table[0].shape
        self._is_sum, taps = name == "window_sum", math.prod(self._size)
        # Sums are always taken in float64, which needs no care about their length or their range.
        self._working = dtypes.FLOAT64 if self._is_sum else DTYPES[self._result.dtype]
        sorts, itemsize = self._options.get("rank", 0) > 0, self._working.itemsize
        most = max(min(_BLOCK_NBYTES, _WINDOWS_NBYTES // taps if sorts else _BLOCK_NBYTES) // itemsize, 1)
        self._lengths = _block_shape(self._x.shape, self._size, most)
        # Steps of an expression in all, and bytes for each thread.
        self.steps = (math.prod(self._x.shape) + _CALL_STEPS) * taps * (8 if sorts else 2)
        padded = math.prod(n + each - 1 for n, each in zip(self._lengths, self._size, strict=True))
        self.scratch_nbytes = 2 * itemsize * (padded + sorts * taps * most) + 8 * taps

    def _padded(self, x: Values, block: Block, outside: Values) -> Values:
        reaches = zip(block, self._options["before"], self._size, strict=True)
        ranges = [(part.start - lead, part.stop - lead + taps - 1) for part, lead, taps in reaches]
        inside = tuple(slice(max(start, 0), min(stop, n)) for (start, stop), n in zip(ranges, x.shape, strict=True))
        padded = registers.get(-1, tuple(stop - start for start, stop in ranges), self._working)
        at_edge = [axis for axis, part in enumerate(inside) if (part.start, part.stop) != ranges[axis]]
        if (border := self._options["border"]) == "constant":
            if at_edge:
                padded[...] = outside
            where = (slice(part.start - low, part.stop - low) for part, (low, _) in zip(inside, ranges, strict=True))
            padded[tuple(where)] = x[inside]
            return padded
        key: list[Any] = list(inside)
        for axis in at_edge:
            key[axis] = Folding.of(border, x.shape[axis]).sources(np, np.arange(*ranges[axis]), x.shape[axis])
        # Only with the indexed axes first does NumPy keep the order of all.
        order = at_edge + [axis for axis in range(x.ndim) if axis not in at_edge]
        picked = (*np.ix_(*(key[axis] for axis in at_edge)), *(key[axis] for axis in order[len(at_edge) :]))
        padded.transpose(order)[...] = x.transpose(order)[picked]
        return padded

    def _sum(self, weights: Values, divisor: Values | None, tap: Callable[[int], Values]) -> Values:
        order, shape = self._options["order"], tap(0).shape
        total, term = (registers.get(number, shape, self._working) for number in (-2, -3))
        first, count = schedule(order, weights.size)
        if first is None:
            total[...] = 0
        else:
            np.multiply(tap(first), weights[first], out=total)
        for number in np.flatnonzero(abs(weights) > NEGLIGIBLE).tolist() if order == "sparse" else range(count):
            values = tap(number)
            if order in PAIRINGS:
                values = getattr(np, PAIRINGS[order])(values, tap(weights.size - 1 - number), out=term)
            total += values if weights[number] == 1 else np.multiply(values, weights[number], out=term)
        if divisor is not None:
            total /= divisor
        dtype = DTYPES[self._result.dtype]
        return total if kind_of(dtype) == "f" or dtype == dtypes.UINT64 else total.astype(np.int64)

    def _rank(self, taps: Sequence[int], windows: Values, tap: Callable[[int], Values]) -> Values:
        rank, dtype = self._options["rank"], self._working
        lesser = np.fmin if kind_of(dtype) == "f" else np.minimum
        if not taps or rank >= len(taps):
            return np.array(extremes(dtype)[rank != HIGHEST], dtype)
        if rank in (0, HIGHEST):
            found = tap(taps[0]).copy()
            for number in taps[1:]:
                (np.maximum if rank else lesser)(found, tap(number), out=found)
            return found
        if len(taps) * dtype.itemsize > _MAX_NETWORK_NBYTES:
            return _partitioned(windows, None if len(taps) == math.prod(self._size) else taps, rank, dtype)
        (comparisons, place), held = network(len(taps), rank), [tap(number).copy() for number in taps]
        spare = np.empty_like(held[0])
        for low, high, needs_low, needs_high in comparisons:
            a, b = held[low], held[high]
            if needs_low:
                held[low], spare = lesser(a, b, out=spare), a
            if needs_high:
                np.maximum(a, b, out=b)
        return held[place]

    def __call__(self, threads: Threads, bound: Bound) -> None:
        x, size = bound.array(self._x.load, self._x.shape), self._size
        numbers = {name: bound.array(step) for name, step in self._numbers.items()}
        table = None if self._table is None else bound.array(self._table.load, size).ravel()
        out = bound.output(0, self._result.dtype, self._result.shape)
        taps = range(math.prod(size)) if table is None else np.flatnonzero(table).tolist()

        def run(block: Block) -> None:
            # The axes of the window, and then those of the block.
            windows = sliding_window_view(self._padded(x, block, numbers["outside"]), shape_of(block))
            tap = functools.partial(_tap, windows, size)
            if self._is_sum and table is not None:
                out[block] = self._sum(table.astype(self._working), numbers.get("divisor"), tap)
            else:
                out[block] = self._rank(taps, windows, tap)

        threads.each(run, blocks(x.shape, self._lengths))


def _tap(windows: Values, size: Shape, number: int) -> Values:
    if number % 64 == 63:
        checkpoint()
    index = []
    for n in reversed(size):
        number, digit = divmod(number, n)
        index.append(digit)
    found: Values = windows[tuple(index[::-1])]
    return found


def _partitioned(windows: Values, taps: Sequence[int] | None, rank: int, dtype: DType) -> Values:
    axes = windows.ndim // 2
    shape = windows.shape[axes:]
    # NumPy partitions bytes without its vector code.
    wide = dtypes.INT32 if dtype.itemsize < 4 else dtype
    rows = np.moveaxis(windows, range(axes), range(axes, 2 * axes)).astype(wide, order="C").reshape(*shape, -1)
    rows = rows if taps is None else rows.take(taps, axis=-1)
    rows.partition(rank)
    return rows[..., rank]

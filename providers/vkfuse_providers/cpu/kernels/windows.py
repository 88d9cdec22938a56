"""A window's sum or rank, a block at a time. The block is copied with its margins, and each tap is a view of that."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkfuse_plan import dtypes, layout, plan
from vkfuse_plan.composites.windows import HIGHEST, NEGLIGIBLE, PAIRINGS, extremes, schedule, truncated_to
from vkfuse_plan.dtypes import DTYPES, kind_of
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
# Nor is it used if the margins make a block so many times larger.
_MAX_WASTE = 2
_TAPS_BETWEEN_CHECKPOINTS = 64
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


class _Taps:
    """What lies under each tap of a block's windows, as one run of its padded copy.

    A run takes in the margins between the block's rows. That is wasted, but NumPy is far quicker without strides.
    """

    def __init__(self, padded: Values, size: Shape, shape: Shape) -> None:
        self._padded, self._flat, self._size, self.shape = padded, padded.reshape(-1), size, shape
        self._steps = layout.dense(padded.shape).strides
        self.span = layout.extent(layout.Layout(shape, self._steps))[1] + 1
        self._visits = 0

    def __getitem__(self, number: int) -> Values:
        self._visits, start = self._visits + 1, 0
        if self._visits % _TAPS_BETWEEN_CHECKPOINTS == 0:
            checkpoint()
        for n, step in zip(self._size[::-1], self._steps[::-1], strict=True):
            number, digit = divmod(number, n)
            start += digit * step
        return self._flat[start : start + self.span]

    def shaped(self, run: Values) -> Values:
        return np.ndarray(self.shape, run.dtype, run, 0, [step * run.itemsize for step in self._steps])

    def windows(self) -> Values:
        """With the axes of the block, and then those of a window."""
        return sliding_window_view(self._padded, self._size)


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
        most = min(most, math.prod(self._x.shape))
        self._lengths = _block_shape(self._x.shape, self._size, most)
        # Steps of an expression in all, and bytes for each thread.
        self.steps = (math.prod(self._x.shape) + _CALL_STEPS) * taps * (8 if sorts else 2)
        padded = math.prod(n + each - 1 for n, each in zip(self._lengths, self._size, strict=True))
        self.scratch_nbytes = 4 * itemsize * padded + 2 * max(itemsize, 4) * sorts * taps * most + 48 * taps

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

    def _sum(self, taps: _Taps, weights: Values, divisor: Values | None) -> Values:
        order = self._options["order"]
        total, term = (registers.get(number, (taps.span,), self._working) for number in (-2, -3))
        first, count = schedule(order, weights.size)
        if first is None:
            total[...] = 0
        else:
            np.multiply(taps[first], weights[first], out=total)
        for number in np.flatnonzero(abs(weights) > NEGLIGIBLE).tolist() if order == "sparse" else range(count):
            values = taps[number]
            if order in PAIRINGS:
                values = getattr(np, PAIRINGS[order])(values, taps[weights.size - 1 - number], out=term)
            total += values if weights[number] == 1 else np.multiply(values, weights[number], out=term)
        if divisor is not None:
            total /= divisor
        return taps.shaped(total.astype(truncated_to(DTYPES[self._result.dtype]), copy=False))

    def _rank(self, taps: _Taps, chosen: Sequence[int]) -> Values:
        rank, dtype = self._options["rank"], self._working
        lesser = np.fmin if kind_of(dtype) == "f" else np.minimum
        if not chosen or rank >= len(chosen):
            return np.array(extremes(dtype)[rank != HIGHEST], dtype)
        if rank in (0, HIGHEST):
            found = taps[chosen[0]].copy()
            for number in chosen[1:]:
                (np.maximum if rank else lesser)(found, taps[number], out=found)
            return taps.shaped(found)
        if len(chosen) * dtype.itemsize > _MAX_NETWORK_NBYTES or taps.span > _MAX_WASTE * math.prod(taps.shape):
            # NumPy partitions narrow integers without its vector code.
            rows = taps.windows().astype(dtypes.INT32 if dtype.itemsize < 4 else dtype, order="C")
            rows = rows.reshape(*taps.shape, -1)
            rows = rows if len(chosen) == rows.shape[-1] else rows.take(chosen, axis=-1)
            rows.partition(rank)
            return rows[..., rank]
        (comparisons, place), held = network(len(chosen), rank), [taps[number].copy() for number in chosen]
        spare = np.empty_like(held[0])
        for low, high, needs_low, needs_high in comparisons:
            a, b = held[low], held[high]
            if needs_low:
                held[low], spare = lesser(a, b, out=spare), a
            if needs_high:
                np.maximum(a, b, out=b)
        return taps.shaped(held[place])

    def __call__(self, threads: Threads, bound: Bound) -> None:
        x, size = bound.array(self._x.load, self._x.shape), self._size
        numbers = {name: bound.array(step) for name, step in self._numbers.items()}
        table = None if self._table is None else bound.array(self._table.load, size).ravel()
        out = bound.output(0, self._result.dtype, self._result.shape)
        chosen = range(math.prod(size)) if table is None or self._is_sum else np.flatnonzero(table).tolist()

        def run(block: Block) -> None:
            taps = _Taps(self._padded(x, block, numbers["outside"]), size, shape_of(block))
            if self._is_sum and table is not None:
                out[block] = self._sum(taps, table.astype(self._working, copy=False), numbers.get("divisor"))
            else:
                out[block] = self._rank(taps, chosen)

        threads.each(run, blocks(x.shape, self._lengths))

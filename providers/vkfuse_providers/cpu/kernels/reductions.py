"""Reductions, block by block. Sums and moments are kept in double precision, so the length does not matter."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import COMPLEX128, DTYPES, FLOAT64, DType, kind_of
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_shape, blocks, registers, shape_of
from vkfuse_providers.cpu.expression import Bound, Program, Values
from vkfuse_providers.cpu.turns import checkpoint
from vkfuse_providers.spec import InPlace

Axes = tuple[int, ...]
# Down a leading axis, a block takes at least this many rows, so that its partial result is small beside it.
_MIN_ROWS = 32
# A smaller block is not worth reshaping into rows.
_MIN_ROWS_SIZE = 1 << 12
# Dot products pay from this length on. Long rows are cut into short ones, so that float64 does not drift.
_MIN_DOT_LENGTH, _MAX_DOT_LENGTH = 16, 512
# Squares about zero give a variance if they are at most this many times those about the mean. That costs a third of
# float64's digits, and leaves more than a narrower float has.
_MAX_CANCELLATION = 1e5
_ONES = np.ones(BLOCK_SIZE)


class Accumulator(NamedTuple):
    """`of` summarises a block over some axes, keeping them; `merge` joins two summaries.

    `locate` takes a summary's indices from its block's own, given the block and the lengths along those axes.
    """

    of: Callable[[Values, Axes], Any]
    merge: Callable[[Any, Any], Any]
    locate: Callable[[Any, Block, layout.Shape], Any] = lambda summary, *_: summary


class Moments(NamedTuple):
    count: Any
    mean: Values
    squares: Values


def widest(dtype: DType) -> DType:
    """The dtype in which sums and products of `dtype` are kept."""
    return {"f": FLOAT64, "c": COMPLEX128}.get(kind_of(dtype), dtype)


def _row_length(x: Values, axes: Axes) -> int:
    """The terms of each result if `axes` are the last and `x` is large enough to be taken as rows; otherwise 0."""
    if x.size < _MIN_ROWS_SIZE or not axes:
        return 0
    length = math.prod([x.shape[axis] for axis in axes])
    return length if math.prod(x.shape[min(axes) :]) == length else 0


def _kept(x: Values, axes: Axes) -> list[int]:
    return [1 if axis in axes else n for axis, n in enumerate(x.shape)]


def _widened(x: Values) -> Values:
    wide = registers.get(-1, x.shape, FLOAT64)
    wide[...] = x
    return wide


def _is_widened(x: Values) -> bool:
    """Whether float64 has so many more digits that the order of its sums does not matter."""
    return x.itemsize < FLOAT64.itemsize and kind_of(x.dtype) == "f"


def _sum_of_widened(wide: Values, axes: Axes) -> Values:
    """BLAS adds up rows two to four times as fast as NumPy, which starts a pairwise sum for each."""
    if 1 < (length := _row_length(wide, axes)) <= BLOCK_SIZE:
        total: Values = wide.reshape(-1, length).dot(_ONES[:length])
        return total.reshape(_kept(wide, axes))
    total = np.add.reduce(wide, axes, keepdims=True)
    return total


def _sum(x: Values, axes: Axes) -> Values:
    if _is_widened(x) and 1 < _row_length(x, axes) <= BLOCK_SIZE:
        return _sum_of_widened(_widened(x), axes)
    total: Values = np.add.reduce(x, axes, widest(x.dtype), keepdims=True)
    return total


def _sum_of_squares(x: Values, axes: Axes) -> Values:
    """Without storing the squares, where the axes allow. `x` is contiguous, and is overwritten where they do not."""
    if (length := _row_length(x, axes)) < _MIN_DOT_LENGTH:
        squares: Values = np.add.reduce(np.square(x, out=x), axes, keepdims=True)
        return squares
    rows, whole = x.reshape(-1, length), length - length % _MAX_DOT_LENGTH
    total: Values = np.vecdot(rest := rows[:, whole:], rest)
    if whole:
        runs = rows[:, :whole].reshape(len(rows), -1, _MAX_DOT_LENGTH)
        total += np.add.reduce(np.vecdot(runs, runs), 1)
    return total.reshape(_kept(x, axes))


def _moments(x: Values, axes: Axes) -> Moments:
    wide, count = _widened(x), math.prod([x.shape[axis] for axis in axes])
    total = _sum_of_widened(wide, axes) if _is_widened(x) else np.add.reduce(wide, axes, keepdims=True)
    mean = total / count
    if _is_widened(x) and _row_length(x, axes) >= _MIN_DOT_LENGTH:
        about_zero = _sum_of_squares(wide, axes)
        squares = about_zero - total * mean
        if (about_zero <= _MAX_CANCELLATION * squares).all():
            return Moments(count, mean, squares)
    wide -= mean
    return Moments(count, mean, _sum_of_squares(wide, axes))


def _nan_moments(x: Values, axes: Axes) -> Moments:
    wide, missing = _widened(x), np.isnan(x)
    count = math.prod(x.shape[axis] for axis in axes) - np.add.reduce(missing, axes, keepdims=True)
    wide[missing] = 0
    mean = np.add.reduce(wide, axes, keepdims=True) / np.maximum(count, 1)
    wide -= mean
    wide[missing] = 0
    return Moments(count, mean, _sum_of_squares(wide, axes))


def _merge_moments(a: Moments, b: Moments) -> Moments:
    count = a.count + b.count
    step, share = b.mean - a.mean, b.count / np.maximum(count, 1)
    return Moments(count, a.mean + step * share, a.squares + b.squares + step * (step * (a.count * share)))


def _extreme(ufunc: np.ufunc) -> Accumulator:
    def of(x: Values, axes: Axes) -> Any:
        if x.flags.c_contiguous and (length := _row_length(x, axes)) > 1:  # `reduceat` takes half as long over a row
            return ufunc.reduceat(x.reshape(-1), np.arange(0, x.size, length)).reshape(_kept(x, axes))
        return ufunc.reduce(x, axes, keepdims=True)

    return Accumulator(of, ufunc)


def _first(find: Callable[..., Values]) -> Accumulator:
    """The extreme that NumPy's argmin or argmax finds, and its index."""

    def of(x: Values, axes: Axes) -> tuple[Values, Values]:
        kept = layout.kept(x.shape, axes, keepdims=True)
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1)
        index = find(rows, axis=1)
        return rows[np.arange(len(rows)), index].reshape(kept), index.reshape(kept)

    def locate(summary: tuple[Values, Values], part: Block, lengths: layout.Shape) -> tuple[Values, Values]:
        if shape_of(part) == lengths:
            return summary
        within = zip(np.unravel_index(summary[1].ravel(), shape_of(part)), part, strict=True)
        flat = np.ravel_multi_index([index + cut.start for index, cut in within], lengths)
        return summary[0], flat.reshape(summary[1].shape)

    def merge(a: tuple[Values, Values], b: tuple[Values, Values]) -> tuple[Values, Values]:
        in_order = a[1] < b[1]
        pair = np.stack([np.where(in_order, a[0], b[0]), np.where(in_order, b[0], a[0])], axis=-1)
        takes_a = (find(pair, axis=-1) == 0) == in_order
        return np.where(takes_a, a[0], b[0]), np.where(takes_a, a[1], b[1])

    return Accumulator(of, merge, locate)


_SUM = Accumulator(_sum, np.add)
_SQUARES = Accumulator(lambda x, axes: _sum_of_squares(_widened(x), axes), np.add)
_PRODUCT = Accumulator(lambda x, axes: np.multiply.reduce(x, axes, widest(x.dtype), keepdims=True), np.multiply)
_MOMENTS = Accumulator(_moments, _merge_moments)
_NAN_MOMENTS = Accumulator(_nan_moments, _merge_moments)

# How each reduction accumulates, and its result from the summary, the count of elements, ddof and the dtype.
REDUCERS: dict[str, tuple[Accumulator, Callable[[Any, int, float, DType], Any]]] = {
    "sum": (_SUM, lambda total, *_: total),
    "prod": (_PRODUCT, lambda product, *_: product),
    "mean": (_SUM, lambda total, n, *_: total / n),
    "var": (_MOMENTS, lambda m, n, ddof, _: m.squares / np.float64(max(n - ddof, 0))),
    "nanvar": (
        _NAN_MOMENTS,
        lambda m, _n, ddof, _: np.where(m.count > max(ddof, 0), m.squares / (m.count - ddof), np.nan),
    ),
    "min": (_extreme(np.minimum), lambda least, *_: least),
    "max": (_extreme(np.maximum), lambda most, *_: most),
    "argmin": (_first(np.argmin), lambda found, *_: found[1]),
    "argmax": (_first(np.argmax), lambda found, *_: found[1]),
    "nanmin": (_extreme(np.fmin), lambda least, *_: least),
    "nanmax": (_extreme(np.fmax), lambda most, *_: most),
    "centre": (_MOMENTS, lambda m, *_: m.mean),
    "centre_error": (_MOMENTS, lambda m, _n, _ddof, dtype: m.mean - m.mean.astype(dtype)),
}


def _block_lengths(group: plan.ReductionGroup, size: int) -> layout.Shape:
    """A block that follows the memory order of the largest operand."""
    operands = [step.strides for step in group.body.indexed] or [layout.dense(group.shape).strides]
    strides = max(operands, key=lambda each: math.prod(n for n, step in zip(group.shape, each, strict=True) if step))
    order = sorted(range(len(strides)), key=lambda axis: (abs(strides[axis]) or math.inf, -axis))
    lengths = block_shape(group.shape, order, size=size)
    rows = min(_MIN_ROWS, math.prod(group.shape[axis] for axis in group.axes))
    if math.prod(lengths[axis] for axis in group.axes) >= rows:
        return lengths
    down = block_shape(tuple(n if axis in group.axes else 1 for axis, n in enumerate(group.shape)), order, size=rows)
    across = block_shape(layout.kept(group.shape, group.axes, keepdims=True), order, size=size // rows)
    return tuple(map(max, down, across))


def _terms(group: plan.ReductionGroup) -> tuple[plan.Expression, list[Accumulator]]:
    """What is evaluated, and how each output accumulates. A lone sum of float32 squares spares a pass to store them."""
    *earlier, last = group.body.steps
    is_lone_sum = [each.op for each in group.reduces] == ["sum"] and group.body.outputs == (len(earlier),)
    if is_lone_sum and isinstance(last, plan.Apply) and (last.op, last.dtype) == ("square", "float32"):
        return plan.Expression(tuple(earlier), last.args), [_SQUARES]
    return group.body, [REDUCERS[each.op][0] for each in group.reduces]


class Reduction:
    def __init__(self, group: plan.ReductionGroup, threads: Threads, block_size: int, pairs: InPlace = ()) -> None:
        self._group = group
        self._threads = threads
        body, accumulators = _terms(group)
        self._body = Program(body, group.shape)
        self._epilogue = Program(group.epilogue, group.kept)
        self._epilogue.spare(pairs)
        self._lengths = _block_lengths(group, block_size)
        self._result_dtypes = group.result_dtypes
        # Reductions of one value that accumulate alike share the work.
        wanted = list(zip(accumulators, body.outputs, strict=True))
        distinct = list(dict.fromkeys(wanted))
        self._summaries = [(accumulator, body.outputs.index(step)) for accumulator, step in distinct]
        self._summary_of = [distinct.index(each) for each in wanted]

    def __call__(self, bound: Bound) -> None:
        group, axes = self._group, self._group.axes
        body, epilogue = self._body.bind(bound), self._epilogue.bind(bound)
        reduced = tuple(group.shape[axis] for axis in axes)

        def summarise(block: Block) -> list[Any]:
            checkpoint()
            values, shape, part = body(block), shape_of(block), tuple([block[axis] for axis in axes])
            values = [each if each.shape == shape else np.broadcast_to(each, shape) for each in values]
            return [each.locate(each.of(values[output], axes), part, reduced) for each, output in self._summaries]

        def parts(kept: Block) -> Iterable[Block]:
            for part in blocks(reduced, tuple(self._lengths[axis] for axis in axes)):
                inner, outer = iter(part), iter(kept)
                yield tuple(next(inner if axis in axes else outer) for axis in range(len(group.shape)))

        def merge(first: list[Any], second: list[Any]) -> list[Any]:
            return [each.merge(a, b) for (each, _), a, b in zip(self._summaries, first, second, strict=True)]

        def finish(kept: Block, mapper: Any = map) -> None:
            summaries = functools.reduce(merge, mapper(summarise, parts(kept)))
            results = []
            for reduce, number, name in zip(group.reduces, self._summary_of, self._result_dtypes, strict=True):
                result = REDUCERS[reduce.op][1](summaries[number], math.prod(reduced), reduce.ddof, DTYPES[name])
                results.append(np.asarray(result, name).reshape(shape_of(kept)))
            epilogue.store(kept, results)

        kept_blocks = blocks(group.kept, layout.kept(self._lengths, axes))
        first = list(itertools.islice(kept_blocks, 4 * self._threads.count))
        if len(first) == 4 * self._threads.count or reduced == tuple(self._lengths[axis] for axis in axes):
            self._threads.each(finish, itertools.chain(first, kept_blocks))
        else:
            for kept in first:
                finish(kept, self._threads.map)

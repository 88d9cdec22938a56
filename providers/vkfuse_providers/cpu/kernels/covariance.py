"""Covariance through BLAS. A panel of rows is centred at a time, so the centred matrix never exists."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Threads, cuts, registers, shape_of
from vkfuse_providers.cpu.expression import Bound, Values
from vkfuse_providers.cpu.kernels.products import multiply

_PANEL_SIZE = 1 << 20
_NARROW, _TILE_SIDE, _STORED_SIDE = 1024, 512, 256
_MIN_PANEL_ROWS, _MIN_SUMMED_ROWS = 1024, 256
# The mean of this many rows is nearly always close enough to centre on, and saves a pass over them all.
_SAMPLED_ROWS = 1024
# Close enough: the distance to the true mean makes up at most this share of the squares, so next to nothing cancels.
_MAX_OFFSET_SHARE = 1 / 16


class _Moments(NamedTuple):
    """Of the rows less a centre: their weight, their mean and the sum of their outer products."""

    weight: float
    offset: Values
    gram: Values

    @property
    def is_centred(self) -> bool:
        squares = self.gram.diagonal()
        return not (np.isinf(squares) | (self.weight * self.offset**2 > _MAX_OFFSET_SHARE * squares)).any()


class _Rows:
    def __init__(self, group: plan.CovarianceGroup, bound: Bound) -> None:
        self._group = group
        self._x = bound.array(group.x, (group.rows, group.columns))
        self._weights = None if group.weights is None else bound.array(group.weights, (group.rows,))

    def _counted(self, part: slice) -> tuple[Values, Values | None]:
        values, counts = self._x[part], None if self._weights is None else self._weights[part]
        if self._group.nan_policy == "omit" and not (complete := ~np.isnan(values).any(axis=1)).all():
            return values[complete], None if counts is None else counts[complete]
        return values, counts

    def _totals(self, part: slice) -> Values:
        values, counts = self._counted(part)
        if counts is None:
            return np.append(values.sum(axis=0, dtype=np.float64), len(values))
        return np.append(np.einsum("r,rc->c", counts, values, dtype=np.float64), counts.sum(dtype=np.float64))

    def mean(self, threads: Threads, every: int = 1) -> Values:
        parts = cuts(self._group.rows, every * max(_MIN_SUMMED_ROWS, 4 * BLOCK_SIZE // self._group.columns))
        sums = sum(threads.map(self._totals, (slice(part.start, part.stop, every) for part in parts)), np.zeros(1))
        mean: Values = sums[:-1] / sums[-1]
        return mean

    def _summed(self, rows: slice, centre: Values, threads: Threads) -> tuple[float, Values, Values]:
        """The weight, the sum and the upper triangle of the outer products of these rows less the centre."""
        columns, dtype, count = self._group.columns, centre.dtype, rows.stop - rows.start
        length = min(count, max(_MIN_PANEL_ROWS, _PANEL_SIZE // columns))
        panel, ones = np.empty_like(self._x[:length], dtype), np.ones(length, dtype)
        total, weight = np.empty((1, columns), dtype), np.float64(0)
        sums, gram = np.zeros(columns), np.zeros((columns, columns))
        sides = cuts(columns, columns if is_narrow(self._group) else _TILE_SIDE)

        def add(left: Values, right: Values, tile: tuple[slice, slice]) -> None:
            product = registers.get(-4, shape_of(tile), dtype)
            multiply(left[:, tile[0]].T, right[:, tile[1]], product, threads.at_most(1))
            gram[tile] += product

        for part in cuts(count, length):
            values, counts = self._counted(slice(rows.start + part.start, rows.start + part.stop))
            centred = np.subtract(values, centre, out=panel[: len(values)], dtype=dtype, casting="unsafe")
            multiply((ones[: len(values)] if counts is None else counts)[None], centred, total, threads.at_most(1))
            weighted = centred if counts is None else centred * counts[:, None]
            threads.each(functools.partial(add, weighted, centred), itertools.combinations_with_replacement(sides, 2))
            weight += len(values) if counts is None else counts.sum(dtype=np.float64)
            sums += total[0]
        return weight, sums, gram

    def about(self, mean: Values, dtype: DTypeName, threads: Threads) -> _Moments:
        summed = functools.partial(self._summed, centre=mean.astype(dtype), threads=threads)
        length = -(-self._group.rows // (threads.count if is_narrow(self._group) else 1))
        shares = cuts(self._group.rows, max(length, _MIN_SUMMED_ROWS))
        parts = zip(*threads.map(summed, shares), strict=True)
        weight, sums, gram = (functools.reduce(np.add, each) for each in parts)
        return _Moments(weight, sums / weight, gram)


def is_narrow(group: plan.CovarianceGroup) -> bool:
    """Threads share the rows of a narrow matrix, each with a result of its own, and the tiles of a wide result."""
    return group.columns <= _NARROW


def covariance(group: plan.CovarianceGroup, threads: Threads, bound: Bound) -> None:
    """Not for the pairwise policy."""
    rows, moments = _Rows(group, bound), None
    # An odd step, so that it does not meet one phase of data that alternates.
    if (every := group.rows // _SAMPLED_ROWS | 1) > 1 and np.isfinite(guess := rows.mean(threads, every)).all():
        moments = rows.about(guess, group.dtype, threads)
    if moments is None or not moments.is_centred:
        del moments  # it is as large as the next
        moments = rows.about(mean := rows.mean(threads), group.dtype, threads)
        if group.dtype != "float64" and np.isinf(moments.gram.diagonal()).any():
            del moments
            moments = rows.about(mean, "float64", threads)
    weight, offset, gram = moments
    out, divisor = bound.output(0, group.dtype, gram.shape), np.maximum(weight - group.ddof, 0)

    def store(tile: tuple[slice, slice]) -> None:
        values = (gram[tile] - weight * np.outer(offset[tile[0]], offset[tile[1]])) / divisor
        if tile[0] == tile[1]:
            out[tile] = np.where(np.tri(len(values), dtype=bool), values.T, values)
        else:
            out[tile], out[tile[::-1]] = values, values.T

    threads.each(store, itertools.combinations_with_replacement(cuts(group.columns, _STORED_SIDE), 2))

"""Covariance through BLAS. A panel of rows is centred at a time, so the centred matrix never exists."""

from typing import NamedTuple

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Threads, cuts
from vkfuse_providers.cpu.expression import Bound, Values
from vkfuse_providers.cpu.products import multiply

_PANEL_SIZE = 1 << 20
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

    def about(self, mean: Values, dtype: DTypeName) -> _Moments:
        columns = self._group.columns
        length, centre = min(self._group.rows, max(_MIN_PANEL_ROWS, _PANEL_SIZE // columns)), mean.astype(dtype)
        panel, ones = np.empty_like(self._x[:length], dtype), np.ones(length, dtype)
        product, total = np.empty((columns, columns), dtype), np.empty((1, columns), dtype)
        weight, sums, gram = np.float64(0), np.zeros(columns), np.zeros((columns, columns))
        for part in cuts(self._group.rows, length):
            values, counts = self._counted(part)
            centred = np.subtract(values, centre, out=panel[: len(values)], dtype=dtype, casting="unsafe")
            multiply((ones[: len(values)] if counts is None else counts)[None], centred, total)
            multiply(centred.T if counts is None else centred.T * counts, centred, product)
            weight += len(values) if counts is None else counts.sum(dtype=np.float64)
            sums += total[0]
            gram += product
        return _Moments(weight, sums / weight, gram)


def covariance(group: plan.CovarianceGroup, threads: Threads, bound: Bound) -> None:
    """Not for the pairwise policy."""
    rows, moments = _Rows(group, bound), None
    # An odd step, so that it does not meet one phase of data that alternates.
    if (every := group.rows // _SAMPLED_ROWS | 1) > 1 and np.isfinite(guess := rows.mean(threads, every)).all():
        moments = rows.about(guess, group.dtype)
    if moments is None or not moments.is_centred:
        moments = rows.about(mean := rows.mean(threads), group.dtype)
        if group.dtype != "float64" and np.isinf(moments.gram.diagonal()).any():
            moments = rows.about(mean, "float64")
    weight, offset, gram = moments
    gram -= weight * np.outer(offset, offset)
    out = bound.output(0, group.dtype, gram.shape)
    out[...] = np.where(np.tri(group.columns, dtype=bool), gram.T, gram) / np.maximum(weight - group.ddof, 0)

"""Attention through BLAS, a block of queries at a time, so that only that block's scores exist."""

from typing import Any

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_plan.composites.attention import axes_of_result, parted
from vkfuse_plan.dtypes import DTYPES
from vkfuse_providers.cpu.blocks import Block, Threads, block_shape, blocks
from vkfuse_providers.cpu.expression import Bound, Values
from vkfuse_providers.cpu.kernels.products import multiply

# A block has about so many scores. With fewer queries, its time would go in reading the keys and values.
_BLOCK_SCORES, _MIN_QUERIES = 1 << 18, 128
_STEPS = {"scale": np.multiply, "divisor": np.divide}


class Attention:
    def __init__(self, group: plan.CompositeGroup) -> None:
        _, self._arrays, self._numbers, options, (self._result,) = group.signature()
        self._options: dict[str, Any] = dict(options)
        self._steps = DTYPES[self._options["steps"]]
        self._working = dtypes.working(self._steps)
        (*batch, length, width), (*_, count, columns) = self._arrays[0].shape, self._arrays[2].shape
        (rows,) = block_shape((length,), size=max(_BLOCK_SCORES // count, _MIN_QUERIES))
        is_copied = "key_scale" in self._numbers or any(x.load.dtype != self._working for x in self._arrays[1:3])
        size = rows * (count + width + columns) + is_copied * count * (width + columns)
        self.shape, self._lengths = (*batch, length), (*block_shape(tuple(batch), size=_BLOCK_SCORES // size), rows)
        # For each query, and for each thread.
        self.multiplications, self.scores = count * (width + columns), count
        self.scratch_nbytes = 3 * self._working.itemsize * max(size, _BLOCK_SCORES)

    def _rounded(self, x: Values) -> Values:
        return x.astype(self._steps, copy=False).astype(self._working, copy=False)

    def _widened(self, x: Values, scale: Values | None = None) -> Values:
        """What is broadcast is converted once."""
        own = x[tuple(slice(None if step else 1) for step in x.strides)].astype(self._working, copy=False)
        return np.broadcast_to(own if scale is None else self._rounded(own * scale), x.shape)

    def _product(self, a: Values, b: Values, threads: Threads) -> Values:
        out = np.empty((*a.shape[:-1], b.shape[-1]), self._working)
        multiply(a, b, out, threads)
        return out

    def _masked(self, scores: Values, masks: list[Values], numbers: dict[str, Values]) -> Values:
        scores = self._rounded(scores)
        for name, step in _STEPS.items():
            if name in numbers:
                scores = self._rounded(step(scores, numbers[name], out=scores))
        for mask in masks:
            if mask.dtype == bool:
                scores = np.where(mask, scores, numbers["fill"])
            else:
                scores = self._rounded(np.add(scores, self._widened(mask), out=scores))
        return scores

    def _weights(self, scores: Values) -> Values:
        largest, zeroed = scores.max(axis=-1, keepdims=True, initial=-np.inf), self._options["zeroed"]
        is_hidden = largest == -np.inf
        weights = np.exp(np.subtract(scores, np.where(is_hidden, 0, largest), out=scores), out=scores)
        total = weights.sum(axis=-1, keepdims=True)
        weights *= np.reciprocal(np.maximum(total, 1))
        if zeroed == "undefined" and np.isnan(total).any():
            weights[np.isnan(weights)] = 0
        if zeroed == "none" and is_hidden.any():
            np.copyto(weights, np.nan, where=is_hidden)
        return weights

    def __call__(self, threads: Threads, bound: Bound) -> None:
        queries, keys, values, *others = (bound.array(each.load, each.shape) for each in self._arrays)
        numbers = {name: bound.array(step).astype(self._working) for name, step in self._numbers.items()}
        order = axes_of_result(queries.ndim, self._options["head_axes"])
        out = bound.output(0, self._result.dtype, self._result.shape).transpose(np.argsort(order))
        inner, count = threads.left_for_each(self.shape, self._lengths), keys.shape[-2]

        def run(block: Block) -> None:
            masks, limits = parted([each[block] for each in others], self._options["bounds"])
            first = min(max(int(limits[1].min()), 0), count - 1) if limits[1:] else 0
            end = max(min(int(limits[0].max()), count), first + 1) if limits else count
            query, own_values = self._widened(queries[block], numbers.get("query_scale")), values[block[:-1]]
            key = self._widened(keys[block[:-1]][..., first:end, :], numbers.get("key_scale"))
            scores = self._masked(self._product(query, key.mT, inner), [x[..., first:end] for x in masks], numbers)
            for hides, limit in zip((np.greater_equal, np.less), limits, strict=False):
                np.copyto(scores, -np.inf, where=hides(np.arange(first, end, dtype=np.int32), limit))
            result = self._product(self._weights(scores), self._widened(own_values[..., first:end, :]), inner)
            # A hidden value that is not finite makes NaN of its column, as in the product with its weight of zero.
            for skipped in own_values[..., :first, :], own_values[..., end:, :]:
                if skipped.size and not (is_finite := np.isfinite(skipped)).all():
                    np.copyto(result, np.nan, where=~is_finite.all(axis=-2, keepdims=True))
            out[block] = result

        threads.each(run, blocks(self.shape, self._lengths))

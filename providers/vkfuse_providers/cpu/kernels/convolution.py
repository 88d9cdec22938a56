"""Convolution through BLAS: the filters times a panel of patches at a time."""

import math

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_providers.cpu.blocks import Block, Threads, block_shape, blocks, cuts, registers, shape_of
from vkfuse_providers.cpu.expression import Bound, Program, Values
from vkfuse_providers.cpu.kernels.products import finish, multiply
from vkfuse_providers.spec import InPlace

# With fewer columns than this, BLAS spends its time packing the filters.
_MIN_COLUMNS = 256
# Patches are written once and read once, so they should stay in the cache.
_PANEL_SIZE = 1 << 19


def _places(window: plan.Window, taps: int, outputs: slice, length: int) -> tuple[Values, Values]:
    """For each tap and output: the nearest index of the input, and whether the tap misses the input."""
    at = np.add.outer(window.dilation * np.arange(taps), window.stride * np.arange(outputs.start, outputs.stop))
    index, between = np.divmod(at - window.padding, window.spacing)
    return index.clip(0, length - 1), (between != 0) | (index < 0) | (index >= length)


def scratch_nbytes(group: plan.ConvolutionGroup) -> int:
    """Whole lines of the input are copied, of which a long stride leaves little in the patches."""
    size = 4 * _PANEL_SIZE * (group.windows[1].stride // group.w.shape[4])
    return min(size, math.prod(group.x.shape)) * dtypes.working(dtypes.DTYPES[group.x.load.dtype]).itemsize


class _Patches:
    """Gathers elements along the width only, once for all the taps of a column. The rest is copying whole runs."""

    def __init__(self, group: plan.ConvolutionGroup, panel: Block) -> None:
        (down, along), (height, width), taps = group.windows, group.x.shape[3:], group.w.shape[3:]
        rows, misses = _places(down, taps[0], panel[3], height)
        self._columns, self._misses_columns = _places(along, taps[1], panel[4], width)
        self._rows, rank = np.unique(rows, return_inverse=True)
        # Axes: the two of the taps, the batch, and the output's rows.
        lines = len(self._rows) * np.arange(shape_of(panel)[0])[:, None] + rank.reshape(taps[0], 1, 1, -1)
        runs = taps[1] * lines + np.arange(taps[1])[:, None, None]
        self._runs = runs.ravel()
        self._misses_runs = np.flatnonzero(np.broadcast_to(misses[:, None, None], runs.shape))

    def fill(self, images: Values, out: Values) -> None:
        """`out` is (groups, channels, runs, width), with a run for each tap, image and row of the output."""
        lines = images.transpose(1, 2, 0, 3, 4)[:, :, :, self._rows].astype(out.dtype, order="C", copy=False)
        runs = lines.take(self._columns, axis=-1, mode="clip")
        runs[..., self._misses_columns] = 0
        runs.reshape(*out.shape[:2], -1, out.shape[-1]).take(self._runs, axis=2, out=out, mode="clip")
        out[:, :, self._misses_runs] = 0


class Convolution:
    def __init__(self, group: plan.ConvolutionGroup, threads: Threads, pairs: InPlace = ()) -> None:
        self._group = group
        self._threads = threads
        self._epilogue = Program(group.epilogue, group.shape)
        self._epilogue.spare(pairs)
        batch, groups, filters, height, width = group.shape
        taps = math.prod(group.w.shape[3:])
        columns = max(min(_MIN_COLUMNS, _PANEL_SIZE // taps), _PANEL_SIZE // max(group.k, filters))
        # A panel for each thread, if they can be long enough.
        columns = min(columns, max(_MIN_COLUMNS, -(-groups * batch * height * width // threads.count)))
        groups, batch, height, width = block_shape((groups, batch, height, width), size=columns)
        self._lengths = (batch, groups, filters, height, width)
        self._within = threads.left_for_each(group.shape, self._lengths)
        self._channels = max(1, 4 * _PANEL_SIZE // (groups * batch * height * width * taps))

    def _product(self, x: Values, w: Values, panel: Block) -> Values:
        batch, groups, filters, height, width = shape_of(panel)
        dtype, patches = dtypes.working(x.dtype), _Patches(self._group, panel)
        total: Values | None = None
        for part in cuts(x.shape[2], self._channels):
            images, weights = x[(*panel[:2], part)], w[panel[1], :, part].astype(dtype, copy=False)
            runs = registers.get(-4, (groups, images.shape[2], math.prod(w.shape[3:]) * batch * height, width), dtype)
            patches.fill(images, runs)
            product = np.empty((groups, filters, batch * height * width), dtype)
            left, right = weights.reshape(groups, filters, -1), runs.reshape(groups, -1, product.shape[2])
            multiply(left, right, product, self._within)
            total = product if total is None else np.add(total, product, dtype=np.float64)
        assert total is not None
        total = total.astype(dtypes.DTYPES[self._group.epilogue.product_dtype(self._group.x.load.dtype)], copy=False)
        return total.reshape(groups, filters, batch, height, width).transpose(2, 0, 1, 3, 4)

    def __call__(self, bound: Bound) -> None:
        group, epilogue = self._group, self._epilogue.bind(bound)
        x, w = (bound.array(each.load, each.shape) for each in (group.x, group.w))

        def run(panel: Block) -> None:
            finish(epilogue, panel, self._product(x, w, panel), self._within)

        self._threads.each(run, blocks(group.shape, self._lengths))

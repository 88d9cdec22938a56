"""Convolution through BLAS: the filters times a panel of patches at a time."""

import math

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_providers.cpu.blocks import Block, Threads, block_count, block_shape, blocks, cuts, registers, shape_of
from vkfuse_providers.cpu.expression import Bound, Program, Values
from vkfuse_providers.cpu.kernels import patches
from vkfuse_providers.cpu.kernels.products import finish, multiply
from vkfuse_providers.spec import InPlace

# With fewer columns than this, BLAS spends its time packing the filters.
_MIN_COLUMNS = 256
# With fewer filters than this, copying the patches takes a large share of the time.
_MIN_FILTERS = 64
# Patches are written once and read once, so they should stay in the cache.
_PANEL_SIZE = 1 << 19


class Convolution:
    def __init__(self, group: plan.ConvolutionGroup, threads: Threads, pairs: InPlace = ()) -> None:
        self._group = group
        self._threads = threads
        self._epilogue = Program(group.epilogue, group.shape)
        self._epilogue.spare(pairs)
        # Panels are cut from the result with its channels first, however it is stored.
        self._shape = batch, groups, filters, height, width = (group.x.shape[0], *group.w.shape[:2], *group.size)
        self._axes = plan.ChannelsLastGroup.AXES if group.is_channels_last else range(5)
        taps = math.prod(group.w.shape[3:])
        columns = max(min(_MIN_COLUMNS, _PANEL_SIZE // taps), _PANEL_SIZE // max(group.k, filters))
        # A panel for each thread, if they can be long enough.
        columns = min(columns, max(_MIN_COLUMNS, -(-groups * batch * height * width // threads.count)))
        groups, batch, height, width = block_shape((groups, batch, height, width), size=columns)
        # Otherwise the threads share the filters, and each copies the patches.
        panels = block_count(self._shape, (batch, groups, filters, height, width))
        pieces = min(threads.count // math.gcd(panels, threads.count), filters // _MIN_FILTERS)
        filters = -(-filters // pieces) if pieces > 1 and panels < 2 * threads.count else filters
        self._lengths = (batch, groups, filters, height, width)
        self._within = threads.left_for_each(self._shape, self._lengths)
        self._channels = max(1, 4 * _PANEL_SIZE // (groups * batch * height * width * taps))

    def _product(self, x: Values, w: Values, panel: Block) -> Values:
        batch, groups, filters, height, width = shape_of(panel)
        dtype, taps = dtypes.working(x.dtype), w.shape[3:]
        axes = list(map(patches.Axis.of, self._group.windows, taps, panel[3:]))
        total: Values | None = None
        for part in cuts(x.shape[2], self._channels):
            images, weights = x[(*panel[:2], part)], w[(*panel[1:3], part)].astype(dtype, copy=False)
            runs = registers.get(-4, (groups, images.shape[2], *taps, batch, height, width), dtype)
            patches.fill(images.transpose(1, 2, 0, 3, 4), axes, runs)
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
            product = self._product(x, w, panel).transpose(self._axes)
            finish(epilogue, tuple(panel[axis] for axis in self._axes), product, self._within)

        self._threads.each(run, blocks(self._shape, self._lengths))

"""Matrix products, through BLAS."""

import math

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_shape, blocks, cuts
from vkfuse_providers.cpu.expression import Bound, Evaluator, Program, Values

# BLAS sums the inner axis of a large product in short blocks, but that of a thin one from end to end, where single
# precision drifts. Past these lengths, partial products are added up in double precision.
_THIN = 32
_THIN_DEPTH = 256
_DEPTH = 1 << 14
_PANEL_SIZE = 1 << 22


def multiply(a: Values, b: Values, out: Values) -> None:
    k = a.shape[-1]
    depth = _THIN_DEPTH if min(out.shape[-2:]) < _THIN else _DEPTH
    if a.dtype == dtypes.FLOAT16:
        out[...] = sum(a[..., part].astype(np.float64) @ b[..., part, :].astype(np.float64) for part in cuts(k, depth))
    elif k <= depth or out.dtype not in (dtypes.FLOAT32, dtypes.COMPLEX64):
        np.matmul(a, b, out=out)
    else:
        whole = k - k % depth
        total = (a[..., whole:] @ b[..., whole:, :]).astype(np.promote_types(out.dtype, np.float64))
        for part in cuts(whole, depth * max(1, BLOCK_SIZE // out.size)):
            left = a[..., part].reshape(*a.shape[:-1], -1, depth).swapaxes(-2, -3)
            right = b[..., part, :].reshape(*b.shape[:-2], -1, depth, b.shape[-1])
            total += np.add.reduce(left @ right, -3, total.dtype)
        out[...] = total


def finish(epilogue: Evaluator, panel: Block, product: Values, threads: Threads) -> None:
    """Run the epilogue on the part of the product that `panel` names."""

    def store(block: Block) -> None:
        shifted = (slice(p.start + s.start, p.start + s.stop) for p, s in zip(panel, block, strict=True))
        epilogue.store(tuple(shifted), [product[block]])

    threads.each(store, blocks(product.shape, block_shape(product.shape)))


class Matmul:
    def __init__(self, group: plan.MatmulGroup, threads: Threads) -> None:
        self._group = group
        self._threads = threads
        self._epilogue = Program(group.epilogue, group.shape)
        self._is_bare = len(group.epilogue.steps) == len(group.epilogue.outputs) == 1 and isinstance(
            group.epilogue.steps[0], plan.Result
        )

    def __call__(self, bound: Bound) -> None:
        group = self._group
        dtype = group.epilogue.product_dtype(group.a.dtype)
        a = bound.array(group.a, (*group.batch, group.m, group.k))
        b = bound.array(group.b, (*group.batch, group.k, group.n))
        epilogue = self._epilogue.bind(bound)
        side = math.isqrt(_PANEL_SIZE)
        (columns,) = block_shape((group.n,), size=max(side, _PANEL_SIZE // group.m))
        lengths = (*block_shape(group.shape[:-1], size=_PANEL_SIZE // columns), columns)
        for panel in blocks(group.shape, lengths):
            left, right = a[panel[:-1]], b[(*panel[:-2], slice(None), panel[-1])]
            if self._is_bare:
                multiply(left, right, bound.output(0, dtype, group.shape)[panel])
                continue
            product = np.empty((*left.shape[:-1], right.shape[-1]), dtype)
            multiply(left, right, product)
            finish(epilogue, panel, product, self._threads)

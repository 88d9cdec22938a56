"""Matrix products, through BLAS."""

import math

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Shape
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_shape, blocks, cuts
from vkfuse_providers.cpu.expression import Bound, Evaluator, Program, Values
from vkfuse_providers.cpu.turns import checkpoint

# BLAS sums the inner axis of a large product in short blocks, but that of a thin one from end to end, where single
# precision drifts. Past these lengths, partial products are added up in double precision.
_THIN = 32
_THIN_DEPTH = 256
_DEPTH = 1 << 14
_PANEL_SIZE = 1 << 22
# The elements of float16 operands that are widened at once.
_WIDENED_SIZE = 1 << 23
# The multiplications in one call, which cannot be stopped: by BLAS, and by NumPy's own loop for integers.
_BLAS_STEP, _LOOP_STEP = 1 << 36, 1 << 27
# NumPy keeps the GIL through a product with no more results than this, so that takes far fewer at once.
_FEW_RESULTS, _FEW_RESULTS_STEP = 500, 1 << 21


def _depth(dtype: DType, terms: int, shape: Shape) -> int:
    """How much of the inner axis one call takes, where the operands have `terms` elements for each step along it."""
    size = math.prod(shape)
    if dtype in (dtypes.FLOAT32, dtypes.COMPLEX64):
        return _THIN_DEPTH if min(shape[-2:]) < _THIN else _DEPTH
    step = _FEW_RESULTS_STEP if size <= _FEW_RESULTS else _BLAS_STEP if dtype.kind in "fc" else _LOOP_STEP
    depth = max(1, step // size)
    return min(depth, max(64, _WIDENED_SIZE // terms)) if dtype == dtypes.FLOAT16 else depth


def multiply(a: Values, b: Values, out: Values) -> None:
    k = a.shape[-1]
    depth = _depth(a.dtype, (a.size + b.size) // max(k, 1) or 1, out.shape)
    checkpoint()
    if k <= depth and a.dtype != dtypes.FLOAT16:
        np.matmul(a, b, out=out)
    elif a.dtype in (dtypes.FLOAT32, dtypes.COMPLEX64):
        whole = k - k % depth
        total = (a[..., whole:] @ b[..., whole:, :]).astype(np.promote_types(out.dtype, np.float64))
        for part in cuts(whole, depth * max(1, BLOCK_SIZE // out.size)):
            checkpoint()
            left = a[..., part].reshape(*a.shape[:-1], -1, depth).swapaxes(-2, -3)
            right = b[..., part, :].reshape(*b.shape[:-2], -1, depth, b.shape[-1])
            total += np.add.reduce(left @ right, -3, total.dtype)
        out[...] = total
    else:
        total = np.zeros(out.shape, dtypes.FLOAT64 if a.dtype == dtypes.FLOAT16 else a.dtype)
        for part in cuts(k, depth):
            checkpoint()
            total += a[..., part].astype(total.dtype, copy=False) @ b[..., part, :].astype(total.dtype, copy=False)
        out[...] = total


def _panel_shape(group: plan.MatmulGroup) -> Shape:
    (columns,) = block_shape((group.n,), size=max(math.isqrt(_PANEL_SIZE), _PANEL_SIZE // group.m))
    return (*block_shape(group.shape[:-1], size=_PANEL_SIZE // columns), columns)


def _is_bare(group: plan.MatmulGroup) -> bool:
    steps = group.epilogue.steps
    return len(steps) == len(group.epilogue.outputs) == 1 and isinstance(steps[0], plan.Result)


def scratch_nbytes(group: plan.MatmulGroup) -> int:
    dtype, (*batch, rows, columns) = dtypes.DTYPES[group.a.dtype], (panel := _panel_shape(group))
    terms = math.prod(batch) * (rows + columns)
    depth = min(group.k, _depth(dtype, terms, panel))
    nbytes = 0 if _is_bare(group) else math.prod(panel) * dtypes.working(dtype).itemsize
    if dtype == dtypes.FLOAT16:
        return nbytes + 8 * (depth * terms + 2 * math.prod(panel))
    if depth < group.k:
        nbytes += math.prod(panel) * max(5 * dtype.itemsize, 16)
    # NumPy copies a matrix that BLAS cannot read as it lies.
    for load, lengths in ((group.a, (rows, depth)), (group.b, (depth, columns))):
        (inner, length), (outer, _) = sorted(zip(load.strides[-2:], lengths, strict=True))
        if min(lengths) > 1 and (inner != 1 or outer < length):
            nbytes += math.prod(lengths) * dtype.itemsize
    return nbytes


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
        self._is_bare = _is_bare(group)
        self._lengths = _panel_shape(group)

    def __call__(self, bound: Bound) -> None:
        group = self._group
        dtype = group.epilogue.product_dtype(group.a.dtype)
        a = bound.array(group.a, (*group.batch, group.m, group.k))
        b = bound.array(group.b, (*group.batch, group.k, group.n))
        epilogue = self._epilogue.bind(bound)
        for panel in blocks(group.shape, self._lengths):
            left, right = a[panel[:-1]], b[(*panel[:-2], slice(None), panel[-1])]
            if self._is_bare:
                multiply(left, right, bound.output(0, dtype, group.shape)[panel])
                continue
            product = np.empty((*left.shape[:-1], right.shape[-1]), dtype)
            multiply(left, right, product)
            finish(epilogue, panel, product, self._threads)

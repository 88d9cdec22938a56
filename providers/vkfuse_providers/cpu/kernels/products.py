"""Matrix products. BLAS has one thread here, so the result is cut into panels, each a thread's with its epilogue."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from vkfuse_plan import dtypes, plan
from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Shape
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_shape, blocks, cuts, shape_of
from vkfuse_providers.cpu.expression import Bound, Evaluator, Program, Values
from vkfuse_providers.cpu.functions import FUNCTIONS
from vkfuse_providers.cpu.kernels.reductions import widest
from vkfuse_providers.cpu.turns import checkpoint
from vkfuse_providers.spec import InPlace

# BLAS sums the inner axis of a large product in short blocks, but that of a thin one from end to end, where single
# precision drifts. Past these lengths, partial products are added up in double precision.
_THIN = 32
_THIN_DEPTH = 256
_DEPTH = 1 << 14
_MAX_STACKED = 4096
# So few partial products are added up in their own precision, at no cost in accuracy that counts.
_FEW_PARTS = 16
# An epilogue has few operands, and each call on a block hands over the GIL.
_EPILOGUE_SIZE = 2 * BLOCK_SIZE
_PANEL_SIZE = 1 << 21
# A shorter side is not cut for the sake of more threads. They share the inner axis of a panel that is this small.
_MIN_CUT_SIDE = 128
# The elements of narrow floats that are widened at once.
_WIDENED_SIZE = 1 << 22
# One call, which cannot be stopped, has this many multiplications: by BLAS, of one byte each; and of integers.
_BLAS_STEP, _INTEGER_STEP = 1 << 36, 1 << 27
# NumPy keeps the GIL through a call with no more results than this, so a long one is made a stack of thin ones.
FEW_RESULTS, _FEW_RESULTS_STEP = 500, 1 << 20


@functools.lru_cache(256)
def _depths(dtype: DType, shape: Shape, k: int) -> tuple[int, int]:
    """How much of the inner axis one partial product takes, and one call."""
    size = math.prod(shape)
    most = max(
        1, (_BLAS_STEP // dtypes.working(dtype).itemsize if dtypes.kind_of(dtype) in "fc" else _INTEGER_STEP) // size
    )
    if dtypes.is_narrow(dtype):
        most = min(most, max(64, _WIDENED_SIZE // (math.prod(shape[:-2]) * sum(shape[-2:]))))
    drifts = dtype in (dtypes.FLOAT32, dtypes.COMPLEX64) and min(shape[-2:]) < _THIN
    depth = min(most, _THIN_DEPTH if drifts or (size <= FEW_RESULTS and size * k > _FEW_RESULTS_STEP) else _DEPTH)
    return depth, depth * max(1, min(BLOCK_SIZE // size, most // depth, _MAX_STACKED))


def _rows_go_on(stack: Values) -> bool:
    """Whether each matrix starts where a further row of the one before it would."""
    rows: int = stack.shape[-2]
    return rows == 1 or stack.strides[-3] == rows * stack.strides[-2]


def _unstacked(a: Values, b: Values, out: Values) -> tuple[Values, Values, Values]:
    """Matrices that share their right operand as one taller matrix, so that BLAS packs that operand once."""
    while a.ndim > 2 and (b.shape[-3] == 1 or not b.strides[-3]):
        suits_blas = a.strides[-1] == a.itemsize and a.strides[-3] >= a.shape[-1] * a.itemsize
        if not (a.shape[-3] == 1 or (suits_blas and _rows_go_on(a) and _rows_go_on(out))):
            break
        a, out = (each.reshape(*each.shape[:-3], -1, each.shape[-1]) for each in (a, out))
        b = b[..., 0, :, :]
    return a, b, out


def multiply(a: Values, b: Values, out: Values, threads: Threads) -> None:
    a, b, out = _unstacked(a, b, out)
    k, is_narrow = a.shape[-1], dtypes.is_narrow(a.dtype)
    depth, call_depth = _depths(a.dtype, out.shape, k)
    checkpoint()
    if k <= depth and not is_narrow:
        np.matmul(a, b, out=out)
        return
    wide = widest(a.dtype) if is_narrow or k > _FEW_PARTS * depth else a.dtype

    def product(part: slice) -> Values:
        left, right = a[..., part], b[..., part, :]
        if is_narrow:
            left, right = left.astype(wide), right.astype(wide)
        if left.shape[-1] > depth:
            left = left.reshape(*a.shape[:-1], -1, depth).swapaxes(-2, -3)
            right = right.reshape(*b.shape[:-2], -1, depth, b.shape[-1])
            total: Values = np.add.reduce(left @ right, -3, wide)
            return total
        return left @ right

    whole = k - k % depth
    parts = cuts(whole, call_depth) + [slice(whole, k)] * (whole < k)
    products = threads.map(product, parts) if out.size <= _MIN_CUT_SIDE**2 else map(product, parts)
    total = next(products).astype(wide, copy=False)
    for each in products:
        checkpoint()
        total += each
    out[...] = total


def finish(epilogue: Evaluator, panel: Block, product: Values, threads: Threads) -> None:
    """Run the epilogue on the part of the product that `panel` names."""
    if product.size <= _EPILOGUE_SIZE:
        epilogue.store(panel, [product])
        return

    def store(block: Block) -> None:
        shifted = (slice(p.start + s.start, p.start + s.stop) for p, s in zip(panel, block, strict=True))
        epilogue.store(tuple(shifted), [product[block]])

    threads.each(store, blocks(product.shape, block_shape(product.shape, size=_EPILOGUE_SIZE)))


def _is_symmetric(group: plan.MatmulGroup) -> bool:
    """Whether it is one matrix times its own transpose. Then half of it is computed, as by NumPy."""
    a, b = group.a, group.b
    is_mirrored = (a.operand, a.offset, a.strides[-2:], group.m) == (b.operand, b.offset, b.strides[:-3:-1], group.n)
    return is_mirrored and math.prod(group.batch) == 1


def _panel_shape(group: plan.MatmulGroup, thread_count: int) -> Shape:
    """As many panels for each thread, where that is possible: the stack is cut first, and then the longer side."""
    lengths = list(group.shape)
    if _is_symmetric(group):
        pieces = min(math.isqrt(2 * thread_count - 1) + 1 if thread_count > 1 else 1, -(-group.n // _MIN_CUT_SIDE))
        (side,) = block_shape((group.n,), size=min(-(-group.n // pieces), math.isqrt(_PANEL_SIZE)))
        return (*group.batch, side, side)
    while (is_large := math.prod(lengths) > _PANEL_SIZE) or thread_count > 1:
        factor = next((n for n in range(2, thread_count + 1) if thread_count % n == 0), 2)
        axis = next((axis for axis, n in enumerate(lengths[:-2]) if n > 1), -2 if lengths[-2] >= lengths[-1] else -1)
        # Matrices that share their right operand count as one.
        if not any(group.b.strides[axis:-2]) and lengths[-1] > max(math.prod(lengths[axis:-1]), _MIN_CUT_SIDE):
            axis = -1
        if axis < 0 and lengths[axis] < _MIN_CUT_SIDE and not is_large:
            break
        # A stack that cannot be shared evenly leaves the threads to a later axis.
        is_even = axis < 0 or lengths[axis] % factor == 0 or lengths[axis] >= 8 * factor
        lengths[axis] = -(-lengths[axis] // factor)
        thread_count = max(1, thread_count // factor) if is_even else thread_count
    return tuple(lengths)


def _is_bare(group: plan.MatmulGroup) -> bool:
    steps = group.epilogue.steps
    return len(steps) == len(group.epilogue.outputs) == 1 and isinstance(steps[0], plan.Result)


def _is_made_in_output(group: plan.MatmulGroup) -> bool:
    """Whether the product can lie in the output until the epilogue replaces it, which saves a trip through memory."""
    steps, (last, *others) = group.epilogue.steps, group.epilogue.outputs
    if others or _is_symmetric(group) or steps[last].dtype != group.epilogue.product_dtype(group.a.dtype):
        return _is_bare(group)
    # Only a ufunc may write over what it reads.
    return not isinstance(step := steps[last], plan.Apply) or (
        isinstance(FUNCTIONS[step.op], np.ufunc) or not any(isinstance(steps[arg], plan.Result) for arg in step.args)
    )


def scratch_nbytes(group: plan.MatmulGroup, thread_count: int) -> int:
    """For each thread."""
    dtype, panel = dtypes.DTYPES[group.a.dtype], _panel_shape(group, thread_count)
    (*stack, rows, columns), size = panel, math.prod(panel)
    depth, call_depth = (min(each, group.k) for each in _depths(dtype, panel, group.k))
    nbytes = 0 if _is_bare(group) else size * dtypes.working(dtype).itemsize
    if dtypes.is_narrow(dtype):
        return nbytes + 8 * (call_depth * math.prod(stack) * (rows + columns) + 2 * size)
    if depth < group.k:
        nbytes += size * (widest(dtype).itemsize + 2 * dtype.itemsize)
    # NumPy copies a matrix that BLAS cannot read as it lies.
    for load, lengths in ((group.a, (rows, depth)), (group.b, (depth, columns))):
        (inner, length), (outer, _) = sorted(zip(load.strides[-2:], lengths, strict=True))
        if min(lengths) > 1 and (inner != 1 or outer < length):
            nbytes += math.prod(lengths) * dtype.itemsize
    return nbytes


class Matmul:
    def __init__(self, group: plan.MatmulGroup, threads: Threads, pairs: InPlace = ()) -> None:
        self._group = group
        self._threads = threads
        self._epilogue = Program(group.epilogue, group.shape)
        self._epilogue.spare(pairs)
        self._dtype = group.epilogue.product_dtype(group.a.dtype)
        self._is_bare = _is_bare(group)
        self._is_made_in_output = not pairs and _is_made_in_output(group)
        self._is_symmetric = _is_symmetric(group)
        self._lengths = _panel_shape(group, threads.count)
        self._within = threads.left_for_each(group.shape, self._lengths)

    def _panels(self) -> Iterable[Block]:
        panels = blocks(self._group.shape, self._lengths)
        if not self._is_symmetric:
            return panels
        # Those on the diagonal take half as long, so they come last.
        return sorted(
            (each for each in panels if each[-2].start <= each[-1].start), key=lambda each: each[-2] == each[-1]
        )

    def __call__(self, bound: Bound) -> None:
        group, dtype = self._group, self._dtype
        a = bound.array(group.a, (*group.batch, group.m, group.k))
        b = bound.array(group.b, (*group.batch, group.k, group.n))
        epilogue = self._epilogue.bind(bound)

        def run(panel: Block) -> None:
            product = (
                bound.output(0, dtype, group.shape)[panel]
                if self._is_made_in_output
                else np.empty(shape_of(panel), dtypes.DTYPES[dtype])
            )
            multiply(a[panel[:-1]], b[(*panel[:-2], slice(None), panel[-1])], product, self._within)
            if not self._is_bare:
                finish(epilogue, panel, product, self._within)
            if self._is_symmetric and panel[-2] != panel[-1]:
                finish(epilogue, (*panel[:-2], panel[-1], panel[-2]), product.mT, self._within)

        self._threads.each(run, self._panels())

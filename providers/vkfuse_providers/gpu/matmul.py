"""Dispatches for matrix products."""

import math
from dataclasses import replace

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen import REALS
from vkfuse_providers.gpu.device import Limits
from vkfuse_providers.gpu.geometry import Geometry, Mode
from vkfuse_providers.gpu.product import THIN, Product, bare, sum_dtype, write_product
from vkfuse_providers.gpu.program import Dispatch, Program, Slots
from vkfuse_providers.gpu.reduction import reduction
from vkfuse_providers.gpu.tiles import FOLD, Tiling, choose_tiling

# A multiply-add takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = {"float32": 0.15, "float64": 1.0}


def _operand_mode(load: plan.Load) -> tuple[Mode, bool]:
    """How to read an operand whose last two axes are its outer index and k, and whether k is the contiguous one."""
    *others, outer, inner = load.strides
    k_is_contiguous = (abs(inner) or math.inf) < (abs(outer) or math.inf)
    contiguous, other = (inner, outer) if k_is_contiguous else (outer, inner)
    is_vector = contiguous == 1 and all(step % 4 == 0 for step in (load.offset, other, *others))
    return Mode.VECTOR if is_vector else Mode.GATHER, k_is_contiguous


def _tiled(program: Program, product: Product, tiling: Tiling, outputs: Slots) -> None:
    source, text = write_product(program, "matmul.comp", product, outputs)
    (stack, m, n), tile = map(math.prod, product.spaces), tiling.tile
    geometry = Geometry(product.spaces, source.accesses)
    (mode_a, k_in_a), (mode_b, k_in_b) = map(_operand_mode, (product.a, product.b))
    modes = [mode_a, mode_b, *(geometry.mode(index, 2) for index in range(2, len(source.accesses)))]
    if n % 4:
        modes[-len(outputs) :] = [Mode.GATHER] * len(outputs)
    shape = (*tile[:5], k_in_a + 2 * k_in_b, FOLD // tile.k)
    kernel = source.kernel(text, tile.threads, geometry.constants(modes) + shape)
    words = geometry.words([m, n, product.k, tiling.tiles, tiling.chunk, stack // tiling.chunks, tiling.across])
    groups = stack * tiling.tiles
    work = groups * tile.m * tile.n * (product.k / tiling.chunks * _WORK_PER_TERM[product.dtype] / tile.speed + 4)
    program.add(Dispatch(kernel, source.reads, source.writes, tuple(source.numbers), words, groups, work))


def partial_products(program: Program, product: Product, tiling: Tiling) -> int:
    """A new slot that holds, for each chunk of k, the product without its epilogue."""
    shape = (tiling.chunks, *product.shape)
    slot = program.new_slot(DTYPES[product.dtype].itemsize * math.prod(shape))
    stack, rows, columns = (tuple(axis + 1 for axis in axes) for axes in product.axes)
    a, b = (plan.Load(each.dtype, each.operand, each.offset, (0, *each.strides)) for each in (product.a, product.b))
    chunked = replace(product, a=a, b=b, shape=shape, axes=((0, *stack), rows, columns), epilogue=bare(product.dtype))
    _tiled(program, chunked, tiling, [slot])
    return slot


def _summed(shape: Shape, axis: int, terms: tuple[plan.Step, ...], epilogue: plan.Expression) -> plan.ReductionGroup:
    """The sum over `axis` of the last of `terms`. If that is wider than the product, the epilogue rounds it first."""
    body = plan.Expression(terms, (len(terms) - 1,))
    return plan.ReductionGroup(shape, (axis,), body, (plan.Reduce("sum"),), epilogue)


def _as_reduction(group: plan.MatmulGroup, dtype: DTypeName) -> plan.ReductionGroup:
    a, b = group.a, group.b
    terms = (
        plan.Load(a.dtype, a.operand, a.offset, (*a.strides[:-1], 0, a.strides[-1])),
        plan.Load(b.dtype, b.operand, b.offset, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2])),
        plan.Apply(dtype, ops.CAST, (0,)),
        plan.Apply(dtype, ops.CAST, (1,)),
        plan.Apply(dtype, "multiply", (2, 3)),
    )
    return _summed((*group.shape, group.k), len(group.shape), terms, group.epilogue)


def multiply(program: Program, product: Product, outputs: Slots, limits: Limits) -> None:
    stack, m, n = map(math.prod, product.spaces)
    tiling = choose_tiling(stack, m, product.k, n, DTYPES[product.dtype].itemsize, limits)
    if tiling.chunks == 1:
        _tiled(program, product, tiling, outputs)
        return
    shape = (tiling.chunks, *product.shape)
    load = plan.Load(product.dtype, partial_products(program, product, tiling), 0, layout.dense(shape).strides)
    reduction(program, _summed(shape, 0, (load,), product.epilogue), outputs)


def matmul(program: Program, group: plan.MatmulGroup, outputs: Slots) -> None:
    dtype = sum_dtype(group.a.dtype)
    if dtype not in REALS or min(group.m, group.n) <= THIN:
        reduction(program, _as_reduction(group, dtype), outputs)
    else:
        multiply(program, Product.of(group, dtype), outputs, program.limits)

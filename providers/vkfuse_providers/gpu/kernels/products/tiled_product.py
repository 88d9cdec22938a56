"""A product in tiles, whose inner axis may be split into chunks that are summed afterwards."""

import math
from dataclasses import replace

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.kernels.products.choice import Tiling, choose_tiling
from vkfuse_providers.gpu.kernels.products.dispatches import dispatch
from vkfuse_providers.gpu.kernels.products.packed_product import packed_product
from vkfuse_providers.gpu.kernels.products.product import Product, bare
from vkfuse_providers.gpu.kernels.products.tiles import PACKING
from vkfuse_providers.gpu.kernels.reduction import reduction


def _tiled(program: Program, product: Product, tiling: Tiling, outputs: Slots, compute: Compute) -> None:
    if tiling.method in PACKING:
        packed_product(program, product, tiling, outputs, compute)
    else:
        dispatch(program, product, tiling, outputs, 0, math.prod(product.spaces[0]))


def partial_products(program: Program, product: Product, tiling: Tiling, compute: Compute) -> int:
    """A new slot that holds, for each chunk of k, the product without its epilogue."""
    shape = (tiling.chunks, *product.shape)
    slot = program.new_slot(ROWS[product.dtype].itemsize * math.prod(shape))
    stack, rows, columns = (tuple(axis + 1 for axis in axes) for axes in product.axes)
    a, b = (plan.Load(each.dtype, each.operand, each.offset, (0, *each.strides)) for each in (product.a, product.b))
    chunked = replace(product, a=a, b=b, shape=shape, axes=((0, *stack), rows, columns), epilogue=bare(product.dtype))
    _tiled(program, chunked, tiling, [slot], compute)
    return slot


def summed(shape: Shape, axis: int, terms: tuple[plan.Step, ...], epilogue: plan.Expression) -> plan.ReductionGroup:
    """The sum over `axis` of the last of `terms`. If that is wider than the product, the epilogue rounds it first."""
    body = plan.Expression(terms, (len(terms) - 1,))
    return plan.ReductionGroup(shape, (axis,), body, (plan.Reduce("sum"),), epilogue)


def multiply(program: Program, method: str, product: Product, outputs: Slots, compute: Compute) -> None:
    tiling = choose_tiling(program, method, product)
    has_epilogue = len(product.epilogue.steps) > 1
    if tiling.chunks == 1 and not (has_epilogue and program.choices.pick("fusion", "fused") == "staged"):
        _tiled(program, product, tiling, outputs, compute)
        return
    shape = (tiling.chunks, *product.shape)
    load = plan.Load(product.dtype, partial_products(program, product, tiling, compute), 0, layout.dense(shape).strides)
    reduction(program, summed(shape, 0, (load,), product.epilogue), outputs)

"""Dispatches for matrix products."""

import math
from dataclasses import replace

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import ROWS, DTypeName, working_name
from vkfuse_plan.fusion import lowering
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen.geometry import least
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS
from vkfuse_providers.gpu.kernels.products.choice import Tiling, choose_tiling, methods_for
from vkfuse_providers.gpu.kernels.products.dispatches import tiled
from vkfuse_providers.gpu.kernels.products.product import THIN, Product, bare
from vkfuse_providers.gpu.kernels.products.scales import row_scales
from vkfuse_providers.gpu.kernels.reduction import reduction

# With more rows and columns than this, a reduction reads each operand too often to be worth trying.
_MAX_REDUCED_SIDE = 32


def partial_products(program: Program, product: Product, tiling: Tiling) -> int:
    """A new slot that holds, for each chunk of k, the product without its epilogue."""
    shape = (tiling.chunks, *product.shape)
    slot = program.new_slot(ROWS[product.dtype].itemsize * math.prod(shape))
    stack, rows, columns = (tuple(axis + 1 for axis in axes) for axes in product.axes)
    a, b = (plan.Load(each.dtype, each.operand, each.offset, (0, *each.strides)) for each in (product.a, product.b))
    chunked = replace(product, a=a, b=b, shape=shape, axes=((0, *stack), rows, columns), epilogue=bare(product.dtype))
    tiled(program, chunked, tiling, [slot])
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


def multiply(program: Program, method: str, product: Product, outputs: Slots) -> None:
    tiling = choose_tiling(program, method, product)
    has_epilogue = len(product.epilogue.steps) > 1
    if tiling.chunks == 1 and not (has_epilogue and program.choices.pick("fusion", "fused") == "staged"):
        tiled(program, product, tiling, outputs)
        return
    shape = (tiling.chunks, *product.shape)
    load = plan.Load(product.dtype, partial_products(program, product, tiling), 0, layout.dense(shape).strides)
    reduction(program, _summed(shape, 0, (load,), product.epilogue), outputs)


def _with_scales(program: Program, product: Product, compute: Compute) -> Product:
    stack, rows, columns = product.spaces
    operands = ((product.a, rows), (product.b, columns))
    nodes = [row_scales(lowering.as_node(load, (*stack, *outer, product.k))) for load, outer in operands]
    a, b = slots = [program.new_slot(node.nbytes) for node in nodes]
    compute(program, list(zip(nodes, slots, strict=True)))
    return replace(product, scales=(a, b))


def matmul(program: Program, group: plan.MatmulGroup, outputs: Slots, compute: Compute) -> None:
    dtype, side = working_name(group.a.dtype), least(group.m, group.n)
    method, product = "reduction", Product.of(group, dtype)
    if dtype in REALS:
        usual, possible = methods_for(program, product, outputs, "reduction" if side <= THIN else None)
        possible += ["reduction"] * (side <= _MAX_REDUCED_SIDE)
        method = program.choices.pick("product", usual, possible)
    if method == "reduction":
        reduction(program, _as_reduction(group, dtype), outputs)
    else:
        multiply(program, method, _with_scales(program, product, compute) if method == "halves" else product, outputs)

"""Dispatches for matrix products."""

from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import DTypeName, working_name
from vkfuse_providers.gpu.codegen.geometry import least
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS
from vkfuse_providers.gpu.kernels.products.choice import methods_for
from vkfuse_providers.gpu.kernels.products.product import THIN, Product
from vkfuse_providers.gpu.kernels.products.tiled_product import multiply, summed, with_scales
from vkfuse_providers.gpu.kernels.reduction import reduction

# With more rows and columns than this, a reduction reads each operand too often to be worth trying.
_MAX_REDUCED_SIDE = 32


def _as_reduction(group: plan.MatmulGroup, dtype: DTypeName) -> plan.ReductionGroup:
    a, b = group.a, group.b
    terms = (
        plan.Load(a.dtype, a.operand, a.offset, (*a.strides[:-1], 0, a.strides[-1])),
        plan.Load(b.dtype, b.operand, b.offset, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2])),
        plan.Apply(dtype, ops.CAST, (0,)),
        plan.Apply(dtype, ops.CAST, (1,)),
        plan.Apply(dtype, "multiply", (2, 3)),
    )
    return summed((*group.shape, group.k), len(group.shape), terms, group.epilogue)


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
        multiply(program, method, with_scales(program, product, compute) if method == "halves" else product, outputs)

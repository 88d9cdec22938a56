"""Dispatches for matrix products."""

import math
from collections.abc import Callable

from vkfuse_plan import ops, plan
from vkfuse_plan.dtypes import DTypeName, working_name
from vkfuse_plan.fusion import operands
from vkfuse_providers.gpu.codegen.geometry import least
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import REALS
from vkfuse_providers.gpu.kernels.elementwise import elementwise
from vkfuse_providers.gpu.kernels.products.choice import methods_for
from vkfuse_providers.gpu.kernels.products.complex_product import is_for_real_kernels, real_product
from vkfuse_providers.gpu.kernels.products.direct import direct
from vkfuse_providers.gpu.kernels.products.direct_choice import direct_methods
from vkfuse_providers.gpu.kernels.products.product import THIN, Product
from vkfuse_providers.gpu.kernels.products.sides import sides_of
from vkfuse_providers.gpu.kernels.products.tiled_product import multiply, summed
from vkfuse_providers.gpu.kernels.products.tiles import PACKING
from vkfuse_providers.gpu.kernels.reduction import reduction

# With more rows and columns than this, a reduction reads each operand too often to be worth trying.
_MAX_REDUCED_SIDE = 32
# An element that is used more often lies in several tiles, and each would compute it again.
_FEW_USES = 64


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
    if is_for_real_kernels(group):
        real_product(program, group, outputs, lambda real, slots: matmul(program, real, slots, compute))
        return
    dtype, side = working_name(group.a.dtype), least(group.m, group.n)
    # The direct kernels read whole words from memory.
    is_stored = not any(each.operand in program.computed for each in (group.a, group.b))
    product, sides = Product.of(group, dtype), sides_of(program, plan.FusedMatmulGroup.of(group)) if is_stored else None
    usual, own = direct_methods(program, sides)
    is_thin = least(math.prod(product.spaces[1]), group.n) <= THIN
    usual, possible = usual or ("reduction" if is_thin or dtype not in REALS else None), list[str]()
    if dtype in REALS:
        usual, possible = methods_for(program, product, outputs, usual)
    assert usual is not None
    possible += own + ["reduction"] * (side <= _MAX_REDUCED_SIDE or dtype not in REALS)
    method = program.choices.pick("product", usual, possible)
    if sides is not None and method in own:
        direct(program, method, sides, outputs)
    elif method == "reduction":
        reduction(program, _as_reduction(group, dtype), outputs)
    else:
        multiply(program, method, product, outputs, compute)


def _spares_scratch(program: Program, group: plan.MatmulGroup, outputs: Slots) -> bool:
    """Whether storing the computed operands would take longer than computing them at each read, or too much memory."""
    if (dtype := working_name(group.a.dtype)) not in REALS:
        return False
    if methods_for(program, Product.of(group, dtype), outputs)[0] in PACKING:
        return True
    for load, others in ((group.a, group.n), (group.b, group.m)):
        repeats = math.prod([n for n, step in zip(group.batch, load.strides, strict=False) if not step])
        producer = program.computed.get(load.operand)
        if producer and others * repeats > _FEW_USES and producer.results()[0].nbytes <= program.machine.spare_nbytes:
            return False
    return True


def fused_matmul(program: Program, group: plan.FusedMatmulGroup, outputs: Slots, compute: Compute) -> None:
    usual, own = direct_methods(program, sides := sides_of(program, group))
    method, pick = program.choices.wanted.get("product", usual), program.choices.pick
    if sides is not None and method in own and pick("fusion", "fused") == "fused":
        direct(program, pick("product", method, own), sides, outputs)
        return

    def with_operands(place: Callable[[plan.ElementwiseGroup], int]) -> plan.MatmulGroup:
        a, b = (operands.in_memory(*each, group.terms, place) for each in group.operands)
        return operands.of_loads(group, a, b)

    def store(producer: plan.ElementwiseGroup) -> int:
        elementwise(program, producer, [slot := program.new_slot(producer.results()[0].nbytes)])
        return slot

    program.choices.offer("product", own)
    computed = with_operands(program.computed_slot)
    is_fused = pick("fusion", "fused" if _spares_scratch(program, computed, outputs) else "staged") == "fused"
    matmul(program, computed if is_fused else with_operands(store), outputs, compute)

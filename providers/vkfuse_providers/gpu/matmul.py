"""Dispatches for matrix products."""

import math
from typing import NamedTuple

from msgspec.structs import replace

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu import operations
from vkfuse_providers.gpu.codegen import REALS, Source, dense_targets, loads_of
from vkfuse_providers.gpu.geometry import Access, Geometry, Mode
from vkfuse_providers.gpu.program import Dispatch, Program, Slots
from vkfuse_providers.gpu.reduction import reduction
from vkfuse_providers.gpu.tiles import FOLD, Tiling, choose_tiling

# A multiply-add takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = {"float32": 0.15, "float64": 1.0}
# A product with no more rows or columns than this is bound by memory, and a tile would be mostly padding.
_THIN = 4


class Centred(NamedTuple):
    """The slots that turn a product into a covariance's Gram matrix."""

    centre: int
    error: int
    weights: int | None
    omits: bool


def bare(dtype: DTypeName) -> plan.Expression:
    """The epilogue that stores the product as it is."""
    return plan.Expression((plan.Result(dtype, 0),), (0,))


def _operand_mode(access: Access) -> tuple[Mode, bool]:
    """How to read an operand whose last two axes are its outer index and k, and whether k is the contiguous one."""
    *others, outer, inner = access.strides
    k_is_contiguous = (abs(inner) or math.inf) < (abs(outer) or math.inf)
    contiguous, other = (inner, outer) if k_is_contiguous else (outer, inner)
    is_vector = contiguous == 1 and all(step % 4 == 0 for step in (access.offset, other, *others))
    return Mode.VECTOR if is_vector else Mode.GATHER, k_is_contiguous


def tiled(
    program: Program,
    group: plan.MatmulGroup,
    tiling: Tiling,
    dtype: DTypeName,
    outputs: Slots,
    centred: Centred | None = None,
) -> None:
    """One dispatch of matmul.comp, summing in `dtype`. With several chunks, the output holds a product for each."""
    a, b, epilogue, tile = group.a, group.b, group.epilogue, tiling.tile
    extras = [(slot, dtype) for slot in (centred or ())[:3] if slot is not None]
    reads = [(a.operand, a.dtype), (b.operand, b.dtype), *extras, *loads_of(epilogue)]
    source = Source(program, reads, list(zip(outputs, epilogue.dtypes, strict=True)))
    source.access(Access(a.offset, a.strides))
    source.access(Access(b.offset, (*b.strides[:-2], b.strides[-1], b.strides[-2])))
    targets = dense_targets(outputs, group.shape)
    epilogue_text = source.expression("epilogue", epilogue, "Place", targets, result_dtypes=[dtype])
    real = REALS[dtype]
    source.include("reals.glsl", dtype)
    defines = {"real": real.real, "real4": real.real4, "VALUES": f"values_{real.f}", "QUAD": f"quad_{real.f}"}
    defines |= {"READ_A": source.reader(a.operand), "READ_B": source.reader(b.operand)}
    if centred is not None:
        defines |= {"COVARIANCE": "", "READ_CENTRE": source.reader(centred.centre)}
        defines |= {"READ_CENTRE_ERROR": source.reader(centred.error)}
        if centred.weights is not None:
            defines |= {"WEIGHTED": "", "READ_WEIGHTS": source.reader(centred.weights)}
            defines |= {"OMITS": str(centred.omits).lower()}
    value = operations.apply(ops.CAST, dtype, [("value", a.dtype)])
    kernel_text = vkfuse_shaders.source(
        "matmul.comp",
        defines="\n".join(f"#define {name} {meaning}" for name, meaning in defines.items()),
        as_real=f"{operations.TYPES[a.dtype]} value = {operations.from_bits(a.dtype, 'bits')}; return {value};",
        epilogue=epilogue_text,
    )
    # Lengths of at least two keep both axes from being collapsed away: the kernel has its own counts for them.
    geometry = Geometry([group.batch, (max(group.m, 2),), (max(group.n, 2),)], source.accesses)
    (mode_a, k_in_a), (mode_b, k_in_b) = map(_operand_mode, source.accesses[:2])
    modes = [mode_a, mode_b, *(geometry.mode(index, 2) for index in range(2, len(source.accesses)))]
    modes[-len(outputs) :] = [Mode.GATHER if group.n % 4 else Mode.FLAT] * len(outputs)
    shape = (*tile[:5], k_in_a + 2 * k_in_b, FOLD // tile.k)
    kernel = source.kernel(kernel_text, tile.threads, geometry.constants(modes) + shape)
    stack = math.prod(group.batch)
    words = geometry.words([group.m, group.n, group.k, tiling.chunk, stack, tiling.tiles, tiling.across])
    area = stack * tiling.tiles * tile.m * tile.n
    work = area * (group.k * _WORK_PER_TERM[dtype] / tile.speed + 4 * tiling.chunks)
    groups = stack * tiling.tiles * tiling.chunks
    program.add(Dispatch(kernel, source.reads, source.writes, tuple(source.numbers), words, groups, work))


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


def matmul(program: Program, group: plan.MatmulGroup, outputs: Slots) -> None:
    dtype: DTypeName = "float32" if group.a.dtype == "float16" else group.a.dtype
    if dtype not in REALS or min(group.m, group.n) <= _THIN:
        reduction(program, _as_reduction(group, dtype), outputs)
        return
    width = DTYPES[dtype].itemsize
    tiling = choose_tiling(math.prod(group.batch), group.m, group.k, group.n, width, program.limits)
    if tiling.chunks == 1:
        tiled(program, group, tiling, dtype, outputs)
        return
    shape = (tiling.chunks, *group.shape)
    partials = program.new_slot(width * math.prod(shape))
    tiled(program, replace(group, epilogue=bare(dtype)), tiling, dtype, [partials])
    load = plan.Load(dtype, partials, 0, layout.dense(shape).strides)
    reduction(program, _summed(shape, 0, (load,), group.epilogue), outputs)

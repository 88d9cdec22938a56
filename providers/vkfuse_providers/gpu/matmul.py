"""Dispatches for matrix products."""

import math
from dataclasses import replace

from vkfuse_plan import layout, lowering, ops, plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen import REALS
from vkfuse_providers.gpu.geometry import Geometry, Mode
from vkfuse_providers.gpu.product import THIN, Product, bare, operand_mode, sum_dtype, write_product
from vkfuse_providers.gpu.program import Compute, Dispatch, Program, Slots
from vkfuse_providers.gpu.reduction import reduction
from vkfuse_providers.gpu.scales import row_scales
from vkfuse_providers.gpu.tiles import (
    FOLD,
    Tile,
    Tiling,
    choose_tiling,
    methods_for,
    plain_twin,
    shared_room,
    slice_nbytes,
    staging_nbytes,
)

# A multiply-add takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = {"float32": 0.15, "float64": 1.0}
# With more rows and columns than this, a reduction reads each operand too often to be worth trying.
_MAX_REDUCED_SIDE = 32
_KERNELS = {"tiles": "matmul.comp", "tensor": "tensor.comp", "halves": "tensor.comp", "tensor2": "tensor2.comp"}


def _own_constants(program: Program, method: str, tile: Tile, product: Product) -> tuple[int, ...]:
    """A kernel's specialization constants after those of tiles.glsl."""
    if method == "tensor2":
        return (int(program.choices.pick("loads", "4")),)
    cores, nbytes = program.machine.cores, slice_nbytes(method, tile, product)
    possible = ("single", "double")[: shared_room(program, product) // nbytes]
    buffers = 1 + (program.choices.pick("buffers", possible[-1], possible) == "double")
    if method == "tiles":
        return buffers, FOLD // tile.k, *tile.part(tile.threads)
    assert cores.matrix_shape is not None
    cells = max(buffers * nbytes, staging_nbytes(tile, cores)) // 8
    return buffers, FOLD // tile.k, *tile.part(tile.threads // cores.subgroup_size), *cores.matrix_shape, cells


def _dispatch(program: Program, product: Product, tiling: Tiling, outputs: Slots) -> None:
    method, tile, (stack, m, n) = tiling.method, tiling.tile, map(math.prod, product.spaces)
    libraries = ["tiles.glsl"] if method == "tensor2" else ["tiles.glsl", "slices.glsl"]
    source, text = write_product(program, _KERNELS[method], product, outputs, libraries)
    geometry = Geometry(product.spaces, source.accesses)
    (mode_a, k_in_a), (mode_b, k_in_b) = map(operand_mode, (product.a, product.b))
    modes = [mode_a, mode_b, *(geometry.mode(index, 2) for index in range(2, len(source.accesses)))]
    if n % 4:
        modes[-len(outputs) :] = [Mode.GATHER] * len(outputs)
    if method != "tiles":
        source.features |= {"cooperative_matrix"} | program.machine.features & {"float16"}
    if method == "tensor2":
        source.features.add("cooperative_matrix2")
        modes[2:] = [Mode.SPLAT] * len(modes[2:])
    shape = (*tile[:3], k_in_a + 2 * k_in_b, *_own_constants(program, method, tile, product))
    kernel = source.kernel(text, tile.threads, geometry.constants(modes) + shape)
    words = geometry.words([m, n, product.k, tiling.tiles, tiling.chunk, stack // tiling.chunks, tiling.across])
    groups = stack * tiling.tiles
    work = groups * tile.m * tile.n * (product.k / tiling.chunks * _WORK_PER_TERM[product.dtype] / tile.speed + 4)
    program.add(Dispatch(kernel, source.reads, source.writes, tuple(source.numbers), words, groups, work))


def _tiled(program: Program, product: Product, tiling: Tiling, outputs: Slots) -> None:
    _dispatch(program, product, tiling, outputs)
    if tiling.method == "halves":
        twin = plain_twin(program, tiling.tile, product)
        assert twin is not None
        # It usually has nothing to do. Should it have everything, its pieces must still be short.
        twin = twin._replace(speed=4 * twin.speed)
        _dispatch(program, product, tiling._replace(method="tiles", tile=twin), outputs)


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


def multiply(program: Program, method: str, product: Product, outputs: Slots) -> None:
    tiling = choose_tiling(program, method, product)
    has_epilogue = len(product.epilogue.steps) > 1
    if tiling.chunks == 1 and not (has_epilogue and program.choices.pick("fusion", "fused") == "staged"):
        _tiled(program, product, tiling, outputs)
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
    dtype, side = sum_dtype(group.a.dtype), min(group.m, group.n)
    method, product = "reduction", Product.of(group, dtype)
    if dtype in REALS:
        usual, possible = methods_for(program, product, outputs)
        possible += ["reduction"] * (side <= _MAX_REDUCED_SIDE)
        method = program.choices.pick("product", "reduction" if side <= THIN else usual, possible)
    if method == "reduction":
        reduction(program, _as_reduction(group, dtype), outputs)
    else:
        multiply(program, method, _with_scales(program, product, compute) if method == "halves" else product, outputs)

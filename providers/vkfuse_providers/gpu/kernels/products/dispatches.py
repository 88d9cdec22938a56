"""The dispatches of a product whose tiling has been chosen."""

import math

from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import Geometry, Mode, times
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.device.cores import Cores
from vkfuse_providers.gpu.kernels.products.choice import Tiling
from vkfuse_providers.gpu.kernels.products.product import Product, operand_mode, write_product
from vkfuse_providers.gpu.kernels.products.tiles import (
    FOLD,
    PACKING,
    shared_room,
    slice_nbytes,
    staging_nbytes,
)
from vkfuse_providers.tuning.speeds import Tile

# A float32 multiply-add takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = 0.15
_KERNELS = {"tiles": "matmul.comp", "tensor": "tensor.comp", "tensor2": "tensor2.comp"}
_KERNELS |= dict.fromkeys(PACKING, "packed.comp")


def _own_constants(program: Program, method: str, tile: Tile, product: Product) -> tuple[int, ...]:
    """A kernel's specialization constants after those of tiles.glsl."""
    if method == "tensor2":
        return (int(program.choices.pick("loads", "4")),)
    cores = program.machine.cores
    if method in PACKING:
        operands = product.weights_side, method == "packed_weights"
        return *operands, *_matrix_constants(tile, cores, 0), cores.holds_lines
    nbytes = slice_nbytes(method, tile, product)
    possible = ("single", "double")[: shared_room(program, product) // nbytes]
    usual = "single" if method == "tensor" and 2 * nbytes > program.speeds.max_doubled_nbytes else possible[-1]
    usual = "single" if product.dtype == "float64" else usual  # more workgroups then run at once
    buffers = 1 + (program.choices.pick("buffers", usual, possible) == "double")
    if method == "tiles":
        return buffers, FOLD // tile.k, *tile.part(tile.threads // tile.teams), product.is_symmetric and tile.can_mirror
    return buffers, FOLD // tile.k, *_matrix_constants(tile, cores, buffers * nbytes)


def _matrix_constants(tile: Tile, cores: Cores, slices_nbytes: int) -> tuple[int, ...]:
    assert cores.matrix_shape is not None
    cells = max(slices_nbytes, staging_nbytes(tile, cores)) // 8
    return *tile.part(tile.threads // cores.subgroup_size), *cores.matrix_shape, cells


@opaque
def _tile_work(tile: Tile, k: int, chunks: int, slowness: float) -> float:
    return tile.m * tile.n * (k / chunks * _WORK_PER_TERM * slowness / tile.speed + 4)


@opaque
def _stand_in_groups(tiles: int, cores: int) -> int:
    return max(-(-tiles // 32), min(tiles, 2 * cores))


def dispatch(
    program: Program,
    product: Product,
    tiling: Tiling,
    outputs: Slots,
    first: int,
    count: int,
) -> None:
    """For `count` matrices of the stack, from `first` on."""
    method, tile, (stack, m, n) = tiling.method, tiling.tile, map(math.prod, product.spaces)
    tiles = groups = count * tiling.tiles
    pairs = {}
    if method == "tiles" and product.packed:
        groups = _stand_in_groups(tiles, program.core_count)
        pairs["SPREAD"] = tiles, groups
    source, text = write_product(program, _KERNELS[method], product, outputs, **pairs)
    geometry = Geometry(product.spaces, source.accesses)
    (mode_a, k_in_a), (mode_b, k_in_b) = map(operand_mode, (product.a, product.b))
    modes = [mode_a, mode_b, *geometry.modes(2)[2:]]
    if n % 4:
        modes[-len(outputs) :] = [Mode.GATHER] * len(outputs)
    if method != "tiles":
        source.features.add("cooperative_matrix")
    if method != "tiles" and "float16" in program.machine.features:
        source.features.add("float16")
    if method == "tensor2":
        source.features.add("cooperative_matrix2")
        modes[2:] = [Mode.SPLAT] * len(modes[2:])
    shape = (*tile[:3], k_in_a + 2 * k_in_b, *_own_constants(program, method, tile, product))
    own = [m, n, product.k, tiling.tiles, tiling.chunk, stack // tiling.chunks, tiling.across, first]
    work = _tile_work(tile, product.k, tiling.chunks, program.speeds.slowness(product.dtype))
    constants, words, holds = geometry.constants(modes) + shape, geometry.words(own), method in ("tensor", *PACKING)
    source.dispatch(text, constants, words, groups, times(tiles, work), threads=tile.threads, holds_parameters=holds)

"""The dispatches of a product whose tiling has been chosen."""

import math
from dataclasses import replace

from vkfuse_plan import plan
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import Geometry, Mode, least, times
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.products.choice import Tiling, overrun_nbytes, packed_nbytes, per_pass
from vkfuse_providers.gpu.kernels.products.product import Product, bare, operand_mode, write_product
from vkfuse_providers.gpu.kernels.products.tiles import (
    FOLD,
    PACK_TILES,
    PACKING,
    PANEL,
    packed_itemsize,
    plain_twin,
    shared_room,
    slice_nbytes,
    staging_nbytes,
)
from vkfuse_providers.tuning.speeds import Tile

# A multiply-add takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = {"float32": 0.15, "float64": 1.0}
_KERNELS = {"tiles": "matmul.comp", "tensor": "tensor.comp", "tensor2": "tensor2.comp"}


def _own_constants(program: Program, kernel: str, method: str, tile: Tile, product: Product) -> tuple[int, ...]:
    """A kernel's specialization constants after those of tiles.glsl."""
    if method == "tensor2":
        return (int(program.choices.pick("loads", "4")),)
    cores, buffers, nbytes = program.machine.cores, 1, slice_nbytes(method, tile, product)
    if method not in PACKING:
        possible = ("single", "double")[: shared_room(program, product) // nbytes]
        usual = "single" if method == "tensor" and 2 * nbytes > program.speeds.max_doubled_nbytes else possible[-1]
        buffers += program.choices.pick("buffers", usual, possible) == "double"
    if method == "tiles":
        return buffers, FOLD // tile.k, *tile.part(tile.threads // tile.teams)
    assert cores.matrix_shape is not None
    cells = (
        max(buffers * nbytes * (kernel != "packed.comp"), staging_nbytes(tile, cores) * (kernel != "pack.comp")) // 8
    )
    return buffers, FOLD // tile.k, *tile.part(tile.threads // cores.subgroup_size), *cores.matrix_shape, cells


@opaque
def _tile_work(tile: Tile, k: int, chunks: int, dtype: str) -> float:
    return tile.m * tile.n * (k / chunks * _WORK_PER_TERM[dtype] / tile.speed + 4)


def _dispatch(
    program: Program, kernel: str, product: Product, tiling: Tiling, outputs: Slots, first: int, count: int
) -> None:
    """For `count` matrices of the stack, from `first` on."""
    method, tile, (stack, m, n) = tiling.method, tiling.tile, map(math.prod, product.spaces)
    source, text = write_product(program, kernel, product, outputs)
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
    shape = (*tile[:3], k_in_a + 2 * k_in_b, *_own_constants(program, kernel, method, tile, product))
    own = [m, n, product.k, tiling.tiles, tiling.chunk, stack // tiling.chunks, tiling.across, first]
    if kernel == "pack.comp":
        work = 2.0 * PANEL * tile.k * packed_itemsize(method)
    else:
        work = _tile_work(tile, product.k, tiling.chunks, product.dtype)
    groups, words = count * tiling.tiles, geometry.words(own)
    source.dispatch(text, geometry.constants(modes) + shape, words, groups, times(groups, work), threads=tile.threads)


def _in_passes(program: Program, product: Product, tiling: Tiling, outputs: Slots, stack: int) -> None:
    """Packs as much of the operands as the scratch holds, multiplies that, and so on."""
    method, step = tiling.method, per_pass(program, product, tiling, stack)
    chunk_nbytes = packed_nbytes(method, *map(math.prod, product.spaces[1:])) * tiling.chunk
    slot = program.new_slot(step * chunk_nbytes + overrun_nbytes(method, tiling.tile))
    packed = plan.Load("float16", slot, 0, (0,) * len(product.a.strides))
    packing = replace(product, epilogue=bare(product.dtype))
    for number in range(-(-stack // step)):
        part = number * step, least(step, stack - number * step)
        for tile, space in zip(PACK_TILES, product.spaces[1:], strict=True):
            blocks = -(-math.prod(space) // PANEL) * -(-tiling.chunk // tile.k)
            _dispatch(program, "pack.comp", packing, tiling._replace(tile=tile, tiles=blocks), [slot], *part)
        _dispatch(program, "packed.comp", replace(product, a=packed, b=packed), tiling, outputs, *part)


def tiled(program: Program, product: Product, tiling: Tiling, outputs: Slots) -> None:
    stack = math.prod(product.spaces[0])
    if tiling.method not in PACKING:
        _dispatch(program, _KERNELS[tiling.method], product, tiling, outputs, 0, stack)
        return
    _in_passes(program, product, tiling, outputs, stack)
    if tiling.method == "halves":
        twin = plain_twin(program, tiling.tile, product)
        assert twin is not None
        # It usually has nothing to do. Should it have everything, its pieces must still be short.
        twin = twin._replace(speed=4 * twin.speed)
        tiled(program, product, tiling._replace(method="tiles", tile=twin), outputs)

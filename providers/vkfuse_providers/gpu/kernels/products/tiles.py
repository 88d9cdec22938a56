"""The kernels of matrix products, their tiles, and which of those a device and a product allow."""

import math

from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.codegen.geometry import Mode
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.device.cores import Cores
from vkfuse_providers.gpu.kernels.products.product import Product, operand_mode
from vkfuse_providers.tuning.speeds import Tile

# Terms that are added up in one register before they join the total.
FOLD = 256
# The variants of the family "product" that pack their operands first.
PACKING = ("packed", "packed_weights", "halves")
# A thread has no registers for the addresses of more quads than this, unless each is one load.
_MAX_GATHERED_QUADS = 8
# Nor for those of more pixels and terms than this, as each pixel has an address of its own.
_MAX_TAPPED_SIZE = 128 * 32
# Nor for more float64 sums than this, unless it only loads aligned quads.
_MAX_BUSY_DOUBLES = 32
# For a convolution's list of terms, and for the flag of a product in halves.
_TERMS_NBYTES, _FLAG_NBYTES = 16 * FOLD, 16


def slice_nbytes(method: str, tile: Tile, product: Product) -> int:
    """The shared memory for one slice of both operands."""
    if method == "tiles":
        return ROWS[product.dtype].itemsize * (tile.k * (tile.m + tile.n + 8) + 4 * (product.dtype == "float64"))
    lines = 0
    for load, width in ((product.a, tile.m), (product.b, tile.n)):
        mode, k_is_contiguous = operand_mode(load)
        lines += width if k_is_contiguous == (mode == Mode.VECTOR) else tile.k
    return 2 * (tile.k * (tile.m + tile.n) + 8 * lines)


def staging_nbytes(tile: Tile, cores: Cores) -> int:
    """The shared memory through which the sums of parts.glsl reach the epilogue."""
    assert cores.matrix_shape is not None
    m, n, _ = cores.matrix_shape
    return tile.threads // cores.subgroup_size * 4 * m * (2 * n + 8)


def shared_room(program: Program, product: Product) -> int:
    return program.limits.shared_nbytes - _FLAG_NBYTES - _TERMS_NBYTES * (product.include_windows is not None)


def _fits(program: Program, method: str, tile: Tile, product: Product) -> bool:
    cores, room = program.machine.cores, shared_room(program, product)
    # A deep tile gains nothing from a covariance's two operands being the same data, and plain ones gain much.
    if product.centred is not None and (tile.m != tile.n or (method == "tiles" and tile.teams > 1)):
        return False
    if method == "tensor2":
        return tile.threads in cores.matrix2_threads
    is_gathered = any(operand_mode(load)[0] != Mode.VECTOR for load in (product.a, product.b))
    if method == "tiles" and product.dtype == "float64":
        is_plain = not is_gathered and product.centred is None and product.convolution is None
        has_registers = is_plain or tile.m * tile.n <= _MAX_BUSY_DOUBLES * tile.threads
        return slice_nbytes(method, tile, product) <= room and has_registers
    if method == "tiles":
        buffers = 2 if tile.teams == 1 else 1
        return buffers * slice_nbytes(method, tile, product) <= room
    assert cores.matrix_shape is not None
    part_m, part_n = tile.part(tile.threads // cores.subgroup_size)
    if part_m < cores.matrix_shape[0] or part_n < 2 * cores.matrix_shape[1] or staging_nbytes(tile, cores) > room:
        return False
    if method == "packed" and product.convolution and math.prod(product.convolution.w.shape[3:]) > 1:
        return (tile.n, tile.m)[product.weights_side] * tile.k <= _MAX_TAPPED_SIZE
    if method in PACKING:
        return True
    is_too_many = is_gathered and (tile.m + tile.n) * tile.k > 4 * tile.threads * _MAX_GATHERED_QUADS
    return slice_nbytes(method, tile, product) <= room and not is_too_many


def tiles_for(program: Program, method: str, product: Product) -> list[Tile]:
    listed = program.speeds.double_tiles if product.dtype == "float64" else program.speeds.tiles[method]
    return [tile for tile in listed if _fits(program, method, tile, product)]

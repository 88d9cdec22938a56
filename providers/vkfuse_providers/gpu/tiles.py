"""Choosing the kernel of a matrix product, its tile, and how to split its inner axis."""

import functools
import math
from typing import NamedTuple

from vkfuse_plan.dtypes import DTYPES
from vkfuse_providers.gpu.cores import Cores
from vkfuse_providers.gpu.geometry import Mode
from vkfuse_providers.gpu.product import Product, operand_mode
from vkfuse_providers.gpu.program import Program, Slots
from vkfuse_providers.tuning import FAMILIES

# Terms that are added up in one register before they join the total.
FOLD = 256
# The total's own rounding, and lavapipe's limit on loop iterations, bound the terms of one workgroup.
_MAX_CHUNK = 128 * FOLD
# Tensor cores add to the total at every slice.
_MAX_TENSOR_SLICES = 256
# A processor needs tiles of this many elements in all to hide its latencies.
_AREA_TO_FILL = 8192
# The processors of a device that does not tell, and the numbers of workgroups for each that are worth considering.
_USUAL_CORES, _ROUNDS = 128, (1, 2, 3, 4, 8, 16, 32, 64)
_MIN_CHUNK = 128
# What takes as long as so many terms: a workgroup's start and end, and a partial product's way to memory and back, for
# each element; and the dispatch that adds those up.
_ENDS_TERMS, _PARTIAL_TERMS, _DISPATCH_TERMS = 100, 128, 600_000
# The elements of partial products that are worth making to fill the GPU, and to reach its tensor cores at all.
_MAX_PARTIAL_SIZE, _MAX_TENSOR_PARTIAL_SIZE = 1 << 26, 1 << 29
_MAX_SUM_NBYTES = 256
# For a convolution's list of terms, and for the flag of a product in halves.
_TERMS_NBYTES, _FLAG_NBYTES = 16 * FOLD, 16
# Below these, finding the scales takes longer than the halves save.
_MIN_HALVES_SIDE, _MIN_HALVES_TERMS = 128, 1 << 29


class Tile(NamedTuple):
    """A workgroup's part of the output, the depth of a slice, and its speed beside that of the best float32 tile."""

    m: int
    n: int
    k: int
    threads: int
    speed: float

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def part(self, count: int) -> tuple[int, int]:
        """One of `count` equal parts, as square as can be."""
        m, n = self.m, self.n
        for _ in range(count.bit_length() - 1):
            m, n = (m // 2, n) if m > n else (m, n // 2)
        return m, n


_TILES = {
    "tiles": [
        Tile(128, 128, 16, 256, 1.0),
        Tile(128, 128, 8, 256, 0.88),
        Tile(128, 64, 16, 128, 0.76),
        Tile(64, 128, 16, 128, 0.76),
        Tile(64, 64, 16, 256, 0.77),
        Tile(128, 32, 16, 128, 0.55),
        Tile(32, 128, 16, 128, 0.55),
        Tile(32, 32, 16, 64, 0.45),
        Tile(32, 32, 8, 64, 0.35),
    ],
    "tensor": [
        Tile(128, 256, 32, 256, 5.0),
        Tile(128, 128, 32, 256, 5.1),
        Tile(128, 128, 16, 256, 4.0),
        Tile(128, 64, 32, 256, 3.5),
        Tile(64, 128, 32, 256, 3.5),
        Tile(64, 64, 32, 256, 2.5),
    ],
    "halves": [
        Tile(128, 128, 32, 256, 2.0),
        Tile(128, 128, 16, 256, 1.8),
        Tile(128, 64, 32, 256, 1.5),
        Tile(64, 128, 32, 256, 1.5),
        Tile(64, 64, 32, 256, 1.2),
    ],
    "tensor2": [
        Tile(128, 256, 64, 256, 8.0),
        Tile(128, 256, 32, 256, 7.9),
        Tile(256, 128, 64, 256, 7.8),
        Tile(256, 128, 32, 256, 7.7),
        Tile(128, 128, 64, 256, 6.5),
        Tile(128, 128, 32, 128, 6.4),
        Tile(64, 64, 32, 128, 3.0),
    ],
}
_TILE_FAMILIES = {"tiles": "tile", "tensor": "tensor_tile", "halves": "tensor_tile", "tensor2": "tensor2_tile"}


class Tiling(NamedTuple):
    # A variant of the family "product".
    method: str
    tile: Tile
    # Tiles in one matrix, and in one row of it.
    tiles: int
    across: int
    chunk: int
    chunks: int


def slice_nbytes(method: str, tile: Tile, product: Product) -> int:
    """The shared memory for one slice of both operands."""
    if method == "tiles":
        return DTYPES[product.dtype].itemsize * tile.k * (tile.m + tile.n + 8)
    lines = 0
    for load, width in ((product.a, tile.m), (product.b, tile.n)):
        mode, k_is_contiguous = operand_mode(load)
        lines += width if k_is_contiguous == (mode == Mode.VECTOR) else tile.k
    return (4 if method == "halves" else 2) * (tile.k * (tile.m + tile.n) + 8 * lines)


def staging_nbytes(tile: Tile, cores: Cores) -> int:
    """The shared memory through which tensor.comp's sums reach the epilogue."""
    assert cores.matrix_shape is not None
    m, n, _ = cores.matrix_shape
    return tile.threads // cores.subgroup_size * 4 * m * (n + 4)


def shared_room(program: Program, product: Product) -> int:
    return program.limits.shared_nbytes - _FLAG_NBYTES - _TERMS_NBYTES * (product.include_windows is not None)


def plain_twin(program: Program, tile: Tile, product: Product) -> Tile | None:
    """The float32 tile that stands in where a product in halves cannot use `tile`."""
    return next((each for each in _tiles(program, "tiles", product) if each[:2] == tile[:2]), None)


def _fits(program: Program, method: str, tile: Tile, product: Product) -> bool:
    cores, room = program.machine.cores, shared_room(program, product)
    if product.centred is not None and tile.m != tile.n:
        return False
    if method == "tensor2":
        return tile.threads in cores.matrix2_threads
    if method == "tiles":
        sum_nbytes = DTYPES[product.dtype].itemsize * math.prod(tile.part(tile.threads))
        return 2 * slice_nbytes(method, tile, product) <= room and sum_nbytes <= _MAX_SUM_NBYTES
    assert cores.matrix_shape is not None
    part_m, part_n = tile.part(tile.threads // cores.subgroup_size)
    if part_m < cores.matrix_shape[0] or part_n < cores.matrix_shape[1]:
        return False
    has_room = max(slice_nbytes(method, tile, product), staging_nbytes(tile, cores)) <= room
    return has_room and (method == "tensor" or plain_twin(program, tile, product) is not None)


def _tiles(program: Program, method: str, product: Product) -> list[Tile]:
    return [tile for tile in _TILES[method] if _fits(program, method, tile, product)]


def _takes_whole_tiles(program: Program, product: Product, outputs: Slots) -> bool:
    loads, dtypes = (product.a, product.b), product.epilogue.dtypes
    return (
        product.include_windows is None
        and all(operand_mode(load, 8)[0] == Mode.VECTOR and min(load.strides[-2:]) > 0 for load in loads)
        and all(program.pages[slot] == range(1) for slot in (product.a.operand, product.b.operand, *outputs))
        and len(dtypes) == 1
        and dtypes[0] in ("float16", "float32")
        and product.shape[-1] % 8 == 0
    )


def methods_for(program: Program, product: Product, outputs: Slots) -> tuple[str, list[str]]:
    """The usual variant of the family "product", and those that are possible."""
    machine, centred, (stack, m, n) = program.machine, product.centred, map(math.prod, product.spaces)
    chunks, possible = -(-product.k // (32 * _MAX_TENSOR_SLICES)), ["tiles"]
    if "cooperative_matrix" in machine.features and (chunks == 1 or chunks * stack * m * n <= _MAX_TENSOR_PARTIAL_SIZE):
        if product.a.dtype == "float16" and centred is None:
            possible.append("tensor")
            if "cooperative_matrix2" in machine.features and _takes_whole_tiles(program, product, outputs):
                # Its partial products too are written through one binding.
                possible += ["tensor2"] * (chunks == 1 or 8 * chunks * stack * m * n <= program.limits.page_nbytes)
        elif product.dtype == "float32" and product.include_windows is None and not (centred and centred.weights):
            possible += ["halves"] * ("float16" in machine.features)  # which keeps subnormal halves
    possible = [method for method in possible if _tiles(program, method, product)]
    pays = min(m, n, product.k) >= _MIN_HALVES_SIDE and stack * m * n * product.k >= _MIN_HALVES_TERMS
    is_in_vain = possible[-1] == "halves" and not (machine.cores.has_fast_matrices and pays)
    return "tiles" if is_in_vain else possible[-1], possible


def _tilings(program: Program, method: str, tile: Tile, product: Product, wanted: int | None = None) -> list[Tiling]:
    """Those with about `wanted` chunks, or with any number that may be the best."""
    (stack, m, n), k = map(math.prod, product.spaces), product.k
    across = -(-n // tile.n)
    count = across * (across + 1) // 2 if product.centred is not None else across * -(-m // tile.m)
    longest = _MAX_CHUNK if method == "tiles" else _MAX_TENSOR_SLICES * min(tile.k, 32)
    most = min(program.limits.page_nbytes // 8, _MAX_PARTIAL_SIZE) // (stack * m * n)
    if wanted is None:
        cores, most = program.machine.cores.count or _USUAL_CORES, min(most, k // _MIN_CHUNK)
        numbers = {*range(1, 9), *(rounds * cores // (stack * count) for rounds in _ROUNDS)}
    else:
        numbers = {wanted}
    chunks = {-(-k // (max(min(number, most), -(-k // longest)) * tile.k)) * tile.k for number in numbers}
    return [Tiling(method, tile, count, across, chunk, -(-k // chunk)) for chunk in sorted(chunks, reverse=True)]


def _time(program: Program, product: Product, tiling: Tiling) -> float:
    """An estimate for the busiest processor, in multiply-adds of the best float32 tile."""
    (stack, m, n), tile, cores = map(math.prod, product.spaces), tiling.tile, program.machine.cores.count
    groups = stack * tiling.tiles * tiling.chunks
    rounds = max(groups / _USUAL_CORES, 1) if cores is None else -(-groups // cores)
    area = max(rounds * tile.m * tile.n, _AREA_TO_FILL)
    time = area * (tiling.chunk / tile.speed + _ENDS_TERMS)
    if tiling.chunks > 1:
        time += _DISPATCH_TERMS + _PARTIAL_TERMS * tiling.chunks * stack * m * n / (cores or _USUAL_CORES)
    return time


def choose_tiling(program: Program, method: str, product: Product) -> Tiling:
    pick, tiles = program.choices.pick, {tile.name: tile for tile in _tiles(program, method, product)}

    def best(*among: Tile) -> Tiling:
        tilings = (tiling for tile in among for tiling in _tilings(program, method, tile, product))
        return min(tilings, key=functools.partial(_time, program, product))

    tile = tiles[pick(_TILE_FAMILIES[method], best(*tiles.values()).tile.name, tiles)]
    splits = [each for each in FAMILIES["split_k"] if int(each) * tile.k <= max(product.k, tile.k)]
    return _tilings(program, method, tile, product, int(pick("split_k", str(best(tile).chunks), splits)))[0]

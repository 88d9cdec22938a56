"""Choosing the kernel of a matrix product, its tile, and how to split its inner axis."""

import functools
import math
from typing import NamedTuple

from vkfuse_plan.dtypes import EXTRA
from vkfuse_providers.gpu.codegen.geometry import Mode
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.products.product import Product, operand_mode
from vkfuse_providers.gpu.kernels.products.tiles import FOLD, PACKING, PANEL, packed_itemsize, tiles_for
from vkfuse_providers.tuning.choices import FAMILIES, tile_family
from vkfuse_providers.tuning.speeds import Tile

# The total's own rounding, and lavapipe's limit on loop iterations, bound the terms of one workgroup.
_MAX_CHUNK = 128 * FOLD
# Tensor cores add float16 products straight to the total, and truncate it.
_MAX_TENSOR_CHUNK = 32 * FOLD
# The numbers of workgroups for each processor that are worth considering.
_ROUNDS = (1, 2, 3, 4, 8, 16, 32, 64)
_MIN_CHUNK = 128
# The dispatches that find the scales of a product in halves, and the one that stands in for it.
_HALVES_DISPATCHES = 5
# The elements of partial products that are worth making to fill the GPU, and to reach its tensor cores at all.
_MAX_PARTIAL_SIZE, _MAX_TENSOR_PARTIAL_SIZE = 1 << 26, 1 << 29


class Tiling(NamedTuple):
    # A variant of the family "product".
    method: str
    tile: Tile
    # Tiles in one matrix, and in one row of it.
    tiles: int
    across: int
    chunk: int
    chunks: int


def packed_nbytes(method: str, product: Product, terms: int) -> int:
    """Of so many terms of both operands, for one matrix of the stack."""
    panels = sum(-(-math.prod(space) // PANEL) for space in product.spaces[1:])
    return panels * PANEL * terms * packed_itemsize(method)


def overrun_nbytes(method: str, tile: Tile) -> int:
    """How far packed.comp loads past the end of its operands."""
    return PANEL * tile.k * packed_itemsize(method)


def _packable_terms(program: Program, method: str, tile: Tile, product: Product) -> int:
    return (program.machine.spare_nbytes - overrun_nbytes(method, tile)) // packed_nbytes(method, product, 1)


def per_pass(program: Program, product: Product, tiling: Tiling, count: int) -> int:
    """How many of `count` matrices, each a chunk's, are packed at once."""
    passes = -(-count // (_packable_terms(program, tiling.method, tiling.tile, product) // tiling.chunk))
    return -(-count // passes)


def _longest_chunk(program: Program, method: str, tile: Tile, product: Product) -> int:
    longest = _MAX_CHUNK if product.a.dtype != "float16" or method == "tiles" else _MAX_TENSOR_CHUNK
    longest = -(-longest // tile.k) * tile.k
    if method in PACKING:
        return min(longest, _packable_terms(program, method, tile, product) // tile.k * tile.k)
    return longest


def _usable_tiles(program: Program, method: str, product: Product) -> list[Tile]:
    size = math.prod(product.shape)
    # tensor2.comp writes its partial products through one binding.
    most = min(_MAX_TENSOR_PARTIAL_SIZE, program.limits.page_nbytes // 8 if method == "tensor2" else math.inf)

    def is_usable(tile: Tile) -> bool:
        longest = _longest_chunk(program, method, tile, product)
        return (
            method == "tiles" or longest >= product.k or (longest >= FOLD and -(-product.k // longest) * size <= most)
        )

    return list(filter(is_usable, tiles_for(program, method, product)))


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
    features, cores, centred, methods = program.machine.features, program.machine.cores, product.centred, ["tiles"]
    if "cooperative_matrix" in features and product.a.dtype not in EXTRA:
        can_pack = cores.has_packable_matrices and product.include_windows is None
        if product.a.dtype == "float16" and centred is None:
            methods += ["tensor", *["packed"] * can_pack]
            methods += ["tensor2"] * (
                "cooperative_matrix2" in features and _takes_whole_tiles(program, product, outputs)
            )
        elif product.dtype == "float32" and can_pack and not (centred and centred.weights):
            methods += ["halves"] * ("float16" in features)  # which keeps subnormal halves
    tiles = {method: each for method in methods if (each := _usable_tiles(program, method, product))}
    if cores.has_slow_matrices:
        return "tiles", list(tiles)
    if not program.speeds.ranks_products:
        return [method for method in tiles if method not in PACKING][-1], list(tiles)
    tilings = (_best(program, method, product, *each) for method, each in tiles.items())
    return min(tilings, key=functools.partial(_time, program, product)).method, list(tiles)


def _tilings(program: Program, method: str, tile: Tile, product: Product, wanted: int | None = None) -> list[Tiling]:
    """Those with about `wanted` chunks, or with any number that may be the best."""
    (stack, m, n), k = map(math.prod, product.spaces), product.k
    across = -(-n // tile.n)
    count = across * (across + 1) // 2 if product.centred is not None else across * -(-m // tile.m)
    longest = _longest_chunk(program, method, tile, product)
    most = min(program.limits.page_nbytes // 8, _MAX_PARTIAL_SIZE) // (stack * m * n)
    if wanted is None:
        cores, most = program.machine.cores.count or program.speeds.cores, min(most, k // _MIN_CHUNK)
        numbers = {*range(1, 9), *(rounds * cores // (stack * count) for rounds in _ROUNDS)}
    else:
        numbers = {wanted}
    chunks = {-(-k // (max(min(number, most), -(-k // longest)) * tile.k)) * tile.k for number in numbers}
    return [Tiling(method, tile, count, across, chunk, -(-k // chunk)) for chunk in sorted(chunks, reverse=True)]


def _time(program: Program, product: Product, tiling: Tiling) -> float:
    """An estimate for the busiest processor, in multiply-adds of the best float32 tile."""
    (stack, m, n), tile, cores = map(math.prod, product.spaces), tiling.tile, program.machine.cores.count
    speeds, count, passes, dispatches, nbytes = program.speeds, stack * tiling.chunks, 1, 0, 0
    if tiling.chunks > 1:
        dispatches, nbytes = 1, 16 * count * m * n
    if tiling.method in PACKING:
        passes, is_split = -(-count // per_pass(program, product, tiling, count)), tiling.method == "halves"
        dispatches += 3 * passes - 1 + _HALVES_DISPATCHES * is_split
        scaling = speeds.scales_passes if product.centred is None else 1  # a covariance finds them with its means
        nbytes += (2 + scaling * is_split) * count * packed_nbytes(tiling.method, product, tiling.chunk)
    groups = -(-count // passes) * tiling.tiles
    # Workgroups do not spread quite evenly, so a last round that is just full often spills into another.
    rounds = max(groups / speeds.cores, 1) if cores is None else -(-(groups + 1) // cores) + 0.15
    time = passes * max(rounds * tile.m * tile.n, speeds.area_to_fill) * (tiling.chunk / tile.speed + speeds.ends_terms)
    return time + dispatches * speeds.dispatch_terms + nbytes * speeds.byte_terms / (cores or speeds.cores)


def _best(program: Program, method: str, product: Product, *among: Tile) -> Tiling:
    tilings = (tiling for tile in among for tiling in _tilings(program, method, tile, product))
    return min(tilings, key=functools.partial(_time, program, product))


def choose_tiling(program: Program, method: str, product: Product) -> Tiling:
    pick, tiles = program.choices.pick, {tile.name: tile for tile in _usable_tiles(program, method, product)}
    best = functools.partial(_best, program, method, product)
    tile = tiles[pick(tile_family(method), best(*tiles.values()).tile.name, tiles)]
    splits = [each for each in FAMILIES["split_k"] if int(each) * tile.k <= max(product.k, tile.k)]
    return _tilings(program, method, tile, product, int(pick("split_k", str(best(tile).chunks), splits)))[0]

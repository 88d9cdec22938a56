"""Choosing the kernel of a matrix product, its tile, and how to split its inner axis."""

import functools
import math
from typing import Any, NamedTuple

from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.symbols import largest, opaque
from vkfuse_providers.gpu.codegen.geometry import Mode, least
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.products.packing import LINE_GRAIN, OVERRUN_NBYTES, Images, as_stored
from vkfuse_providers.gpu.kernels.products.product import Product, operand_mode
from vkfuse_providers.gpu.kernels.products.tiles import FOLD, PACKING, tiles_for
from vkfuse_providers.tuning.choices import FAMILIES, tile_family
from vkfuse_providers.tuning.speeds import Speeds, Tile

# The total's own rounding, and lavapipe's limit on loop iterations, bound the terms of one workgroup.
_MAX_CHUNK = 128 * FOLD
# Tensor cores add float16 products straight to the total, and truncate it.
_MAX_TENSOR_CHUNK = 32 * FOLD
# The numbers of workgroups for each processor that are worth considering.
_ROUNDS = (1, 2, 3, 4, 8, 16, 32, 64)
_MIN_CHUNK = 128
# float64 is slow enough for so few threads to keep a processor busy, whatever their tile.
_DOUBLE_THREADS_TO_FILL = 192
# Packed chunks are a multiple of this many terms, which is whole blocks on every device.
_PACKED_GRAIN = 32
# Each product of a few halves joins a total by itself, whose rounding bounds their number.
_MAX_HALVES_CHUNK = 16 * FOLD
# Of the tiles that stand in for a product in halves. Larger ones would take longer for a single line.
_STAND_IN_SIDE = 64
# Weights that stay are packed once. Whether these will is not known, so their packing counts for this share.
# A stack of different matrices is seldom weights, and counts in full.
_WEIGHTS_SHARE = 0.5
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


class _Problem(NamedTuple):
    """All that the time of a tiling depends on."""

    stack: int
    m: int
    n: int
    k: int
    dtype: DTypeName
    is_centred: bool
    is_symmetric: bool
    weights_side: int
    # The part of packing the weights that counts.
    weights_share: float
    # Of a convolution: its taps, and its padded pixels for each output, in sixteenths.
    taps: int
    pixels: int
    speeds: Speeds
    cores: int | None
    page_nbytes: int
    spare_nbytes: int

    @classmethod
    def of(cls, program: Program, product: Product) -> "_Problem":
        (stack, m, n), machine = map(math.prod, product.spaces), program.machine
        images, side = product.convolution and Images(product.convolution), product.weights_side
        taps, pixels = (math.prod(images.taps), -(-16 * images.pixel_count // (n, m)[side])) if images else (1, 16)
        device = program.speeds, machine.cores.count, program.limits.page_nbytes, machine.spare_nbytes
        share = 1.0 if images is None and any(product.b.strides[:-2]) else _WEIGHTS_SHARE
        operands = product.a.dtype, product.centred is not None, product.is_symmetric, side, share, taps, pixels
        return cls(stack, m, n, product.k, *operands + device)


def _grain(problem: _Problem, method: str, tile: Tile) -> int:
    """Chunks are a multiple of this. Packed filters have all the taps of a block of channels together."""
    return _PACKED_GRAIN * problem.taps if method in PACKING else tile.k


def _packed_nbytes(problem: _Problem, chunk: int) -> tuple[int, int]:
    """Of one chunk of the weights and of the other operand, for one matrix of the stack."""
    weights, others = (problem.n, problem.m) if problem.weights_side else (problem.m, problem.n)
    nbytes, lines = ROWS[problem.dtype].itemsize * chunk, -(-others * problem.pixels // 16)
    return nbytes * (weights + LINE_GRAIN), nbytes // problem.taps * (lines + LINE_GRAIN)


def _packable(problem: _Problem, chunk: int) -> int:
    """How many matrices the scratch holds."""
    return (problem.spare_nbytes - 2 * OVERRUN_NBYTES) // sum(_packed_nbytes(problem, chunk))


def _per_pass(problem: _Problem, chunk: int, count: int) -> int:
    passes = -(-count // max(1, _packable(problem, chunk)))
    return -(-count // passes)


def per_pass(program: Program, product: Product, tiling: Tiling, count: int) -> int:
    """How many of `count` matrices, each a chunk's, are packed at once."""
    return _per_pass_of(tiling.chunk, count, *_Problem.of(program, product))


@opaque
def _per_pass_of(chunk: int, count: int, *fields: Any) -> int:
    return _per_pass(_Problem(*fields), chunk, count)


def _longest_chunk(problem: _Problem, method: str, tile: Tile) -> int:
    longest = {"tiles": _MAX_CHUNK, "halves": _MAX_HALVES_CHUNK}.get(method, _MAX_TENSOR_CHUNK)
    grain = _grain(problem, method, tile)
    return grain * (least(longest // grain, _packable(problem, grain)) if method in PACKING else -(-longest // grain))


def _usable_tiles(program: Program, method: str, product: Product) -> tuple[Tile, ...]:
    problem, size = _Problem.of(program, product), math.prod(product.shape)
    # tensor2.comp writes its partial products through one binding.
    most = min(_MAX_TENSOR_PARTIAL_SIZE, program.limits.page_nbytes // 8 if method == "tensor2" else math.inf)

    def is_usable(tile: Tile) -> bool:
        longest = _longest_chunk(problem, method, tile)
        return (
            method == "tiles" or longest >= product.k or (longest >= FOLD and -(-product.k // longest) * size <= most)
        )

    return tuple(filter(is_usable, tiles_for(program, method, product)))


def _takes_whole_tiles(program: Program, product: Product, outputs: Slots) -> bool:
    loads, dtypes = (product.a, product.b), product.epilogue.dtypes
    return (
        product.include_windows is None
        and all(operand_mode(load, 8)[0] == Mode.VECTOR and least(*load.strides[-2:]) > 0 for load in loads)
        and all(program.pages[slot] == range(1) for slot in (product.a.operand, product.b.operand, *outputs))
        and len(dtypes) == 1
        and dtypes[0] in ("float16", "float32")
        and product.shape[-1] % 8 == 0
    )


def methods_for(program: Program, product: Product, outputs: Slots, usual: str | None = None) -> tuple[str, list[str]]:
    """The usual variant of the family "product", unless that is given, and those that are possible."""
    features, cores, centred, methods = program.machine.features, program.machine.cores, product.centred, ["tiles"]
    can_pack = cores.has_packable_matrices and "subgroups" in features
    if "cooperative_matrix" in features and product.dtype == "float32":
        if product.a.dtype == "float16" and centred is None:
            methods += ["tensor", *["packed"] * can_pack]
            methods += ["packed_weights"] * (can_pack and as_stored(program, product) is not None)
            methods += ["tensor2"] * (
                "cooperative_matrix2" in features and _takes_whole_tiles(program, product, outputs)
            )
        # Scaled operands need the feature float16, which keeps subnormal halves.
        elif can_pack and "float16" in features and not (centred and centred.weights):
            methods += ["halves"] * (product.a.dtype == "float32") + ["packed"] * (
                not centred and product.a.dtype == "bfloat16"
            )
    tiles = {method: each for method in methods if (each := _usable_tiles(program, method, product))}
    if usual or cores.has_slow_matrices:
        return usual or "tiles", list(tiles)
    if not (program.speeds.ranks_products and cores.holds_lines):
        return [method for method in tiles if method not in PACKING][-1], list(tiles)
    problem = _Problem.of(program, product)
    return min(tiles, key=lambda method: _best(method, tiles[method], *problem)[0]), list(tiles)


def _tile_counts(problem: _Problem, tile: Tile) -> tuple[int, int]:
    """In one matrix, and in one row of it."""
    across = -(-problem.n // tile.n)
    is_upper = problem.is_centred or (problem.is_symmetric and tile.can_mirror)
    return across * (across + 1) // 2 if is_upper else across * -(-problem.m // tile.m), across


def _most_chunks(problem: _Problem) -> int:
    return min(problem.page_nbytes // 8, _MAX_PARTIAL_SIZE) // (problem.stack * problem.m * problem.n)


def _chunk(problem: _Problem, method: str, tile: Tile, wanted: int) -> int:
    """The terms in each of about `wanted` chunks."""
    grain = _grain(problem, method, tile)
    # `_best` rounds the sizes up, after which a grain that only just fits the scratch no longer does.
    chunks: int = largest([wanted, -(-problem.k // (_longest_chunk(problem, method, tile) or grain))])
    return -(-problem.k // (chunks * grain)) * grain


def _packing(problem: _Problem, method: str, chunk: int) -> tuple[float, float]:
    """The further dispatches of one pass, and their traffic for one matrix."""
    weights, other = _packed_nbytes(problem, chunk)
    dispatches, nbytes = problem.weights_share, 2 * problem.weights_share * weights
    if method != "packed_weights":
        dispatches, nbytes = dispatches + 1, nbytes + 2 * other
    if problem.dtype != "float16":  # the stand-in, which runs beside the product, and the scales of whole images
        dispatches, nbytes = dispatches + 0.5 + 2 * (problem.taps > 1), nbytes + other * (problem.taps > 1)
    return dispatches, nbytes


def _time(problem: _Problem, method: str, tile: Tile, chunk: int) -> tuple[float, float]:
    """An estimate for the busiest processor, in multiply-adds of the best float32 tile, and the bytes of packing."""
    speeds, cores, chunks = problem.speeds, problem.cores, -(-problem.k // chunk)
    count, passes, dispatches, nbytes, ends_terms = problem.stack * chunks, 1, 0.0, 0.0, speeds.ends_terms
    if method in PACKING:
        passes, ends_terms = -(-count // _per_pass(problem, chunk, count)), speeds.packed_ends_terms
        dispatches, nbytes = _packing(problem, method, chunk)
        dispatches, nbytes = passes * (dispatches + 1) - 1, count * nbytes
    groups = -(-count // passes) * _tile_counts(problem, tile)[0]
    # Workgroups do not spread quite evenly, so a last round that is just full often spills into another.
    rounds = max(groups / speeds.cores, 1) if cores is None else -(-(groups + 1) // cores) + 0.15
    area, terms = rounds * tile.m * tile.n * tile.teams, chunk / tile.teams
    to_fill = speeds.area_to_fill / tile.teams
    if problem.dtype == "float64":
        to_fill = tile.m * tile.n * tile.teams * _DOUBLE_THREADS_TO_FILL / tile.threads
    time = passes * max(area, to_fill) * (terms * speeds.slowness(problem.dtype) / tile.speed + ends_terms)
    return time + dispatches * speeds.dispatch_terms + (chunks > 1) * speeds.summing_terms, nbytes


@functools.lru_cache(maxsize=256)
def candidates(
    problem: _Problem, method: str, among: tuple[Tile, ...], most: int
) -> list[tuple[float, float, int, int]]:
    """The tilings that may be the best, each as its `_time`, the place of its tile and its number of chunks."""
    cores, found = problem.cores or problem.speeds.cores, []
    for at, tile in enumerate(among):
        count = problem.stack * _tile_counts(problem, tile)[0]
        numbers = {*range(1, 9), *[rounds * cores // count or 1 for rounds in _ROUNDS]} if most > 1 else {1}
        chunks = {_chunk(problem, method, tile, each) for each in {min(number, most) for number in numbers}}
        found += [(*_time(problem, method, tile, chunk), at, -(-problem.k // chunk)) for chunk in chunks]
    return found


@opaque
@functools.lru_cache(maxsize=16)  # each class of sizes that is tried asks again
def _best(method: str, among: tuple[Tile, ...], *fields: Any) -> tuple[float, int, int]:
    """The least time with that of memory traffic, the place of its tile, and its number of chunks."""
    (stack, m, n, k, *rest), problem = fields, _Problem(*fields)
    # Only the partial products tell apart the problems that have the same tiles.
    heights, widths, *_ = zip(*among, strict=True)
    side, depth = math.gcd(*heights, *widths), math.gcd(*map(functools.partial(_grain, problem, method), among))
    padded = _Problem(stack, m + -m % side, n + -n % side, k + -k % depth, *rest)
    partial_nbytes, most = 16 * stack * m * n, min(_most_chunks(problem), k // _MIN_CHUNK)
    byte_terms, cores = problem.speeds.byte_terms, problem.cores or problem.speeds.cores
    return min(
        (time + (nbytes + (chunks > 1) * chunks * partial_nbytes) * byte_terms / cores, at, chunks)
        for time, nbytes, at, chunks in candidates(padded, method, among, most)
    )


def choose_tiling(program: Program, method: str, product: Product) -> Tiling:
    pick, problem, among = program.choices.pick, _Problem.of(program, product), _usable_tiles(program, method, product)
    tiles, (_, at, usual) = {tile.name: tile for tile in among}, _best(method, among, *problem)
    tile = tiles[pick(tile_family(method, product.dtype), among[at].name, tiles)]
    if tile is not among[at]:
        _, _, usual = _best(method, (tile,), *problem)
    splits = [each for each in FAMILIES["split_k"] if each == "1" or int(each) * tile.k <= product.k]
    chunk = _chunk(problem, method, tile, least(int(pick("split_k", str(usual), splits)), _most_chunks(problem)))
    return Tiling(method, tile, *_tile_counts(problem, tile), chunk, -(-product.k // chunk))


def stand_in(program: Program, product: Product, tiling: Tiling) -> Tiling:
    """The float32 tiles that compute what a scaled product leaves out. That is usually nothing, or a few lines."""
    problem = _Problem.of(program, product)
    tile = next(each for each in tiles_for(program, "tiles", product) if each.m == each.n <= _STAND_IN_SIDE)
    # Should they have everything to do, the pieces of their dispatch must still be short.
    tile = tile._replace(speed=4 * tile.speed)
    return Tiling("tiles", tile, *_tile_counts(problem, tile), tiling.chunk, tiling.chunks)

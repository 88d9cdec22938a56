"""Choosing the kernel of a matrix product, its tile, and how to split its inner axis."""

import functools
import math
from typing import Any, NamedTuple

from vkfuse_plan.dtypes import EXTRA
from vkfuse_plan.symbols import largest, opaque
from vkfuse_providers.gpu.codegen.geometry import Mode, least
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.products.product import Product, operand_mode
from vkfuse_providers.gpu.kernels.products.tiles import FOLD, PACKING, PANEL, packed_itemsize, tiles_for
from vkfuse_providers.tuning.choices import FAMILIES, tile_family
from vkfuse_providers.tuning.speeds import Speeds, Tile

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


class _Problem(NamedTuple):
    """All that the time of a tiling depends on."""

    stack: int
    m: int
    n: int
    k: int
    is_float16: bool
    is_centred: bool
    speeds: Speeds
    cores: int | None
    page_nbytes: int
    spare_nbytes: int

    @classmethod
    def of(cls, program: Program, product: Product) -> "_Problem":
        (stack, m, n), machine = map(math.prod, product.spaces), program.machine
        is_float16, is_centred = product.a.dtype == "float16", product.centred is not None
        device = program.speeds, machine.cores.count, program.limits.page_nbytes, machine.spare_nbytes
        return cls(stack, m, n, product.k, is_float16, is_centred, *device)


def packed_nbytes(method: str, m: int, n: int) -> int:
    """Of one term of both operands, for one matrix of the stack."""
    return (-(-m // PANEL) + -(-n // PANEL)) * PANEL * packed_itemsize(method)


def overrun_nbytes(method: str, tile: Tile) -> int:
    """How far packed.comp loads past the end of its operands."""
    return PANEL * tile.k * packed_itemsize(method)


def _packable_terms(problem: _Problem, method: str, tile: Tile) -> int:
    return (problem.spare_nbytes - overrun_nbytes(method, tile)) // packed_nbytes(method, problem.m, problem.n)


def _per_pass(problem: _Problem, method: str, tile: Tile, chunk: int, count: int) -> int:
    passes = -(-count // (_packable_terms(problem, method, tile) // chunk))
    return -(-count // passes)


def per_pass(program: Program, product: Product, tiling: Tiling, count: int) -> int:
    """How many of `count` matrices, each a chunk's, are packed at once."""
    return _per_pass(_Problem.of(program, product), tiling.method, tiling.tile, tiling.chunk, count)


def _longest_chunk(problem: _Problem, method: str, tile: Tile) -> int:
    longest = _MAX_TENSOR_CHUNK if problem.is_float16 and method != "tiles" else _MAX_CHUNK
    longest = -(-longest // tile.k) * tile.k
    if method in PACKING:
        return min(longest, _packable_terms(problem, method, tile) // tile.k * tile.k)
    return longest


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
    if usual or cores.has_slow_matrices:
        return usual or "tiles", list(tiles)
    if not program.speeds.ranks_products:
        return [method for method in tiles if method not in PACKING][-1], list(tiles)
    problem = _Problem.of(program, product)
    return min(tiles, key=lambda method: _best(method, tiles[method], *problem)[0]), list(tiles)


def _tile_counts(problem: _Problem, tile: Tile) -> tuple[int, int]:
    """In one matrix, and in one row of it."""
    across = -(-problem.n // tile.n)
    return across * (across + 1) // 2 if problem.is_centred else across * -(-problem.m // tile.m), across


def _most_chunks(problem: _Problem) -> int:
    return min(problem.page_nbytes // 8, _MAX_PARTIAL_SIZE) // (problem.stack * problem.m * problem.n)


def _chunk(problem: _Problem, method: str, tile: Tile, wanted: int) -> int:
    """The terms in each of about `wanted` chunks."""
    chunks: int = largest([wanted, -(-problem.k // _longest_chunk(problem, method, tile))])
    return -(-problem.k // (chunks * tile.k)) * tile.k


def _time(problem: _Problem, method: str, tile: Tile, chunk: int) -> tuple[float, int]:
    """An estimate for the busiest processor, in multiply-adds of the best float32 tile, and the bytes of packing."""
    speeds, cores, chunks = problem.speeds, problem.cores, -(-problem.k // chunk)
    count, passes, dispatches, nbytes = problem.stack * chunks, 1, 0, 0
    if method in PACKING:
        passes, is_split = -(-count // _per_pass(problem, method, tile, chunk, count)), method == "halves"
        dispatches += 3 * passes - 1 + _HALVES_DISPATCHES * is_split
        scaling = 1 if problem.is_centred else speeds.scales_passes  # a covariance finds them with its means
        nbytes = (2 + scaling * is_split) * count * packed_nbytes(method, problem.m, problem.n) * chunk
    groups = -(-count // passes) * _tile_counts(problem, tile)[0]
    # Workgroups do not spread quite evenly, so a last round that is just full often spills into another.
    rounds = max(groups / speeds.cores, 1) if cores is None else -(-(groups + 1) // cores) + 0.15
    area, terms = rounds * tile.m * tile.n * tile.teams, chunk / tile.teams
    time = passes * max(area, speeds.area_to_fill / tile.teams) * (terms / tile.speed + speeds.ends_terms)
    return time + dispatches * speeds.dispatch_terms + (chunks > 1) * speeds.summing_terms, nbytes


@functools.lru_cache(maxsize=256)
def candidates(problem: _Problem, method: str, among: tuple[Tile, ...], most: int) -> list[tuple[float, int, int, int]]:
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
    heights, widths, depths, *_ = zip(*among, strict=True)
    side, depth = math.gcd(PANEL, *heights, *widths), math.gcd(*depths)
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
    tile = tiles[pick(tile_family(method), among[at].name, tiles)]
    if tile is not among[at]:
        _, _, usual = _best(method, (tile,), *problem)
    splits = [each for each in FAMILIES["split_k"] if each == "1" or int(each) * tile.k <= product.k]
    chunk = _chunk(problem, method, tile, least(int(pick("split_k", str(usual), splits)), _most_chunks(problem)))
    return Tiling(method, tile, *_tile_counts(problem, tile), chunk, -(-product.k // chunk))

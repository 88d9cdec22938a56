"""Choosing the tile of a matrix product, and how to split its inner axis."""

from typing import NamedTuple

from vkfuse_providers.gpu.device import Limits

# Terms that are added up in one register before they join the total.
FOLD = 256
# The total's own rounding, and lavapipe's limit on loop iterations, bound the terms of one workgroup.
_MAX_CHUNK = 128 * FOLD
# With fewer threads than this a large GPU stands partly idle. With many times more, the last round hardly matters.
_THREADS_TO_FILL = 1 << 16
_THREADS_TO_BALANCE = 1 << 19
_MAX_PARTIAL_SIZE = 1 << 26
_MAX_SUM_NBYTES = 256


class Tile(NamedTuple):
    """A workgroup's part of the output, the depth of a slice, a thread's part, and its speed beside the best tile's."""

    m: int
    n: int
    k: int
    thread_m: int
    thread_n: int
    speed: float

    @property
    def threads(self) -> int:
        return self.m * self.n // (self.thread_m * self.thread_n)

    def fits(self, width: int, limits: Limits) -> bool:
        """Whether two slices fit in shared memory and the sums in registers, at `width` bytes a number."""
        slices_nbytes = 2 * width * self.k * (self.m + self.n + 8)
        return slices_nbytes <= limits.shared_nbytes and width * self.thread_m * self.thread_n <= _MAX_SUM_NBYTES


_TILES = [
    Tile(128, 128, 16, 8, 8, 1.0),
    Tile(128, 128, 8, 8, 8, 0.88),
    Tile(64, 64, 16, 4, 4, 0.77),
    Tile(128, 32, 16, 8, 4, 0.55),
    Tile(32, 128, 16, 4, 8, 0.55),
    Tile(32, 32, 16, 4, 4, 0.45),
    Tile(32, 32, 8, 4, 4, 0.35),
]


class Tiling(NamedTuple):
    tile: Tile
    # Tiles in one matrix, and in one row of it.
    tiles: int
    across: int
    chunk: int
    chunks: int


def _split(tile: Tile, stack: int, m: int, k: int, n: int, limits: Limits, triangular: bool) -> tuple[float, Tiling]:
    """The tiling, after its estimated time in arbitrary units."""
    across = -(-n // tile.n)
    count = across * (across + 1) // 2 if triangular else across * -(-m // tile.m)
    threads = stack * count * tile.threads
    chunks = 1
    if threads < _THREADS_TO_FILL // 2 or k > 16 * max(m, n):
        room = min(limits.page_nbytes // 8, _MAX_PARTIAL_SIZE) // (stack * m * n)
        chunks = max(1, min(_THREADS_TO_BALANCE // threads, k // FOLD, room))
    chunk = min(-(-k // (chunks * tile.k)) * tile.k, _MAX_CHUNK)
    chunks = -(-k // chunk)
    idle = max(1, _THREADS_TO_FILL / (threads * chunks))
    # Writing a partial result and reading it back takes about as long as 128 more terms.
    time = stack * count * tile.m * tile.n * (k / tile.speed * idle + 128 * chunks * (chunks > 1))
    return time, Tiling(tile, count, across, chunk, chunks)


def choose_tiling(
    stack: int, m: int, k: int, n: int, width: int, limits: Limits, *, triangular: bool = False
) -> Tiling:
    tiles = [tile for tile in _TILES if tile.fits(width, limits) and (tile.m == tile.n or not triangular)]
    return min(_split(tile, stack, m, k, n, limits, triangular) for tile in tiles)[1]

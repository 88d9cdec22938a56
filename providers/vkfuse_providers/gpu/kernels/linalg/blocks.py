"""The two steps that do nearly all the arithmetic on large matrices: subtracting a product, and substitution."""

from typing import NamedTuple

from vkfuse_providers.gpu.kernels.linalg.workspace import BLOCK, Kernel, View, Workspace

# The terms that tile_product.glsl takes at once.
_RUN = 8
# With more, only one workgroup would run on a processor at a time.
_MAX_SHARED_NBYTES = 32 << 10
# The rows that one dispatch of substitute.comp takes.
_MAX_SUBSTITUTED = 8 * BLOCK


class Tile(NamedTuple):
    """The constants of tile_product.glsl."""

    m: int
    n: int
    k: int
    per_m: int
    per_n: int

    def kernel(self, space: Workspace, name: str, further_elements: int = 0) -> Kernel:
        """`further_elements` are the kernel's own in shared memory. With too little of that, slices are thinner."""
        tile, threads = self, self.m * self.n // (self.per_m * self.per_n)
        room = min(space.program.limits.shared_nbytes, _MAX_SHARED_NBYTES)
        while True:
            nbytes = (tile.k * (tile.m + tile.n + 4) + further_elements) * space.itemsize
            if nbytes <= room or tile.k == _RUN or tile.k * min(tile.m, tile.n) == threads:
                return Kernel(name, ("tile_product",), tuple(tile), threads, nbytes)
            tile = tile._replace(k=tile.k // 2)


# For products that fill the device, of real and of complex numbers, and for the others.
_LARGE = Tile(128, 64, 8, 8, 8), Tile(64, 32, 8, 4, 4)
_SMALL = Tile(64, 32, 32, 4, 2)
_STRIP = Tile(BLOCK, 16, 32, 2, 2)


class Swaps(NamedTuple):
    """Those of a panel, which are `pivots[first : first + width]`."""

    pivots: View
    first: int
    width: int


class Chunks(NamedTuple):
    """A product in parts of so many terms, whose results lie `step` apart."""

    terms: int
    step: int


def subtract_product(
    space: Workspace,
    c: View,
    a: View,
    b: View,
    *,
    conjugates: tuple[bool, bool] = (False, False),
    is_lower: bool = False,
    chunks: Chunks | None = None,
) -> None:
    """c -= a @ b. If it `is_lower`, what lies above the diagonal may be left out. With `chunks`, c = a @ b."""
    if not (c.rows and c.columns):
        return
    tile, count = _LARGE[space.is_complex], -(-a.columns // chunks.terms) if chunks else 1
    area = c.rows * c.columns // (1 + is_lower)
    if c.rows < tile.m or c.columns < tile.n or space.count * area < space.program.core_count * tile.m * tile.n:
        tile = _SMALL
    down, across = -(-c.rows // tile.m), -(-c.columns // tile.n)
    padded = down * tile.m * across * tile.n // (1 + is_lower)
    space.launch(
        tile.kernel(space, "update_matrix"),
        space.count * count * down * across,
        space.work_of(2 * area * count, padded * a.columns),
        c=c,
        a=a,
        b=b,
        rows=c.rows,
        columns=c.columns,
        terms=a.columns,
        tiles_down=down,
        tiles_across=across,
        is_lower=is_lower,
        conjugates_a=conjugates[0],
        conjugates_b=conjugates[1],
        chunk=chunks.terms if chunks else 0,
        chunks=count,
        chunk_step=chunks.step if chunks else 0,
    )


def substitute(
    space: Workspace,
    t: View,
    b: View,
    *,
    first_row: int = 0,
    solved: range | None = None,
    swaps: Swaps | None = None,
    is_unit: bool = False,
    conjugates: bool = False,
) -> None:
    """One dispatch of substitute.comp, for the rows of `b` from `first_row` on."""
    strips, solved = -(-b.columns // _STRIP.n), range(b.columns) if solved is None else solved
    swaps = swaps or Swaps(b, 0, 0)
    space.launch(
        _STRIP.kernel(space, "substitute", BLOCK * (BLOCK + 12) // 2),
        space.count * strips,
        space.work_of(16 * swaps.width * b.columns, 2 * (t.rows + BLOCK) * t.rows * (len(solved) + _STRIP.n)),
        t=t,
        b=b,
        pivots=swaps.pivots,
        rows=t.rows,
        columns=b.columns,
        strips=strips,
        first_row=first_row,
        solved_from=solved.start,
        solved_to=solved.stop,
        is_unit=is_unit,
        conjugates=conjugates,
        first_swap=swaps.first,
        swaps=swaps.width,
    )


def solve_lower(space: Workspace, t: View, b: View) -> None:
    """b = inverse(lower triangle of t) @ b."""
    for top in range(0, t.rows, _MAX_SUBSTITUTED):
        end = min(top + _MAX_SUBSTITUTED, t.rows)
        substitute(space, t.part(top, top, end - top, end - top), b, first_row=top)
        subtract_product(space, b.part(end), t.part(end, top, columns=end - top), b.part(top, rows=end - top))

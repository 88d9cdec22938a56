"""Factorisations of large matrices: a panel of columns is factored, and the rest updated by products.

LU and Cholesky gather several panels into a band, so that the rest is read and written once for each band.
"""

import math

from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.gpu.kernels.linalg import moves
from vkfuse_providers.gpu.kernels.linalg.blocks import Chunks, Swaps, Tile, substitute, subtract_product
from vkfuse_providers.gpu.kernels.linalg.workspace import BLOCK, Kernel, View, Workspace

_BAND = 4 * BLOCK
_CHOLESKY = Tile(2 * BLOCK, BLOCK, 32, 4, 2)
# The threads of lu_panel.comp and the rows of each. lavapipe would take too long to compile many rows.
_PANELS, _SOFTWARE_PANELS = ((64, 2), (256, 2), (256, 4), (256, 8), (256, 16)), ((128, 2),)
# The most that its workgroup holds at once, in bytes and in columns.
_PANEL_NBYTES, _PANEL_WIDTH = 128 << 10, 8
# The kernels that take a column at a time have at most a workgroup for each thread of one.
_MAX_GROUPS = THREADS
_QR_ROWS = 64
# A product with a panel's reflections is cut into about so many parts, with terms between these bounds.
_CHUNKS, _MIN_CHUNK, _MAX_CHUNK = 256, 256, 1 << 14


def _chunk(rows: int, grain: int) -> int:
    """The rows for each workgroup of a kernel that takes a column at a time."""
    return -(-rows // (_MAX_GROUPS * grain)) * grain


def _exchanges(space: Workspace, rows: int, grain: int) -> tuple[View, View]:
    """What such a kernel's workgroups leave for the next dispatch, twice."""
    count = min(-(-rows // grain), _MAX_GROUPS) + 1
    return space.add(BLOCK + 1, count).T, space.add(BLOCK + 1, count).T


class Cholesky:
    """Replaces the lower triangle of `a` by its factor. What lies above is spoilt."""

    def __init__(self, space: Workspace, a: View) -> None:
        self._space, self._a, self._spare = space, a, space.add(BLOCK, BLOCK)

    def run(self) -> None:
        space, a = self._space, self._a
        kernel = _CHOLESKY.kernel(space, "cholesky_panel", 4 * BLOCK)
        for start in range(0, a.rows, _BAND):
            end = min(start + _BAND, a.rows)
            for top in range(start, end, BLOCK):
                rows, done = a.rows - top, top - start
                groups = max(1, (rows - 1) // BLOCK)
                work = space.work_of(2 * rows * BLOCK, 8 * rows * BLOCK * (done + 4 * BLOCK))
                sizes = {"rows": rows, "done": done, "groups": groups, "follows_panel": top > 0}
                space.launch(kernel, space.count * groups, work, a=a.part(top, start), spare=self._spare, **sizes)
            band = a.part(end, start, columns=end - start)
            subtract_product(space, a.part(end, end), band, band.T, conjugates=(False, True), is_lower=True)


class Lu:
    """LAPACK's getrf, with a step for each row of `pivots`. Further columns of `a` end as those of U."""

    def __init__(self, space: Workspace, a: View, pivots: View) -> None:
        self._space, self._a, self._pivots = space, a, pivots
        self._panels = _PANELS if space.program.machine.cores.is_hardware else _SOFTWARE_PANELS
        is_tall = a.rows > math.prod(self._panels[-1])
        self._offers = _exchanges(space, a.rows, THREADS) if is_tall else ()

    def _panel(self, top: int, width: int) -> None:
        space, panel = self._space, self._a.part(top, top)
        given: dict[str, int | View] = {"a": panel, "pivots": self._pivots, "rows": panel.rows}
        given |= {"width": width, "first_row": top}
        threads, held = next((each for each in self._panels if math.prod(each) >= panel.rows), (0, 0))
        if held:
            constants = held, min(_PANEL_WIDTH, _PANEL_NBYTES // (threads * held * space.itemsize))
            nbytes = BLOCK * ((BLOCK + 2) * space.itemsize + 28)
            work = space.work_of(0, 64 * held * threads * width * BLOCK)
            space.launch(Kernel("lu_panel", ("pivoting",), constants, threads, nbytes), space.count, work, **given)
            return
        chunk, kernel = _chunk(panel.rows, THREADS), Kernel("lu_column", ("pivoting",))
        groups, work = -(-panel.rows // chunk), space.work_of(2 * panel.rows * width, 0)
        for step in range(width + 1):
            given |= {"offers": self._offers[step % 2], "offered": self._offers[1 - step % 2]}
            space.launch(kernel, space.count * groups, work, **given, next=step, chunk=chunk, groups=groups)

    def run(self) -> None:
        space, a, steps = self._space, self._a, self._pivots.rows
        for start in range(0, steps, _BAND):
            end = min(start + _BAND, steps)
            for top in range(start, end, BLOCK):
                bottom = min(top + BLOCK, end)
                self._panel(top, bottom - top)
                # A panel updates the rest of its band, and a whole band the rest of the matrix.
                first, right = (top, end) if bottom < end else (start, a.columns)
                depth, solved = bottom - first, range(bottom, right)
                triangle = a.part(first, first, depth, depth)
                swaps = Swaps(self._pivots, top, bottom - top)
                own = solved if first == top else range(0)
                if own or a.columns > swaps.width:
                    substitute(space, triangle, a, first_row=first, solved=own, swaps=swaps, is_unit=True)
                if solved and not own:
                    substitute(space, triangle, a.part(0, bottom), first_row=first, is_unit=True)
                rest, left = a.part(bottom, bottom, columns=len(solved)), a.part(bottom, first, columns=depth)
                subtract_product(space, rest, left, a.part(first, bottom, depth, len(solved)))


class Qr:
    """Replaces the upper triangle of `a` by R, and multiplies `q`, which starts as the identity, by Q."""

    def __init__(self, space: Workspace, a: View, q: View) -> None:
        self._space, self._a, self._q = space, a, q
        steps, widest = min(a.rows, a.columns), max(a.columns, q.columns)
        self._v, self._grams = space.add(a.rows, steps), space.add(BLOCK, steps)
        self._sums = _exchanges(space, a.rows, _QR_ROWS)
        self._chunk = min(max(_MIN_CHUNK, -(-a.rows // _CHUNKS)), _MAX_CHUNK)
        self._products = space.add(BLOCK, widest * -(-a.rows // self._chunk))

    def _panel(self, top: int, width: int) -> None:
        space, panel = self._space, self._a.part(top, top)
        chunk, nbytes = _chunk(panel.rows, _QR_ROWS), BLOCK * (BLOCK + 3) * space.itemsize
        groups, work = -(-panel.rows // chunk), space.work_of(4 * panel.rows * BLOCK, 0)
        kernel = Kernel("qr_column", ("reflections",), shared_nbytes=nbytes)
        given: dict[str, int | View] = {"a": panel, "v": self._v.part(top, top), "gram": self._grams.part(0, top)}
        given |= {"rows": panel.rows, "width": width, "chunk": chunk, "groups": groups}
        for step in range(width + 1):
            given |= {"sums": self._sums[step % 2], "summed": self._sums[1 - step % 2]}
            space.launch(kernel, space.count * groups, work, **given, next=step)

    def _reflect(self, top: int, width: int, target: View, *, is_backward: bool) -> None:
        if not target.columns:
            return
        space, v, gram = self._space, self._v.part(top, top, columns=width), self._grams.part(0, top, width, width)
        products = self._products.part(0, 0, width, target.columns)
        chunks = Chunks(self._chunk, target.columns * products.across)
        subtract_product(space, products, v.T, target, conjugates=(True, False), chunks=chunks)
        if v.rows > chunks.terms:
            moves.add_up(space, products, -(-v.rows // chunks.terms), chunks.step)
        if is_backward:
            substitute(space, gram.T.reversed, products.upside_down, conjugates=True)
        else:
            substitute(space, gram, products)
        subtract_product(space, target, v, products)

    def run(self) -> None:
        panels = [(top, min(BLOCK, self._v.columns - top)) for top in range(0, self._v.columns, BLOCK)]
        for top, width in panels:
            self._panel(top, width)
            self._reflect(top, width, self._a.part(top, top + width), is_backward=False)
        for top, width in reversed(panels):
            self._reflect(top, width, self._q.part(top, top), is_backward=True)

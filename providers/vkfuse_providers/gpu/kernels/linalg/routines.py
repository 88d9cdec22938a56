"""The routines that run on the GPU: where each keeps its matrices, and which kernels it takes."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from vkfuse_plan import layout, plan
from vkfuse_plan.composites import routines
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Layout, Shape
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.gpu.kernels.linalg import blocks, moves, panels, teams
from vkfuse_providers.gpu.kernels.linalg.moves import HERMITIAN, IDENTITY, LOWER, UPPER, WHOLE, Fills, Matrices
from vkfuse_providers.gpu.kernels.linalg.teams import Teams
from vkfuse_providers.gpu.kernels.linalg.workspace import Kernel, Stored, View, Workspace, working_dtype
from vkfuse_providers.spec import Declined

# Jacobi's method takes matrices with up to so many elements in each factor.
_MAX_ROTATED_SIZE = 128 * 128
# A smaller matrix is factored again for each of the right sides that it is broadcast against.
_MIN_SHARED_ROWS = 9
# Beyond these, a thread's loops would be longer than lavapipe's may be.
_MAX_SWAPS, _MAX_REFLECTED_ROWS = 1 << 18, 1 << 27


class _Call(NamedTuple):
    """A vector is a matrix of one column here, and so is a number."""

    program: Program
    dtype: DTypeName
    operands: list[Matrices]
    results: list[Matrices]
    fault: int | None

    def workspace(self) -> Workspace:
        count = math.prod(self.operands[0].stack)
        return Workspace(self.program, working_dtype(self.program, self.dtype), count, self.fault)


def _load(space: Workspace, *parts: tuple[View, Matrices, Fills]) -> None:
    with space.program.side_by_side():
        for part in parts:
            moves.load(space, *part)


def _store(space: Workspace, *parts: tuple[View, Matrices, Fills]) -> None:
    with space.program.side_by_side():
        for part in parts:
            moves.store(space, *part)


def _cholesky(call: _Call) -> None:
    (given,), (result,), space = call.operands, call.results, call.workspace()
    a = space.add(given.rows, given.rows)
    small = teams.eliminating(space, a, a)
    large = None if small else panels.Cholesky(space, a)
    moves.load(space, a, given, HERMITIAN)
    if small:
        teams.cholesky(space, small, a)
    elif large:
        large.run()
    moves.store(space, a, result, LOWER)


def _eliminated(space: Workspace, given: Matrices, right: tuple[Matrices, Fills] | None = None) -> tuple[View, View]:
    """The LU factors of `given` and its pivots. Any right sides follow the factors, and are solved for."""
    n = given.column_count
    a = space.add(given.rows, n + (right[0].column_count if right else 0))
    pivots = space.add(min(given.rows, n))
    small = teams.eliminating(space, a, pivots)
    large = None if small else panels.Lu(space, a, pivots)
    _load(space, (a, given, WHOLE), *([(a.part(0, n), *right)] if right else []))
    upper, b = a.part(columns=n).reversed, a.part(0, n).upside_down
    if small:
        teams.lu(space, small, a, pivots, upper, b)
    elif large:
        large.run()
        if right:
            blocks.solve_lower(space, upper, b)
    return a, pivots


def _lu_factor(call: _Call) -> None:
    space = call.workspace()
    a, pivots = _eliminated(space, call.operands[0])
    _store(space, (a, call.results[0], WHOLE), (pivots, call.results[1], WHOLE))


def _determinant(call: _Call) -> None:
    space = call.workspace()
    found = space.add(3)
    teams.determinant(space, *_eliminated(space, call.operands[0]), found)
    first = len(call.results) - 1
    _store(space, *[(found.part(row), result, WHOLE) for row, result in enumerate(call.results, first)])


def _inverse(call: _Call) -> None:
    (given,), space = call.operands, call.workspace()
    a, _ = _eliminated(space, given, (given, IDENTITY))
    moves.store(space, a.part(0, given.rows), call.results[0])


def _sharing_factors(call: _Call) -> _Call:
    """The same system, in which the right sides that share a matrix are its further columns."""
    (a, b), (x,) = call.operands, call.results
    shared = [axis for axis, step in enumerate(a.strides[:-2]) if step == 0 and a.stack[axis] > 1]
    if not shared or a.rows < _MIN_SHARED_ROWS:
        return call
    a, b, x = (each.with_columns_over(shared) for each in (a, b, x))
    once = a._replace(columns=a.columns[-1:], strides=(*a.strides[: len(a.stack) + 1], a.strides[-1]))
    return call._replace(operands=[once, b], results=[x])


def _solve(call: _Call) -> None:
    call = _sharing_factors(call)
    (given, right), space = call.operands, call.workspace()
    a, _ = _eliminated(space, given, (right, WHOLE))
    moves.store(space, a.part(0, given.rows), call.results[0])


def _solve_lower(call: _Call) -> None:
    call = _sharing_factors(call)
    (given, right), space = call.operands, call.workspace()
    t, b = space.add(given.rows, given.rows), space.add(given.rows, right.column_count)
    _load(space, (t, given, LOWER), (b, right, WHOLE))
    if small := teams.eliminating(space, t, b):
        teams.lu(space, small, t, t.part(rows=0), t, b)
    else:
        blocks.solve_lower(space, t, b)
    moves.store(space, b, call.results[0])


def _swap_elements(call: _Call) -> None:
    (swaps, given), space = call.operands, call.workspace()
    if swaps.rows > _MAX_SWAPS:
        raise Declined(f"the GPU follows at most {_MAX_SWAPS} pivots")
    pivots, source, target = space.add(swaps.rows), space.add(given.rows), space.add(given.rows)
    _load(space, (pivots, swaps, WHOLE), (source, given, WHOLE))
    count, work = space.count * given.rows, space.work_of(4 * given.rows, 8 * given.rows * swaps.rows)
    views = {"pivots": pivots, "source": source, "target": target}
    sizes = {"count": count, "rows": given.rows, "swaps": min(swaps.rows, given.rows)}
    space.launch(Kernel("swap_elements"), -(-count // THREADS), work, **views, **sizes)
    moves.store(space, target, call.results[0])


def _qr(call: _Call) -> None:
    (given,), (orthogonal, upper), space = call.operands, call.results, call.workspace()
    m, n = given.rows, given.column_count
    if m > _MAX_REFLECTED_ROWS:
        raise Declined(f"QR on the GPU takes at most {_MAX_REFLECTED_ROWS} rows")
    a, q, taus = space.add(m, n), space.add(m, orthogonal.column_count), space.add(min(m, n))
    if (small := Teams.holding(space, a, taus, sums=True)).cells:
        moves.load(space, a, given)
        teams.qr(space, small, a, q, taus)
    else:
        large = panels.Qr(space, a, q)
        _load(space, (a, given, WHOLE), (q, orthogonal._replace(stored=given.stored), IDENTITY))
        large.run()
    _store(space, (q, orthogonal, WHOLE), (a, upper, UPPER))


def _rotated(call: _Call, rows: int, columns: int, *, has_vectors: bool) -> tuple[Workspace, Teams, View, View, View]:
    """The matrix, its rotations and its notes for Jacobi's method. Shared memory is too scarce to widen many."""
    if not call.operands[0].stack:
        raise Declined("LAPACK is quicker for the values of one matrix: the GPU takes stacks of small ones")
    most, size = routines.MAX_SMALL_VALUES, _MAX_ROTATED_SIZE
    if columns > most or any(each.rows * each.column_count > size for each in (*call.operands, *call.results)):
        raise Declined(f"the GPU takes matrices of up to {most} values and {size} elements")
    wide = call.workspace()
    for space in (wide, wide.anew(call.dtype)):
        a, v, notes = space.add(rows, columns), space.add(columns * has_vectors, columns), space.add(columns + 3)
        if (small := Teams.holding(space, a, notes, sums=True)).are_smallest:
            break
    return space, small, a, v, notes


def _eigh(call: _Call) -> None:
    (given,), has_vectors = call.operands, len(call.results) > 1
    space, small, a, v, notes = _rotated(call, given.rows, given.rows, has_vectors=has_vectors)
    values, vectors = space.add(a.rows), space.add(v.rows, v.columns)
    moves.load(space, a, given, HERMITIAN)
    teams.jacobi(space, small, "small_eigh", a, v, notes, values=values, sorted_v=vectors)
    _store(space, *[(view, result, WHOLE) for view, result in zip((values, vectors), call.results, strict=False)])


def _svd(call: _Call) -> None:
    """Of the matrix or its transpose, whichever is tall. The left vectors are the Q of its orthogonal columns."""
    (given,), has_vectors = call.operands, len(call.results) > 1
    is_wide, (n, m) = given.rows < given.column_count, sorted((given.rows, given.column_count))
    space, small, a, v, notes = _rotated(call, m, n, has_vectors=has_vectors)
    values, right = space.add(n), space.add(v.rows, n)
    left_columns = (call.results[2].rows if is_wide else call.results[0].column_count) if has_vectors else 0
    columns, left, taus = space.add(m, n * has_vectors), space.add(m, left_columns), space.add(n)
    moves.load(space, a.T if is_wide else a, given)
    teams.jacobi(space, small, "small_svd", a, v, notes, values=values, sorted_a=columns, sorted_v=right)
    views = [values]
    if has_vectors:
        teams.qr(space, Teams.holding(space, columns, taus, sums=True), columns, left, taus, takes_signs=True)
        views = [right, values, left.T] if is_wide else [left, values, right.T]
    _store(space, *[(view, result, WHOLE) for view, result in zip(views, call.results, strict=True)])


EMITTERS: dict[str, Callable[[_Call], None]] = {
    "cholesky": _cholesky,
    "lu_factor": _lu_factor,
    "swap_elements": _swap_elements,
    "inv": _inverse,
    "solve": _solve,
    "solve_lower": _solve_lower,
    **dict.fromkeys(("det", "slogdet"), _determinant),
    **dict.fromkeys(("qr", "qr_complete"), _qr),
    **dict.fromkeys(("eigh", "eigvalsh"), _eigh),
    **dict.fromkeys(("svd", "svd_full", "svdvals"), _svd),
}


def _matrices(stored: Stored, given: Layout, stack: Shape, rank: int) -> Matrices:
    """`rank` is the number of axes that are not the stack's."""
    own = len(given.shape) - rank
    steps = [0 if length == 1 else step for length, step in zip(given.shape[:own], given.strides, strict=False)]
    rows, columns, *_ = (*given.shape[own:], 1, 1)
    strides = (*[0] * (len(stack) - own), *steps, *given.strides[own:], *[0] * (2 - rank))
    return Matrices(stored, given.offset, stack, rows, (columns,), strides)


def takes(program: Program, group: plan.HostGroup) -> bool:
    return True


def emit(program: Program, group: plan.HostGroup, outputs: Slots, compute: Compute) -> None:
    """A routine that can fail has a second output, for its fault."""
    routine, dtype = routines.ROUTINES[group.routine], group.operands[0].load.dtype
    _, shapes = routines.signature(group.routine, [(each.shape, DTYPES[dtype]) for each in group.operands])
    stack = shapes[0][: len(shapes[0]) - len(routine.results[0])]
    operands = [
        _matrices((x.load.operand, dtype), Layout(x.shape, x.load.strides, x.load.offset), stack, len(letters))
        for x, letters in zip(group.operands, routine.operands, strict=True)
    ]
    starts = itertools.accumulate(map(math.prod, shapes[:-1]), initial=0)
    results = [
        _matrices((outputs[0], group.result.dtype), layout.dense(shape)._replace(offset=start), stack, len(letters))
        for shape, start, letters in zip(shapes, starts, routine.results, strict=True)
    ]
    EMITTERS[group.routine](_Call(program, dtype, operands, results, outputs[1] if routine.failure else None))

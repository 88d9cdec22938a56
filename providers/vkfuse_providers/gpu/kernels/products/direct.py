"""Dispatches for products whose threads read straight from memory: thin ones, small ones, and those of integers."""

import math
from typing import NamedTuple

import vkfuse_shaders
from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import is_aligned, power_of_two, times
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.elementwise import elementwise, write_region
from vkfuse_providers.gpu.kernels.products.direct_choice import step_for
from vkfuse_providers.gpu.kernels.products.product import bare
from vkfuse_providers.gpu.kernels.products.sides import Sides, SidesSource, Step
from vkfuse_providers.gpu.kernels.products.tiled_product import summed
from vkfuse_providers.gpu.kernels.reduction import reduction

# One float32 sum of more like terms may drift past the tolerance. A float16 result hides that for longer, and integers
# are bound only by lavapipe's limit on loop iterations.
_MAX_TERMS, _MAX_COARSE_TERMS = 256, 8192
# Whole numbers up to this are exact in float32.
_EXACT, _LARGEST = 1 << 24, {"int8": 128, "uint8": 255}
_JOINED_NBYTES = 16 << 10
# A second dispatch is worth it where it spares each thread this many steps.
_LONG_RUN = 16
# From weights of this size on, a thread sums as few terms as this if that gives the device many rounds of workgroups.
# With few, it would be mostly idle during the last.
_HUGE_NBYTES, _MIN_TERMS = 256 << 20, 32
_COLUMNS_A_COPIED_ROW = 256


class _Grid(NamedTuple):
    """A team sums a cell of the output over a chunk of k. Its members are threads or subgroups, of `size` threads."""

    cells: int
    team: int
    chunk: int
    size: int
    # The members of a workgroup.
    members: int
    # The columns of a cell, and the terms in one step of a member.
    width: int
    terms: int


def _decodes(sides: Sides, step: Step) -> bool:
    """Whether unpacking takes about as long as reading. It then pays to have fewer threads, which read ahead."""
    return not sides.w.is_plain and step.rows <= 2 and sides.x.dtype == "float16"


def _is_huge(sides: Sides) -> bool:
    stack, _, n, k = sides.sizes
    return stack * n * k * ROWS[sides.w.load.dtype].itemsize >= _HUGE_NBYTES


def _with_aligned_rows(program: Program, sides: Sides) -> Sides:
    """Every cell reads `x`, so against huge weights it pays to copy it to where its runs are single loads."""
    (group, x, *_), (_, m, n, k) = sides, sides.sizes
    grain = 16 // ROWS[x.dtype].itemsize
    if not _is_huge(sides) or n < _COLUMNS_A_COPIED_ROW * m or is_aligned(x, grain):
        return sides
    shape = (*group.batch, group.shape[sides.axes[1][-1]])
    padded = layout.dense((*shape, k + -k % grain))
    slot = program.new_slot(ROWS[x.dtype].itemsize * math.prod(padded.shape))
    write_region(program, x, layout.Layout((*shape, k), padded.strides), slot)
    return sides._replace(x=plan.Load(x.dtype, slot, 0, padded.strides))


def _chunk(k: int, terms: int, team: int, most: int, room: int) -> int:
    """A member sums at most `most` terms, `terms` at a time. The device has `room` for so many chunks at once."""
    steps = -(-k // terms)
    wanted = max(-(-steps // (team * (most // terms))), min(room, steps // (team * _LONG_RUN)))
    return -(-steps // wanted) * terms


@opaque
def _thread_team(
    cells: int, k: int, terms: int, most: int, threads: int, to_fill: int, is_across: bool
) -> tuple[int, int]:
    steps = -(-k // terms)
    team = max(power_of_two(k / most), min(power_of_two(to_fill / cells), power_of_two(steps)))
    if is_across:
        # Neighbouring cells make whole cache lines, unless that leaves a thread too many steps.
        longest = min(most // terms, _LONG_RUN if cells * threads >= 4 * to_fill else _LONG_RUN // 2)
        team = min(team, max(threads // min(8, power_of_two(cells)), min(power_of_two(steps / longest), threads // 2)))
    else:
        team = min(max(team, min(32, power_of_two(steps) // 4)), threads)
    return team, _chunk(k, terms, team, most, to_fill // (cells * team))


@opaque
def _team_of_huge(
    cells: int, k: int, terms: int, most: int, threads: int, to_fill: int, is_across: bool
) -> tuple[int, int]:
    most = min(max(power_of_two(cells * k / to_fill), _MIN_TERMS * (2 - is_across)), most)
    largest = threads // min(8, power_of_two(cells)) if is_across else threads
    team = min(max(power_of_two(k / most), 1 if is_across else min(32, power_of_two(k / terms) // 4)), largest)
    return team, _chunk(k, terms, team, most, 0)


def _of_threads(program: Program, sides: Sides, step: Step) -> _Grid:
    (stack, m, n, k), to_fill = sides.sizes, program.speeds.threads_to_fill // 8
    cells, most = stack * -(-m // step.rows) * -(-n // step.columns), _MAX_TERMS
    # Small workgroups spread more evenly over the processors, which counts where arithmetic takes the time.
    is_busy = step.rows > 2 or _decodes(sides, step)
    threads = program.threads // 2 if is_busy and (stack > 1 or not sides.is_across) else program.threads
    if sides.dtype == "int32":
        most = _MAX_COARSE_TERMS
    if _is_huge(sides):
        team, chunk = _team_of_huge(cells, k, step.terms, most, threads, 16 * to_fill, sides.is_across)
    else:
        team, chunk = _thread_team(cells, k, step.terms, most, threads, to_fill, sides.is_across)
    return _Grid(cells, team, chunk, 1, threads, step.columns, step.terms)


@opaque
def _subgroup_team(cells: int, k: int, terms: int, most: int, subgroups: int, to_fill: int) -> tuple[int, int]:
    team = min(max(power_of_two(k / most), min(power_of_two(to_fill / cells), power_of_two(k / terms))), subgroups)
    return team, _chunk(k, terms, team, most, to_fill // (cells * team))


def _of_subgroups(program: Program, sides: Sides, step: Step) -> _Grid:
    (stack, m, n, k), cores = sides.sizes, program.machine.cores
    side, lines = cores.matrix_side, cores.matrix_side // 2
    size, width, terms = cores.subgroup_size, lines * step.columns, side // 4 * step.terms
    cells = stack * -(-m // (lines * step.rows)) * -(-n // width)
    x, w = (_LARGEST.get(each) for each in (sides.x.dtype, sides.w.whole.dtypes[0]))
    most = _EXACT // (x * w) if x and w else _MAX_COARSE_TERMS if sides.group.a.dtypes[0] == "float16" else _MAX_TERMS
    # As direct_tensor.comp lays out its shared memory.
    own_nbytes = 4 * side * (width + 4) + (8 if cores.holds_lines else 16 * size)
    subgroups = min(16, 2 * program.threads // size, power_of_two(program.limits.shared_nbytes // own_nbytes + 1) // 2)
    to_fill = program.speeds.threads_to_fill // (size * (16 if _decodes(sides, step) else 8))
    team, chunk = _subgroup_team(cells, k, terms, most, subgroups, to_fill)
    return _Grid(cells, int(team), chunk, size, max(int(team), min(4, subgroups)), width, terms)


@opaque
def _bits(power: int) -> int:
    return power.bit_length() - 1


def direct(program: Program, method: str, sides: Sides, outputs: Slots) -> None:
    (group, _, w, dtype, *_), (stack, _, _, k), cores = sides, sides.sizes, program.machine.cores
    step, on_tensor_cores, itemsize = step_for(program, method, sides), method == "direct_tensor", ROWS[dtype].itemsize
    assert step is not None
    if on_tensor_cores:
        grid = _of_subgroups(program, sides, step)
        own: tuple[int, ...] = cores.matrix_side, cores.holds_lines, grid.team
    else:
        grid = _of_threads(program, sides, step)
        quads = min(step.rows * step.columns // 4, max(_JOINED_NBYTES // (grid.members * 4 * itemsize), 1))
        own = (quads if grid.team > 1 else 0,)
    if sides.producer is not None:
        elementwise(program, sides.producer, [program.new_slot(sides.producer.results()[0].nbytes)])
    sides = _with_aligned_rows(program, sides)
    chunks, epilogue, written = -(-k // grid.chunk), group.epilogue, outputs
    if is_split := bool(chunks > 1):
        epilogue, written = bare(dtype), [program.new_slot(itemsize * chunks * math.prod(group.shape))]

    reads_ahead = program.choices.pick("buffers", "double" if _decodes(sides, step) else "single") == "double"
    source = SidesSource(program, sides, epilogue, written, chunks)
    holes = {
        "sides": source.text(on_tensor_cores=on_tensor_cores),
        "assembling": vkfuse_shaders.source("assembling.glsl"),
    }
    constants, words = source.parameters(step, [_bits(grid.team), chunks * grid.cells, grid.chunk, stack])
    source.dispatch(
        vkfuse_shaders.source(f"{method}.comp", **holes),
        (*constants, k % grid.terms != 0, reads_ahead, *own),
        words,
        -(-chunks * grid.cells * grid.team // grid.members),
        times(grid.cells * k, grid.width * (ROWS[w.load.dtype].itemsize + 0.3 * step.rows)),
        threads=grid.members * grid.size,
        holds_parameters=True,
    )
    if is_split:
        shape = (chunks, *group.shape)
        load = plan.Load(dtype, written[0], 0, layout.dense(shape).strides)
        reduction(program, summed(shape, 0, (load,), group.epilogue), outputs)

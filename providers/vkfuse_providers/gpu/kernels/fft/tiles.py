"""How the lines of a pass are shared out among workgroups, and a workgroup's among its threads."""

import math
from typing import NamedTuple

from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import least, power_of_two
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.kernels.fft import lengths
from vkfuse_providers.gpu.kernels.fft.passes import Flag, Pass

_MOST_LINES = 256
# Of shared memory: the bytes that its banks hold side by side, and what fft.comp takes besides its points.
_BANKS_NBYTES, _OTHER_NBYTES = 128, 4 * _MOST_LINES + 16
# What the points of a workgroup take if its lines are short enough, and those of all that a processor runs at once.
_TILE_NBYTES, _PROCESSOR_NBYTES = 8 << 10, 64 << 10
# Lines that lie side by side are taken in runs of so many bytes, if those fit.
RUN_NBYTES = 64
_POINTS_A_THREAD, _SIDE_BY_SIDE, _MOST_THREADS = 8, 32, 512
_MOST_ROUNDS = 8
# From so many points on, a general kernel has workgroups enough to gain from taking only this much shared memory.
_CROWDED_POINTS, _CROWDED_NBYTES = 1 << 18, 20 << 10


class Hands(NamedTuple):
    """How a workgroup loads or stores: `width` threads share a line, and each takes `in_line` quads of it."""

    width: int
    in_line: int
    in_all: int

    @property
    def word(self) -> int:
        """For `hand_of`."""
        return self.in_line << 16 | self.width.bit_length() - 1


class Tile(NamedTuple):
    """A workgroup's lines lie `pitch` apart. Its kernel has room for `capacity` points and `most_lines`."""

    lines: int
    pitch: int
    capacity: int
    most_lines: int
    threads: int
    groups: int

    def hands(self, count: int, *, is_across: bool, in_pairs: bool) -> Hands:
        """For lines of `count` points."""
        held, team = 2 if in_pairs else 4, self.threads // self.lines
        width = team if is_across else max(team, min(power_of_two(count / held), _SIDE_BY_SIDE))
        in_line = -(-count // (held * width))
        return Hands(width, in_line, in_line * width // team)


def _capacity(program: Program, dtype: DTypeName) -> int:
    """More would allow lengths with too many stages."""
    return (min(program.limits.shared_nbytes, _PROCESSOR_NBYTES) - _OTHER_NBYTES) // ROWS[dtype].itemsize


def longest_line(program: Program, dtype: DTypeName, run_nbytes: int = 0) -> int:
    """The most points in a line, if a workgroup is to hold lines for such runs."""
    return _capacity(program, dtype) // max(1, run_nbytes // ROWS[dtype].itemsize) - 2 * lengths.LARGEST_PRIME


def _pitch(each: Pass, lines: int) -> int:
    """Lines start in banks that are evenly far apart."""
    rows = (*each.radices, 1)[0]
    needed, step = rows * (each.size // rows | 1) + 1, max(1, _BANKS_NBYTES // ROWS[each.lines.dtype].itemsize // lines)
    return needed if lines == 1 else needed + (step - needed) % (2 * step)


@opaque
def _in_rounds(tiles: int, at_once: int, cores: int) -> int:
    """The workgroups for so many tiles, of which the device runs `at_once`. Each loads its next while it computes."""
    rounds = min(max(tiles // (4 * at_once), 1), _MOST_ROUNDS)
    return min(tiles, -(-tiles // (rounds * cores)) * cores)


def tile_of(program: Program, each: Pass) -> Tile:
    itemsize, capacity = ROWS[each.lines.dtype].itemsize, _capacity(program, each.lines.dtype)
    threads = min(_MOST_THREADS, program.limits.threads) if each.lines.is_fixed else program.threads
    threads, most_lines = 1 << threads.bit_length() - 1, min(threads, _MOST_LINES)
    lines = power_of_two(_TILE_NBYTES * (1 if each.lines.is_fixed else 2) / itemsize / each.size / math.sqrt(2))
    if each.flags & (Flag.LOADS_ACROSS | Flag.STORES_ACROSS):
        lines = max(lines, RUN_NBYTES // itemsize)
    lines = min(lines, most_lines)
    if not each.lines.is_fixed:
        lines = int(power_of_two(least(lines, each.count)))
    while lines * (pitch := _pitch(each, lines)) > capacity:
        lines //= 2
    points, tiles = lines * pitch, -(-each.count // lines)
    if not each.lines.is_fixed:
        is_crowded = points * itemsize <= _CROWDED_NBYTES and each.count * each.size >= _CROWDED_POINTS
        capacity = min(capacity, _CROWDED_NBYTES // itemsize) if is_crowded else capacity
        return Tile(lines, pitch, capacity, most_lines, threads, tiles)
    threads = min(max(power_of_two(points / _POINTS_A_THREAD / math.sqrt(2)), lines, _SIDE_BY_SIDE), threads)
    at_once = program.core_count * max(1, _PROCESSOR_NBYTES // (points * itemsize))
    return Tile(lines, pitch, points, lines, threads, _in_rounds(tiles, at_once, program.core_count))

"""The passes of an FFT. Each reads and writes all points once, and the first and last run the group's expressions."""

import math
from dataclasses import replace

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_providers.gpu.codegen.operations import PARTS
from vkfuse_providers.gpu.codegen.program import Program, Slots
from vkfuse_providers.gpu.kernels.fft import lengths
from vkfuse_providers.gpu.kernels.fft.dispatch import add_pass
from vkfuse_providers.gpu.kernels.fft.passes import End, Filter, Flag, Lines, Pass, Start
from vkfuse_providers.gpu.kernels.fft.tiles import RUN_NBYTES, longest_line
from vkfuse_providers.spec import Declined

# From so many points on, the time that kernels for one length save is worth compiling them. That is sooner for the few
# lengths that convolutions have, among which are the powers of two.
_MANY_POINTS, _MANY_AT_COMMON_LENGTHS = 1 << 22, 1 << 19
# roots.glsl reduces its angles in 32 bits.
_LONGEST = 1 << 29


def _load(lines: Lines, slot: int, length: int) -> plan.Load:
    return plan.Load(lines.dtype, slot, 0, layout.dense(lines.with_length(length)).strides)


def _to_scratch(lines: Lines, slots: Slots, length: int, scale: float) -> End:
    return End(plan.Expression((plan.Result(lines.dtype, 0),), (0,)), length, Flag(0), slots, lines.dtype, scale)


def _damping(length: int, power: float) -> float:
    """A power of two, which rounds nothing, of at most `length ** -power`."""
    return 0.5 ** math.ceil(power * math.log2(length))


class _Transform:
    """Adds the passes over one set of lines.

    What lies in scratch between them is damped by the length so far, to some power. With 1/2 it is then no larger than
    the largest of the whole sums, and with 1 no larger than the operand's, so it overflows only if those do.
    """

    def __init__(self, program: Program, lines: Lines) -> None:
        self._program, self._lines = program, lines
        self._slots: list[int] = []

    def _scratch(self, length: int) -> int:
        """Two slots take turns."""
        if len(self._slots) < 2:
            self._slots.append(self._program.new_slot(self._lines.count * length * ROWS[self._lines.dtype].itemsize))
        else:
            self._slots.reverse()
        return self._slots[-1]

    def _awkward(self, length: int) -> int:
        """The product of the prime factors that have no butterfly."""
        return lengths.factors(length, lengths.largest_prime(is_fixed=self._lines.is_fixed))[1]

    def _fits(self, length: int, reach: int) -> bool:
        """Whether one pass should take it. As a convolution it needs `reach` points.

        Columns that a workgroup could hold only a few of are quicker in two passes.
        """
        lines, awkward = self._lines, self._awkward(length)
        are_columns = lines.is_fixed and lines.inner > 1
        longest = longest_line(self._program, lines.dtype, RUN_NBYTES * (are_columns and awkward < length))
        return (lengths.padded(reach) if awkward > 1 else length) <= longest

    def _filter(self, period: int, ahead: int, behind: int) -> Filter:
        """The spectrum of the chirp from `-behind` to before `ahead`."""
        size, dtype = lengths.padded(ahead + behind), self._lines.dtype
        lines, scale = Lines((size,), 0, dtype, self._lines.is_fixed and size >= _MANY_POINTS), _damping(16 * size, 0.5)
        nothing = plan.Expression((plan.Constant(dtype, bytes(ROWS[dtype].itemsize)),), (0,))
        with self._program.preparation():
            slot = self._program.new_slot(size * ROWS[dtype].itemsize)
            start = Start(nothing, ahead, Flag.MAKES_FILTER | Flag.CHIRPS_FIRST)
            whole = Pass(
                lines, start, _to_scratch(lines, [slot], size, scale), size, size, period=period, behind=behind
            )
            _Transform(self._program, lines).add_in_parts(whole)
        return Filter(slot, size, scale * size)

    def _add(self, each: Pass, taken: int, given: int) -> None:
        """A convolution needs to reach only from so many points to so many."""
        if self._awkward(each.length) > 1:
            made = self._filter(each.length, given, taken - 1)
            end = each.end._replace(scale=each.end.scale / made.scale)
            each = replace(each, end=end, period=each.length, filter=made)
        add_pass(self._program, each)

    def add_in_parts(self, whole: Pass, power: float = 0.5) -> None:
        """Large primes all go into the first. An end without outputs goes to scratch, as the others do."""
        lines, n, awkward = self._lines, whole.length, self._awkward(whole.length)
        parts = lengths.split(n // awkward, longest_line(self._program, lines.dtype, RUN_NBYTES))
        parts = [awkward, *parts] if awkward > 1 else [n] if self._fits(n, n) else parts
        start, before, scale = whole.start, 1, whole.end.scale
        for length in parts:
            if before * length == n:
                end = whole.end._replace(scale=scale)
            else:
                end = _to_scratch(lines, (), n, _damping(length, power) / (2 if before == 1 else 1))
            end = end._replace(outputs=end.outputs or [self._scratch(n)])
            each = replace(whole, start=start, end=end, length=length, columns=n // length, before=before)
            self._add(each, length, length)
            start = Start(plan.Expression((_load(lines, end.outputs[0], n),), (0,)), n, Flag(0))
            before, scale = before * length, scale / end.scale

    def _add_convolution(self, whole: Pass, taken: int, given: int, power: float) -> None:
        lines, made = self._lines, self._filter(whole.length, given, taken - 1)
        whole, damping = replace(whole, length=made.size, period=whole.length), _damping(made.size, power) / 2
        start = whole.start._replace(flags=whole.start.flags | Flag.CHIRPS_FIRST)
        self.add_in_parts(replace(whole, start=start, end=_to_scratch(lines, (), made.size, damping)), power)
        along = tuple([int(axis == lines.axis) for axis in range(len(lines.shape))])
        factors = _load(lines, self._slots[-1], made.size), plan.Load(lines.dtype, made.slot, 0, along)
        product = plan.Expression((*factors, plan.Apply(lines.dtype, "multiply", (0, 1))), (2,))
        end = whole.end._replace(flags=whole.end.flags | Flag.CHIRPS_LAST, scale=whole.end.scale / damping / made.scale)
        self.add_in_parts(replace(whole, start=Start(product, made.size, Flag.CONJUGATES_FIRST), end=end))

    def add(self, name: plan.Transform, n: int, start: Start, end: End) -> None:
        (taken, given), power = plan.fft_lengths(name, n), 0.5 if end.scale == 1 else 1
        if name in ("rfft", "irfft") and n % 2 == 0 and self._fits(n // 2, n - 1):
            pairs, scale = (Flag.LOADS_PAIRS, end.scale / 2) if name == "rfft" else (Flag.STORES_PAIRS, end.scale)
            end = end._replace(flags=end.flags | pairs, scale=scale)
            self._add(Pass(self._lines, start, end, n, n // 2), n // 2, n // 2)
            return
        whole = Pass(self._lines, start, end._replace(scale=2 * end.scale) if name == "irfft" else end, n, n)
        if self._fits(n, taken + given - 1):
            self._add(whole, taken, given)
        elif (awkward := self._awkward(n)) == 1 or self._fits(awkward, 2 * awkward - 1):
            self.add_in_parts(whole, power)
        else:
            self._add_convolution(whole, taken, given, power)


def fft(program: Program, group: plan.FftGroup, outputs: Slots) -> None:
    name, n, axis, (given,) = group.name, int(group.n), group.axis, group.body.dtypes
    if n > _LONGEST:
        raise Declined(f"an FFT on the GPU has at most {_LONGEST} points")
    dtype = next(each for each, part in PARTS.items() if given in (each, part))
    is_common = lengths.padded(n) == n or lengths.factors(n, lengths.LARGEST_PRIME)[1] > longest_line(program, dtype)
    many = _MANY_AT_COMMON_LENGTHS if is_common else _MANY_POINTS
    is_large = math.prod(layout.with_length(group.shape, axis, n)) >= many
    lines = Lines(group.shape, axis, dtype, program.choices.pick("fft", "fixed" if is_large else "general") == "fixed")
    is_inverse = name.startswith("i")
    scale = n ** -{"ortho": 0.5, "backward": is_inverse, "forward": not is_inverse}[group.norm]
    first = Flag(Flag.CONJUGATES_FIRST * is_inverse | Flag.TAKES_HALF * (name == "irfft"))
    last = Flag(Flag.CONJUGATES_LAST * is_inverse | Flag.GIVES_HALF * (name == "rfft"))
    result = PARTS[dtype] if name == "irfft" else dtype
    end = End(group.epilogue, plan.fft_lengths(name, n)[1], last, outputs, result, scale)
    _Transform(program, lines).add(name, n, Start(group.body, group.shape[axis], first), end)

"""A kernel's index spaces and accesses, as indexing.glsl reads them."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from vkfuse_plan import layout, plan
from vkfuse_plan.layout import Shape, Strides
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.program import MAX_INDEX
from vkfuse_providers.spec import Declined

OWN_WORDS = 8
_MAX_ACCESSES = 32
_MAX_AXES = 24
# Longer than any stride.
FAR = 1 << 62
# For sizes that may be symbols, where a comparison or a float would narrow their class.
least: Callable[[int, int], int] = opaque(min)
times: Callable[[int, float], float] = opaque(operator.mul)


class Mode(IntEnum):
    """As in indexing.glsl."""

    GATHER = 0
    VECTOR = 1
    SPLAT = 2
    FLAT = 3


class Access(NamedTuple):
    offset: int
    strides: Strides


@opaque
def as_words(*numbers: int) -> bytes:
    """Negative numbers wrap around."""
    return struct.pack(f"<{len(numbers)}I", *[number & 0xFFFFFFFF for number in numbers])


@opaque
def power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(at_least) - 1).bit_length()


@opaque
def divider(length: int) -> tuple[int, int]:
    """The multiplier and shift with which indexing.glsl divides by `length`."""
    bits = max(1, (length - 1).bit_length())
    return ((1 << 32) * ((1 << bits) - length)) // length + 1, bits - 1


def is_aligned(load: plan.Load, count: int) -> bool:
    """Whether its rows can be read `count` elements at a time."""
    return load.strides[-1] == 1 and all(step % count == 0 for step in (load.offset, *load.strides[:-1]))


class Geometry:
    """A kernel's index spaces, each collapsed as far as all its accesses allow."""

    def __init__(self, spaces: Sequence[Shape], accesses: Sequence[Access]) -> None:
        self.accesses = accesses
        self.shapes: list[Shape] = []
        # By space, then by access.
        self.strides: list[list[Strides]] = []
        first = 0
        for space in spaces:
            shape, strides = layout.collapse(space, [each.strides[first : first + len(space)] for each in accesses])
            self.shapes.append(shape)
            self.strides.append(strides)
            first += len(space)
        if len(accesses) > _MAX_ACCESSES or sum(map(len, self.shapes)) > _MAX_AXES:
            raise Declined(f"a kernel takes at most {_MAX_ACCESSES} operands over {_MAX_AXES} axes")
        if any(math.prod(shape) > MAX_INDEX for shape in self.shapes):
            raise Declined(f"a kernel counts at most {MAX_INDEX} elements along one set of axes")

    def _mode(self, index: int, space: int) -> Mode:
        """The quickest way for an access to reach four neighbouring indices of `space`."""
        shape, strides = self.shapes[space], self.strides[space][index]
        if not any(strides):
            return Mode.SPLAT
        others = [step for number, each in enumerate(self.strides) if number != space for step in each[index]]
        starts_on_quads = all(step % 4 == 0 for step in (self.accesses[index].offset, *others))
        if starts_on_quads and strides == layout.dense(shape).strides:
            return Mode.FLAT
        if len(shape) > 1 and shape[-1] % 4:
            last_moved = max(axis for axis, step in enumerate(strides) if step)
            return Mode.GATHER if math.prod(shape[last_moved + 1 :]) % 4 else Mode.SPLAT
        if strides[-1] == 1 and starts_on_quads and all(step % 4 == 0 for step in strides[:-1]):
            return Mode.VECTOR
        return Mode.GATHER if strides[-1] else Mode.SPLAT

    def modes(self, space: int) -> list[Mode]:
        return [self._mode(index, space) for index in range(len(self.accesses))]

    def single_modes(self, space: int) -> list[Mode]:
        """For a kernel whose threads reach the indices of `space` one at a time."""
        return [Mode.GATHER if any(each) else Mode.SPLAT for each in self.strides[space]]

    def constants(self, modes: Sequence[Mode]) -> tuple[int, ...]:
        ranks = [*map(len, self.shapes), 0, 0][:3]
        packed = sum(mode << 2 * index for index, mode in enumerate(modes))
        return (*ranks, packed & 0xFFFFFFFF, packed >> 32)

    def words(self, own: Sequence[int]) -> bytes:
        words = [*own, *[0] * (OWN_WORDS - len(own))]
        words += [word for shape in self.shapes for length in shape for word in (length, *divider(length))]
        for index, access in enumerate(self.accesses):
            words += [access.offset, *(step for space in self.strides for step in space[index])]
        return as_words(*words)

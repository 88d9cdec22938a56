"""One pass of an FFT: what it reads, transforms and writes."""

import functools
import math
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import NamedTuple

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen.program import Slots
from vkfuse_providers.gpu.kernels.fft import lengths


class Flag(IntFlag):
    """As in fft.comp."""

    # Neighbouring threads take neighbouring lines.
    LOADS_ACROSS = auto()
    STORES_ACROSS = auto()
    # There are axes after the transformed one; further passes; earlier passes.
    HAS_INNER = auto()
    HAS_COLUMNS = auto()
    CONTINUES = auto()
    CONJUGATES_FIRST = auto()
    CONJUGATES_LAST = auto()
    # A point is two real elements, and maybe four of those are reached at once.
    LOADS_PAIRS = auto()
    STORES_PAIRS = auto()
    LOADS_VECTORS = auto()
    STORES_VECTORS = auto()
    # The elements are the first half of the spectrum of real numbers.
    TAKES_HALF = auto()
    GIVES_HALF = auto()
    # The ends of a convolution that takes several passes.
    CHIRPS_FIRST = auto()
    CHIRPS_LAST = auto()
    MAKES_FILTER = auto()
    # The body has fewer elements than the lines have, or the epilogue.
    IS_PADDED = auto()
    IS_CUT = auto()


class Start(NamedTuple):
    """A body, and the length of the transformed axis in the shape that it runs over."""

    expression: plan.Expression
    length: int
    flags: Flag


class End(NamedTuple):
    """The same for an epilogue, which takes `scale` times the sums as `dtype`."""

    expression: plan.Expression
    length: int
    flags: Flag
    outputs: Slots
    dtype: DTypeName
    scale: float


@dataclass(frozen=True)
class Lines:
    """What the passes of a transform have in common. `dtype` is the complex one."""

    shape: Shape
    axis: int
    dtype: DTypeName
    is_fixed: bool

    @property
    def inner(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def count(self) -> int:
        return math.prod(self.shape[: self.axis]) * self.inner

    def with_length(self, length: int) -> Shape:
        return layout.with_length(self.shape, self.axis, length)


class Filter(NamedTuple):
    """The spectrum that a convolution of `size` points multiplies by, which is `scale` times too large."""

    slot: int
    size: int
    scale: float


@dataclass(frozen=True)
class Pass:
    """fft.comp says what the names mean. `period` is the length that a chirp is for."""

    lines: Lines
    start: Start
    end: End
    whole: int
    length: int
    columns: int = 1
    before: int = 1
    period: int = 1
    behind: int = 0
    filter: Filter | None = None

    @property
    def count(self) -> int:
        """Of its own lines."""
        return self.lines.count * self.columns

    @property
    def size(self) -> int:
        return self.filter.size if self.filter else self.length

    @functools.cached_property
    def radices(self) -> tuple[int, ...]:
        return lengths.radices(self.size, self.lines.dtype, is_fixed=self.lines.is_fixed)

    def _lies_across(self) -> bool:
        """Whether the body's largest array has neighbouring lines nearer to each other than a line's own elements."""
        every = [step.strides for step in self.start.expression.steps if isinstance(step, plan.Load)]
        strides = max(every, key=lambda strides: sum([step != 0 for step in strides]), default=())
        others = [abs(step) for axis, step in enumerate(strides) if step and axis != self.lines.axis]
        return bool(others) and others[-1] < abs(strides[self.lines.axis])

    @functools.cached_property
    def flags(self) -> Flag:
        given, has_inner, has_columns = self.start.flags | self.end.flags, self.lines.inner > 1, self.columns > 1
        taken = self.length * (2 if Flag.LOADS_PAIRS in given else self.columns) + (Flag.STORES_PAIRS in given)
        found = {
            Flag.LOADS_ACROSS: has_columns or self._lies_across(),
            Flag.STORES_ACROSS: has_inner or self.before > 1,
            Flag.HAS_INNER: has_inner,
            Flag.HAS_COLUMNS: has_columns,
            Flag.CONTINUES: self.before > 1,
            Flag.IS_PADDED: self.start.length < taken,
            Flag.IS_CUT: has_columns and self.end.length < taken,
        }
        return given | sum(flag for flag, holds in found.items() if holds)

    @property
    def loaded(self) -> int:
        """The points of a line that it loads."""
        return self.length + (Flag.STORES_PAIRS in self.flags)

    @property
    def stored(self) -> int:
        if Flag.LOADS_PAIRS in self.flags:
            return self.length + 1
        return self.length // 2 + 1 if Flag.GIVES_HALF in self.flags and self.columns == 1 else self.length

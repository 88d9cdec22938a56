"""What lies under a convolution's taps, copied out of a strided view of the images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from vkfuse_plan import plan
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, registers
from vkfuse_providers.cpu.expression import Values
from vkfuse_providers.cpu.turns import checkpoint


class Axis(NamedTuple):
    """Some taps of some outputs, along the height or the width. The first tap of the first lies at `start`."""

    window: plan.Window
    start: int
    taps: int
    outputs: int

    @classmethod
    def of(cls, window: plan.Window, taps: int, outputs: slice) -> "Axis":
        return cls(window, outputs.start * window.stride - window.padding, taps, outputs.stop - outputs.start)

    @property
    def steps(self) -> tuple[int, int]:
        """From tap to tap, and from output to output."""
        return self.window.dilation * (self.taps > 1), self.window.stride * (self.outputs > 1)

    @property
    def reaches(self) -> tuple[int, int]:
        return self.window.dilation * (self.taps - 1), self.window.stride * (self.outputs - 1)

    @property
    def span(self) -> int:
        return 1 + sum(self.reaches)

    def is_inside(self, length: int) -> bool:
        return self.window.spacing == 1 and 0 <= self.start <= length - self.span

    def overlap(self, length: int) -> tuple[slice, slice]:
        """The elements of the input that lie in the span, and their places there."""
        spacing = self.window.spacing
        first = max(0, -(-self.start // spacing))
        count = max(0, min(length, -(-(self.start + self.span) // spacing)) - first)
        place = first * spacing - self.start
        return slice(first, first + count), slice(place, place + count * spacing, spacing)


def _fill_halves(images: Values, axes: Sequence[Axis], out: Values) -> None:
    """Cuts the taps or the outputs in two, whichever reach furthest."""
    _, side, is_of_outputs = max((n, side, i) for side, axis in enumerate(axes) for i, n in enumerate(axis.reaches))
    axis, at = axes[side], 2 + side + 3 * is_of_outputs
    count = out.shape[at]
    checkpoint()
    for first, last in (0, count // 2), (count // 2, count):
        lengths = (axis.taps, last - first) if is_of_outputs else (last - first, axis.outputs)
        half = Axis(axis.window, axis.start + first * axis.steps[is_of_outputs], *lengths)
        fill(images, [*axes[:side], half, *axes[side + 1 :]], out[(*[slice(None)] * at, slice(first, last))])


def fill(images: Values, axes: Sequence[Axis], out: Values) -> None:
    """`images` is (groups, channels, batch, height, width), and `out` has the two axes of the taps before the batch."""
    (down, along), (*stack, height, width) = axes, images.shape
    if down.is_inside(height) and along.is_inside(width) and images.dtype == out.dtype:
        spanned = images[..., down.start :, along.start :]
    elif math.prod(shape := (*stack, down.span, along.span)) > max(out.size, BLOCK_SIZE):
        _fill_halves(images, axes, out)  # gaps between the taps or the outputs could make the span any size
        return
    else:
        (rows, to_rows), (columns, to_columns) = down.overlap(height), along.overlap(width)
        spanned = registers.get(-5, shape, out.dtype)
        spanned.view(np.uint8).fill(0)
        spanned[..., to_rows, to_columns] = images[..., rows, columns]
    group, channel, image, row, column = spanned.strides
    taps, outputs = ((row * a, column * b) for a, b in zip(down.steps, along.steps, strict=True))
    out[...] = as_strided(spanned, out.shape, (group, channel, *taps, image, *outputs))

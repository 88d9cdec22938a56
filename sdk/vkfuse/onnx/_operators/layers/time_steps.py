"""Takes a recurrent layer's cell through a sequence.

A short one is written out. A long one goes in stretches of a few lengths, each traced once, or else every length of
sequence would need a trace and a plan as long as itself.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import vkfuse as vf
from vkfuse._array import Array

Weights: TypeAlias = tuple[Array | None, ...]
States: TypeAlias = tuple[Array, ...]
# From a step's share of the input, the weights and the states before it to those after it, the first of which is the
# output. It is hashable and holds no array, so that `jit` knows it again.
Cell: TypeAlias = Callable[..., States]

MAX_WRITTEN_OUT = 8
_MAX_STRETCH = 16


def _stretch(
    cell: Cell, weights: Weights, inputs: Array, states: States, lengths: Array | None, times: range
) -> tuple[Array, States]:
    outputs = {}
    for time in times:
        new = cell(inputs[time], *weights, *states)
        if lengths is None:
            outputs[time], states = new[0], new
        else:
            is_within = lengths > time
            states = tuple(vf.where(is_within, *pair) for pair in zip(new, states, strict=True))
            outputs[time] = vf.where(is_within, new[0], 0)
    return vf.stack([outputs[each] for each in sorted(times)]), states


_traced_stretch = vf.jit(_stretch)


def _stretches(count: int) -> Iterator[tuple[int, int]]:
    """Their first steps, and their lengths, which are powers of two."""
    first = 0
    while first < count:
        yield first, (length := min(_MAX_STRETCH, 1 << (count - first).bit_length() - 1))
        first += length


def through_time(
    cell: Cell, weights: Weights, inputs: Array, states: States, lengths: Array | None, *, is_reversed: bool
) -> tuple[Array, ...]:
    """All outputs, and the last states. Past a sequence's end its outputs are zeros, and its states stay."""
    count, order = len(inputs), slice(None, None, -1 if is_reversed else 1)
    if not count:
        y = vf.zeros((0, *states[0].shape), inputs.dtype)
    elif count <= MAX_WRITTEN_OUT:
        y, states = _stretch(cell, weights, inputs, states, lengths, range(count)[order])
    else:
        parts = []
        for first, length in list(_stretches(count))[order]:
            own, left = inputs[first : first + length], None if lengths is None else lengths - first
            y, states = _traced_stretch(cell, weights, own, states, left, range(length)[order])
            parts.append(y)
        y = vf.concat(parts[order])
    return y, *(each if lengths is None else vf.where(lengths > 0, each, 0) for each in states)

"""Operators that cut parts out of a tensor. The parts are views."""

import itertools
from collections.abc import Sequence

from vkfuse._array import Array
from vkfuse._core.basic_indexing import along, as_axes, as_axis
from vkfuse.onnx._operators.values import Known, Operators, integers


def _sliced(
    x: Array, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Array:
    axes = as_axes("Slice", range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError(f"Slice: starts {starts}, ends {ends}, axes {axes} and steps {steps} must be as many")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element takes that element, where NumPy takes none.
        key[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[(*key, ...)]


def slice_by_attributes(
    x: Array, *, starts: tuple[int, ...], ends: tuple[int, ...], axes: tuple[int, ...] | None = None
) -> Array:
    return _sliced(x, starts, ends, axes, None)


def slice_by_inputs(
    x: Array, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> Array:
    optional = (None if each is None else integers(each) for each in (axes, steps))
    return _sliced(x, integers(starts), integers(ends), *optional)


def parts_of(name: str, x: Array, lengths: Sequence[int], axis: int) -> list[Array]:
    axis, cuts = as_axis(name, axis, x.ndim), [0, *itertools.accumulate(lengths)]
    if cuts[-1] != x.shape[axis] or any(n < 0 for n in lengths):
        raise ValueError(f"{name}: parts of lengths {tuple(lengths)} do not make up axis {axis} of shape {x.shape}")
    return [x[along(axis, slice(start, stop))] for start, stop in itertools.pairwise(cuts)]


def split_by_attribute(x: Array, *, output_count: int, axis: int = 0, split: tuple[int, ...] = ()) -> tuple[Array, ...]:
    if split and len(split) != output_count:
        raise ValueError(f"Split: lengths {split} must be one for each of {output_count} outputs")
    n = x.shape[as_axis("Split", axis, x.ndim)]
    return tuple(parts_of("Split", x, split or [n // output_count] * output_count, axis))


def split(
    x: Array, lengths: Known | None = None, *, output_count: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    """With `num_outputs`, the last part may be shorter."""
    given = () if lengths is None else integers(lengths)
    if num_outputs and not given:
        n = x.shape[as_axis("Split", axis, x.ndim)]
        longest = -(-n // num_outputs)
        given = (*[longest] * (num_outputs - 1), n - longest * (num_outputs - 1))
    return split_by_attribute(x, output_count=output_count, axis=axis, split=given)


OPERATORS: Operators = {
    "Slice": {1: slice_by_attributes, 10: slice_by_inputs},
    "Split": {2: split_by_attribute, 13: split},
}

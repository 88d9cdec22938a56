"""Sequences of tensors, which are lists. No operator changes the list that it is given."""

import operator

import vkfuse as vf
from vkfuse._array import Array
from vkfuse._core.basic_indexing import as_axis
from vkfuse.onnx._operators.tensors.precision import ElementType
from vkfuse.onnx._operators.tensors.slices import parts_of
from vkfuse.onnx._operators.values import Known, Operators, integers
from vkfuse_plan import dtypes


def _place(name: str, sequence: list[Array], position: Known | None, last: int) -> int:
    """`position` counted from the start. `last` is the highest that is allowed, and the default."""
    at = last if position is None else operator.index(position.item())
    if not -len(sequence) <= at <= last:
        raise IndexError(f"{name}: position {at} is out of bounds for a sequence of {len(sequence)}")
    return at + len(sequence) if at < 0 else at


def sequence_empty(*, dtype: ElementType = 1) -> list[Array]:
    return []


def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


def sequence_length(sequence: list[Array]) -> Array:
    return vf.asarray(len(sequence), dtypes.INT64)


def sequence_at(sequence: list[Array], position: Known) -> Array:
    return sequence[_place("SequenceAt", sequence, position, len(sequence) - 1)]


def sequence_insert(sequence: list[Array], tensor: Array, position: Known | None = None) -> list[Array]:
    at = _place("SequenceInsert", sequence, position, len(sequence))
    return [*sequence[:at], tensor, *sequence[at:]]


def sequence_erase(sequence: list[Array], position: Known | None = None) -> list[Array]:
    at = _place("SequenceErase", sequence, position, len(sequence) - 1)
    return [*sequence[:at], *sequence[at + 1 :]]


def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return (vf.stack if new_axis else vf.concat)(sequence, axis)


def split_to_sequence(x: Array, split: Known | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    """A scalar `split` is the length of each part but the last. `keepdims` counts only without `split`."""
    if split is None and not keepdims:
        return list(vf.unstack(x, axis=axis))
    if split is not None and split.ndim:
        return parts_of("SplitToSequence", x, integers(split), axis)
    if (length := 1 if split is None else split.item()) < 1:
        raise ValueError(f"SplitToSequence: the length of a part must be positive, not {length}")
    count, rest = divmod(x.shape[as_axis("SplitToSequence", axis, x.ndim)], length)
    return parts_of("SplitToSequence", x, [length] * count + ([rest] if rest else []), axis)


OPERATORS: Operators = {
    "ConcatFromSequence": {11: concat_from_sequence},
    "SequenceAt": {11: sequence_at},
    "SequenceConstruct": {11: sequence_construct},
    "SequenceEmpty": {11: sequence_empty},
    "SequenceErase": {11: sequence_erase},
    "SequenceInsert": {11: sequence_insert},
    "SequenceLength": {11: sequence_length},
    "SplitToSequence": {11: split_to_sequence},
}

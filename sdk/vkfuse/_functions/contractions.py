"""Sums of products over named axes. Each pair of operands becomes one batched matmul, or a product and a sum."""

import itertools
import math
import operator
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from vkfuse._array import Array, Casting, Like, view_of
from vkfuse._conversion import promoted
from vkfuse._core.basic_indexing import Axis, as_axes, as_axis
from vkfuse._functions.elementwise import multiply
from vkfuse._functions.joining import in_one_dtype, stack
from vkfuse._functions.products import matmul
from vkfuse._functions.reductions import sum
from vkfuse._functions.shapes import diagonal, moveaxis, ravel, transpose
from vkfuse_plan import dtypes, graph, layout

# A letter, or for the axes under an ellipsis their place counted from the right.
Label: TypeAlias = str | int
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    array: Array
    labels: list[Label]

    def arranged(self, labels: Sequence[Label]) -> Array:
        """A view with the axes in this order, and length one for the labels that it lacks."""
        ordered = transpose(self.array, [self.labels.index(label) for label in labels if label in self.labels])
        return ordered[(*(slice(None) if label in self.labels else None for label in labels), ...)]

    def summed(self, wanted: Collection[Label]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        kept = [label for label in self.labels if label in wanted]
        return _Term(sum(self.array, axes, self.array.dtype), kept) if axes else self


def _contract(a: _Term, b: _Term, wanted: Collection[Label]) -> _Term:
    a, b = a.summed({*wanted, *b.labels}), b.summed({*wanted, *a.labels})
    lengths = dict(zip(a.labels + b.labels, a.array.shape + b.array.shape, strict=True))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label in b.labels and label not in wanted]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    labels = batch + rows + columns
    if not inner or not (rows or columns):
        return _Term(a.arranged(labels + inner) * b.arranged(labels + inner), labels + inner).summed(labels)
    stacks = [lengths[label] for label in batch]
    m, k, n = (math.prod(lengths[label] for label in group) for group in (rows, inner, columns))
    product = matmul(
        a.arranged(batch + rows + inner).reshape(*stacks, m, k),
        b.arranged(batch + inner + columns).reshape(*stacks, k, n),
    )
    return _Term(product.reshape([lengths[label] for label in labels]), labels)


def _evaluate(terms: list[_Term], output: Sequence[Label], lengths: dict[Label, int]) -> Array:
    """Each step contracts the pair that takes the fewest multiplications and stores."""

    def needed(pair: tuple[int, int]) -> set[Label]:
        return set(output).union(*(term.labels for number, term in enumerate(terms) if number not in pair))

    def cost(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels}
        return math.prod(map(lengths.__getitem__, labels)) + math.prod(map(lengths.__getitem__, labels & needed(pair)))

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _contract(terms[first], terms[second], needed(pair))
        del terms[second]
    return terms[0].summed(output).arranged(output)


def _labels(text: str, rank: int | None, broadcast_rank: int = 0) -> list[Label]:
    """The labels of an operand of this rank, or without one, of the output."""
    if (match := _TERM.fullmatch(text)) is None:
        raise ValueError(f"einsum: {text!r} must be letters and at most one '...'")
    before, ellipsis, after = match.groups()
    unnamed = broadcast_rank if rank is None else rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ValueError(f"einsum: {text!r} does not name all {len(before + after) + unnamed} dimensions, and no more")
    return [*before, *range(-unnamed, 0), *after]


def _term(x: Array, labels: list[Label], lengths: dict[Label, int]) -> _Term:
    """`x` with the diagonal taken where a label repeats, and without the axes that only broadcast."""
    strides: dict[Label, int] = {}
    for label, n, stride in zip(labels, x.shape, layout.dense(x.shape).strides, strict=True):
        if n != x.shape[labels.index(label)] or n not in (1, lengths[label]):
            raise ValueError(
                f"einsum: axis {label!r} has length {n} in shape {x.shape}, but elsewhere {lengths[label]}"
            )
        if n == lengths[label]:
            strides[label] = strides.get(label, 0) + stride
    chosen = layout.strided([lengths[label] for label in strides], list(strides.values()))
    return _Term(view_of(x, chosen), list(strides))


def _as_subscripts(interleaved: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """NumPy's other form: each operand followed by a list of axis numbers, and perhaps the output's list."""

    def spelled(axes: Sequence[Any]) -> str:
        if not all(each is Ellipsis or 0 <= operator.index(each) < len(_LETTERS) for each in axes):
            raise ValueError(f"einsum: axis numbers must be between 0 and {len(_LETTERS) - 1}, not {axes}")
        return "".join("..." if each is Ellipsis else _LETTERS[each] for each in axes)

    output = "->" + spelled(interleaved[-1]) if len(interleaved) % 2 else ""
    return ",".join(map(spelled, interleaved[1::2])) + output, interleaved[:-1:2]


def einsum(
    subscripts: Any, /, *operands: Any, dtype: DTypeLike | None = None, casting: Casting = "safe", optimize: Any = False
) -> Array:
    """NumPy's `einsum`. The order of the products is always chosen by their sizes, whatever `optimize` says.

    As in NumPy, only `optimize` lets an output without `...` sum over the axes that `...` stands for.
    """
    subscripts = subscripts.decode() if isinstance(subscripts, bytes) else subscripts
    text, given = (subscripts, operands) if isinstance(subscripts, str) else _as_subscripts((subscripts, *operands))
    inputs, arrow, result = text.replace(" ", "").partition("->")
    if len(texts := inputs.split(",")) != len(given):
        raise ValueError(f"einsum: {text!r} is for {len(texts)} operands, not {len(given)}")
    arrays = in_one_dtype("einsum", given, dtype, casting)
    labels = [_labels(each, x.ndim) for each, x in zip(texts, arrays, strict=True)]
    lengths: dict[Label, int] = {}
    for x, named in zip(arrays, labels, strict=True):
        lengths |= {label: n for label, n in zip(named, x.shape, strict=True) if lengths.get(label, 1) == 1}
    if not arrow:
        result = "..." + "".join(sorted(each for each, n in Counter(inputs).items() if n == 1 and each.isalpha()))
    unnamed = [label for label in lengths if isinstance(label, int)]
    output = _labels(result, None, 0 if optimize and "..." not in result else len(unnamed))
    if len(set(output)) < len(output) or not set(output) <= set(lengths):
        raise ValueError(f"einsum: each letter of the output {result!r} must appear there once, and in an input")
    rounded = arrays[0].dtype
    wide = [x.astype(dtypes.working(rounded), copy=False) for x in arrays] if len(arrays) > 1 else arrays
    terms = [_term(x, named, lengths) for x, named in zip(wide, labels, strict=True)]
    return _evaluate(terms, output, lengths).astype(rounded, copy=False)


def tensordot(x1: Like, x2: Like, /, axes: int | Sequence[Axis] = 2) -> Array:
    a, b = promoted(x1, x2)
    if not np.iterable(axes):
        if (count := operator.index(axes)) < 0:
            raise ValueError(f"tensordot: axes must not be negative, as {count} is")
        axes = range(-count, 0), range(count)
    of_a, of_b = (as_axes("tensordot", each, x.ndim) for each, x in zip(axes, (a, b), strict=True))
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ValueError(f"tensordot: axes {of_a} of shape {a.shape} must match axes {of_b} of shape {b.shape}")
    first: list[Label] = list(range(a.ndim))
    second: list[Label] = [of_a[of_b.index(axis)] if axis in of_b else a.ndim + axis for axis in range(b.ndim)]
    output = [label for label in first + second if label not in of_a]
    wide = dtypes.working(a.dtype)
    return _contract(_Term(a.astype(wide), first), _Term(b.astype(wide), second), output).array.astype(a.dtype)


def _strong(x: Like) -> Like:
    """NumPy's products take a Python number at its full width."""
    if isinstance(x, Array) and graph.type_of(x.as_operand()) is float:
        return x.astype(np.float64)
    return np.asarray(x) if isinstance(x, int | float | complex) else x


def _paired(name: str, a: Like, b: Like, axis_of_b: int) -> Array:
    """The last axis of `a` contracted with one of `b`; the plain product if either is 0-d."""
    a, b = promoted(_strong(a), _strong(b))
    if a.ndim == 0 or b.ndim == 0:
        return multiply(a, b)
    axis = max(axis_of_b, -b.ndim)
    if a.shape[-1] != b.shape[axis]:
        raise ValueError(f"{name}: {a.shape} by {b.shape}: inner sizes {a.shape[-1]} and {b.shape[axis]} must match")
    return matmul(a, b if axis == -b.ndim else b.T) if b.ndim <= 2 else tensordot(a, b, (-1, axis))


def dot(a: Like, b: Like, /) -> Array:
    """NumPy's `dot`. As there, Python numbers are not weak."""
    if type(a) is Array and type(b) is Array:
        left, right = a.node.shape, b.node.shape
        if 0 < len(right) <= 2 and left[-1:] == right[:1]:
            return matmul(a, b)
    return _paired("dot", a, b, -2)


def inner(a: Like, b: Like, /) -> Array:
    return _paired("inner", a, b, -1)


def vecdot(x1: Like, x2: Like, /, *, axis: SupportsIndex = -1) -> Array:
    a, b = (moveaxis(x, as_axis("vecdot", axis, x.ndim), -1) for x in promoted(x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: lengths {a.shape[-1]} and {b.shape[-1]} along axis {axis} must match")
    wide = dtypes.working(a.dtype)
    return sum(a.conj().astype(wide) * b.astype(wide), -1, wide).astype(a.dtype)


def vdot(a: Like, b: Like, /) -> Array:
    return vecdot(*map(ravel, promoted(a, b)))


def outer(x1: Like, x2: Like, /) -> Array:
    a, b = map(ravel, promoted(x1, x2))
    return a[:, None] * b


def kron(a: Like, b: Like, /) -> Array:
    a, b = promoted(a, b)
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (rank - x.ndim) + x.shape for x in (a, b)), strict=True))
    blocks = a.reshape([n for m, _ in pairs for n in (m, 1)]) * b.reshape([n for _, m in pairs for n in (1, m)])
    return blocks.reshape([m * n for m, n in pairs])


def cross(x1: Like, x2: Like, /, *, axis: SupportsIndex = -1) -> Array:
    a, b = (moveaxis(x, as_axis("cross", axis, x.ndim), -1) for x in promoted(x1, x2))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError(f"cross: takes vectors of length 3, not {a.shape[-1]} and {b.shape[-1]}")
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def trace(
    x: Like, /, offset: int = 0, axis1: SupportsIndex = 0, axis2: SupportsIndex = 1, dtype: DTypeLike | None = None
) -> Array:
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype)

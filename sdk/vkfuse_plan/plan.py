"""The plan format: a flat list of groups over numbered slots.

A group stands alone. It names its arrays and scalars by their place in its own `Call`, so a provider needs nothing
but the group to prepare it. Every array is dense and in C order, and has at least one element.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from vkfuse_plan import layout, ops
from vkfuse_plan.dtypes import DTYPES, EXTRA, NAMES, ROWS, DTypeName
from vkfuse_plan.limits import MAX_ELEMENTS, MAX_GROUP_OPERANDS, MAX_GROUP_STEPS, MAX_RANK

PLAN_VERSION = 3

Index = Annotated[int, Meta(ge=0)]
Length = Annotated[int, Meta(ge=1, le=MAX_ELEMENTS)]
Shape = Annotated[tuple[Length, ...], Meta(max_length=MAX_RANK)]
Strides = Annotated[tuple[Annotated[int, Meta(ge=-MAX_ELEMENTS, le=MAX_ELEMENTS)], ...], Meta(max_length=MAX_RANK)]
NanPolicy = Literal["propagate", "omit", "pairwise"]
# NaN is last in the first two orders, and first in `largest`, which descends too.
Order = Literal["ascending", "descending", "largest"]
# `set`: the last of the values for one address wins. `unique`: the same, with a promise that no address repeats.
Combine = Literal["set", "unique", "add"]
Norm = Literal["backward", "ortho", "forward"]
Transform = Literal["fft", "ifft", "rfft", "irfft"]
# The fields of records that hold an offset or a size, or a tuple of them.
SIZE_FIELDS = frozenset({
    "offset", "strides", "shape", "size", "batch", "m", "k", "n", "rows", "columns", "region", "updates", "keep",
    "terms",
})  # fmt: skip


class Record(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """Immutable, hashable, and checked against its annotations when it is decoded.

    Records make no cycles, so the garbage collector need not search the many that a daemon keeps.
    """


class Slot(Record, frozen=True):
    dtype: DTypeName
    size: Length

    @property
    def nbytes(self) -> int:
        return self.size * ROWS[self.dtype].itemsize


class Load(Record, frozen=True, tag="load"):
    """At index `i`, element `offset + sum(i * strides)` of the call's input number `operand`."""

    dtype: DTypeName
    operand: Index
    offset: Index
    strides: Strides


class Position(Record, frozen=True, tag="position"):
    """At index `i`, the number `offset + sum(i * strides)` itself."""

    dtype: DTypeName
    offset: Index
    strides: Strides


class Scalar(Record, frozen=True, tag="scalar"):
    """The call's scalar number `index`."""

    dtype: DTypeName
    index: Index


class Constant(Record, frozen=True, tag="constant"):
    dtype: DTypeName
    value: bytes


class Result(Record, frozen=True, tag="result"):
    """The group's product, or the result of its reduction number `index`."""

    dtype: DTypeName
    index: Index


class Apply(Record, frozen=True, tag="apply"):
    """An elementwise operation on earlier steps, rounded to `dtype`."""

    dtype: DTypeName
    op: str
    args: tuple[Index, ...]


class Lookup(Apply, frozen=True, tag="lookup"):
    """One of `ops.LOOKUPS` on one earlier step. Its table is the first `size` elements of an input."""

    table: Load
    size: Length


Step: TypeAlias = Load | Position | Scalar | Constant | Result | Apply | Lookup
# One number: a Load here has no strides.
Number: TypeAlias = Load | Scalar | Constant


class Expression(Record, frozen=True):
    """Steps evaluated in order at every index of some shape. `outputs` are the steps that are wanted."""

    steps: Annotated[tuple[Step, ...], Meta(max_length=MAX_GROUP_STEPS)]
    outputs: Annotated[tuple[Index, ...], Meta(min_length=1)]

    @property
    def dtypes(self) -> list[DTypeName]:
        return [self.steps[index].dtype for index in self.outputs]

    def product_dtype(self, operands: DTypeName) -> DTypeName:
        """What an epilogue takes its product as: the operands' dtype or, for a narrow one, its unrounded sum."""
        wide = ROWS[operands].computed_in
        return wide if wide is not None and Result(wide, 0) in self.steps else operands

    @property
    def indexed(self) -> list[Load | Position]:
        """The steps that have strides."""
        return [step for step in self.steps if isinstance(step, Load | Position)]

    def only(self, outputs: Sequence[int], given: Mapping[int, Step] = {}) -> "Expression":
        """The part that computes the steps `outputs`, with those of `given` in place of its own."""
        steps, needed = [given.get(index, step) for index, step in enumerate(self.steps)], set(outputs)
        for index, step in reversed(list(enumerate(steps))):
            if index in needed and isinstance(step, Apply):
                needed.update(step.args)
        moved = {index: place for place, index in enumerate(sorted(needed))}
        kept = [steps[index] for index in moved]
        kept = [replace(x, args=tuple([moved[arg] for arg in x.args])) if isinstance(x, Apply) else x for x in kept]
        return Expression(tuple(kept), tuple([moved[index] for index in outputs]))

    def restrided(self, strides: Sequence[layout.Strides]) -> "Expression":
        """The same expression over another shape, given new strides for each of `indexed`."""
        new = iter(strides)
        steps = [replace(step, strides=next(new)) if isinstance(step, Load | Position) else step for step in self.steps]
        return Expression(tuple(steps), self.outputs)

    def permuted(self, axes: Sequence[int]) -> "Expression":
        return self.restrided([tuple([step.strides[axis] for axis in axes]) for step in self.indexed])


def _dtypes_in(part: object) -> Iterator[DTypeName]:
    if isinstance(part, Record):
        for name in part.__struct_fields__:
            yield from [getattr(part, name)] if name == "dtype" else _dtypes_in(getattr(part, name))
    elif isinstance(part, tuple):
        for each in part:
            yield from _dtypes_in(each)


class BaseGroup(Record, frozen=True):
    """Each has a `kind`, which `explain` shows and which names its entry point."""

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        """Every step of the group, with the shape that it is evaluated over."""
        raise NotImplementedError

    def results(self) -> list[Slot]:
        """What the group writes: the call's outputs, in order."""
        raise NotImplementedError

    def extra_dtypes(self) -> set[DTypeName]:
        """The dtypes that NumPy lacks among those that it reads, computes or writes."""
        return set(EXTRA.intersection(_dtypes_in(self)))

    @property
    def input_count(self) -> int:
        return 1 + max((step.operand for step, _ in self.leaves() if isinstance(step, Load)), default=-1)


def _over(expression: Expression, shape: layout.Shape) -> Iterator[tuple[Step, layout.Shape]]:
    for step in expression.steps:
        yield step, shape
        if isinstance(step, Lookup):
            yield step.table, (step.size,)


def _slots(expression: Expression, shape: layout.Shape) -> list[Slot]:
    return [Slot(dtype, math.prod(shape)) for dtype in expression.dtypes]


class ElementwiseGroup(BaseGroup, frozen=True, tag="elementwise"):
    kind: ClassVar[str] = "elementwise"
    shape: Shape
    body: Expression

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        return _over(self.body, self.shape)

    def results(self) -> list[Slot]:
        return _slots(self.body, self.shape)


class Reduce(Record, frozen=True):
    op: str
    ddof: float = 0.0


def reduced_dtypes(reduces: Sequence[Reduce], body: Expression) -> list[DTypeName]:
    pairs = zip(reduces, body.dtypes, strict=False)
    return ["int64" if ops.REDUCERS[reduce.op].gives_index else dtype for reduce, dtype in pairs]


class ReductionGroup(BaseGroup, frozen=True, tag="reduction"):
    """Output `i` of `body` is reduced over `axes` by `reduces[i]`; `epilogue` then runs over the axes that are left."""

    kind: ClassVar[str] = "reduction"
    shape: Shape
    axes: tuple[Index, ...]
    body: Expression
    reduces: tuple[Reduce, ...]
    epilogue: Expression

    @property
    def kept(self) -> layout.Shape:
        return layout.kept(self.shape, self.axes)

    @property
    def result_dtypes(self) -> list[DTypeName]:
        return reduced_dtypes(self.reduces, self.body)

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield from _over(self.body, self.shape)
        yield from _over(self.epilogue, self.kept)

    def results(self) -> list[Slot]:
        return _slots(self.epilogue, self.kept)


class RowwiseGroup(BaseGroup, frozen=True, tag="rowwise"):
    """Reductions along `axes` together with what uses their results, as in a softmax.

    Output `i` of `body` is reduced by `reduces[i]`, and later steps have the result at every index of its row. The
    further outputs are stored: whole or, where `per_row` says so, only the first element of each row.
    """

    kind: ClassVar[str] = "rowwise"
    shape: Shape
    axes: tuple[Index, ...]
    body: Expression
    reduces: Annotated[tuple[Reduce, ...], Meta(min_length=1)]
    per_row: Annotated[tuple[bool, ...], Meta(min_length=1)]

    @property
    def result_dtypes(self) -> list[DTypeName]:
        return reduced_dtypes(self.reduces, self.body)

    @property
    def stored(self) -> Expression:
        return Expression(self.body.steps, self.body.outputs[len(self.reduces) :])

    @property
    def stored_shapes(self) -> list[layout.Shape]:
        return [layout.kept(self.shape, self.axes, keepdims=True) if each else self.shape for each in self.per_row]

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        return _over(self.body, self.shape)

    def results(self) -> list[Slot]:
        return list(map(Slot, self.stored.dtypes, map(math.prod, self.stored_shapes)))


class MatmulGroup(BaseGroup, frozen=True, tag="matmul_epilogue"):
    """`a`, of shape (*batch, m, k), times `b`, of shape (*batch, k, n); `epilogue` then runs over (*batch, m, n)."""

    kind: ClassVar[str] = "matmul_epilogue"
    batch: Shape
    m: Length
    k: Length
    n: Length
    a: Load
    b: Load
    epilogue: Expression

    @property
    def shape(self) -> layout.Shape:
        return (*self.batch, self.m, self.n)

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield self.a, (*self.batch, self.m, self.k)
        yield self.b, (*self.batch, self.k, self.n)
        yield from _over(self.epilogue, self.shape)

    def results(self) -> list[Slot]:
        return _slots(self.epilogue, self.shape)


class FusedMatmulGroup(BaseGroup, frozen=True, tag="fused_matmul"):
    """A product whose operands are computed as they are read, such as weights from bytes and their scales.

    The one output of `a`, over (*batch, m, *terms), times that of `b`, over (*batch, n, *terms), is summed over the
    terms. `epilogue` then runs over (*batch, m, n).
    """

    kind: ClassVar[str] = "fused_matmul"
    batch: Shape
    m: Length
    terms: Shape
    n: Length
    a: Expression
    b: Expression
    epilogue: Expression

    @classmethod
    def of(cls, group: MatmulGroup) -> Self:
        *stack, along_k, along_n = group.b.strides
        a, b = (Expression((each,), (0,)) for each in (group.a, replace(group.b, strides=(*stack, along_n, along_k))))
        return cls(group.batch, group.m, (group.k,), group.n, a, b, group.epilogue)

    @property
    def shape(self) -> layout.Shape:
        return (*self.batch, self.m, self.n)

    @property
    def k(self) -> int:
        return math.prod(self.terms)

    @property
    def operands(self) -> list[tuple[Expression, layout.Shape]]:
        return [(self.a, (*self.batch, self.m, *self.terms)), (self.b, (*self.batch, self.n, *self.terms))]

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        for expression, shape in (*self.operands, (self.epilogue, self.shape)):
            yield from _over(expression, shape)

    def results(self) -> list[Slot]:
        return _slots(self.epilogue, self.shape)


class Operand(Record, frozen=True):
    shape: Shape
    load: Load


class AssignGroup(BaseGroup, frozen=True, tag="assign"):
    """A copy of `base`, with `values`, of shape `region`, written at `offset + sum(i * strides)`."""

    kind: ClassVar[str] = "assign"
    shape: Shape
    base: Load
    region: Shape
    values: Load
    offset: Index
    strides: Strides

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield from ((self.base, self.shape), (self.values, self.region))

    def results(self) -> list[Slot]:
        return [Slot(self.base.dtype, math.prod(self.shape))]


class ScanGroup(BaseGroup, frozen=True, tag="scan"):
    """The running values of the reduction `op` over the one output of `body`, along `axis`."""

    kind: ClassVar[str] = "scan"
    shape: Shape
    body: Expression
    op: str
    axis: Index

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        return _over(self.body, self.shape)

    def results(self) -> list[Slot]:
        return _slots(self.body, self.shape)


def fft_lengths(name: str, n: int) -> tuple[int, int]:
    """The elements that a transform of `n` points takes, and those that it gives."""
    return n // 2 + 1 if name == "irfft" else n, n // 2 + 1 if name == "rfft" else n


class FftGroup(BaseGroup, frozen=True, tag="fused_fft"):
    """NumPy's transform `name` of the one output of `body`, along `axis`; `epilogue` then runs over `transformed`.

    `body` runs over `shape`. If that is shorter than the transform takes, zeros follow.
    """

    kind: ClassVar[str] = "fused_fft"
    shape: Shape
    body: Expression
    name: Transform
    axis: Index
    n: Length
    norm: Norm
    epilogue: Expression

    @property
    def transformed(self) -> layout.Shape:
        return layout.with_length(self.shape, self.axis, fft_lengths(self.name, self.n)[1])

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield from _over(self.body, self.shape)
        yield from _over(self.epilogue, self.transformed)

    def results(self) -> list[Slot]:
        return _slots(self.epilogue, self.transformed)


class ScatterGroup(BaseGroup, frozen=True, tag="scatter"):
    """A copy of `base`, into which go the flat addresses and the values that `body` gives over `updates`, in C order.

    An address outside the array is passed over.
    """

    kind: ClassVar[str] = "scatter"
    shape: Shape
    base: Load
    updates: Shape
    body: Expression
    combine: Combine

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield self.base, self.shape
        yield from _over(self.body, self.updates)

    def results(self) -> list[Slot]:
        return [Slot(self.base.dtype, math.prod(self.shape))]


class Window(Record, frozen=True):
    """Along one axis, tap `t` of output `o` lies at `o * stride + t * dilation - padding`.

    The input's element `i` lies at `i * spacing`, and there are zeros everywhere else.
    """

    stride: Length
    padding: Annotated[int, Meta(ge=-MAX_ELEMENTS, le=MAX_ELEMENTS)]
    dilation: Length
    spacing: Length = 1


class ConvolutionGroup(BaseGroup, frozen=True, tag="convolution"):
    """`x`, of shape (batch, groups, channels, height, width), under `w`, of shape (groups, filters, channels, *taps).

    Each filter's taps times what lies under them are summed; `epilogue` then runs over (batch, groups, filters, *size).
    """

    kind: ClassVar[str] = "convolution"
    is_channels_last: ClassVar[bool] = False
    x: Operand
    w: Operand
    windows: tuple[Window, Window]
    size: tuple[Length, Length]
    epilogue: Expression

    @property
    def shape(self) -> layout.Shape:
        return (self.x.shape[0], *self.w.shape[:2], *self.size)

    @property
    def k(self) -> int:
        """The terms of each sum."""
        return math.prod(self.w.shape[2:])

    @property
    def reads_channels_last(self) -> bool:
        """Whether the channels of each pixel of `x` lie side by side."""
        return (self.x.load.strides[2] or self.x.load.strides[1]) == 1

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield from ((each.load, each.shape) for each in (self.x, self.w))
        yield from _over(self.epilogue, self.shape)

    def results(self) -> list[Slot]:
        return _slots(self.epilogue, self.shape)


class ChannelsLastGroup(ConvolutionGroup, frozen=True, tag="channels_last_convolution"):
    """The same convolution, whose `epilogue` runs over (batch, *size, groups, filters)."""

    kind: ClassVar[str] = "channels_last_convolution"
    is_channels_last: ClassVar[bool] = True
    # Its axes among those of a plain convolution, and the reverse.
    AXES: ClassVar[tuple[int, ...]] = (0, 3, 4, 1, 2)

    @classmethod
    def of(cls, group: ConvolutionGroup) -> Self:
        return cls(group.x, group.w, group.windows, group.size, group.epilogue.permuted(cls.AXES))

    def plain(self) -> ConvolutionGroup:
        """The group that has the same results, with their channels first."""
        return ConvolutionGroup(self.x, self.w, self.windows, self.size, self.epilogue.permuted(self.AXES))

    @property
    def shape(self) -> layout.Shape:
        return (self.x.shape[0], *self.size, *self.w.shape[:2])


class ConcatGroup(BaseGroup, frozen=True, tag="concat"):
    kind: ClassVar[str] = "concat"
    parts: Annotated[tuple[Operand, ...], Meta(min_length=1, max_length=MAX_GROUP_OPERANDS)]
    axis: Index

    @property
    def shape(self) -> layout.Shape:
        first, axis = self.parts[0].shape, self.axis
        return (*first[:axis], sum(part.shape[axis] for part in self.parts), *first[axis + 1 :])

    def regions(self) -> Iterator[tuple[Operand, layout.Layout]]:
        """Each part, and where it lies in the result."""
        strides, start = layout.dense(self.shape).strides, 0
        for part in self.parts:
            yield part, layout.strided(part.shape, strides, start * strides[self.axis])
            start += part.shape[self.axis]

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        return ((part.load, part.shape) for part in self.parts)

    def results(self) -> list[Slot]:
        return [Slot(self.parts[0].load.dtype, math.prod(self.shape))]


class SortGroup(BaseGroup, frozen=True, tag="sort"):
    """The first `keep` of each row of `x` after a stable sort along the last axis, or their indices."""

    kind: ClassVar[str] = "sort"
    shape: Shape
    x: Load
    keep: Length
    order: Order
    gives_indices: bool

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        yield self.x, self.shape

    def results(self) -> list[Slot]:
        return [Slot("int64" if self.gives_indices else self.x.dtype, self.rows * self.keep)]


class Output(Record, frozen=True):
    shape: Shape
    dtype: DTypeName


class Signature(NamedTuple):
    """One use of a composite, whichever group carries it."""

    name: str
    arrays: tuple[Operand, ...]
    numbers: Mapping[str, Number]
    options: Mapping[str, Any]
    outputs: tuple[Output, ...]


class BaseComposite(BaseGroup, frozen=True):
    """The group of a composite. Only its own shape rule can say whether the outputs fit."""

    @classmethod
    def of(cls, signature: Signature) -> Self:
        raise NotImplementedError

    def signature(self) -> Signature:
        raise NotImplementedError

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        _, arrays, numbers, _, _ = self.signature()
        yield from ((each.load, each.shape) for each in arrays)
        yield from ((number, ()) for number in numbers.values())

    def results(self) -> list[Slot]:
        return [Slot(each.dtype, math.prod(each.shape)) for each in self.signature().outputs]


class CompositeGroup(BaseComposite, frozen=True, tag="composite"):
    """The composite `name`, from `composites/table.py`. The classes after this one give some others fields by name."""

    name: Annotated[str, Meta(max_length=256)]
    operands: Annotated[tuple[Operand, ...], Meta(min_length=1, max_length=MAX_GROUP_OPERANDS)]
    numbers: tuple[tuple[str, Number], ...]
    options: tuple[tuple[str, bool | int | float | str | tuple[int, ...] | None], ...]
    outputs: Annotated[tuple[Output, ...], Meta(min_length=1, max_length=MAX_GROUP_OPERANDS)]

    @property
    def kind(self) -> str:
        return self.name

    @classmethod
    def of(cls, signature: Signature) -> Self:
        name, arrays, numbers, options, outputs = signature
        return cls(name, arrays, tuple(numbers.items()), tuple(options.items()), outputs)

    def signature(self) -> Signature:
        return Signature(self.name, self.operands, dict(self.numbers), dict(self.options), self.outputs)


class CovarianceGroup(BaseComposite, frozen=True, tag="covariance"):
    """The covariance of the columns of `x`, which is cast to `dtype` as it is read. Exactly symmetric."""

    kind: ClassVar[str] = "covariance"
    dtype: DTypeName
    rows: Length
    columns: Length
    x: Load
    weights: Load | None
    ddof: float
    nan_policy: NanPolicy

    @classmethod
    def of(cls, signature: Signature) -> Self:
        _, (x, *given), _, options, _ = signature
        (rows, columns), weights = x.shape, given[0].load if given else None
        return cls(NAMES[options["dtype"]], rows, columns, x.load, weights, options["ddof"], options["nan_policy"])

    def signature(self) -> Signature:
        weights = () if self.weights is None else (Operand((self.rows,), self.weights),)
        arrays, out = (Operand((self.rows, self.columns), self.x), *weights), Output((self.columns,) * 2, self.dtype)
        options = {"dtype": DTYPES[self.dtype], "ddof": self.ddof, "nan_policy": self.nan_policy}
        return Signature(self.kind, arrays, {}, options, (out,))


class ImageNormalizeGroup(BaseComposite, frozen=True, tag="image_normalize"):
    """`(x - mean) / sqrt(var + eps) * gain + bias` over `axes`, then `maximum(that, 0) ** gamma`. None: left out."""

    kind: ClassVar[str] = "image_normalize"
    dtype: DTypeName
    shape: Shape
    axes: tuple[Index, ...]
    x: Load
    eps: Number | None
    gain: Number | None
    bias: Number | None
    gamma: Number | None

    @classmethod
    def of(cls, signature: Signature) -> Self:
        _, (x,), numbers, options, (out,) = signature
        return cls(out.dtype, x.shape, options["axes"], x.load, *map(numbers.get, ("eps", "gain", "bias", "gamma")))

    def signature(self) -> Signature:
        given = {"eps": self.eps, "gain": self.gain, "bias": self.bias, "gamma": self.gamma}
        numbers = {name: number for name, number in given.items() if number is not None}
        options, out = {"dtype": DTYPES[self.dtype], "axes": self.axes}, Output(self.shape, self.dtype)
        return Signature(self.kind, (Operand(self.shape, self.x),), numbers, options, (out,))


class PowerStepGroup(BaseComposite, frozen=True, tag="power_step"):
    """`p = a @ b`, then `p / sqrt((p ** 2).sum(axis=0) + eps)`."""

    kind: ClassVar[str] = "power_step"
    m: Length
    k: Length
    n: Length
    a: Load
    b: Load
    eps: Number

    @classmethod
    def of(cls, signature: Signature) -> Self:
        a, b = signature.arrays
        return cls(a.shape[0], a.shape[1], b.shape[1], a.load, b.load, signature.numbers["eps"])

    def signature(self) -> Signature:
        arrays = Operand((self.m, self.k), self.a), Operand((self.k, self.n), self.b)
        return Signature(self.kind, arrays, {"eps": self.eps}, {}, (Output((self.m, self.n), self.a.dtype),))


class ExplainedVarianceGroup(BaseComposite, frozen=True, tag="explained_variance"):
    """The diagonal of `q.T @ g @ q`, for `q` of shape (rows, columns)."""

    kind: ClassVar[str] = "explained_variance"
    rows: Length
    columns: Length
    q: Load
    g: Load

    @classmethod
    def of(cls, signature: Signature) -> Self:
        q, g = signature.arrays
        return cls(q.shape[0], q.shape[1], q.load, g.load)

    def signature(self) -> Signature:
        arrays = Operand((self.rows, self.columns), self.q), Operand((self.rows, self.rows), self.g)
        return Signature(self.kind, arrays, {}, {}, (Output((self.columns,), self.q.dtype),))


class HostGroup(BaseComposite, frozen=True, tag="host"):
    """A row of `routines.ROUTINES`, whose results lie end to end, or an FFT of the last axis, with `n` and `norm`."""

    kind: ClassVar[str] = "host"
    operands: Annotated[tuple[Operand, ...], Meta(min_length=1, max_length=2)]
    result: Slot
    routine: str
    n: Length = 1
    norm: Norm = "backward"

    @classmethod
    def of(cls, signature: Signature) -> Self:
        name, arrays, _, options, (out,) = signature
        return cls(arrays, Slot(out.dtype, math.prod(out.shape)), name, **options)

    def signature(self) -> Signature:
        out = Output((self.result.size,), self.result.dtype)
        return Signature(self.routine, self.operands, {}, {"n": self.n, "norm": self.norm}, (out,))


class CustomGroup(BaseComposite, frozen=True, tag="custom"):
    """The operation that a plugin has added under `name`. `shape` and `dtype` are those of its first result."""

    kind: ClassVar[str] = "custom"
    name: Annotated[str, Meta(max_length=256)]
    operands: Annotated[tuple[Operand, ...], Meta(min_length=1, max_length=MAX_GROUP_OPERANDS)]
    options: tuple[tuple[str, bool | int | float | str | None], ...]
    shape: Shape
    dtype: DTypeName
    further: Annotated[tuple[Output, ...], Meta(max_length=MAX_GROUP_OPERANDS)] = ()

    @classmethod
    def of(cls, signature: Signature) -> Self:
        name, arrays, _, options, outputs = signature
        return cls(name, arrays, tuple(options.items()), outputs[0].shape, outputs[0].dtype, outputs[1:])

    def signature(self) -> Signature:
        outputs = Output(self.shape, self.dtype), *self.further
        return Signature(self.name, self.operands, {}, dict(self.options), outputs)


class CheckGroup(BaseGroup, frozen=True, tag="check"):
    """Raises `ops.FAULTS[fault]` if the one bool in `faulty` is true, and otherwise writes False."""

    kind: ClassVar[str] = "check"
    faulty: Load
    fault: str
    # For the message.
    found: Load | None = None
    size: Index = 0

    def leaves(self) -> Iterator[tuple[Step, layout.Shape]]:
        return ((load, ()) for load in (self.faulty, self.found) if load is not None)

    def results(self) -> list[Slot]:
        return [Slot("bool", 1)]

    def error(self, faulty: bytes, found: bytes = b"") -> Exception | None:
        """What it raises for these values of its loads."""
        if not any(faulty):
            return None
        kind, message = ops.FAULTS[self.fault]
        is_signed = self.found is not None and ROWS[self.found.dtype].kind == "i"
        return kind(message.format(found=int.from_bytes(found, "little", signed=is_signed), size=self.size))


# The groups that lowering.py can write in primitives.
Pattern: TypeAlias = (
    RowwiseGroup | FusedMatmulGroup | ChannelsLastGroup | CompositeGroup | CovarianceGroup | ImageNormalizeGroup
    | PowerStepGroup | ExplainedVarianceGroup | FftGroup
)  # fmt: skip
Group: TypeAlias = (
    ElementwiseGroup | ReductionGroup | MatmulGroup | Pattern | AssignGroup | ScanGroup | ScatterGroup | ConcatGroup
    | ConvolutionGroup | SortGroup | HostGroup | CustomGroup | CheckGroup
)  # fmt: skip


def with_arguments(group: Group, change: Callable[[Load | Scalar], Load | Scalar]) -> Group:
    """The group, with `change` applied to every load and scalar in it, however deep."""

    def changed(part: Any) -> Any:
        if isinstance(part, Load | Scalar):
            return change(part)
        if isinstance(part, Record) and type(part) is not Apply:
            return type(part)(*map(changed, astuple(part)))
        return tuple(map(changed, part)) if isinstance(part, tuple) else part

    found: Group = changed(group)
    return found


class Call(Record, frozen=True):
    """A group, with the plan's slots and scalars that stand for its own."""

    group: Group
    inputs: tuple[Index, ...]
    outputs: tuple[Index, ...]
    scalars: tuple[Index, ...]


class Plan(Record, frozen=True):
    """The first `input_count` slots are bound to arrays for each run. Every other slot is written by one call."""

    version: int
    slots: tuple[Slot, ...]
    input_count: Index
    scalars: tuple[DTypeName, ...]
    calls: tuple[Call, ...]

"""The operators that models work out shapes with, in NumPy, for small tensors that are already on the host.

Elements may be symbols, in arrays of the dtype `object`. A rule gives None for a case that it leaves to the operator's
own function.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkfuse.onnx._operators.host import MAX_HOST_SIZE, Host, of_numbers
from vkfuse.onnx._operators.values import dtype_of, integers
from vkfuse_plan.dtypes import BOOL, FLOAT32, FLOAT64, DType

Values: TypeAlias = NDArray[Any]
Rule: TypeAlias = Callable[..., Host | None]
Axes: TypeAlias = tuple[int, ...]


def _is_exact(dtype: DType) -> bool:
    """Whether NumPy computes in it as the operators do."""
    return dtype.kind in "biu" or dtype in (FLOAT32, FLOAT64)


def _made(values: Values, dtype: DType) -> Host:
    return of_numbers(integers(values), values.shape, dtype) if values.dtype == object else Host(values, dtype)


def _elementwise(function: Callable[..., Values | None], kinds: str = "iuf") -> Rule:
    def rule(*inputs: Host) -> Host | None:
        if inputs[-1].dtype.kind not in kinds:
            return None
        # Without an axis NumPy would give a bare symbol, and ask for its value in the next operation.
        if (result := function(*[each.known()[None] for each in inputs])) is None:
            return None
        shape = np.broadcast_shapes(*[each.shape for each in inputs])
        return _made(result.reshape(shape), BOOL if result.dtype == BOOL else inputs[-1].dtype)

    return rule


def _divide(a: Values, b: Values) -> Values | None:
    if a.dtype.kind == "f":
        return a / b
    return a // b if (a >= 0).all() and (b > 0).all() else None


def mod(a: Host, b: Host, *, fmod: Literal[0] = 0) -> Host | None:
    return _elementwise(lambda a, b: a % b if (b != 0).all() else None, "iu")(a, b)


def power(base: Host, exponent: Host) -> Host | None:
    return _elementwise(np.power, "f")(base, exponent) if base.dtype == exponent.dtype else None


def cast(x: Host, *, to: int, saturate: int = 1) -> Host | None:
    if not _is_exact(dtype := dtype_of(to)):
        return None
    values = x.known()
    return _made(values if values.dtype == object and dtype != BOOL else values.astype(dtype), dtype)


def cast_like(x: Host, like: Host, *, saturate: int = 1) -> Host | None:
    return x if x.dtype == like.dtype else None


def identity(x: Host) -> Host:
    return x


def gather(data: Host, indices: Host, *, axis: int = 0) -> Host:
    at = range(len(data.shape))[axis]
    taken = np.take(data.values, np.asarray(indices.values, np.int64).ravel(), at)
    return _made(taken.reshape(data.shape[:at] + indices.shape + data.shape[at + 1 :]), data.dtype)


def unsqueeze(data: Host, given: Host | None = None, *, axes: Axes = ()) -> Host:
    return Host(np.expand_dims(data.values, axes if given is None else integers(given.values)), data.dtype)


def squeeze(data: Host, given: Host | None = None, *, axes: Axes | None = None) -> Host | None:
    chosen = axes if given is None else integers(given.values)
    return None if chosen == () else Host(np.squeeze(data.values, chosen), data.dtype)


def concat(*parts: Host, axis: int) -> Host:
    return _made(np.concatenate([each.known() for each in parts], axis), parts[0].dtype)


def reshape(data: Host, shape: Host, *, allowzero: int = 0) -> Host:
    lengths = [data.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(integers(shape.values))]
    return Host(data.values.reshape(lengths), data.dtype)


def transpose(data: Host, *, perm: Axes | None = None) -> Host:
    return Host(data.values.transpose(perm), data.dtype)


def slice_(
    data: Host, *given: Host | None, starts: Axes = (), ends: Axes = (), axes: Axes | None = None
) -> Host | None:
    lists: list[Axes | None] = [None if x is None else integers(x.values) for x in given] or [starts, ends, axes]
    firsts, lasts, chosen, steps = (*lists, None, None)[:4]
    if firsts is None or lasts is None:
        return None
    key: list[Any] = [slice(None)] * len(data.shape)
    count = len(firsts)
    for axis, first, last, step in zip(chosen or range(count), firsts, lasts, steps or [1] * count, strict=True):
        # Going backwards from before the first element, ONNX takes that element and Python nothing.
        key[axis] = slice(max(first, -data.shape[axis]), last, step)
    return _made(data.values[(*key, ...)], data.dtype)


def split(data: Host, given: Host | None = None, *, axis: int = 0, output_count: int, split: Axes = ()) -> Any:
    lengths = split if given is None else integers(given.values)
    lengths = lengths or (data.shape[axis] // output_count,) * output_count
    if sum(lengths) != data.shape[axis] or min(lengths) < 0:
        return None
    return tuple(_made(each, data.dtype) for each in np.split(data.values, np.cumsum(lengths)[:-1], axis))


def reduce_prod(data: Host, given: Host | None = None, *, axes: Axes = (), keepdims: int = 1) -> Host | None:
    chosen = axes if given is None else integers(given.values)
    if data.dtype.kind not in "iu" or len(data.shape) != 1 or chosen not in ((), (0,), (-1,)):
        return None
    return of_numbers([math.prod(integers(data.values))], [1] if keepdims else [], data.dtype)


def constant_of_shape(shape: Host, *, value: Values | None = None) -> Host | None:
    if math.prod(lengths := integers(shape.values)) > MAX_HOST_SIZE:
        return None
    filled = np.full(lengths, np.float32(0) if value is None else value.reshape(()))
    return Host(filled, filled.dtype)


def expand(data: Host, shape: Host) -> Host | None:
    if math.prod(lengths := np.broadcast_shapes(data.shape, integers(shape.values))) > MAX_HOST_SIZE:
        return None
    return Host(np.broadcast_to(data.values, lengths), data.dtype)


def range_(start: Host, limit: Host, delta: Host) -> Host | None:
    if start.dtype.kind != "i" or abs(limit.values.item() - start.values.item()) > MAX_HOST_SIZE:
        return None
    numbers = range(start.values.item(), limit.values.item(), delta.values.item())
    return of_numbers(numbers, [len(numbers)], start.dtype)


def apply(rule: Rule, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Host, ...] | None:
    """None if the operator's own function has to run."""
    given = [each for each in inputs if each is not None]
    if not all(type(x) is Host and x.values.size <= MAX_HOST_SIZE and _is_exact(x.dtype) for x in given):
        return None
    with np.errstate(all="ignore"):
        if (made := rule(*inputs, **attributes)) is None:
            return None
    is_fixed = all(each.is_fixed for each in given)
    return tuple(Host(each.values, each.dtype, is_fixed) for each in (made if isinstance(made, tuple) else (made,)))


# The length of their results depends on values, which may be symbols. So they run on the host only for an operator that
# needs the result there: a mask or a row of positions has to stay live.
GROWING = frozenset({"ConstantOfShape", "Expand", "Range"})

RULES: dict[str, Rule] = {
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "And": _elementwise(np.logical_and, "b"),
    "Cast": cast,
    "CastLike": cast_like,
    "Ceil": _elementwise(np.ceil, "f"),
    "Concat": concat,
    "ConstantOfShape": constant_of_shape,
    "Div": _elementwise(_divide),
    "Equal": _elementwise(np.equal, "biuf"),
    "Expand": expand,
    "Floor": _elementwise(np.floor, "f"),
    "Gather": gather,
    "Greater": _elementwise(np.greater),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "Identity": identity,
    "Less": _elementwise(np.less),
    "LessOrEqual": _elementwise(np.less_equal),
    "Max": _elementwise(lambda *inputs: functools.reduce(np.maximum, inputs)),
    "Min": _elementwise(lambda *inputs: functools.reduce(np.minimum, inputs)),
    "Mod": mod,
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not, "b"),
    "Or": _elementwise(np.logical_or, "b"),
    "Pow": power,
    "Range": range_,
    "ReduceProd": reduce_prod,
    "Reshape": reshape,
    "Slice": slice_,
    "Split": split,
    "Sqrt": _elementwise(np.sqrt, "f"),
    "Squeeze": squeeze,
    "Sub": _elementwise(np.subtract),
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
    "Where": _elementwise(np.where, "biuf"),
}

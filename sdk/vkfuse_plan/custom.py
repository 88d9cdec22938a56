"""Operations that plugins add. The client and the daemon both apply the plugin's shape rule through this module."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType
from vkfuse_plan.errors import PluginError
from vkfuse_plan.layout import Shape
from vkfuse_plan.limits import MAX_RANK

_MAX_NAME_LENGTH = 256

Option: TypeAlias = bool | int | float | str | None
Options: TypeAlias = tuple[tuple[str, Option], ...]
# Takes an `ArrayType` for each operand, and the options as keywords. Returns the result's shape and dtype, or a
# list of such pairs for several results.
ShapeRule: TypeAlias = Callable[..., tuple[Sequence[int], DTypeLike] | Sequence[tuple[Sequence[int], DTypeLike]]]


class ArrayType(NamedTuple):
    """All that a shape rule knows of an array."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise ValueError(f"an operation's name is 1 to {_MAX_NAME_LENGTH} printable characters, not {name!r}")
    return name


def checked_options(name: str, given: Mapping[str, object]) -> Options:
    """In the form that a plan carries, whatever order they were written in."""
    options: list[tuple[str, Option]] = []
    for key, each in sorted(given.items()):
        value = each.item() if isinstance(each, np.generic) else each
        if not isinstance(value, Option) or type(value).__module__ != "builtins":
            rule = "an option is a bool, int, float, str or None; pass what varies from call to call as an array"
            raise TypeError(f"{name}: {key} is a {type(each).__name__}: {rule}")
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
            raise OverflowError(f"{name}: {key} = {value} does not fit in 64 bits")
        if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
            raise ValueError(f"{name}: {key} = {value!r} cannot be written in UTF-8")
        options.append((key, value))
    return tuple(options)


def _as_type(pair: Any) -> ArrayType | None:
    try:
        lengths, dtype = pair
        shape = tuple(map(operator.index, lengths))
        if dtype is not None and len(shape) <= MAX_RANK and min(shape, default=0) >= 0:
            return ArrayType(shape, dtypes.supported(dtype))
    except (TypeError, ValueError):
        pass
    return None


def result_types(name: str, rule: ShapeRule, operands: Iterable[ArrayType], options: Options) -> tuple[ArrayType, ...]:
    """What the rule raises is passed on: that is how it refuses operands."""
    answer = rule(*operands, **dict(options))
    if (only := _as_type(answer)) is not None:
        return (only,)
    if isinstance(answer, Sequence) and 1 < len(types := tuple(filter(None, map(_as_type, answer)))) == len(answer):
        return types
    wanted = "a shape and one of vkfuse's dtypes, or a list of two or more such pairs"
    raise PluginError(f"{name}: its shape rule must return {wanted}, not {answer!r}")

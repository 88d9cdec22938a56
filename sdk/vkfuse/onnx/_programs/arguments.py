"""What a function of a model takes and gives, and which numbers in that may differ within a class of sizes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse.onnx._operators.host import MAX_LIVE_SIZE, Host, Value, of_numbers, on_device
from vkfuse.onnx._operators.values import integers
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.size_classes import Case


class Integers(NamedTuple):
    """A small tensor on the host as Python's integers, which stay live in a trace and can still be lengths."""

    code: str
    shape: tuple[int, ...]
    numbers: tuple[int, ...]


# NumPy's arrays are C-contiguous. A text stands for itself, as None does.
Argument: TypeAlias = vf.Array | NDArray[Any] | Integers | list[Any] | str | None
# The lengths that a model declares for an argument.
Lengths: TypeAlias = tuple[int | str | None, ...] | None
ARRAYS = vf.Array, np.ndarray


def packed(value: Value) -> Any:
    if type(value) is Host and value.dtype.kind in "biu" and value.values.size <= MAX_LIVE_SIZE:
        return Integers(value.dtype.char, value.shape, integers(value.values))
    return on_device(value)


def unpacked(argument: Any) -> Any:
    if type(argument) is Integers:
        return of_numbers(argument.numbers, argument.shape, np.dtype(argument.code))
    return vf.asarray(argument) if type(argument) is np.ndarray else argument


def numbers_of(argument: Argument) -> Case:
    if isinstance(argument, ARRAYS):
        return argument.shape
    return argument.numbers if type(argument) is Integers and argument.code != "?" else ()


def case_of(arguments: Sequence[Argument]) -> Case:
    return tuple([number for each in arguments for number in numbers_of(each)])


def signature_of(arguments: Sequence[Argument]) -> str:
    """All but the case. Much turns on lengths of 0 and 1, so they are in here too."""

    def signature(x: Argument) -> object:
        if isinstance(x, ARRAYS):
            return NAMES[x.dtype], [n if n < 2 else None for n in x.shape]
        return x[:2] if type(x) is Integers and numbers_of(x) else x

    return repr(list(map(signature, arguments)))


def _lengths(arguments: Sequence[Argument], declared: Sequence[Lengths]) -> Iterator[tuple[int, int, object]]:
    """Each number of the case, with its axis and what is declared for it."""
    for argument, lengths in zip(arguments, declared, strict=True):
        for axis, number in enumerate(numbers_of(argument)):
            yield number, axis, lengths[axis] if lengths and isinstance(argument, ARRAYS) else number


def another_case(arguments: Sequence[Argument], declared: Sequence[Lengths]) -> Case:
    """One that differs in all the lengths that the model leaves open.

    Two that are equal stay so if they have one name or one axis. Any others are more likely equal by chance.
    """
    case, shifts = list[int](), dict[tuple[int, object], int]()
    for number, axis, name in _lengths(arguments, declared):
        if type(name) is int or number < 2:
            case.append(number)
        else:
            keys = [(number, axis), (number, name or axis)]
            shift = next((shifts[key] for key in keys if key in shifts), 1 + len(case))
            shifts |= dict.fromkeys(keys, shift)
            case.append(number + shift)
    return tuple(case)

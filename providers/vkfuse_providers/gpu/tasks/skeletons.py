"""A group as its skeleton and its numbers: groups that differ only in offsets and sizes share the first."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from vkfuse_plan import plan

_UNSIZED = {
    plan.Apply,
    plan.Scalar,
    plan.Constant,
    plan.Result,
    plan.Reduce,
    plan.Window,
    int,
    str,
    bool,
    float,
    type(None),
}


def _split(parts: Iterable[Any], bones: list[Any], numbers: list[int], loads: list[plan.Load]) -> None:
    for part in parts:
        if (kind := type(part)) in _UNSIZED:
            bones.append(part)
        elif kind is plan.Load:  # as any other record, but sooner
            bones += "Load", part.dtype, part.operand, len(part.strides)
            numbers += part.offset, *part.strides
            loads.append(part)
        elif kind is tuple:
            bones.append([len(part)])
            _split(part, bones, numbers, loads)
        else:
            bones.append(kind.__name__)
            for name in part.__struct_fields__:
                if name not in plan.SIZE_FIELDS:
                    _split((getattr(part, name),), bones, numbers, loads)
                elif type(value := getattr(part, name)) is tuple:
                    bones.append(len(value))
                    numbers += value
                else:
                    numbers.append(value)


def split(group: plan.Group) -> tuple[bytes, tuple[int, ...]]:
    """The skeleton is encoded, which tells an option of 1 from one of 1.0.

    It also says which loads are equal and which numbers are one, since the planner merges by those without comparing.
    """
    bones, numbers, loads = list[Any](), list[int](), list[plan.Load]()
    _split((group,), bones, numbers, loads)
    bones += list(map(loads.index, loads)), [number == 1 for number in numbers]
    return msgspec.msgpack.encode(bones), tuple(numbers)


def with_numbers(part: Any, numbers: Iterator[Any], *, is_sized: bool = False) -> Any:
    """What has the skeleton of `part`, and the next of `numbers`."""
    if type(part) is tuple:
        return tuple([with_numbers(each, numbers, is_sized=is_sized) for each in part])
    if is_sized or type(part) in _UNSIZED:
        return next(numbers) if is_sized else part
    fields = part.__struct_fields__
    return type(part)(
        *[with_numbers(getattr(part, name), numbers, is_sized=name in plan.SIZE_FIELDS) for name in fields]
    )

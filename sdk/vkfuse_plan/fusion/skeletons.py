"""A traced graph as its skeleton and its numbers: graphs that differ only in offsets and sizes share the first."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from vkfuse_plan.attributes import Assign, Attribute, Check
from vkfuse_plan.composites import Use
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Layout, Shape

# A node without its values: op, the numbers of its arguments, shape, dtype, attr.
Row: TypeAlias = tuple[str, tuple[int, ...], Shape, DType, Attribute]


class Split(NamedTuple):
    skeleton: Hashable
    numbers: tuple[int, ...]


def split(rows: Sequence[Row]) -> Split:
    """A length of one belongs to the skeleton, since so much turns on it."""
    bones: list[Hashable] = []
    lengths: list[int] = []
    others: list[int] = []
    for op, args, shape, dtype, attr in rows:
        lengths += shape
        bone: Hashable = attr
        if attr is None:
            pass
        elif type(attr) is Layout or type(attr) is Assign:
            others += attr.strides
            others.append(attr.offset)
            bone = len(attr.strides)
        elif type(attr) is Check:
            others.append(attr.size)
            bone = attr.fault
        elif type(attr) is Use:
            others += [n for each in attr.types for n in each.shape]
            bone = replace(attr, types=()), *[(len(each.shape), each.dtype) for each in attr.types]
        bones += op, args, len(shape), dtype, bone
    return Split((tuple(bones), bytes(map((1).__eq__, lengths))), tuple(lengths + others))


def with_numbers(rows: Sequence[Row], numbers: Sequence[Any]) -> tuple[Row, ...]:
    """The rows that have the skeleton of these, and `numbers`."""

    def take(source: Iterator[Any], like: Sequence[int]) -> tuple[Any, ...]:
        return tuple(itertools.islice(source, len(like)))

    lengths, others, found = iter(numbers), iter(numbers[sum(len(row[2]) for row in rows) :]), []
    for op, args, old_shape, dtype, attr in rows:
        shape, new = take(lengths, old_shape), attr
        if type(attr) is Layout:
            new = Layout(shape, take(others, attr.strides), next(others))
        elif type(attr) is Assign:
            new = Assign(take(others, attr.strides), next(others))
        elif type(attr) is Check:
            new = Check(attr.fault, next(others))
        elif type(attr) is Use:
            new = replace(attr, types=tuple([ArrayType(take(others, x.shape), x.dtype) for x in attr.types]))
        found.append((op, args, shape, dtype, new))
    return tuple(found)

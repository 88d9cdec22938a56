"""A traced graph as its skeleton and its numbers: graphs that differ only in offsets and sizes share the first."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from vkfuse_plan.attributes import Assign, Check
from vkfuse_plan.composites import Use
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.fusion.traces import ATTR, DTYPE, FIRST, OP, SECOND, SHAPE, Rows
from vkfuse_plan.layout import Layout


class Split(NamedTuple):
    skeleton: Hashable
    numbers: tuple[int, ...]


def split(rows: Rows) -> Split:
    """A length of one belongs to the skeleton, since so much turns on it."""
    shapes, bones, others = rows.column(SHAPE), list(rows.column(ATTR)), list[int]()
    for number, attr in enumerate(bones):
        if attr is None:
            pass
        elif type(attr) is Layout or type(attr) is Assign:
            others += attr.strides
            others.append(attr.offset)
            bones[number] = len(attr.strides)
        elif type(attr) is Check:
            others.append(attr.size)
            bones[number] = attr.fault
        elif type(attr) is Use:
            others += [n for each in attr.types for n in each.shape]
            bones[number] = replace(attr, types=()), *[(len(each.shape), each.dtype) for each in attr.types]
    lengths = tuple(itertools.chain.from_iterable(shapes))
    columns = *map(rows.column, (OP, FIRST, SECOND, DTYPE)), tuple(map(len, shapes)), tuple(bones)
    return Split((columns, bytes([n == 1 for n in lengths])), (*lengths, *others))


def with_numbers(rows: Rows, numbers: Sequence[Any]) -> Rows:
    """The rows that have the skeleton of these, and `numbers`."""

    def take(source: Iterator[Any], like: Sequence[int]) -> tuple[Any, ...]:
        return tuple(itertools.islice(source, len(like)))

    lengths, others, found = iter(numbers), iter(numbers[sum(map(len, rows.column(SHAPE))) :]), []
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
    return Rows.of(found)

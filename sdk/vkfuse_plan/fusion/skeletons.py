"""A traced graph as its skeleton and its numbers: graphs that differ only in offsets and sizes share the first."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vkfuse_plan.attributes import Assign, Check, Within
from vkfuse_plan.composites import Use
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.fusion.traces import ATTR, DTYPE, FIRST, OP, SECOND, SHAPE, Key, Rows
from vkfuse_plan.layout import Layout


class _Unsized(Struct, frozen=True):
    """What is left of an attribute that has numbers."""

    kind: str
    rest: Any


class Skeleton(Struct, frozen=True, cache_hash=True):
    # Those of the rows, with a rank for each shape.
    columns: tuple[tuple[Any, ...], ...]
    roots: tuple[int, ...]
    is_fused: bool
    # The numbers begin with the lengths of all shapes.
    length_count: int

    @property
    def row_count(self) -> int:
        return len(self.columns[OP])


class Split(NamedTuple):
    skeleton: Skeleton
    numbers: tuple[int, ...]

    def family(self) -> tuple[Skeleton, bytes]:
        """What the graphs of one class have in common. Much turns on a length of one."""
        return self.skeleton, bytes([n == 1 for n in self.numbers[: self.skeleton.length_count]])


def split(key: Key) -> Split:
    """It compares no numbers, so a graph that has symbols is split once for all their values."""
    rows, roots, is_fused = key
    shapes, bones, others = rows.column(SHAPE), list(rows.column(ATTR)), list[int]()
    for number, attr in enumerate(bones):
        if attr is None:
            pass
        elif type(attr) is Layout or type(attr) is Assign:
            others += attr.strides
            others.append(attr.offset)
            bones[number] = _Unsized("view" if type(attr) is Layout else "assign", len(attr.strides))
        elif type(attr) is Check:
            others.append(attr.size)
            bones[number] = _Unsized("check", attr.fault)
        elif type(attr) is Within:
            others.append(attr.span)
            bones[number] = _Unsized("within", None)
        elif type(attr) is Use:
            others += [n for each in attr.types for n in each.shape]
            types = tuple([(len(each.shape), each.dtype) for each in attr.types])
            bones[number] = _Unsized("use", (replace(attr, types=()), types))
    lengths = tuple(itertools.chain.from_iterable(shapes))
    columns = *map(rows.column, (OP, FIRST, SECOND)), tuple(map(len, shapes)), rows.column(DTYPE), tuple(bones)
    return Split(Skeleton(columns, roots, is_fused, len(lengths)), (*lengths, *others))


def with_numbers(skeleton: Skeleton, numbers: Sequence[Any]) -> Key:
    def take(source: Iterator[Any], count: int) -> tuple[Any, ...]:
        return tuple(itertools.islice(source, count))

    lengths, others, cells = iter(numbers), iter(numbers[skeleton.length_count :]), list[Any]()
    for op, first, second, rank, dtype, bone in zip(*skeleton.columns, strict=True):
        shape, attr = take(lengths, rank), bone
        match bone:
            case _Unsized("view", count):
                attr = Layout(shape, take(others, count), next(others))
            case _Unsized("assign", count):
                attr = Assign(take(others, count), next(others))
            case _Unsized("check", fault):
                attr = Check(fault, next(others))
            case _Unsized("within", _):
                attr = Within(next(others))
            case _Unsized("use", (use, types)):
                attr = replace(use, types=tuple([ArrayType(take(others, count), each) for count, each in types]))
        cells += op, first, second, shape, dtype, attr
    return Rows(tuple(cells)), skeleton.roots, skeleton.is_fused

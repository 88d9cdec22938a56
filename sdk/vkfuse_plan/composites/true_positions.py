"""The flat positions of a mask's true elements, in order."""

from collections.abc import Iterator

import numpy as np

from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.composites import Composite, Example, Normal
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node, apply


def _shape(mask: ArrayType, places: ArrayType) -> list[ArrayType]:
    """Only the length of `places` is used. An option would make a new plan for each count."""
    if mask.dtype != dtypes.BOOL or len(mask.shape) != 1 or len(places.shape) != 1:
        raise TypeError("true_positions: takes a vector of bools, and a vector as long as the result")
    return [ArrayType(places.shape, indexed.address_dtype(mask.shape[0]))]


def _define(mask: Node, places: Node) -> list[Node]:
    """Positions that do not fit are left out, and places that are left over hold zero."""
    dtype = indexed.address_dtype(mask.size)
    result = graph.full(places.shape, 0, dtype)
    if 0 in (mask.size, places.size):
        return [result]
    address = graph.where(mask, apply("subtract", indexed.running_count(mask), 1), -1)
    return [indexed.put(result, address, graph.positions(mask.size, dtype), "unique")]


def _examples(normal: Normal) -> Iterator[Example]:
    mask = normal(20_011) > 0.5
    for name, spare in {"all that are true": 0, "too few places": -77, "too many places": 300}.items():
        yield name, [mask, np.zeros(np.count_nonzero(mask) + spare, bool)], {}


TRUE_POSITIONS = Composite("true_positions", _shape, _define, examples=_examples)


def true_positions(mask: Node, count: int) -> Node:
    """For a mask of any shape that has `count` true elements."""
    flat = graph.reshape(mask, (mask.size,))
    return TRUE_POSITIONS(flat, graph.view(flat, layout.strided((count,), (0,))))[0]

"""A graph, split into the key that finds its plan and the values that are bound for each run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from vkfuse_plan import ops
from vkfuse_plan.attributes import Attribute
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape

# A node without its values: op, the numbers of its arguments, shape, dtype, attr.
Row: TypeAlias = tuple[str, tuple[int, ...], Shape, DType, Attribute]

# The cells of a row. FIRST and SECOND are its arguments' numbers, or None. More than two are a tuple in FIRST.
OP, FIRST, SECOND, SHAPE, DTYPE, ATTR = range(WIDTH := 6)


def _args(first: Any, second: int | None) -> tuple[int, ...]:
    if second is not None:
        return first, second
    return (first,) if type(first) is int else first or ()


def _cells(args: tuple[int, ...]) -> tuple[Any, ...]:
    return (args, None) if len(args) > 2 else (*args, None, None)[:2]


class Rows(Struct, frozen=True, cache_hash=True):
    """A sequence of rows, end to end in one tuple. Tuples of their own would keep Python's garbage collector busy."""

    cells: tuple[Any, ...]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rows":
        return cls(tuple([cell for op, args, *rest in rows for cell in (op, *_cells(args), *rest)]))

    def column(self, cell: int) -> tuple[Any, ...]:
        return self.cells[cell::WIDTH]

    def __len__(self) -> int:
        return len(self.cells) // WIDTH

    def __getitem__(self, number: int) -> Row:
        op, first, second, shape, dtype, attr = self.cells[WIDTH * number : WIDTH * number + WIDTH]
        return op, _args(first, second), shape, dtype, attr

    def __iter__(self) -> Iterator[Row]:
        names, firsts, seconds, shapes, dtypes, attrs = map(self.column, range(WIDTH))
        return zip(names, map(_args, firsts, seconds), shapes, dtypes, attrs, strict=True)


# The graph, the numbers of its roots, and whether it is to be fused.
Key: TypeAlias = tuple[Rows, tuple[int, ...], bool]


class Trace(NamedTuple):
    key: Key
    nodes: list[Node]
    inputs: list[Node]
    scalars: list[np.generic]


def _leaf_cells(leaf: Node, inputs: list[Node], scalars: list[np.generic]) -> tuple[Any, ...]:
    op, attr = leaf.op, leaf.attr
    if op == ops.CONSTANT and isinstance(attr, np.generic):
        scalars.append(attr)
        attr = None
    elif op == ops.INPUT:
        inputs.append(leaf)
        attr = None
    return op, None, None, leaf.shape, leaf.dtype, attr


def trace(roots: Sequence[Node], *, fused: bool = True) -> Trace:
    """The walk of `graph.toposort`, which writes each row on its way. That takes half the time of a second pass."""
    numbers: dict[Node, int] = {}
    cells: list[Any] = []
    inputs: list[Node] = []
    scalars: list[np.generic] = []
    for root in roots:
        stack = [] if root in numbers else [root]
        while stack:
            node = stack[-1]
            for arg in node.args:
                if arg not in numbers:
                    if arg.args:
                        stack.append(arg)
                        break
                    numbers[arg] = len(numbers)
                    cells += _leaf_cells(arg, inputs, scalars)
            else:
                numbers[stack.pop()] = len(numbers)
                op, args, attr = node.op, node.args, node.attr  # at once, as another thread may be evaluating it
                if len(args) == 2:
                    cells += op, numbers[args[0]], numbers[args[1]], node.shape, node.dtype, attr
                elif len(args) == 1:
                    cells += op, numbers[args[0]], None, node.shape, node.dtype, attr
                elif args:
                    cells += op, tuple(map(numbers.__getitem__, args)), None, node.shape, node.dtype, attr
                else:
                    cells += _leaf_cells(node, inputs, scalars)
    key = Rows(tuple(cells)), tuple(map(numbers.__getitem__, roots)), fused
    return Trace(key, list(numbers), inputs, scalars)

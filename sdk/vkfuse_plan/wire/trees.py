"""What a name holds: one array, or lists, tuples and dicts of them, without their values.

A tree is flat, with each container in front of its items, so that nothing has to recurse through what a peer sent.
"""

import math
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from vkfuse_plan.dtypes import ROWS, DTypeName
from vkfuse_plan.limits import MAX_ELEMENTS, MAX_RANK
from vkfuse_plan.plan import Index, Record, Slot

# Arrays and containers together.
MAX_TREE_ITEMS = 1 << 16
MAX_TREE_DEPTH = 64
# Encoded, which is mostly its keys.
MAX_TREE_NBYTES = 8 << 20

AnyShape = Annotated[tuple[Index, ...], Meta(max_length=MAX_RANK)]
DictKey: TypeAlias = str | int | bool | tuple[str | int | bool, ...]


class Leaf(Record, frozen=True, tag="array"):
    dtype: DTypeName
    shape: AnyShape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ROWS[self.dtype].itemsize

    @property
    def slot(self) -> Slot | None:
        """None if it has no elements."""
        return None if 0 in self.shape else Slot(self.dtype, math.prod(self.shape))


class Branch(Record, frozen=True, tag="container"):
    """`keys` are a dict's keys or a named tuple's fields. `class_name` is a named tuple's, after its module's."""

    kind: Literal["list", "tuple", "dict", "OrderedDict", "namedtuple"]
    length: Index
    keys: tuple[DictKey, ...] = ()
    class_name: str = ""


Tree: TypeAlias = Annotated[tuple[Leaf | Branch, ...], Meta(min_length=1, max_length=MAX_TREE_ITEMS)]


def leaves_of(tree: Tree) -> list[Leaf]:
    return [item for item in tree if type(item) is Leaf]


def check_tree(tree: Tree) -> None:
    awaited = 1
    for item in tree:
        if not awaited:
            raise ValueError("a tree has more items than its containers hold")
        awaited -= 1
        if isinstance(item, Branch):
            awaited += item.length
            if len(item.keys) != (0 if item.kind in ("list", "tuple") else item.length):
                raise ValueError(f"a {item.kind} of {item.length} items has {len(item.keys)} keys")
        elif math.prod(filter(None, item.shape)) > MAX_ELEMENTS:
            raise ValueError(f"shape {item.shape} spans more than {MAX_ELEMENTS} elements")
    if awaited:
        raise ValueError("a tree has fewer items than its containers hold")

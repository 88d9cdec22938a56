"""Nested lists, tuples and dicts as their leaves and a hashable outline."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeAlias

# None for a leaf. Otherwise the container's type, its keys if it has any, and the outlines of its items.
Outline: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Outline, ...]] | None"


def flatten(tree: Any, leaves: list[Any]) -> Outline:
    """The leaves are appended to `leaves`."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return kind, None, tuple([flatten(item, leaves) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return None


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, outlines = outline
    items = [unflatten(each, leaves) for each in outlines]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind(*items)

"""Nested lists, tuples and dicts as their leaves and a hashable outline."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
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


def leaves_of(tree: Any) -> list[Any]:
    flatten(tree, leaves := list[Any]())
    return leaves


def mapped_in_sequences(convert: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `convert` applied to all that it holds in lists and tuples, which is where NumPy looks."""
    if not isinstance(value, list | tuple):
        return convert(value)
    items = [mapped_in_sequences(convert, each) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)


def leaves_like(outline: Outline, tree: Any, name: str) -> list[Any]:
    """What `tree` has in the place of each of the outline's leaves. None may stand for a whole branch."""
    if outline is None:
        return [tree]
    _, keys, outlines = outline
    if tree is None:
        return [leaf for each in outlines for leaf in leaves_like(each, None, name)]
    if keys is None and isinstance(tree, list | tuple) and len(tree) == len(outlines):
        items = zip(range(len(tree)), outlines, strict=True)
    elif keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):  # in any order
        items = zip(keys, outlines, strict=True)
    else:
        wanted = f"a list or tuple of {len(outlines)}" if keys is None else f"a dict with the keys {list(keys)}"
        found = type(tree).__name__
        if isinstance(tree, list | tuple | dict):
            found += f" of {list(tree) if isinstance(tree, dict) else len(tree)}"
        raise ValueError(f"{name} must be {wanted}, not a {found}")
    return [leaf for key, each in items for leaf in leaves_like(each, tree[key], f"{name}[{key!r}]")]

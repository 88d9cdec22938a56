"""Nested lists, tuples, dicts and dataclasses as their leaves and an outline."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

# None for a leaf. Otherwise the container's type, its keys if it has any, and the outlines of its items.
Outline: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Outline, ...]] | None"


class Dataclasses(NamedTuple):
    """Which of them are searched, and which of their attributes go into the outline, and so give no leaves."""

    opens: Callable[[Any], bool] = lambda _: True
    keeps: Callable[[Any], bool] = lambda _: False


_NONE = Dataclasses(opens=lambda _: False)


class _Kept:
    """In an outline, its one key is an attribute's value."""


@functools.lru_cache(maxsize=256)
def is_dataclass(kind: type) -> bool:
    """Whether it is one that its attributes make up, unlike an enum or an exception, and is not an array itself."""
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__array__")  # type: ignore[comparison-overlap]
    return is_plain and hasattr(kind, "__dataclass_fields__")


def attributes_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, and what else it has been given but for the values of cached properties."""
    kind = type(instance)
    state: Any = object.__getstate__(instance)
    return {
        name: value
        for part in (state if type(state) is tuple else [state])
        for name, value in (part or {}).items()
        if name in kind.__dataclass_fields__ or not isinstance(getattr(kind, name, None), functools.cached_property)
    }


@functools.lru_cache(maxsize=256)
def _is_always_leaf(kind: type) -> bool:
    return not (is_dataclass(kind) or issubclass(kind, tuple | list | dict))


def flatten(tree: Any, leaves: list[Any], dataclasses: Dataclasses = _NONE) -> Outline:
    """The leaves are appended to `leaves`. A dataclass is one, unless `dataclasses` opens it."""
    kind: type = type(tree)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        keys, items = None, tree
    elif kind is dict or kind is OrderedDict:
        keys, items = tuple(tree), tree.values()
    elif is_dataclass(kind) and dataclasses.opens(tree):
        return _flatten_dataclass(tree, leaves, dataclasses)
    else:
        leaves.append(tree)
        return None
    outlines: list[Outline] = []
    for item in items:
        item_kind: type = type(item)
        if _is_always_leaf(item_kind):
            leaves.append(item)
            outlines.append(None)
        else:
            outlines.append(flatten(item, leaves, dataclasses))
    return kind, keys, tuple(outlines)


def _flatten_dataclass(instance: Any, leaves: list[Any], dataclasses: Dataclasses) -> Outline:
    """A reference back to it from within is a leaf."""
    (opens, keeps), found = dataclasses, attributes_of(instance)
    within = Dataclasses(lambda each: each is not instance and opens(each), keeps)
    outlines = [(_Kept, (each,), ()) if keeps(each) else flatten(each, leaves, within) for each in found.values()]
    return type(instance), tuple(found), tuple(outlines)


def unflatten(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, outlines = outline
    items = [unflatten(each, leaves) for each in outlines]
    if keys is None:
        return kind(items) if kind is tuple or kind is list else kind(*items)
    if kind is dict or kind is OrderedDict:
        return kind(zip(keys, items, strict=True))
    if kind is _Kept:
        return keys[0]
    instance: Any = object.__new__(kind)  # `__post_init__` has been through these values already
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def leaves_of(tree: Any) -> list[Any]:
    flatten(tree, leaves := list[Any]())
    return leaves


def items_of(value: Any) -> Any:
    """Those of a list, tuple or dict that `flatten` opens. None for anything else."""
    kind: type = type(value)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return value
    return value.values() if kind is dict or kind is OrderedDict else None


def _parts_of(value: Any) -> Any:
    kind: type = type(value)
    return attributes_of(value).values() if is_dataclass(kind) else items_of(value)


def reachable(root: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The leaves, in no order, also of dataclasses, which may be linked in long chains and in cycles."""
    seen, waiting = set[int](), [root]
    while waiting:
        if not enters(value := waiting.pop()) or (parts := _parts_of(value)) is None:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += parts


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
    kind, keys, outlines = outline
    if tree is None or kind is _Kept:
        return [leaf for each in outlines for leaf in leaves_like(each, None, name)]
    if is_dataclass(kind) and type(tree) is kind:
        tree = attributes_of(tree)
    if keys is None and isinstance(tree, list | tuple) and len(tree) == len(outlines):
        items = zip(range(len(tree)), outlines, strict=True)
    elif keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):  # in any order
        items = zip(keys, outlines, strict=True)
    else:
        wanted = f"a list or tuple of {len(outlines)}" if keys is None else f"a dict with the keys {list(keys)}"
        wanted = f"a {kind.__name__} with the attributes {list(keys or ())}" if is_dataclass(kind) else wanted
        found = type(tree).__name__
        if isinstance(tree, list | tuple | dict):
            found += f" of {list(tree) if isinstance(tree, dict) else len(tree)}"
        raise ValueError(f"{name} must be {wanted}, not a {found}")
    return [leaf for key, each in items for leaf in leaves_like(each, tree[key], f"{name}[{key!r}]")]

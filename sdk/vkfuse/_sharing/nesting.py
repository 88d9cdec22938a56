"""Between the lists, tuples and dicts of arrays that a user publishes and the tree that describes them."""

import collections
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkfuse._array import Array
from vkfuse._conversion import asarray, leaf_types
from vkfuse_plan.dtypes import NAMES
from vkfuse_plan.errors import LimitExceeded
from vkfuse_plan.wire import messages
from vkfuse_plan.wire.trees import MAX_TREE_DEPTH, MAX_TREE_ITEMS, MAX_TREE_NBYTES, Branch, Leaf, Tree

_NUMBERS = int, float, complex, range, np.generic


class _Given(NamedTuple):
    """What is to become an array, and where it was found."""

    value: Any
    path: str


def _key(key: object, path: str, *, is_part: bool = False) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int) and -(1 << 63) <= key < 1 << 63:
        return key if isinstance(key, bool) else int(key)
    if isinstance(key, tuple) and not is_part:
        return tuple([_key(part, path, is_part=True) for part in key])
    raise TypeError(f"publish: {path} has the key {key!r:.60}: keys must be str, 64-bit integers or tuples of those")


def _branch(value: Any, path: str) -> Branch | None:
    kind = type(value)
    if isinstance(value, Mapping):
        keys = tuple([_key(key, path) for key in value])
        return Branch("OrderedDict" if isinstance(value, collections.OrderedDict) else "dict", len(keys), keys)
    if not isinstance(value, list | tuple):
        return None
    if hasattr(kind, "_fields"):
        return Branch("namedtuple", len(value), tuple(kind._fields), f"{kind.__module__}.{kind.__name__}")
    if (types := leaf_types(value)) and all(issubclass(each, _NUMBERS) for each in types):  # the rows of one array
        return None
    return Branch("list" if isinstance(value, list) else "tuple", len(value))


def _walk(value: Any, path: str, depth: int, items: list[Branch | _Given]) -> None:
    if len(items) >= MAX_TREE_ITEMS:
        raise LimitExceeded(f"publish: one name holds at most {MAX_TREE_ITEMS} arrays and containers")
    items.append((branch := _branch(value, path)) or _Given(value, path))
    if branch is None:
        return
    if depth >= MAX_TREE_DEPTH:
        raise ValueError(f"publish: containers may be nested {MAX_TREE_DEPTH} deep, and none may contain itself")
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        _walk(item, f"{path}[{key!r:.200}]", depth + 1, items)


def _as_array(given: _Given) -> Array:
    try:
        return asarray(given.value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"publish: {given.path} is not an array, or a list, tuple or dict of arrays: {error}") from None


def take_apart(nested: Any) -> tuple[Tree, list[Array]]:
    """The tree, and an array for each of its leaves. Host data that occurs twice is uploaded once."""
    items: list[Branch | _Given] = []
    _walk(nested, "x", 0, items)
    if (nbytes := len(messages.encode([each for each in items if isinstance(each, Branch)]))) > MAX_TREE_NBYTES:
        raise LimitExceeded(f"publish: the keys under one name may take {MAX_TREE_NBYTES} bytes, not {nbytes}")
    given = [each for each in items if isinstance(each, _Given)]
    made = {key: _as_array(each) for key, each in {id(each.value): each for each in given}.items()}
    arrays = [made[id(each.value)] for each in given]
    leaves = (Leaf(NAMES[x.dtype], x.shape) for x in arrays)
    return tuple([each if isinstance(each, Branch) else next(leaves) for each in items]), arrays


@functools.lru_cache(maxsize=1024)
def _look_alike(name: str, fields: tuple[Any, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _named_tuple(branch: Branch) -> Any:
    """The publisher's class, if this process has it. Nothing is imported: the name may come from another user."""
    module, _, name = branch.class_name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == branch.keys:
        return found
    return _look_alike(name, branch.keys)


def _container(branch: Branch, items: list[Any]) -> Any:
    if branch.kind == "namedtuple":
        return _named_tuple(branch)._make(items)
    if branch.kind in ("list", "tuple"):
        return items if branch.kind == "list" else tuple(items)
    return (dict if branch.kind == "dict" else collections.OrderedDict)(zip(branch.keys, items, strict=True))


def put_together(tree: Tree, arrays: Sequence[Array]) -> Any:
    remaining, built = list(arrays), list[Any]()
    for item in reversed(tree):
        if isinstance(item, Leaf):
            built.append(remaining.pop())
        else:
            built.append(_container(item, [built.pop() for _ in range(item.length)]))
    return built.pop()

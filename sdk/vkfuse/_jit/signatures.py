"""What the arguments of a jitted function must have in common with those of an earlier trace."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from vkfuse._array import Array, scalar
from vkfuse._conversion import as_argument
from vkfuse._core import views
from vkfuse._core.trees import reachable
from vkfuse._jit.captures import signature_of
from vkfuse._jit.reads.hazards import hosts_generators
from vkfuse.random import Generator
from vkfuse_plan.dtypes import NAMES, kind_of
from vkfuse_plan.errors import TracingError

ESCAPED = "jit: this value was made while another call was traced: return it from there, and do not store it outside"
IN_SIGNATURE = frozenset({Array, float, int, bool, str, type(None), Generator})
INTEGERS = frozenset({int, *(dtype.type for dtype in NAMES if kind_of(dtype) in "iu")})


def _is_hashed_by_value(value: object) -> bool:
    method: object = type(value).__hash__
    return method is not None and method is not object.__hash__


def is_searched(returned: Collection[type], instance: Any) -> bool:
    """Whether a dataclass among the arguments is a container. Otherwise it is an object, whose floats are not live.

    One that is hashed by its identity is a container once the function has `returned` arrays in a new one.
    """
    if not _is_hashed_by_value(instance):
        return not isinstance(instance, Hashable) or type(instance) in returned
    hashed = reachable(instance, _is_hashed_by_value)
    if any(isinstance(each, Array) and each.is_scalar for each in hashed):  # hashing would read it
        return True
    try:
        hash(instance)
    except TypeError:
        return True
    return False


def live(leaf: Any) -> Any:
    """NumPy's arrays and floats become ours. Its integers and bools stay, and belong to the signature."""
    if isinstance(leaf, np.ndarray):
        return as_argument(leaf)
    return scalar(leaf) if isinstance(leaf, np.generic) and kind_of(leaf.dtype) in "fc" else leaf


def signature(leaf: Any) -> object:
    """Of any other object it is only the hash, which holds no reference. The trace's guard tests the rest."""
    kind = type(leaf)
    if kind is Array:
        return signature_of(leaf)
    if kind is float or kind is Generator:
        return kind
    if kind in IN_SIGNATURE or isinstance(leaf, np.generic):
        return kind, leaf
    if isinstance(leaf, Array):
        raise TracingError(ESCAPED)
    if isinstance(leaf, hosts_generators()):
        raise TypeError(f"jit: every call would repeat the draws of this {kind.__name__}: use vf.random.default_rng")
    if isinstance(leaf, Iterator):
        raise TypeError(f"jit: a {kind.__name__} would be read only while tracing: pass its items")
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        raise TypeError(f"jit: the values of a {kind.__name__} are not live: pass it through vf.asarray")
    if not isinstance(leaf, Hashable):
        raise TypeError(f"jit: a {kind.__name__} is neither an array, a float, a list, a tuple or a dict, nor hashable")
    return kind, hash(leaf)


def refuse_overlap(given: list[Any], written: Iterable[int]) -> None:
    """A trace takes its arguments for separate arrays, so that a write to one does not show in another."""

    def memory(x: Any) -> object:
        return id(views.memory_of(x)) if isinstance(x, Array) else None

    sharing = defaultdict(list)
    for number, each in enumerate(given):
        if isinstance(each, Array | np.ndarray):
            sharing[memory(each)].append(number)
    for number in written:
        if any(
            other != number and np.shares_memory(given[number], given[other])
            for other in sharing[memory(given[number])]
        ):
            raise TracingError("jit: the function writes to an argument that shares memory with another: pass a copy")


def is_also_captured(x: Any, captured: Iterable[Any]) -> bool:
    """Whether a write to an argument may change an array that the function has captured, ours or NumPy's."""
    if isinstance(x, np.ndarray):
        return any(isinstance(each, np.ndarray) and np.may_share_memory(x, each) for each in captured)
    memory = views.memory_of(x)
    return any(type(each) is Array and views.memory_of(each) is memory for each in captured)

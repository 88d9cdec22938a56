"""What decides whether a call of a jitted function can replay an earlier trace."""

import contextlib
import inspect
import pickle
import random
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from vkfuse import _aliases
from vkfuse._array import Array, scalar
from vkfuse._client.connection import level_of_user
from vkfuse._conversion import asarray
from vkfuse.random import Generator
from vkfuse_plan.errors import TracingError

ESCAPED = "jit: this value was made while another call was traced: return it from there, and do not store it outside"
_PLAIN = frozenset({Array, float, int, bool, str, type(None), Generator})


def _hosts_generators() -> tuple[type, ...]:
    """Not a constant: NumPy imports its random module on first use, and that takes a sixth of vkfuse's own import."""
    return np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random


def live(leaf: Any) -> Any:
    """NumPy's arrays and floats become ours. Its integers and bools stay, and belong to the signature."""
    return asarray(leaf) if isinstance(leaf, np.ndarray) else scalar(leaf) if isinstance(leaf, np.inexact) else leaf


def signature(leaf: Any) -> object:
    kind = type(leaf)
    if kind is Array:
        return leaf._node.shape, leaf._node.dtype, leaf._is_scalar
    if kind is float or kind is Generator:
        return kind
    if kind in _PLAIN or isinstance(leaf, np.generic):
        return kind, leaf
    if isinstance(leaf, Array):
        raise TracingError(ESCAPED)
    if isinstance(leaf, _hosts_generators()):
        raise TypeError(f"jit: every call would repeat the draws of this {kind.__name__}: use vf.random.default_rng")
    if isinstance(leaf, Iterator):
        raise TypeError(f"jit: a {kind.__name__} would be read only while tracing: pass its items")
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        raise TypeError(f"jit: the values of a {kind.__name__} are not live: pass it through vf.asarray")
    if not isinstance(leaf, Hashable):
        raise TypeError(f"jit: a {kind.__name__} is neither an array, a float, a list, a tuple or a dict, nor hashable")
    return kind, leaf


class Attributes:
    """All that the objects among a call's arguments hold, such as the weights in `self`, which a trace fixes."""

    def __init__(self, leaves: Iterable[Any]) -> None:
        self._held: list[object] = []  # kept, so that nothing else can get their ids
        self._contents: list[object] = []
        waiting, seen = [leaf for leaf in leaves if type(leaf) not in _PLAIN], set[int]()
        argument_ids = set(map(id, waiting))
        while waiting:
            each = waiting.pop()
            if id(each) not in argument_ids:  # those are in the signature, where an equal one will do
                self._held.append(each._node if isinstance(each, Array) else each)
            if type(each) in _PLAIN or id(each) in seen or isinstance(each, type | ModuleType):
                continue
            seen.add(id(each))
            if isinstance(each, np.ndarray):
                self._contents.append((each.shape, each.dtype, each.tobytes()))
            elif isinstance(each, dict):
                waiting += [*each, *each.values()]
            elif isinstance(each, list | tuple | set | deque):
                waiting += each
            elif (state := object.__getstate__(each)) is not None:
                for part in state if isinstance(state, tuple) else (state,):
                    waiting += (part or {}).values()
        self._marks = list(map(_mark, self._held))

    def are_still_in(self, leaves: list[Any]) -> bool:
        if _PLAIN.issuperset(map(type, leaves)):
            return True
        now = Attributes(leaves)
        return now._contents == self._contents and now._marks == self._marks


def _mark(value: object) -> object:
    """Equal for what cannot have changed."""
    if isinstance(value, int | float | complex | str | np.generic):
        return type(value), repr(value)
    return (type(value), len(value)) if isinstance(value, list | tuple | dict) else id(value)


@contextlib.contextmanager
def watching_draws(function: Callable[..., Any], attributes: Attributes) -> Iterator[None]:
    """Warns of a draw from `np.random`, or from one of NumPy's generators that the function or an argument names."""
    named = list(attributes._held)
    if inspect.isfunction(code := getattr(function, "__func__", function)):
        named += map(code.__globals__.get, code.__code__.co_names)
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            named += (cell.cell_contents for cell in code.__closure__ or ())
    generators = [each for each in named if isinstance(each, np.random.Generator | np.random.RandomState)]

    def states() -> bytes:
        return pickle.dumps((np.random.get_state(legacy=False), generators))  # noqa: NPY002

    before = states()
    yield
    if states() != before:
        message = (
            "jit: NumPy drew random numbers while tracing, which every call will repeat: use vf.random.default_rng"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=level_of_user())


def refuse_overlap(given: list[Any], written: Iterable[int]) -> None:
    """A trace takes its arguments for separate arrays, so that a write to one does not show in another."""

    def memory(x: Any) -> object:
        return id(_aliases.memory_of(x)) if isinstance(x, Array) else None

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

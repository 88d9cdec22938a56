"""Functions that are traced once for each signature, and then replayed as one plan without building a graph."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from vkfuse._array import Array
from vkfuse._core import tape
from vkfuse._core.runs import fusion_switch
from vkfuse._core.tracing import tracing
from vkfuse._core.trees import Dataclasses, Outline, flatten
from vkfuse_plan.errors import ArrayLost
from vkfuse_plan.recent import Recent

if TYPE_CHECKING:
    from vkfuse._jit.programs import Match
    from vkfuse._jit.traced import Call, Traced

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SIGNATURES = 128
_MAX_TRACES_OF_SIGNATURE = 8
_ARRAYS = frozenset({Array, np.ndarray})


class _Cache:
    """The latest traces of the latest signatures. Threads share it without a lock, and at worst trace twice."""

    def __init__(self) -> None:
        self._traces: Recent[Hashable, tuple[Traced, ...]] = Recent(_MAX_SIGNATURES)

    def find(self, key: Hashable, call: "Call") -> "tuple[Traced, Match] | None":
        for rank, traced in enumerate(traces := self._traces.get(key) or ()):
            if (match := traced.match(call)) is not None:
                if rank:
                    self._traces.put(key, (traced, *(each for each in traces if each is not traced)))
                return traced, match
        return None

    def add(self, key: Hashable, traced: "Traced") -> None:
        kept = [each for each in self._traces.get(key) or () if each.is_light]
        self._traces.put(key, (traced, *kept)[:_MAX_TRACES_OF_SIGNATURE])


@functools.lru_cache(64)
def _outline_of_arrays(count: int) -> Outline:
    return flatten(((None,) * count, {}), [])


def _needs_graph(leaves: list[Any]) -> bool:
    """Whether a gradient may pass through a call, which a replay would cut."""
    return tape.is_differentiating.get() or any(type(x) is Array and tape.is_followed(x.node) for x in leaves)


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, traced once and from then on submitted with one message.

    Arrays, whether passed or captured, and the floats and random generators among the arguments are live. The function
    is traced again for other dtypes, for lengths and ints that take it another way, and whenever any other argument or
    anything that it read has changed.
    """
    # The tracer takes over 10 ms to import, which a worker without jit need not spend.
    from vkfuse._jit.signatures import is_searched, live, signature
    from vkfuse._jit.size_classes import Family, split
    from vkfuse._jit.traced import Call

    cache, returned = _Cache(), set[type]()
    families: Recent[Hashable, Family] = Recent(_MAX_SIGNATURES)
    dataclasses = Dataclasses(opens=functools.partial(is_searched, returned))

    def family_of(key: tuple[Any, ...]) -> tuple[Family, Any]:
        outline, signatures, fused = key
        rest, numbers = split(signatures)
        return families.get(name := (outline, rest, fused)) or families.put(name, Family(numbers)), numbers

    # An object's attributes are not copied: they would go stale, and keep its arrays alive.
    @functools.wraps(function, updated=functools.WRAPPER_UPDATES if inspect.isfunction(function) else ())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.get() is not None:
            return function(*args, **kwargs)
        given: list[Any]
        if kwargs or not _ARRAYS.issuperset(map(type, args)):
            outline = flatten((args, kwargs), given := [], dataclasses)
        else:
            outline, given = _outline_of_arrays(len(args)), list(args)
        if tape.tapes and _needs_graph(given):
            return function(*args, **kwargs)
        leaves = [leaf if type(leaf) is Array else live(leaf) for leaf in given]
        call = Call(function, given, outline, leaves, dataclasses)
        key = outline, tuple(map(signature, leaves)), fusion_switch.get()
        result: R
        if (found := cache.find(key, call)) is None:
            family, numbers = family_of(key)
            # A loop over an int would push all other signatures out.
            if (found := family.find(call, numbers)) is not None and not found[0].has_variable_int:
                cache.add(key, found[0])
        if found is not None:
            traced, match = found
            if not traced.can_replay(call, match.found):
                return function(*args, **kwargs)
            try:
                result = traced.replay(call, match)
                return result
            except ArrayLost:  # it may hold arrays of a daemon that has gone, which tracing makes again
                pass
        family, numbers = family_of(key)
        traced, match = family.trace(call, numbers)
        returned.update(traced.dataclasses)
        if traced.guard is not None:
            cache.add(key, traced)
        if not traced.can_replay(call, match.found):
            return function(*args, **kwargs)
        result = traced.replay(call, match)
        traced.hand_over_generators(match)
        return result

    return jitted

"""Functions that are traced once for each signature, and then replayed as one plan without building a graph."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from vkfuse._array import Array
from vkfuse._core import tape
from vkfuse._core.runs import fusion_switch
from vkfuse._core.tracing import tracing
from vkfuse._core.trees import Dataclasses, flatten
from vkfuse_plan.errors import ArrayLost
from vkfuse_plan.recent import Recent

if TYPE_CHECKING:
    from vkfuse._jit.traced import Traced

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SIGNATURES = 128
_MAX_TRACES_OF_SIGNATURE = 8
# A trace holds two copies of the NumPy arrays that it captured. With more than this, it gives way to the next.
_MAX_STALE_NBYTES = 1 << 20


class _Cache:
    """The latest traces of the latest signatures. Threads share it without a lock, and at worst trace twice."""

    def __init__(self) -> None:
        self._traces: Recent[Hashable, tuple[Traced, ...]] = Recent(_MAX_SIGNATURES)

    def get(self, key: Hashable) -> tuple["Traced", ...]:
        return self._traces.get(key) or ()

    def promote(self, key: Hashable, traced: "Traced") -> None:
        self._traces.put(key, (traced, *(each for each in self.get(key) if each is not traced)))

    def add(self, key: Hashable, traced: "Traced") -> None:
        kept = [each for each in self.get(key) if each.host_nbytes <= _MAX_STALE_NBYTES]
        self._traces.put(key, (traced, *kept)[:_MAX_TRACES_OF_SIGNATURE])


def _needs_graph(leaves: list[Any]) -> bool:
    """Whether a gradient may pass through a call, which a replay would cut."""
    return tape.is_differentiating.get() or any(type(x) is Array and tape.is_followed(x.node) for x in leaves)


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, traced once and from then on submitted with one message.

    Arrays, whether passed or captured, and the floats and random generators among the arguments are live. The function
    is traced again for other shapes or dtypes, and whenever any other argument or anything that it read has changed.
    """
    # The tracer takes over 10 ms to import, which a worker without jit need not spend.
    from vkfuse._jit.signatures import is_searched, live, signature
    from vkfuse._jit.traced import Call, Traced

    cache, returned = _Cache(), set[type]()
    dataclasses = Dataclasses(opens=functools.partial(is_searched, returned))

    # An object's attributes are not copied: they would go stale, and keep its arrays alive.
    @functools.wraps(function, updated=functools.WRAPPER_UPDATES if inspect.isfunction(function) else ())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.get() is not None:
            return function(*args, **kwargs)
        given: list[Any] = []
        outline = flatten((args, kwargs), given, dataclasses)
        if tape.tapes and _needs_graph(given):
            return function(*args, **kwargs)
        leaves = [leaf if type(leaf) is Array else live(leaf) for leaf in given]
        call = Call(function, given, outline, leaves, dataclasses)
        key = outline, tuple(map(signature, leaves)), fusion_switch.get()
        result: R
        for rank, traced in enumerate(cache.get(key)):
            if (match := traced.match(call)) is None:
                continue
            if rank:
                cache.promote(key, traced)
            if not traced.can_replay(call, match.found):
                return function(*args, **kwargs)
            # It may hold arrays of a daemon that has gone, which tracing makes again.
            with contextlib.suppress(ArrayLost):
                result = traced.replay(call, match)
                return result
            break
        match = (traced := Traced(call)).record(call)
        returned.update(traced.dataclasses)
        if traced.guard is not None:
            cache.add(key, traced)
        if not traced.can_replay(call, match.found):
            return function(*args, **kwargs)
        result = traced.replay(call, match)
        traced.hand_over_generators(match)
        return result

    return jitted

"""How many elements of a mask are true, and where they are. Each mask is waited for once."""

import weakref

from vkfuse._core import runs
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.history import clock
from vkfuse._core.live_nodes import is_live
from vkfuse._core.reading import read
from vkfuse._core.small_results import summary
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph
from vkfuse_plan.composites.true_positions import true_positions
from vkfuse_plan.errors import TracingError
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node

_counts = weakref.WeakKeyDictionary[Node, int]()
# Only for as long as something else needs them: they are four times the size of a mask.
_positions = weakref.WeakKeyDictionary[Node, weakref.ref[Node]]()


def _read_count(mask: Node) -> int:
    ones = graph.cast(mask, indexed.address_dtype(mask.size))
    total = graph.reduce("sum", ones, tuple(range(len(mask.shape))))
    if tracing.get() is None:
        runs.evaluate([mask, total])
    return int(read(ArrayBase(total, clock.now)))


def count(mask: Node) -> int:
    if tracing.get() is not None:  # a trace has to note each read
        if is_live(mask):
            raise TracingError(
                "jit: the length of x[mask] or nonzero(mask) depends on the arguments. Such a selection only takes "
                "elementwise work, reductions such as sum and mean, and assignment through the same mask: use vf.where"
            )
        return _read_count(mask)
    if (known := _counts.get(mask)) is None:
        args = mask.args
        opposite = _counts.get(args[0]) if args and mask.op == "bitwise_invert" else None
        known = _counts[mask] = _read_count(mask) if opposite is None else mask.size - opposite
    return known


def positions(mask: Node) -> Node:
    """The flat ones, in the narrowest dtype for addresses."""
    is_kept = tracing.get() is None
    if is_kept and (earlier := _positions.get(mask)) is not None and (found := earlier()) is not None:
        return found
    found = summary(true_positions(mask, count(mask)))
    if is_kept:
        _positions[mask] = weakref.ref(found)
    return found

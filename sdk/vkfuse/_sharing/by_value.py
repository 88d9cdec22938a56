"""Arrays that arrive by value and stay in this process until a plan needs them.

So Dask's scheduler, a client that only reads a result, and a worker's event loop need no daemon.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, pickled, scalar, wrap
from vkfuse._client.lease import ARGUMENTS, Handle, Lease
from vkfuse._conversion import asarray
from vkfuse._core.memory_order import arranged, letter
from vkfuse._core.runs import settle, stored
from vkfuse_plan import ops
from vkfuse_plan.graph import Node


def parked_values(x: Array) -> NDArray[Any] | None:
    handle = stored(x.node).attr
    if type(handle) is not Handle or handle.lease is ARGUMENTS:
        return None
    return None if handle.values is None else handle.values.reshape(x.shape)


def park(values: NDArray[Any], is_scalar: bool, order: str = "C") -> Array:
    """Takes `values` over, without a copy."""
    if values.size == 0:
        return asarray(values)
    handle = Handle(Lease())
    handle.values = np.ascontiguousarray(values)
    settle(x := wrap(Node(ops.INPUT, (), values.shape, values.dtype, handle)))
    x.is_scalar = is_scalar
    return arranged("pickle", x, order, x)


def by_value(x: Array) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """For pickle, whose protocol 5 hands NumPy's buffer on as it is."""
    if x.node.op == ops.CONSTANT:
        return pickled(x, scalar if x.is_scalar else asarray, x.node.attr)
    values = parked_values(x)
    return pickled(x, park, x.numpy() if values is None else values, x.is_scalar, letter("pickle", "A", x))


def parked(x: Array) -> Array:
    """A new array for the same values, which no daemon holds."""
    rebuild, arguments = by_value(x)
    return rebuild(*arguments)

"""The arrays in a task's result, and the tickets that stand for them between workers of one daemon."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vkfuse import _trees
from vkfuse._array import Array
from vkfuse._parking import parked_values
from vkfuse._sharing import by_reference
from vkfuse_plan import ops


def leaves_of(value: object, kind: type = Array) -> list[Any]:
    """Those of this kind that `value` is, or holds in lists, tuples and dicts."""
    _trees.flatten(value, leaves := list[Any]())
    return [each for each in leaves if isinstance(each, kind)]


def converted(convert: Callable[[Any], object], value: object, kind: type = Array) -> Any:
    """`value` with its leaves of this kind converted. The very same object if it has none."""
    outline = _trees.flatten(value, leaves := list[Any]())
    if not any(isinstance(each, kind) for each in leaves):
        return value
    return _trees.unflatten(outline, (convert(each) if isinstance(each, kind) else each for each in leaves))


def needs_daemon(x: Array) -> bool:
    """Whether its values are in a daemon, or have to be computed there."""
    return x.size > 0 and x._node.op != ops.CONSTANT and parked_values(x) is None


@dataclass(frozen=True)
class Ticket:
    """Stands for a chunk on its way to another worker of the same daemon."""

    redeemer: Callable[..., Array]
    arguments: tuple[Any, ...]

    def redeem(self) -> Array:
        return self.redeemer(*self.arguments)


def lent(x: Array) -> Array | Ticket:
    return Ticket(*by_reference(x)) if needs_daemon(x) else x

"""The arrays in a task's result, and the tickets that stand for them between workers of one daemon."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vkfuse._array import Array
from vkfuse._core import trees
from vkfuse._sharing.by_value import parked_values
from vkfuse._sharing.publishing import by_reference
from vkfuse_plan import ops

# Every task's result is searched, on the event loop too, and some are long lists of records or refer to themselves.
_MAX_ITEMS = 10_000


def leaves_of(value: object, kind: type = Array) -> list[Any]:
    """Those of this kind that `value` is, or holds in lists, tuples and dicts."""
    items: list[Any] = [value]
    for each in items:
        if (parts := trees.items_of(each)) is not None and len(items) + len(parts) <= _MAX_ITEMS:
            items += parts
    return [each for each in items if isinstance(each, kind)]


def converted(convert: Callable[[Any], object], value: object, kind: type = Array) -> Any:
    """`value` with its leaves of this kind converted. The very same object if it has none."""
    if not leaves_of(value, kind):
        return value
    outline = trees.flatten(value, leaves := list[Any]())
    return trees.unflatten(outline, (convert(each) if isinstance(each, kind) else each for each in leaves))


def needs_daemon(x: Array) -> bool:
    """Whether its values are in a daemon, or have to be computed there."""
    return x.size > 0 and x.node.op != ops.CONSTANT and parked_values(x) is None


@dataclass(frozen=True)
class Ticket:
    """Stands for a chunk on its way to another worker of the same daemon."""

    redeemer: Callable[..., Array]
    arguments: tuple[Any, ...]

    def redeem(self) -> Array:
        return self.redeemer(*self.arguments)


def lent(x: Array) -> Array | Ticket:
    return Ticket(*by_reference(x)) if needs_daemon(x) else x

"""Nodes whose values can raise an error: checks, and decompositions. A caller may ask to hear of each as it is made."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vkfuse_plan.graph import Node

listener: ContextVar["Callable[[Node], None] | None"] = ContextVar("listener", default=None)


def announced(node: "Node") -> "Node":
    if (hear := listener.get()) is not None:
        hear(node)
    return node

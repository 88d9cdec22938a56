"""NumPy's functions raise at the call, where a `try` expects it. So each waits for those of its steps that can fail."""

from collections.abc import Callable
from typing import Any, TypeVar

from vkfuse._core import runs
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph
from vkfuse_plan.graph import Node

Result = TypeVar("Result")


def _wait_for(node: Node) -> None:
    """Nothing has been built on the node yet, so a write that fails leaves its target as it was."""
    if (tracer := tracing.get()) is None:
        runs.wait([node])
    else:
        tracer.fallible.append(node)


def raising_at_once(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    token = graph.fallible_listener.set(_wait_for)
    try:
        return function(*args, **kwargs)
    finally:
        graph.fallible_listener.reset(token)

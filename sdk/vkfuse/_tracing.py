"""What a traced function does on the host with its arguments, as steps that each later call repeats."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node, Unknown, constant


class Tracer:
    """A call's values are numbered: first the leaves of its arguments, then the result of each step."""

    def __init__(self, leaf_count: int) -> None:
        self._leaf_count = leaf_count
        self._steps: list[Callable[[list[Any]], Any]] = []
        # For each random generator, the value that it is in a call, and the node of its key.
        self.generators: dict[object, int] = {}
        self.keys: dict[object, Node] = {}

    def step(self, function: Callable[..., Any], *numbers: int) -> int:
        """The number of `function` of the values with these numbers."""
        self._steps.append(lambda values: function(*[values[number] for number in numbers]))
        return self._leaf_count + len(self._steps) - 1

    def fixed(self, value: Any) -> int:
        return self.step(lambda: value)

    def scalar(self, number: int, dtype: DType) -> Node:
        return constant(Unknown(self, number, is_weak=True), dtype)

    def values(self, leaves: list[Any]) -> list[Any]:
        values = leaves.copy()
        for step in self._steps:
            values.append(step(values))
        return values


tracing: ContextVar[Tracer | None] = ContextVar("tracing", default=None)

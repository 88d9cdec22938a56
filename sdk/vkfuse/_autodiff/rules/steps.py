"""The step of the forward pass that a rule reverses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from vkfuse._autodiff.rules.parts import Part
from vkfuse_plan.graph import Node


class Step(NamedTuple):
    op: str
    out: Node
    args: tuple[Node, ...]
    attr: Any
    # For each argument, whether anything asks for its gradient.
    wanted: tuple[bool, ...]


StepRule: TypeAlias = Callable[[Node, Step], Sequence[Part | None]]

"""The step of the forward pass that a rule reverses."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from vkfuse._autodiff.rules.parts import Part
from vkfuse_plan.graph import Node

A = TypeVar("A")


class Step(NamedTuple, Generic[A]):
    op: str
    out: Node
    args: tuple[Node, ...]
    attr: A
    # For each argument, whether anything asks for its gradient.
    wanted: tuple[bool, ...]


# Each rule names the attribute of the operation that it is listed under.
StepRule: TypeAlias = Callable[[Node, Step[Any]], Sequence[Part | None]]

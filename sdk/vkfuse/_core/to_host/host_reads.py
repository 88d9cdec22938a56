"""No gradient can follow a value to the host, so a value that carries one may not go there."""

from collections.abc import Sequence
from typing import NoReturn

from vkfuse._core import tape
from vkfuse._core.array_base import ArrayBase
from vkfuse._core.tape import tapes
from vkfuse._core.trees import leaves_of
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.graph import Node


def refuse_read(node: Node, by: str) -> None:
    if tapes and tape.is_followed(node):
        raise TypeError(
            f"grad: {by} would lose the gradient of this value: compute with vkfuse's functions, such as vf.exp for "
            "math.exp, or read vf.stop_gradient(x) if the value is meant as a constant"
        )


def computed_by(name: str, result: Node, operands: Sequence[Node]) -> Node:
    """`result`, which NumPy's `name` made from `operands` on the host. It refuses a gradient that reaches it."""
    if not tapes or kind_of(result.dtype) not in "fc":
        return result

    def refuse(*_: Node) -> NoReturn:
        raise TypeError(
            f"grad: {name} cannot be differentiated, since NumPy computes it on the host: use vkfuse's own functions, "
            "or pass vf.stop_gradient(x) if the result is meant as a constant"
        )

    return tape.with_gradient(result, operands, refuse)


def refuse_followed(what: str, *given: object) -> None:
    """For parameters that a function needs on the host."""
    if tapes and any(isinstance(x, ArrayBase) and tape.is_followed(x.node) for x in leaves_of(given)):
        raise TypeError(f"grad: {what} cannot be differentiated: pass vf.stop_gradient of it")

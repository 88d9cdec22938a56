"""Values that leave for the host while a function is differentiated. What comes back from there has lost its gradient.

That is an error only once a gradient reaches it: a value may be logged, compared, or made an index.
What NumPy computes from an array cannot be followed at all, so reading one gives a warning.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

import vkfuse as vf
from vkfuse import _tape
from vkfuse._tape import Origin, Rule, tapes
from vkfuse._trees import flatten
from vkfuse_plan import ops
from vkfuse_plan.graph import Node

CURE = "keep it a vkfuse array, or read vf.stop_gradient(x) if it is meant as a constant"
UNSEEN = (
    "grad: an array that depends on the arguments was read to the host, as by np.asarray(x), ndarray.dot(x) or "
    f"ndarray += x, and what is computed from it there has no gradient: {CURE}"
)


def _refusal(message: str) -> Rule:
    def rule(*_: Node) -> NoReturn:
        raise TypeError(f"grad: {message}")

    return rule


_CAME_BACK = _refusal(f"a value that was read by np.asarray, float, item or tolist cannot be differentiated: {CURE}")


def note(node: Node, value: object) -> None:
    """`value`, a NumPy array, a number or nested lists of numbers, was read from `node`."""
    for tape in tapes.copy():
        if not tape.follows(node):
            continue
        if isinstance(value, np.ndarray):
            tape.reads[id(value)], tape.has_read_array = weakref.ref(value), True
        else:  # these cannot be held weakly, and must keep their ids
            flatten(value, held := [value])
            tape.reads |= {id(each): itertools.repeat(each).__next__ for each in held}


def made_from(node: Node, value: Any) -> Node:
    """`node`, which refuses a gradient if the host's `value`, its base or one of its items was read."""
    if not any(tape.reads for tape in tapes.copy()):
        return node
    suspects = [value, value.base] if isinstance(value, np.ndarray) and value.base is not None else [value]
    if isinstance(value, list | tuple):
        flatten(value, suspects)
    cut = [tape for tape in tapes.copy() if any((read := tape.reads.get(id(x))) and read() is x for x in suspects)]
    if not cut or node.dtype.kind not in "fc" or not node.size:
        return node
    marked, shielded = _tape.marked(node, Origin(ops.CAST, (node,)))
    for tape in cut:
        tape.origins[marked] = Origin(_tape.OWN_RULE, tuple(tape.variables), _CAME_BACK)
    return shielded


def computed_by(name: str, result: Node, operands: Sequence[Node]) -> Node:
    """`result`, which refuses a gradient since `name` made it from `operands` on the host."""
    if not tapes or result.dtype.kind not in "fc":
        return result
    message = f"{name} cannot be differentiated, since NumPy computes it on the host: use vkfuse's own functions"
    return _tape.with_gradient(result, operands, _refusal(message))


def refuse_followed(what: str, *given: object) -> None:
    """For parameters that a function needs on the host."""
    leaves: list[Any] = []
    if tapes:
        flatten(given, leaves)
    if any(isinstance(x, vf.Array) and _tape.is_followed(x._node) for x in leaves):
        raise TypeError(f"grad: {what} cannot be differentiated: pass vf.stop_gradient of it")

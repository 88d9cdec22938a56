"""The client's half of an operation that a plugin adds to the daemon."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse_plan import custom, graph, ops
from vkfuse_plan.custom import ArrayType, Option, Options, ShapeRule
from vkfuse_plan.errors import PluginError
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import MAX_GROUP_OPERANDS

GradientRule: TypeAlias = Callable[..., Array | Sequence[Array | None] | None]


@dataclass(frozen=True)
class _Use:
    """The `attr` of a custom node. Plans are cached by it."""

    name: str
    # Compared in place of the options, since 1 == 1.0 == True and 0.0 == -0.0.
    spelling: str
    options: Options = field(compare=False)
    rule: GradientRule | None = field(compare=False)

    def gradient(self, grad: Node, out: Node, *args: Node) -> tuple[Node | None, ...]:
        if self.rule is None:
            raise TypeError(f"{self.name} cannot be differentiated: its plugin gave vf.Operation no gradient rule")
        answer = self.rule(*(wrap(node) for node in (grad, out, *args)), **dict(self.options))
        found = answer if isinstance(answer, Sequence) else [answer]
        if len(found) != len(args):
            raise PluginError(f"{self.name}: its gradient rule gave {len(found)} values for {len(args)} operands")
        return tuple(None if each is None else self._fitted(each, arg) for each, arg in zip(found, args, strict=True))

    def _fitted(self, gradient: Array, arg: Node) -> Node | None:
        node = asarray(gradient)._node
        if node.shape != arg.shape:
            shapes = f"shape {node.shape} for an operand of shape {arg.shape}"
            raise PluginError(f"{self.name}: its gradient rule gave {shapes}: they must match")
        return graph.cast(node, arg.dtype) if arg.dtype.kind in "fc" else None


@dataclass(frozen=True)
class Operation:
    """Calls the operation that a plugin gave the daemon as `name`. Arrays go by position, options by keyword.

    `shape(*operands, **options)` sees each operand's `.shape` and `.dtype`, and returns the result's or raises.
    `gradient(grad, out, *operands, **options)` returns, in ordinary operations, an array or None for each operand.
    """

    name: str
    shape: ShapeRule
    gradient: GradientRule | None = None

    def __post_init__(self) -> None:
        custom.checked_name(self.name)

    def __call__(self, /, *operands: Like, **options: Option) -> Array:
        if not 0 < len(operands) < MAX_GROUP_OPERANDS:
            raise TypeError(f"{self.name}: takes from 1 to {MAX_GROUP_OPERANDS - 1} arrays, not {len(operands)}")
        arrays, chosen = [asarray(each) for each in operands], custom.checked_options(self.name, options)
        types = [ArrayType(each.shape, each.dtype) for each in arrays]
        result = custom.result_type(self.name, self.shape, types, chosen)
        if 0 in result.shape:
            return wrap(graph.full(result.shape, 0, result.dtype))
        if any(0 in each.shape for each in types):
            shapes = " ".join(str(each.shape) for each in types)
            raise ValueError(f"{self.name}: shapes {shapes}: an operand may be empty only if the result is")
        use = _Use(self.name, repr(chosen), chosen, self.gradient)
        return wrap(Node(ops.CUSTOM, tuple(each._node for each in arrays), *result, use), *arrays)

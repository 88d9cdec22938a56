"""What rules are written in: nodes with operators, and the step of the forward pass that a rule reverses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from vkfuse._gradients.parts import Part
from vkfuse_plan import graph, layout, ops
from vkfuse_plan.graph import Node, Number, Operand
from vkfuse_plan.layout import Shape


class Step(NamedTuple):
    op: str
    out: Node
    args: tuple[Node, ...]
    attr: Any
    # For each argument, whether anything asks for its gradient.
    wanted: tuple[bool, ...]


StepRule: TypeAlias = Callable[[Node, Step], Sequence[Part | None]]
Value: TypeAlias = "Term | Number"


def _operand(value: Value) -> Operand:
    return value.node if isinstance(value, Term) else value


def call(name: str, *values: Value) -> "Term":
    return Term(graph.apply(name, *map(_operand, values)))


def where(condition: "Term", chosen: Value, otherwise: Value) -> "Term":
    return Term(graph.where(condition.node, _operand(chosen), _operand(otherwise)))


def _operator(name: str) -> Callable[["Term", Value], "Term"]:
    return lambda left, right: Term(graph.apply(name, left.node, _operand(right)))


def _reflected(name: str) -> Callable[["Term", Value], "Term"]:
    return lambda right, left: Term(graph.apply(name, _operand(left), right.node))


class Term:
    """Unlike an array it shares no memory and never flushes, which makes it several times cheaper."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __rmul__, __and__, __or__ = _reflected("multiply"), _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    equals = _operator("equal")

    def __mul__(self, other: Value) -> "Term":
        """Every backward pass starts from a one, which costs nothing as long as it stands on the left."""
        base = graph.peel(self.node)[0]
        product = graph.apply("multiply", self.node, _operand(other))
        if base.op == ops.CONSTANT and base.attr == 1:
            return Term(graph.broadcast_to(product.args[1], product.shape))
        return Term(product)

    def __neg__(self) -> "Term":
        return call("negative", self)

    def __invert__(self) -> "Term":
        return call("bitwise_invert", self)

    def __matmul__(self, other: "Term") -> "Term":
        return Term(graph.matmul(self.node, other.node))

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def is_complex(self) -> bool:
        return self.node.dtype.kind == "c"

    @property
    def mT(self) -> "Term":
        return Term(graph.transpose(self.node))

    def reshape(self, *shape: int) -> "Term":
        return Term(graph.reshape(self.node, shape))

    def like(self, other: "Term") -> "Term":
        """In the other's dtype. Of a complex gradient, a real argument gets the real part."""
        source = call("real", self) if self.is_complex and not other.is_complex else self
        return Term(graph.cast(source.node, other.node.dtype))

    def reduce(self, name: str, *axes: int, ddof: float = 0) -> "Term":
        """The reduced axes stay, with length one."""
        chosen = tuple(sorted(axis % len(self.shape) for axis in axes))
        return Term(graph.reduce(name, self.node, chosen, keepdims=True, ddof=ddof))

    def part(self, axis: int, start: int, stop: int) -> "Term":
        shape, strides, _ = layout.dense(self.shape)
        lengths = list(shape)
        lengths[axis] = stop - start
        return Term(graph.view(self.node, layout.strided(lengths, strides, start * strides[axis])))


def summed_to(node: Node, shape: Shape) -> Node:
    """The reverse of broadcasting from `shape`."""
    if node.shape == shape:
        return node
    padded = (1,) * (len(node.shape) - len(shape)) + shape
    axes = tuple([axis for axis, n in enumerate(padded) if n != node.shape[axis]])
    return graph.reshape(graph.reduce("sum", node, axes) if axes else node, shape)

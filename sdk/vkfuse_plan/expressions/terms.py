"""What gradient rules are written in: nodes with operators, and the phrases that several rules share."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.graph import Node, Number, Operand
from vkfuse_plan.layout import Shape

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
        return kind_of(self.node.dtype) == "c"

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

    def flipped(self, axis: int) -> "Term":
        shape, strides, _ = layout.dense(self.shape)
        turned = tuple(-step if each == axis % len(shape) else step for each, step in enumerate(strides))
        return Term(graph.view(self.node, layout.Layout(shape, turned, (shape[axis] - 1) * strides[axis])))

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


def centred(x: Term, axes: tuple[int, ...]) -> Term:
    return x - x.reduce("centre", *axes) - x.reduce("centre_error", *axes)


def pow_by_base(grad: Term, out: Term, x: Term, y: Term) -> Term | None:
    if not isinstance(known := y.node.attr, np.generic):
        # Both sides are guarded, so that a second derivative meets no infinity either.
        is_flat = y.equals(0)
        return where(is_flat, 0, grad * (y * call("pow", where(is_flat & x.equals(0), 1, x), y - 1)))
    exponent: complex = known.item()
    if exponent in (0, 1):
        return grad if exponent else None
    lower = x if exponent == 2 else call("square", x) if exponent == 3 else call("pow", x, exponent - 1)
    return grad * (exponent * lower)


def pow_by_exponent(grad: Term, out: Term, x: Term, y: Term) -> Term:
    is_flat = x.equals(0) & ((call("real", y) if y.is_complex else y) >= 0)
    return grad * (out * call("log", where(is_flat, 1, x)))

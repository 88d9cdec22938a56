"""Activations. Their gradients are written in terms of their results, so that the inputs need not be kept."""

import math
from typing import SupportsIndex

from numpy.typing import DTypeLike

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._core.basic_indexing import as_axis
from vkfuse._core.tape import with_gradient
from vkfuse.nn._arguments import Operands, delivered
from vkfuse_plan import graph
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.expressions.softmax import softmax_of
from vkfuse_plan.graph import Node, apply


def relu(input: Like, inplace: bool = False) -> Array:
    x = asarray(input)
    if kind_of(x.dtype) == "c":
        raise TypeError(f"relu: takes real numbers, not {x.dtype}")
    node = apply("maximum", x.node, graph.constant(0, x.dtype))
    y = wrap(with_gradient(node, [x.node], lambda g, out, _: [graph.where(apply("less_equal", out, 0), 0, g)]), x)
    return delivered("relu", y, input, inplace)


def _sigmoid(x: Node) -> Node:
    node = apply("reciprocal", apply("add", apply("exp", apply("negative", x)), 1))
    return with_gradient(
        node, [x], lambda g, out, _: [apply("multiply", g, apply("multiply", out, apply("subtract", 1, out)))]
    )


def sigmoid(input: Like) -> Array:
    given = Operands("sigmoid", input)
    return given.result(_sigmoid(given.x))


def silu(input: Like, inplace: bool = False) -> Array:
    given = Operands("silu", input)
    return delivered("silu", given.result(apply("multiply", given.x, _sigmoid(given.x))), input, inplace)


def gelu(input: Like, approximate: str = "none") -> Array:
    given = Operands("gelu", input)
    x = given.x
    if approximate == "none":
        chance = apply("add", apply("multiply", apply("erf", apply("multiply", x, math.sqrt(0.5))), 0.5), 0.5)
    elif approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
        factor = apply("add", apply("multiply", apply("square", x), 0.044715), 1)
        chance = _sigmoid(apply("multiply", apply("multiply", x, math.sqrt(8 / math.pi)), factor))
    else:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return given.result(apply("multiply", x, chance))


def _total(x: Node, axes: tuple[int, ...]) -> Node:
    return graph.reduce("sum", x, axes, keepdims=True)


def normalized_exponentials(x: Node, axes: tuple[int, ...], *, is_masked: bool = False) -> Node:
    """Softmax. If `is_masked`, a row of nothing but -inf gives zeros and not NaN."""

    def gradient(g: Node, out: Node, _: Node) -> list[Node]:
        return [apply("multiply", out, apply("subtract", g, _total(apply("multiply", g, out), axes)))]

    return with_gradient(softmax_of(x, axes, is_masked=is_masked), [x], gradient)


def log_chances(x: Node, axes: tuple[int, ...]) -> Node:
    shifted = apply("subtract", x, graph.reduce("max", x, axes, keepdims=True))

    def gradient(g: Node, out: Node, _: Node) -> list[Node]:
        return [apply("subtract", g, apply("multiply", apply("exp", out), _total(g, axes)))]

    # The largest term is 1. Added to that, the rest would be rounded away, and with them a sure class's logarithm.
    is_largest = apply("equal", shifted, 0)
    ties = apply("subtract", _total(graph.cast(is_largest, x.dtype), axes), 1)
    rest = apply("add", _total(graph.where(is_largest, 0, apply("exp", shifted)), axes), ties)
    return with_gradient(apply("subtract", shifted, apply("log1p", rest)), [x], gradient)


def _along(
    name: str, input: Like, dim: SupportsIndex | None, axis: SupportsIndex | None, dtype: DTypeLike | None
) -> tuple[Operands, tuple[int, ...]]:
    given = Operands(name, asarray(input, dtype))
    rank = len(given.x.shape)
    if dim is not None and axis is not None:
        raise TypeError(f"{name}: dim and axis are two names for one argument: give one")
    chosen = axis if dim is None else dim
    if chosen is None and rank > 2:
        raise ValueError(f"{name}: say which axis of {given.x.shape} to take, such as dim=-1: libraries differ on it")
    return given, (as_axis(name, -1 if chosen is None else chosen, max(rank, 1)),)[:rank]


def softmax(
    input: Like, dim: SupportsIndex | None = None, *, dtype: DTypeLike | None = None, axis: SupportsIndex | None = None
) -> Array:
    given, axes = _along("softmax", input, dim, axis, dtype)
    return given.result(normalized_exponentials(given.x, axes))


def log_softmax(
    input: Like, dim: SupportsIndex | None = None, *, dtype: DTypeLike | None = None, axis: SupportsIndex | None = None
) -> Array:
    given, axes = _along("log_softmax", input, dim, axis, dtype)
    return given.result(log_chances(given.x, axes))

"""Layer, group and batch normalisation."""

import math
import operator
from typing import Literal, SupportsIndex, overload

from vkfuse._array import Array, Like
from vkfuse._core.basic_indexing import ShapeLike, as_axis, as_shape
from vkfuse._core.tape import held, with_gradient
from vkfuse._functions import control
from vkfuse.nn._arguments import Operands
from vkfuse_plan import graph
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape


def _inverse_spread(variance: Node, eps: Node) -> Node:
    return apply("reciprocal", apply("sqrt", apply("add", variance, eps)))


def _standardized(x: Node, axes: tuple[int, ...], eps: Node) -> Node:
    def over_axes(op: str, node: Node) -> Node:
        return graph.reduce(op, node, axes, keepdims=True)

    def inverse_spread(x: Node, eps: Node) -> Node:
        """A variance that has overflowed would give zeros, which would pass for an answer."""
        variance = over_axes("var", x)
        return _inverse_spread(graph.where(apply("isinf", variance), math.nan, variance), eps)

    def gradient(g: Node, out: Node, x: Node, eps: Node) -> list[Node]:
        scale, along = inverse_spread(x, eps), over_axes("mean", apply("multiply", g, out))
        free = apply("subtract", apply("subtract", g, over_axes("mean", g)), apply("multiply", out, along))
        of_eps = graph.reduce("sum", apply("multiply", along, apply("square", scale)), tuple(range(len(x.shape))))
        return [apply("multiply", free, scale), apply("multiply", of_eps, -math.prod(x.shape[a] for a in axes) / 2)]

    centred = apply("subtract", apply("subtract", x, over_axes("centre", x)), over_axes("centre_error", x))
    return with_gradient(apply("multiply", centred, inverse_spread(x, eps)), [x, eps], gradient)


def _affine(given: Operands, x: Node, shape: Shape, laid_out: Shape | None = None) -> Node:
    for op, key in (("multiply", "weight"), ("add", "bias")):
        if (parameter := given.parameter(key, shape, laid_out)) is not None:
            x = apply(op, x, parameter)
    return x


def layer_norm(
    input: Like,
    normalized_shape: ShapeLike,
    weight: "Like | None" = None,
    bias: "Like | None" = None,
    eps: float = 1e-5,
) -> Array:
    given, last = Operands("layer_norm", input, weight=weight, bias=bias), as_shape(normalized_shape)
    shape = given.x.shape
    if not last or shape[-len(last) :] != last:
        raise ValueError(f"layer_norm: input {shape} does not end in normalized_shape {last}")
    axes = tuple(range(len(shape) - len(last), len(shape)))
    return given.result(_affine(given, _standardized(given.x, axes, given.number("eps", eps)), last))


def group_norm(
    input: Like, num_groups: int, weight: "Like | None" = None, bias: "Like | None" = None, eps: float = 1e-5
) -> Array:
    given, groups = Operands("group_norm", input, weight=weight, bias=bias), operator.index(num_groups)
    shape = given.x.shape
    if len(shape) < 2:
        raise ValueError(f"group_norm: input {shape} must be (batch, channels, ...)")
    if groups < 1 or shape[1] % groups:
        raise ValueError(f"group_norm: {shape[1]} channels do not divide into {groups} groups")
    channels = groups, shape[1] // groups
    grouped = graph.reshape(given.x, (shape[0], *channels, math.prod(shape[2:])))
    y = _affine(given, _standardized(grouped, (2, 3), given.number("eps", eps)), shape[1:2], (*channels, 1))
    return given.result(graph.reshape(y, shape))


def _is_computed(node: Node) -> bool:
    return bool(graph.peel(node)[0].args)


@overload
def batch_norm(
    input: Like, running_mean: Like, running_var: Like, weight: "Like | None" = None, bias: "Like | None" = None,
    training: Literal[False] = False, momentum: float = 0.1, eps: float = 1e-5, axis: SupportsIndex = 1,
) -> Array: ...  # fmt: skip
@overload
def batch_norm(
    input: Like, running_mean: "Like | None", running_var: "Like | None", weight: "Like | None" = None,
    bias: "Like | None" = None, training: bool = ..., momentum: float = 0.1, eps: float = 1e-5, axis: SupportsIndex = 1,
) -> Array | tuple[Array, Array, Array]: ...  # fmt: skip
def batch_norm(
    input: Like, running_mean: "Like | None", running_var: "Like | None", weight: "Like | None" = None,
    bias: "Like | None" = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    axis: SupportsIndex = 1,
) -> Array | tuple[Array, Array, Array]:  # fmt: skip
    """In training, returns `(y, mean, var)`: the new running statistics or, if none were given, the batch's own."""
    given = Operands("batch_norm", input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    x, rank = given.x, len(given.x.shape)
    if rank < 2:
        raise ValueError(f"batch_norm: input {x.shape} must have a batch and channels")
    axis = as_axis("batch_norm", axis, rank)
    channels, laid_out = (x.shape[axis],), (x.shape[axis], *[1] * (rank - axis - 1))
    mean, variance = (given.parameter(key, channels, laid_out) for key in ("running_mean", "running_var"))
    if not training:
        if mean is None or variance is None:
            raise ValueError("batch_norm: needs running_mean and running_var, unless training=True")
        y = apply("multiply", apply("subtract", x, mean), _inverse_spread(variance, given.number("eps", eps)))
        return given.result(_affine(given, y, channels, laid_out))
    axes = tuple(each for each in range(rank) if each != axis)
    if math.prod(x.shape[each] for each in axes) < 2:
        raise ValueError(f"batch_norm: training needs more than one value for each channel, but input is {x.shape}")
    rate = given.number("momentum", momentum)
    # Training never reads these. Left lazy, they would keep the input of every earlier step resident.
    if earlier := [each for each in (running_mean, running_var) if type(each) is Array and _is_computed(each.node)]:
        control.eval(*earlier)

    def running(old: Node | None, op: str, ddof: float) -> Array:
        new = graph.reduce(op, x, axes, ddof=ddof)
        if old is not None:
            kept = apply("multiply", graph.reshape(old, channels), apply("subtract", 1, rate))
            new = apply("add", kept, apply("multiply", new, rate))
        return given.result(held(new))

    y = _affine(given, _standardized(x, axes, given.number("eps", eps)), channels, laid_out)
    return given.result(y), running(mean, "centre", 0), running(variance, "var", 1)

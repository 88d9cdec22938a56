"""Losses."""

import operator

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._core.small_results import summary
from vkfuse.nn._activations import log_chances
from vkfuse.nn._arguments import Operands, checked_indices
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.graph import Node, apply

_NAME = "cross_entropy"


def _total(x: Node) -> Node:
    return summary(graph.reduce("sum", x, tuple(range(len(x.shape)))))


def _reduced(given: Operands, losses: Node, reduction: str, counts: Node | None = None) -> Array:
    """`counts` is how much each loss counts towards a mean."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{given.name}: reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "mean":
        return given.result(apply("divide", _total(losses), losses.size if counts is None else _total(counts)))
    return given.result(losses if reduction == "none" else _total(losses))


def mse_loss(input: Like, target: Like, *, reduction: str = "mean") -> Array:
    given = Operands("mse_loss", input, target=target)
    x, wanted = given.x, given.needed("target", given.working)
    # (n, 1) against (n,) would compare every prediction with every target.
    if layout.broadcast_shapes(x.shape, wanted.shape) != x.shape:
        raise ValueError(f"mse_loss: target {wanted.shape} must have the shape of input {x.shape}, or broadcast to it")
    return _reduced(given, apply("square", apply("subtract", x, wanted)), reduction)


def _weighted(x: Node, weights: Node | None) -> Node:
    return x if weights is None else apply("multiply", x, weights)


def _mixed(own: Node, even: Node, smoothing: Node, classes: int) -> Node:
    shared = apply("multiply", even, apply("divide", smoothing, classes))
    return apply("add", apply("multiply", own, apply("subtract", 1, smoothing)), shared)


def cross_entropy(
    input: Like, target: Like, weight: "Like | None" = None, *,
    ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Array:  # fmt: skip
    """`input` is (batch, classes, ...) or (classes,). `target` has labels, or a chance for each class."""
    logits = Operands(_NAME, input).input
    if not logits.ndim:
        raise ValueError(f"{_NAME}: input must be (batch, classes, ...) or (classes,), not a scalar")
    axis, target_shape = min(logits.ndim - 1, 1), np.shape(target)
    classes, samples, has_chances = logits.shape[axis], layout.kept(logits.shape, (axis,)), target_shape == logits.shape
    if not has_chances and target_shape != samples:
        raise ValueError(f"{_NAME}: target {target_shape} must be labels {samples} or chances {logits.shape}")
    given = Operands(_NAME, logits, weight=weight, target=target if has_chances else None)
    laid_out = (classes, *[1] * (logits.ndim - axis - 1))
    weights = given.parameter("weight", (classes,), laid_out)
    is_smoothed = isinstance(label_smoothing, Array) or label_smoothing != 0
    smoothing = given.share("label_smoothing", label_smoothing)

    def over_classes(x: Node) -> Node:
        return graph.reduce("sum", x, (axis,))

    if (chances := given.parameter("target", logits.shape)) is not None:
        if dtypes.kind_of(given.others["target"].dtype) != "f":
            raise TypeError(f"{_NAME}: a target of the input's shape holds chances as floats; labels are {samples}")
        if is_smoothed:
            chances = _mixed(chances, graph.constant(1, given.working), smoothing, classes)
        terms = _weighted(apply("multiply", log_chances(given.x, (axis,)), chances), weights)
        return _reduced(given, apply("negative", over_classes(terms)), reduction)

    labels, passed = checked_indices(_NAME, target, classes, ignored := operator.index(ignore_index))
    is_counted = apply("not_equal", labels.node, ignored)
    # Comparing with each class stays inside the row's kernel, forwards and backwards, where a lookup would not.
    chosen = graph.reshape(graph.where(is_counted, labels.node, -1), layout.kept(logits.shape, (axis,), keepdims=True))
    is_label = apply("equal", graph.reshape(graph.positions(classes, dtypes.INT64), laid_out), chosen)
    terms = _weighted(log_chances(given.x if passed is None else graph.after(passed, given.x), (axis,)), weights)
    losses = over_classes(graph.where(is_label, terms, 0))
    if is_smoothed:
        losses = _mixed(losses, graph.where(is_counted, over_classes(terms), 0), smoothing, classes)
    counts = (
        graph.cast(is_counted, given.working) if weights is None else over_classes(graph.where(is_label, weights, 0))
    )
    loss = _reduced(given, apply("subtract", 0, losses), reduction, counts)
    return wrap(loss.node, loss, labels)

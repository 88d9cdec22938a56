"""Losses."""

from typing import Literal, TypeAlias

import vkfuse as vf
from vkfuse import nn
from vkfuse._array import Array, wrap
from vkfuse.nn._arguments import checked_indices
from vkfuse.onnx._operators.layers.precision import cast, rounded_once, widened
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan import graph
from vkfuse_plan.expressions import indexed

_Reduction: TypeAlias = Literal["none", "sum", "mean"]


@rounded_once
def negative_log_likelihood_loss(
    x: Array, target: Array, weight: Array | None = None, *, ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> Array:  # fmt: skip
    name = "NegativeLogLikelihoodLoss"
    if x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        raise ValueError(f"{name}: target {target.shape} must have the shape of input {x.shape} without its classes")
    if weight is not None and weight.shape != x.shape[1:2]:
        raise ValueError(f"{name}: weight {weight.shape} must have one element for each of {x.shape[1]} classes")
    labels, passed = checked_indices(name, target, x.shape[1], ignore_index)
    is_counted = vf.ones(labels.shape, vf.bool) if ignore_index is None else labels != ignore_index
    index = vf.where(is_counted, labels, 0)[:, None].node
    index = index if passed is None else graph.after(passed, index)
    shares = is_counted.astype(x.dtype)
    if weight is not None:
        shares = shares * wrap(indexed.gather(weight.node, [index], check=False), weight, labels)[:, 0]
    picked = wrap(indexed.take_along(x.node, index, 1, check=False), x, labels)[:, 0]
    losses = vf.where(is_counted, -picked * shares, 0)
    if reduction == "none":
        return losses
    return vf.sum(losses) if reduction == "sum" else vf.sum(losses) / vf.sum(shares)


def softmax_cross_entropy_loss(
    scores: Array, labels: Array, weights: Array | None = None, *, ignore_index: int | None = None,
    reduction: _Reduction = "mean", output_count: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    logs = nn.log_softmax(widened(scores), 1)
    loss = negative_log_likelihood_loss(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return (cast(loss, scores.dtype), cast(logs, scores.dtype))[:output_count]


OPERATORS: Operators = {
    "NegativeLogLikelihoodLoss": {12: negative_log_likelihood_loss},
    "SoftmaxCrossEntropyLoss": {12: softmax_cross_entropy_loss},
}

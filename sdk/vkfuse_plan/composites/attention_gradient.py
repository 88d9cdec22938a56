"""The backward pass of attention for one block of queries, whose weights it computes again.

The arrays are the gradient of the block's result, the sums so far for the keys and for the values, and then the block's
arrays as `attention` takes them. The results are the gradient of the queries and the two new sums. Those of the queries
and keys still lack their factor `scale`.
"""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from vkfuse_plan.composites import Composite, Example, Normal, check_floats
from vkfuse_plan.composites.attention import ATTENTION, parted, scores_of
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import BOOL, NAMES
from vkfuse_plan.expressions.softmax import softmax_of
from vkfuse_plan.expressions.terms import Term, where
from vkfuse_plan.graph import Node, positions


def _shape(
    grad: ArrayType, of_keys: ArrayType, of_values: ArrayType, query: ArrayType, key: ArrayType, value: ArrayType,
    *others: ArrayType, scale: ArrayType, fill: ArrayType | None = None, bounds: Literal[0, 1],
) -> list[ArrayType]:  # fmt: skip
    check_floats("attention_gradient", grad.dtype, query, key, value)
    options = {"zeroed": "hidden", "steps": NAMES[grad.dtype], "dtype": NAMES[grad.dtype], "head_axes": 0}
    (result,) = ATTENTION.shape(query, key, value, *others, scale=scale, fill=fill, bounds=bounds, **options)
    if (grad, of_keys, of_values) != (result, key, value):
        raise ValueError(
            f"attention_gradient: its gradients do not fit queries of {query.shape} and keys of {key.shape}"
        )
    return [query, key, value]


def weights_and_slopes(
    grad: Node, query: Node, key: Node, value: Node, *others: Node, bounds: int, **numbers: Node
) -> tuple[Term, Term]:
    """The weights, and the gradient of the scores. Nothing reaches a hidden one, even in a row of NaN."""
    scores, (masks, ends) = scores_of(query, key, *others, bounds=bounds, **numbers), parted(others, bounds)
    weights = Term(softmax_of(scores, (len(scores.shape) - 1,), is_masked=True))
    of_weights = Term(grad) @ Term(value).mT
    slopes = weights * (of_weights - (of_weights * weights).reduce("sum", -1))
    seen = [Term(mask) for mask in masks if mask.dtype == BOOL]
    for each in seen + [Term(positions(key.shape[-2], end.dtype)) < Term(end) for end in ends]:
        slopes = where(each, slopes, 0)
    return weights, slopes


def _define(
    grad: Node, of_keys: Node, of_values: Node, query: Node, key: Node, *others: Node, **keywords: Any
) -> list[Node]:
    weights, slopes = weights_and_slopes(grad, query, key, *others, **keywords)
    results = slopes @ Term(key), slopes.mT @ Term(query) + Term(of_keys), weights.mT @ Term(grad) + Term(of_values)
    return [each.node for each in results]


def _examples(normal: Normal) -> Iterator[Example]:
    arrays = [normal(2, *shape) for shape in ((9, 5), (11, 4), (11, 5), (9, 4), (11, 4), (11, 5))]
    yield "a bias", [*arrays, normal(2, 9, 11)], {"scale": np.float32(0.5), "bounds": 0}
    ends = np.arange(18, dtype=np.int32).reshape(2, 9, 1)
    hiding = {"scale": np.float32(0.5), "fill": np.float32(-np.inf), "bounds": 1}
    yield "hidden keys", [*arrays, normal(2, 9, 11) > -0.5, ends], hiding


ATTENTION_GRADIENT = Composite("attention_gradient", _shape, _define, examples=_examples)

"""Causal attention."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case
from benchmarks.data import Values, sample
from benchmarks.kernels.common import Float, centred, demands, half_spacing, in_torch, lengths, sums, wide
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, label

_TARGETS: dict[Float, float | None] = {"float16": 0.4, "bfloat16": None, "float32": 1.0}
_QUERIES = 16


def _causal(layers: Any, q: Any, k: Any, v: Any) -> Any:
    return layers.scaled_dot_product_attention(q, k, v, is_causal=True)


def _oracle(q: Values, k: Values, v: Values, dtype: Float) -> Oracle:
    """For a few queries of every head of the last sequence."""
    rows = sample(q.shape[2], _QUERIES)
    scores = wide(q[-1][:, rows]) @ wide(k[-1]).mT / q.shape[3] ** 0.5
    weights = np.where(np.arange(k.shape[2]) <= rows[:, None], np.exp(scores), 0)
    weights /= weights.sum(-1, keepdims=True)
    values = wide(v[-1])
    magnitudes = weights @ np.abs(values)
    oracle = sums(q.shape, (-1, np.arange(q.shape[1])[:, None], rows), dtype, weights @ values, magnitudes)
    # The weights may be rounded too.
    return replace(oracle, bound=oracle.bound + half_spacing(dtype) * np.linalg.norm(magnitudes))


def attention(bench: Bench) -> Iterator[Case]:
    (length,) = lengths(bench, 3072)
    shape = 4, 16, length, 64
    for dtype, target in _TARGETS.items():
        q, k, v = (centred(shape, dtype, seed=seed) for seed in range(3))
        # Two products, of which the mask leaves half.
        needs = demands(dtype, 2 * q.size * length, 4 * q.nbytes)
        ours, oracle = functools.partial(_causal, vf.nn), _oracle(q, k, v, dtype)
        yield Inputs(bench, q, k, v).case(
            f"causal {label(shape)}, {dtype}", ours, in_torch(_causal, target), oracle, needs
        )

"""Counting the n-grams of sequences of integers. There is no `pool_strings`, since vkfuse has no text."""

import functools
from typing import Literal

import numpy as np

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.values import Operators
from vkfuse_plan import dtypes


def _occurrences(x: Array, grams: Array, stride: int) -> Array:
    """How often each row of `grams` stands in the last axis of `x`, with its items `stride` apart."""
    starts = max(x.shape[-1] - (grams.shape[1] - 1) * stride, 0)
    matches = vf.asarray(True)
    for place, items in enumerate(vf.unstack(grams, axis=1)):
        matches = matches & (x[..., None, place * stride : place * stride + starts] == items[:, None])
    return vf.sum(matches, -1, dtypes.FLOAT32)


def tf_idf_vectorizer(
    x: Array, *, mode: Literal["TF", "IDF", "TFIDF"], min_gram_length: int, max_gram_length: int, max_skip_count: int,
    ngram_counts: tuple[int, ...], ngram_indexes: tuple[int, ...], pool_int64s: tuple[int, ...],
    weights: tuple[float, ...] = (),
) -> Array:  # fmt: skip
    result, first = vf.zeros((*x.shape[:-1], max(ngram_indexes) + 1)), 0
    for length, pool in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        own = slice(first, first := first + pool.size // length)
        if pool.size and min_gram_length <= length <= max_gram_length:
            grams, strides = vf.asarray(pool.reshape(-1, length)), range(1, max_skip_count + 2 if length > 1 else 2)
            counts = functools.reduce(vf.add, (_occurrences(x, grams, stride) for stride in strides))
            counts = vf.minimum(counts, 1) if mode == "IDF" else counts
            scores = counts * np.array(weights[own], np.float32) if weights and mode != "TF" else counts
            result[..., np.array(ngram_indexes[own])] = scores
    return result


OPERATORS: Operators = {"TfIdfVectorizer": {9: tf_idf_vectorizer}}

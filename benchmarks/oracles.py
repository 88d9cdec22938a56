"""What each row should answer: float64 NumPy on a sample, and the error that float32 is allowed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks import formulas, networks
from benchmarks.data import Values, in_threads, sample

ULP = 2.0**-23
_SUM_RTOL = 1e-6
_VARIANCE_RTOL = 1e-5
PRODUCT_RTOL = 1e-5
_POW_ULP = 16
# Four for each function and division and a half for the rest, added up along the chain's longest path.
_CHAIN_ULP = 40
_ELEMENTS = 1 << 16
_LINES = 48
_TOKENS = 2


class WrongAnswer(Exception):
    pass


@dataclass(frozen=True)
class Oracle:
    """`answer[index]` lies within `bound` of `expected`: element by element, or in the Frobenius norm."""

    shape: tuple[int, ...]
    index: Any
    expected: Values
    bound: Any
    in_norm: bool = False
    dtype: str = "float32"

    def sample_of(self, answer: Values) -> Values:
        if answer.shape != self.shape or answer.dtype != self.dtype:
            raise WrongAnswer(f"got {answer.dtype} of shape {answer.shape}, not {self.dtype} of shape {self.shape}")
        return np.asarray(answer[self.index])

    def check(self, answer: Values, *, slack: float = 1) -> None:
        self.check_sample(self.sample_of(answer), slack=slack)

    def check_sample(self, values: Values, *, slack: float = 1) -> None:
        error = np.abs(values - self.expected)
        allowed = slack * self.bound + np.finfo(np.float32).tiny
        worst = np.max((np.linalg.norm(error) if self.in_norm else error) / allowed)
        if not worst <= 1:
            raise WrongAnswer(f"the error against float64 NumPy is {worst:.3g} times the tolerance")


def copy(x: Values) -> Oracle:
    index = sample(x.size, _ELEMENTS)
    return Oracle(x.shape, index, x[index], 0)


def chain(x: Values) -> Oracle:
    index = sample(x.size, _ELEMENTS)
    wide = x[index].astype(np.float64)
    a = np.sin(wide) * np.exp(-wide / 10)
    terms = np.abs(a * np.cos(wide / 4)) + 0.25 * a * a
    return Oracle(x.shape, index, formulas.chain(np, wide), _CHAIN_ULP * ULP * terms)


def additions(x: Values, count: int) -> Oracle:
    """`count` times `+ 1` on values that are not negative."""
    expected = x.astype(np.float64) + count
    return Oracle(x.shape, ..., expected, count * ULP / 2 * expected)


def products_in_series(expected: Values, depth: int, dtype: str = "float32") -> Oracle:
    """`depth` products lie one after another. Their errors are independent, so they add as squares."""
    rtol = depth**0.5 * max(PRODUCT_RTOL, float(np.finfo(dtype).eps))
    return Oracle(expected.shape, ..., expected, rtol * np.linalg.norm(expected), in_norm=True, dtype=dtype)


def some_tokens(whole: Oracle) -> Oracle:
    """For a few tokens of an encoder's answer, each of which depends on all the others."""
    index = np.s_[:, sample(whole.shape[1], _TOKENS)]
    share = np.linalg.norm(whole.expected[index]) / np.linalg.norm(whole.expected)
    return replace(whole, index=index, expected=whole.expected[index], bound=share * whole.bound)


def encoder(weights: Mapping[str, Values], tokens: Values) -> Oracle:
    expected = networks.encoder(networks.NumpyLayers, weights, tokens.astype(np.float64))
    return products_in_series(expected, networks.PRODUCTS_A_LAYER * networks.ENCODER_LAYERS)


def _by_rows(function: Callable[[slice], Values], rows: int) -> Values:
    return np.concatenate(in_threads(function, (slice(row, row + _LINES) for row in range(0, rows, _LINES))))


def total(axis: int | None, *factors: Values) -> Oracle:
    """The sum of the product of matrices without negative values, which is also the sum of magnitudes."""

    def part(index: Any, axis: int) -> Values:
        return np.asarray(np.prod([factor[index] for factor in factors], axis=0, dtype=np.float64).sum(axis))

    if axis is None:
        expected = _by_rows(lambda rows: part(rows, 1), len(factors[0])).sum()
        return Oracle((), ..., expected, _SUM_RTOL * expected)
    length = factors[0].shape[1 - axis]
    index = sample(length, _LINES)
    expected = part(index if axis else np.s_[:, index], axis)
    return Oracle((length,), index, expected, _SUM_RTOL * expected)


def variance(axis: int | None, x: Values) -> Oracle:
    if axis is None:
        mean = _by_rows(lambda rows: x[rows].mean(1, np.float64), len(x)).mean()
        expected = _by_rows(lambda rows: np.square(x[rows] - mean).mean(1), len(x)).mean()
        return Oracle((), ..., expected, _VARIANCE_RTOL * expected)
    length = x.shape[1 - axis]
    index = sample(length, _LINES)
    expected = x.take(index, 1 - axis).var(axis, np.float64)
    return Oracle((length,), index, expected, _VARIANCE_RTOL * expected)


def distances(x: Values, point: Values) -> Oracle:
    index = sample(len(x), _LINES)
    expected = formulas.distances(np, x[index].astype(np.float64), point)
    return Oracle(x.shape[:1], index, expected, (_SUM_RTOL / 2 + 5 * ULP) * expected)


def image(x: Values, *, gain: float = 1, bias: float = 0, gamma: float | None = None) -> Oracle:
    """For a stack of images without negative values."""
    rows = sample(x.shape[1], _LINES)
    moments = np.array(in_threads(lambda each: (each.mean(dtype=np.float64), each.var(dtype=np.float64)), x))
    mean, var = moments.T[:, :, None, None]
    scale = gain / np.sqrt(var + formulas.EPS)
    scaled = (x[:, rows] - mean) * scale
    expected = scaled + bias
    bound = _SUM_RTOL * mean * scale + (_VARIANCE_RTOL / 2 + 10 * ULP) * np.abs(scaled) + ULP * abs(bias)
    if gamma is not None:
        highest = np.maximum(expected + bound, 0) ** gamma
        expected = np.maximum(expected, 0) ** gamma
        bound = highest * (1 + _POW_ULP * ULP) - expected
    return Oracle(x.shape, np.s_[:, rows], expected, bound)


def covariance(x: Values) -> Oracle:
    rows, columns = x.shape
    index = sample(columns, min(_LINES, columns // 4))
    centred = x.take(index, 1).astype(np.float64)
    centred -= centred.mean(0)
    expected = centred.T @ centred / (rows - 1)
    magnitudes = np.abs(centred, out=centred)
    bound = PRODUCT_RTOL * np.linalg.norm(magnitudes.T @ magnitudes) / (rows - 1)
    return Oracle((columns, columns), np.ix_(index, index), expected, bound, in_norm=True)


def relu_matmul(a: Values, b: Values, bias: Values) -> Oracle:
    rows, columns = sample(len(a), _LINES), sample(len(bias), _LINES)
    left, right = a[rows].astype(np.float64), b[:, columns].astype(np.float64)
    expected = np.maximum(left @ right + bias[columns], 0)
    bound = PRODUCT_RTOL * np.linalg.norm(np.abs(left) @ np.abs(right))
    if a.dtype == np.float16:  # the product is rounded, and then the sum
        bound += np.finfo(a.dtype).eps / 2 * np.linalg.norm(np.abs(left @ right) + expected)
    return Oracle((len(a), len(bias)), np.ix_(rows, columns), expected, bound, in_norm=True, dtype=a.dtype.name)

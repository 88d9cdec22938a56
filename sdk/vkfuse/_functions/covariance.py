"""Covariance, and the checks on its weights."""

import math
from typing import Any

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray, holds_arrays, on_host
from vkfuse._core.small_results import summary
from vkfuse._functions import reductions
from vkfuse._functions.creation import full
from vkfuse._functions.elementwise import isnan
from vkfuse._functions.faults import unless
from vkfuse._functions.products import real_dtypes
from vkfuse._functions.scaling import unit_scale
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites.covariance import COVARIANCE
from vkfuse_plan.dtypes import DType
from vkfuse_plan.plan import NanPolicy

# Shares of a whole add up to 1 but for their rounding, which must not be all that is left of the divisor.
_LEAST_DIVISOR = 1 / 64


def row_weights(weights: Like, rows: int) -> Any:
    """One real number a row, as our array or, if they are on the host, as NumPy's."""
    found = asarray(weights) if holds_arrays(weights) else on_host(weights)
    if dtypes.kind_of(found.dtype) == "c":
        raise TypeError(f"cov: takes real weights, not {found.dtype}")
    if found.shape != (rows,):
        raise ValueError(f"cov: weights of shape {found.shape} must have one value for each of {rows} rows")
    return found


def not_negative(weights: Any, dtype: DType) -> Array:
    """Weights on the host are cast there, since float64 ones would otherwise need the CPU."""
    with np.errstate(over="ignore"):
        cast = weights.astype(dtype)
    array = asarray(cast)
    if dtypes.kind_of(weights.dtype) in "bu":
        return array
    return wrap(unless(~((weights >= 0) & (cast < math.inf)), "bad_weights", array.node), array)


def covariance(x: Array, weights: Array | None, dtype: DType, ddof: float, nan_policy: NanPolicy) -> Array:
    """Of the columns of a matrix, which is widened as it is read. `weights` have the working dtype of `dtype`."""
    if x.size == 0:
        return full((x.shape[1],) * 2, math.nan, dtype)
    args = (x.node,) if weights is None else (x.node, weights.node)
    (node,) = COVARIANCE(*args, dtype=dtypes.working(dtype), ddof=ddof, nan_policy=nan_policy)
    return wrap(graph.cast(summary(node), dtype), x, weights)


def _frequencies(x: Array, weights: Like, dtype: DType, ddof: float, nan_policy: NanPolicy) -> Array:
    given = row_weights(weights, len(x))
    is_resident, are_shares = isinstance(given, Array), dtypes.kind_of(given.dtype) == "f"
    if ddof == 0 and are_shares and len(x):  # only their ratios count, and likelihoods can be tiny
        given = given.astype(dtypes.working(given.dtype))
        given = given * unit_scale(given, 0) if is_resident else np.ldexp(given, -np.frexp(given.max())[1])
    checked = not_negative(given, dtype)
    if not are_shares or not len(x):
        return checked
    if nan_policy == "omit":
        total = reductions.sum(checked, where=~isnan(x).any(1))
    else:
        total = checked.sum() if is_resident else given.sum(dtype=np.float64)
    # With no weight at all there are no observations, and the covariance is NaN as it is of no rows.
    is_too_little = (total > 0) & (total < ddof + _LEAST_DIVISOR * min(ddof, 1))
    return wrap(unless(is_too_little, "few_observations", checked.node), checked, x)


def cov(
    x: Like, /, *,
    rowvar: bool = False, ddof: float = 1, weights: "Like | None" = None, nan_policy: NanPolicy = "propagate",
) -> Array:  # fmt: skip
    """The covariance of the columns of `x`, whose rows are observations. With `rowvar`, that of `x.T`.

    `weights` are frequencies, one a row. `nan_policy="omit"` drops every row that holds a NaN; `"pairwise"` uses, for
    each pair of columns, the rows where both are finite.
    """
    x = asarray(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"cov: shape {x.shape} must be (observations, variables) or (observations,)")
    if nan_policy not in ("propagate", "omit", "pairwise"):
        raise ValueError(f"cov: nan_policy must be 'propagate', 'omit' or 'pairwise', not {nan_policy!r}")
    if not math.isfinite(ddof := float(ddof)):
        raise ValueError(f"cov: ddof must be finite, not {ddof}")
    if x.ndim == 1:
        return cov(x[:, None], ddof=ddof, weights=weights, nan_policy=nan_policy)[0, 0]
    x = x.T if rowvar else x
    dtype, working = real_dtypes("cov", x)
    counts = None if weights is None else _frequencies(x, weights, working, ddof, nan_policy)
    return covariance(x, counts, dtype, ddof, nan_policy)

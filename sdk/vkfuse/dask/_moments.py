"""Covariance in one pass over the chunks, by merging their moments."""

# mypy: allow-untyped-calls

import functools
import math
from dataclasses import dataclass
from typing import Any, TypedDict

import dask.array as da
from dask.core import flatten

from vkfuse._array import Array, Like
from vkfuse._functions import namespace as xp
from vkfuse_plan import dtypes


class _Moments(TypedDict):
    """The mean is `pivot + offset`. Rounded to one number, it would be off by more than a small spread."""

    count: int
    pivot: Array
    offset: Array
    # With `count` as its divisor.
    covariance: Array


def _of_chunk(chunk: Like, **_: object) -> _Moments | None:
    x = xp.asarray(chunk)
    if len(x) == 0:
        return None
    x = x.astype(dtypes.working(dtypes.floating(x.dtype)), copy=False)
    pivot = x.mean(0)
    return {"count": len(x), "pivot": pivot, "offset": (x - pivot).mean(0), "covariance": xp.cov(x, ddof=0)}


def _merged(nested: Any, **_: object) -> _Moments | None:
    parts: list[_Moments] = [each for each in flatten([nested]) if each is not None]
    if len(parts) < 2:
        return next(iter(parts), None)
    count, pivot = sum(each["count"] for each in parts), max(parts, key=lambda each: each["count"])["pivot"]
    shares = [each["count"] / count for each in parts]
    offsets = [(each["pivot"] - pivot) + each["offset"] for each in parts]
    offset = functools.reduce(xp.add, map(xp.multiply, offsets, shares))
    spreads = (each["covariance"] + xp.outer(d := own - offset, d) for each, own in zip(parts, offsets, strict=True))
    covariance = functools.reduce(xp.add, map(xp.multiply, spreads, shares))
    return {"count": count, "pivot": pivot, "offset": offset, "covariance": covariance}


@dataclass(frozen=True)
class _Finish:
    """Gives the mean as the first row, above the covariance."""

    columns: int
    dtype: dtypes.DType
    ddof: float

    def __call__(self, nested: Any, **_: object) -> Array:
        if (whole := _merged(nested)) is None:
            return xp.full((1 + self.columns, self.columns), math.nan, self.dtype)
        count = whole["count"]
        covariance = whole["covariance"] * (count / (count - self.ddof) if count > self.ddof else math.inf)
        return xp.vstack([whole["pivot"] + whole["offset"], covariance]).astype(self.dtype)


def mean_and_cov(x: da.Array, /, *, ddof: float = 1, split_every: int | None = None) -> tuple[da.Array, da.Array]:
    """The mean and covariance of the columns of `x`, whose rows are observations. Its chunks may be NumPy's too."""
    x = da.asanyarray(x)
    if x.ndim != 2 or math.isnan(columns := x.shape[1]):
        raise ValueError(f"cov: shape {x.shape} must be (observations, variables), with a known number of variables")
    if not math.isfinite(ddof):
        raise ValueError(f"cov: ddof must be finite, not {ddof}")
    if dtypes.kind_of(dtype := dtypes.floating(dtypes.supported(x.dtype))) == "c":
        raise TypeError(f"cov: takes real numbers, not {dtype}")
    both = da.reduction(
        x.rechunk({1: -1}), _of_chunk, _Finish(int(columns), dtype, ddof), combine=_merged, axis=0, keepdims=True,
        dtype=dtype, split_every=split_every, name="cov", concatenate=False, output_size=1 + int(columns),
        meta=xp.empty((0, 0), dtype),
    )  # fmt: skip
    return both[0], both[1:]


def cov(x: da.Array, /, *, ddof: float = 1, split_every: int | None = None) -> da.Array:
    """The covariance of `mean_and_cov`."""
    return mean_and_cov(x, ddof=ddof, split_every=split_every)[1]

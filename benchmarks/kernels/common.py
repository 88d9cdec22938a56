"""What these rows share: their sizes, their peer, and what a product may be out by."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, gpu_targets
from benchmarks.data import Values, uniform
from benchmarks.hardware import Amounts
from benchmarks.oracles import PRODUCT_RTOL, Oracle
from benchmarks.side_by_side import Way

Float: TypeAlias = Literal["float32", "float16", "bfloat16"]

# Of the elements that a GPU gets.
_CPU_SHARE = 1 / 64


def lengths(bench: Bench, *full: int, axes: int = 2, multiple: int = 2) -> list[int]:
    """The lengths at this run's scale, of which an array has `axes`."""
    bench = bench if bench.has_gpu_sizes else replace(bench, scale=bench.scale * _CPU_SHARE)
    return [-(-bench.length(each, axes=axes) // multiple) * multiple for each in full]


def centred(shape: tuple[int, ...], dtype: Float, *, seed: int = 0, terms: int = 1) -> Values:
    """Values of which a sum of `terms` has a variance of 1."""
    reach = (3 / terms) ** 0.5
    return uniform(shape, -reach, reach, seed=seed, dtype=getattr(vf, dtype))


def wide(values: Values) -> Values:
    return values.astype(np.float64)


def in_torch(formula: Callable[..., Any], target: float | None) -> dict[str, Way]:
    """`formula` takes `torch.nn.functional` and then the inputs."""
    targets = {} if target is None else gpu_targets(target)
    return {"torch": Way("PyTorch", lambda torch, *inputs: formula(torch.nn.functional, *inputs), targets)}


def demands(dtype: Float, flop: int, nbytes: int) -> Amounts:
    return {"float32" if dtype == "float32" else "float16": flop, "memory": nbytes}


def half_spacing(dtype: Float) -> float:
    return float(vf.finfo(getattr(vf, dtype)).eps) / 2


def sums(shape: tuple[int, ...], index: Any, dtype: Float, expected: Values, magnitudes: Values) -> Oracle:
    """For sums of products, whose terms add up to `magnitudes` without their signs, rounded once to `dtype`."""
    bound = PRODUCT_RTOL * np.linalg.norm(magnitudes) + half_spacing(dtype) * np.linalg.norm(expected)
    return Oracle(shape, index, expected, bound, in_norm=True, dtype=dtype)

"""Filters and warps of a large image, beside cupyx.scipy.ndimage or SciPy."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import PEER_SLACK, Bench, Case, Skipped
from benchmarks.data import uniform
from benchmarks.kernels.common import lengths
from benchmarks.oracles import Oracle
from benchmarks.side_by_side import Inputs, Way, label

# The answer is checked in a corner, which depends on nothing beyond the margin.
_CORNER, _MARGIN = 128, 128
_BRIGHTEST, _SUM_RTOL = 255, 1e-6
# Each takes the module and the image. Beside it is the sum of its weights' magnitudes, or 0 if it is exact.
_FORMULAS: dict[str, tuple[Callable[[Any, Any], Any], int]] = {
    "Gaussian, sigma 2": (lambda nd, x: nd.gaussian_filter(x, 2), 1),
    "Gaussian, sigma 8": (lambda nd, x: nd.gaussian_filter(x, 8), 1),
    "median 5x5": (lambda nd, x: nd.median_filter(x, 5), 0),
    "cubic shift": (lambda nd, x: nd.shift(x, (0.3, -1.6), mode="mirror"), 9),
}


def _way(name: str, module: str, formula: Callable[[Any, Any], Any]) -> Way:
    return Way(name, lambda _, x: formula(importlib.import_module(module), x), {})


def images(bench: Bench) -> Iterator[Case]:
    if importlib.util.find_spec("scipy") is None:
        raise Skipped("the answers are checked against SciPy, which is not installed")
    scipys, shape = importlib.import_module("scipy.ndimage"), tuple(lengths(bench, 8192, 8192))
    for dtype in "float32", "uint8":
        x = uniform(shape, 0, _BRIGHTEST, dtype=dtype)
        inputs, corner, reach = Inputs(bench.with_cupy(), x), np.s_[:_CORNER, :_CORNER], _CORNER + _MARGIN
        for name, (formula, gain) in _FORMULAS.items():
            expected = formula(scipys, x[:reach, :reach])[corner].astype(np.float64)
            # For integers that is exact, while a peer may be out by one in each pass.
            bound = _SUM_RTOL * _BRIGHTEST * gain if dtype == "float32" else 2.5 / PEER_SLACK
            ways = {
                "numpy": _way("SciPy", "scipy.ndimage", formula),
                "cupy": _way("CuPy", "cupyx.scipy.ndimage", formula),
            }
            if dtype == "uint8" and gain > 1:
                del ways["cupy"]  # its answer is not SciPy's for a spline that overshoots
            oracle, ours = Oracle(shape, corner, expected, bound, dtype=dtype), functools.partial(formula, vf.ndimage)
            yield inputs.case(f"{name}, {label(shape)} {dtype}", ours, ways, oracle, {"memory": 2 * x.nbytes})

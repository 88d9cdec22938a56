"""Runs the stages on the current daemon. Each is timed beside NumPy and checked against float64 on its own input."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import vkfuse as vf
from vkfuse_daemon.commands.demo import images, maths
from vkfuse_daemon.commands.demo.images import PATCH, Values
from vkfuse_daemon.commands.demo.maths import LIBRARIES
from vkfuse_daemon.commands.demo.workers import team_for

_OURS, _EXACT = LIBRARIES["vkfuse"], LIBRARIES["float64"]
_MEAN_RTOL = 1e-6
_RTOL = 1e-5
# Of the total variance. Each step of each component rounds, and passes that on.
_ITERATED_RTOL = 1e-4


@dataclass(frozen=True)
class Stage:
    title: str
    explanation: vf.Explanation
    ours_s: float
    numpy_s: float
    error: float
    allowed: float

    @property
    def is_right(self) -> bool:
        return self.error <= self.allowed


def _timed(run: Callable[[str], Any]) -> tuple[Any, float, float]:
    """vkfuse's result, which is computed last, its time, and float32 NumPy's. Both have run once before."""
    seconds = {}
    for library in ("float32", "vkfuse"):
        run(library)
        start = time.perf_counter()
        result = run(library)
        seconds[library] = time.perf_counter() - start
    return result, seconds["vkfuse"], seconds["float32"]


def _image_error(stack: Values, result: Values) -> tuple[float, float]:
    """The largest error, and what float32 allows: more, the further the mean is from zero."""
    wide = _EXACT.asarray(stack)
    exact = maths.normalized(_EXACT, wide)
    offset = np.abs(wide).mean(axis=(1, 2)) / np.sqrt(wide.var(axis=(1, 2)) + maths.IMAGE_EPS)
    errors = np.nan_to_num(np.abs(result - exact).max(axis=(1, 2)), nan=np.inf)
    allowed = _MEAN_RTOL * offset + _RTOL * np.maximum(np.abs(exact).max(axis=(1, 2)), 1)
    worst = np.argmax(errors / allowed)
    return errors[worst], allowed[worst]


def normalize(stacks: Sequence[Values]) -> tuple[Stage, Values]:
    """Also gives the patches of the normalised images."""
    with team_for(stacks) as team:
        _, ours_s, numpy_s = _timed(team.normalize)
        results = team.results()
    errors = map(_image_error, team.stacks, results)
    error, allowed = max(errors, key=lambda pair: pair[0] / pair[1])
    title = f"Normalise the images in {team.size} worker process{'es' * (team.size > 1)}"
    stage = Stage(title, vf.explain(maths.normalized(_OURS, stacks[0][:1])), ours_s, numpy_s, error, allowed)
    return stage, np.concatenate([images.patches(result) for result in results])


def covariance(patches: Values) -> tuple[Stage, Values]:
    cov, ours_s, numpy_s = _timed(lambda library: np.asarray(maths.covariance(LIBRARIES[library], patches)))
    error = np.linalg.norm(cov - maths.covariance(_EXACT, patches))
    magnitudes = np.abs(patches - patches.mean(axis=0, dtype=np.float64))
    allowed = _RTOL * np.linalg.norm(magnitudes.T @ magnitudes) / (len(patches) - 1)
    title = f"Covariance of their {len(patches):,} patches of {PATCH}x{PATCH} pixels"
    return Stage(
        title, vf.explain(maths.covariance(_OURS, patches)), ours_s, numpy_s, float(error), float(allowed)
    ), cov


def components(cov: Values) -> tuple[Stage, Values]:
    """Also gives the variance along each component."""
    variances, ours_s, numpy_s = _timed(lambda library: maths.leading_variances(LIBRARIES[library], cov))
    error = np.abs(variances - maths.leading_variances(_EXACT, cov)).max()
    explanation = vf.explain(*maths.component(_OURS, vf.asarray(cov), vf.asarray(maths.starts(len(cov))[0])))
    title = f"{maths.COMPONENTS} principal components, each by power iteration and deflation"
    return Stage(title, explanation, ours_s, numpy_s, error, _ITERATED_RTOL * np.trace(cov)), variances

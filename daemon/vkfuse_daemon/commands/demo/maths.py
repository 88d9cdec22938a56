"""The demo's three stages, written once for vkfuse and for NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import vkfuse as vf
from vkfuse_daemon.commands.demo.images import Values

COMPONENTS = 4
POWER_STEPS = 30
IMAGE_EPS = 1e-6
# Only so that a matrix with no variance left gives zeros, not NaN.
_STEP_EPS = 1e-30


@dataclass(frozen=True)
class Library:
    asarray: Callable[..., Any]
    eval: Callable[..., None]
    image_normalize: Callable[..., Any]
    cov: Callable[..., Any]
    power_step: Callable[..., Any]
    explained_variance: Callable[..., Any]


def _image_normalize(x: Values, eps: float) -> Any:
    centred = x - x.mean(axis=(-2, -1), keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=(-2, -1), keepdims=True) + eps)


def _power_step(a: Values, b: Values, eps: float) -> Any:
    p = a @ b
    return p / np.sqrt((p**2).sum(axis=0) + eps)


def _numpy(dtype: type[np.floating[Any]]) -> Library:
    return Library(
        asarray=lambda x: np.asarray(x, dtype),
        eval=lambda *_: None,
        image_normalize=_image_normalize,
        cov=lambda x: np.cov(x, rowvar=False, dtype=dtype),
        power_step=_power_step,
        explained_variance=lambda q, g: np.diag(q.T @ g @ q),
    )


LIBRARIES = {
    "vkfuse": Library(vf.asarray, vf.eval, vf.image_normalize, vf.cov, vf.power_step, vf.explained_variance),
    "float32": _numpy(np.float32),
    "float64": _numpy(np.float64),
}


def normalized(xp: Library, stack: Values) -> Any:
    return xp.image_normalize(xp.asarray(stack), eps=IMAGE_EPS)


def covariance(xp: Library, patches: Values) -> Any:
    return xp.cov(xp.asarray(patches))


def starts(length: int) -> Values:
    return np.random.default_rng(0).standard_normal((COMPONENTS, length, 1), np.float32)


def component(xp: Library, g: Any, q: Any) -> tuple[Any, Any]:
    """The variance along the leading eigenvector of `g`, found from `q`, and `g` with that taken out."""
    for _ in range(POWER_STEPS):
        q = xp.power_step(g, q, eps=_STEP_EPS)
    variance = xp.explained_variance(q, g)
    return variance, g - variance * q * q.T


def leading_variances(xp: Library, cov: Values) -> Values:
    g, variances = xp.asarray(cov), []
    for q in starts(len(cov)):
        variance, g = component(xp, g, xp.asarray(q))
        xp.eval(variance, g)
        variances.append(variance)
    return np.concatenate([np.asarray(each) for each in variances])

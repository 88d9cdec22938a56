"""The array API standard's `fft`, and NumPy's two-dimensional forms."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like, wrap_in_order
from vkfuse._conversion import asarray, promoted
from vkfuse._core.basic_indexing import Axis, as_axes, as_axis
from vkfuse._functions.joining import roll
from vkfuse_plan import dtypes, plan
from vkfuse_plan.composites import transforms

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Numbers: TypeAlias = Sequence[int] | None

_OPPOSITE: dict[Norm, plan.Norm] = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform(name: plan.Transform, x: Like, n: int | None, axis: SupportsIndex, norm: Norm) -> Array:
    (x,) = promoted(x, at_least=float)
    if name == "rfft" and dtypes.kind_of(x.dtype) == "c":
        raise TypeError(f"rfft: takes real numbers, not {x.dtype}")
    if norm not in _OPPOSITE:
        raise ValueError(f"{name}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    axis = as_axis(name, axis, x.ndim)
    n = operator.index(n) if n is not None else 2 * (x.shape[axis] - 1) if name == "irfft" else x.shape[axis]
    if n < 1:
        raise ValueError(f"{name}: needs at least one point, not {n}")
    is_rounded = name == "irfft" and x.dtype == dtypes.FLOAT16 and dtypes.follows_numpy.get()
    x = x.astype(dtypes.result_type(x.dtype, dtypes.FLOAT32 if name == "rfft" else dtypes.COMPLEX64), copy=False)
    norm = _OPPOSITE[_OPPOSITE[norm]]  # Python's own string
    result = wrap_in_order(transforms.fft(name, x.node, axis, n, norm), x)
    return result.astype(dtypes.FLOAT16) if is_rounded else result


def fft(x: Like, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _transform("fft", x, n, axis, norm)


def ifft(x: Like, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _transform("ifft", x, n, axis, norm)


def rfft(x: Like, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _transform("rfft", x, n, axis, norm)


def irfft(x: Like, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return _transform("irfft", x, n, axis, norm)


def hfft(x: Like, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return irfft(asarray(x).conj(), n, axis, _OPPOSITE.get(norm, norm))


def ihfft(x: Like, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    return rfft(x, n, axis, _OPPOSITE.get(norm, norm)).conj()


def _over_axes(last: plan.Transform, others: plan.Transform, x: Like, s: Numbers, axes: Numbers, norm: Norm) -> Array:
    """One transform along the last of `axes` and another along the rest. Real values come first or last."""
    x = asarray(x)
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{last}n: s = {s} and axes = {axes} must be equally long")
    lengths = [None] * len(axes) if s is None else [x.shape[a] if n == -1 else n for n, a in zip(s, axes, strict=True)]
    steps = [(last if number == len(axes) - 1 else others, lengths[number], axis) for number, axis in enumerate(axes)]
    for name, n, axis in steps if last == "irfft" else reversed(steps):
        x = _transform(name, x, n, axis, norm)
    return x if steps else x.copy("K")


def fftn(x: Like, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Array:
    return _over_axes("fft", "fft", x, s, axes, norm)


def ifftn(x: Like, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Array:
    return _over_axes("ifft", "ifft", x, s, axes, norm)


def rfftn(x: Like, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Array:
    return _over_axes("rfft", "fft", x, s, axes, norm)


def irfftn(x: Like, /, s: Numbers = None, axes: Numbers = None, norm: Norm = "backward") -> Array:
    return _over_axes("irfft", "ifft", x, s, axes, norm)


def fft2(x: Like, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward") -> Array:
    return fftn(x, s, axes, norm)


def ifft2(x: Like, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward") -> Array:
    return ifftn(x, s, axes, norm)


def rfft2(x: Like, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward") -> Array:
    return rfftn(x, s, axes, norm)


def irfft2(x: Like, /, s: Numbers = None, axes: Numbers = (-2, -1), norm: Norm = "backward") -> Array:
    return irfftn(x, s, axes, norm)


def _frequencies(values: NDArray[Any], dtype: DTypeLike | None, device: str | None) -> Array:
    return asarray(values, dtypes.for_python_floats(values) if dtype is None else dtype, device=device)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return _frequencies(np.fft.fftfreq(operator.index(n), float(d)), dtype, device)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None) -> Array:
    return _frequencies(np.fft.rfftfreq(operator.index(n), float(d)), dtype, device)


def _shift(name: str, x: Like, axes: Axis, direction: int) -> Array:
    x = asarray(x)
    chosen = as_axes(name, axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


def fftshift(x: Like, /, axes: Axis = None) -> Array:
    return _shift("fftshift", x, axes, 1)


def ifftshift(x: Like, /, axes: Axis = None) -> Array:
    return _shift("ifftshift", x, axes, -1)

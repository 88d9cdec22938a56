"""Correlation and convolution, and the filters that are made of them."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from vkfuse._array import Array, Like
from vkfuse._functions import namespace as xp

from vkfuse.ndimage._arguments import (  # isort: skip
    Axes, Each, Out, Output, as_axes, as_border, as_image, as_table, check_line, joined, known, lead_of, per_axis,
    placed,
)  # fmt: skip
from vkfuse.ndimage._sums import Sums, Weights
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import kind_of

# SciPy leaves an axis alone unless its sigma is above this.
_LEAST_SIGMA = 1e-15
_MAX_KEPT_RADIUS = 1024
_DIFFERENCE, _BINOMIAL, _BOX = (Weights(np.array(each)) for each in ([-1, 0, 1], [1, 2, 1], [1, 1, 1]))


def _correlated(
    input: Like, weights: Like, output: Out, mode: str, cval: Like, origin: Each[int], axes: Axes,
    *, is_flipped: bool, is_line: bool = False,
) -> Array:  # fmt: skip
    x = as_image(input)
    table, before = placed("weights", as_table(weights), origin, axes, x.ndim, is_flipped=is_flipped)
    is_complex = kind_of(table.dtype) == "c"
    out, table = Output(output, x, is_complex=is_complex), table.conj() if is_complex and not is_flipped else table
    first, *second = (
        Sums(out.carried, cval).window(x, Weights(part), table.shape, before, as_border(mode), is_line=is_line)
        for part in ((table.real, table.imag) if is_complex else (table,))
    )
    return out.deliver(joined(first.real - second[0].imag, first.imag + second[0].real) if second else first)


def correlate(
    input: Like, weights: Like, output: Out = None, mode: str = "reflect", cval: Like = 0.0, origin: Each[int] = 0,
    *, axes: Axes = None,
) -> Array:  # fmt: skip
    """The sum of each window's elements times `weights`, which are conjugated if they are complex."""
    return _correlated(input, weights, output, mode, cval, origin, axes, is_flipped=False)


def convolve(
    input: Like, weights: Like, output: Out = None, mode: str = "reflect", cval: Like = 0.0, origin: Each[int] = 0,
    *, axes: Axes = None,
) -> Array:  # fmt: skip
    """The sum of each window's elements times `weights` in reverse order."""
    return _correlated(input, weights, output, mode, cval, origin, axes, is_flipped=True)


def correlate1d(
    input: Like, weights: Like, axis: int = -1, output: Out = None, mode: str = "reflect", cval: Like = 0.0,
    origin: int = 0,
) -> Array:  # fmt: skip
    return _correlated(input, weights, output, mode, cval, origin, (axis,), is_flipped=False, is_line=True)


def convolve1d(
    input: Like, weights: Like, axis: int = -1, output: Out = None, mode: str = "reflect", cval: Like = 0.0,
    origin: int = 0,
) -> Array:  # fmt: skip
    return _correlated(input, weights, output, mode, cval, origin, (axis,), is_flipped=True, is_line=True)


def _separable(x: Array, passes: Iterable[tuple[int, Weights, str]], output: Out, cval: Like) -> Array:
    """Each pass has an axis, weights and a mode. As in SciPy, its result has the dtype of the last."""
    out = Output(output, x)
    sums = Sums(out.carried, cval)
    for axis, weights, mode in passes:
        x = sums.line(x, weights, axis, as_border(mode))
    return out.deliver(x)


def _gaussian(sigma: float, order: int, truncate: float, radius: int | None) -> Weights:
    radius = int(known(truncate) * sigma + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"ndimage: the radius of a Gaussian must be an integer that is not negative, not {radius!r}")
    if (order := operator.index(order)) < 0:
        raise ValueError(f"ndimage: the order of a derivative must not be negative, as {order} is")
    make = _gaussian_weights if radius <= _MAX_KEPT_RADIUS else _gaussian_weights.__wrapped__
    return make(sigma, order, int(radius))


@functools.lru_cache(maxsize=64)
def _gaussian_weights(sigma: float, order: int, radius: int) -> Weights:
    """To the last bit as in SciPy, since that decides to which integer a flat region is truncated."""
    places, variance, powers = np.arange(-radius, radius + 1), sigma * sigma, np.arange(order + 1)
    bell = np.exp(-0.5 / variance * places**2)
    # A derivative of p(x) times the bell is (p' - x p / variance) times the bell. This step does that to p's terms.
    step = np.diag(powers[1:], 1) + np.diag(np.full(order, -1 / variance), -1)
    polynomial = functools.reduce(lambda each, _: step.dot(each), range(order), np.eye(order + 1)[0])
    return Weights(((places[:, None] ** powers).dot(polynomial) * (bell / bell.sum()))[::-1])


def gaussian_filter1d(
    input: Like, sigma: float, axis: int = -1, order: int = 0, output: Out = None, mode: str = "reflect",
    cval: Like = 0.0, truncate: float = 4.0, *, radius: int | None = None,
) -> Array:  # fmt: skip
    x, weights = as_image(input), _gaussian(known(sigma), order, truncate, radius)
    return _separable(x, [(normalize_axis_index(axis, x.ndim), weights, mode)], output, cval)


def gaussian_filter(
    input: Like, sigma: Each[float], order: Each[int] = 0, output: Out = None, mode: Each[str] = "reflect",
    cval: Like = 0.0, truncate: float = 4.0, *, radius: Each[int | None] = None, axes: Axes = None,
) -> Array:  # fmt: skip
    """A blur, or with `order` its derivative. The window ends at `radius`, or after `truncate` times `sigma`."""
    x = as_image(input)
    chosen, given = as_axes(axes, x.ndim), {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    rows = zip(chosen, *(per_axis(*each, len(chosen)) for each in given.items()), strict=True)
    passes = [
        (axis, _gaussian(width, derivative, truncate, reach), border)
        for axis, each, derivative, reach, border in rows
        if (width := known(each)) > _LEAST_SIGMA
    ]
    return _separable(x, passes, output, cval)


def uniform_filter(
    input: Like, size: Each[int] = 3, output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0,
    origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """The mean of each window."""
    x = as_image(input)
    out, chosen, given = Output(output, x), as_axes(axes, x.ndim), {"size": size, "origin": origin, "mode": mode}
    sums, ones = Sums(out.carried, cval), functools.cache(lambda taps: Weights(np.ones(taps)))
    for axis, n, shift, border in zip(chosen, *(per_axis(*each, len(chosen)) for each in given.items()), strict=True):
        if (taps := int(n)) > 1:
            x = sums.line(x, ones(taps), axis, as_border(border), lead_of(shift, taps), taps)
    return out.deliver(x)


def uniform_filter1d(
    input: Like, size: int, axis: int = -1, output: Out = None, mode: str = "reflect", cval: Like = 0.0, origin: int = 0
) -> Array:
    check_line(size, origin, mode)
    return uniform_filter(input, size, output, mode, cval, origin, axes=(axis,))


def _edges(input: Like, smoothing: Weights, axis: int, output: Out, mode: Each[str], cval: Like) -> Array:
    x = as_image(input)
    axis, modes = normalize_axis_index(axis, x.ndim), per_axis("mode", mode, x.ndim)
    across = [(each, smoothing, modes[each]) for each in range(x.ndim) if each != axis]
    return _separable(x, [(axis, _DIFFERENCE, modes[axis]), *across], output, cval)


def sobel(input: Like, axis: int = -1, output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0) -> Array:
    """Central differences along `axis`, smoothed by 1, 2, 1 along every other."""
    return _edges(input, _BINOMIAL, axis, output, mode, cval)


def prewitt(input: Like, axis: int = -1, output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0) -> Array:
    """Central differences along `axis`, smoothed by 1, 1, 1 along every other."""
    return _edges(input, _BOX, axis, output, mode, cval)


def _derivatives(
    x: Array, function: Callable[..., Any], out: Output, mode: Each[str], cval: Like, axes: Axes,
    args: Sequence[Any], keywords: Mapping[str, Any] | None,
) -> list[Array]:  # fmt: skip
    """`function` is given an array for its output, since SciPy lets it write there and return nothing."""
    chosen, found = as_axes(axes, x.ndim), []
    for axis, border in zip(chosen, per_axis("mode", mode, len(chosen)), strict=True):
        written = xp.zeros(x.shape, dtypes.working(out.dtype))
        result = function(x, axis, written, border, cval, *args, **keywords or {})
        found.append(written if result is None else as_image(result))
    return found


def generic_laplace(
    input: Like, derivative2: Callable[..., Any], output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0,
    extra_arguments: Sequence[Any] = (), extra_keywords: Mapping[str, Any] | None = None, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """The sum over the axes of `derivative2(input, axis, output, mode, cval, ...)`."""
    out = Output(output, x := as_image(input))
    terms = _derivatives(x, derivative2, out, mode, cval, axes, extra_arguments, extra_keywords)
    return out.deliver(functools.reduce(operator.add, terms or [x]))


def generic_gradient_magnitude(
    input: Like, derivative: Callable[..., Any], output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0,
    extra_arguments: Sequence[Any] = (), extra_keywords: Mapping[str, Any] | None = None, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """The root of the sum over the axes of `derivative(input, axis, output, mode, cval, ...)` squared."""
    out = Output(output, x := as_image(input))
    if not (terms := _derivatives(x, derivative, out, mode, cval, axes, extra_arguments, extra_keywords)):
        return out.deliver(x)
    total = functools.reduce(operator.add, [each * each for each in terms])
    # NumPy takes the root of a byte in float16, which for none of them reaches the next integer.
    return out.deliver(xp.sqrt(total.astype(np.promote_types(total.dtype, np.float32), copy=False)))


def laplace(
    input: Like, output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0, *, axes: Axes = None
) -> Array:
    """The sum of the second differences along the axes."""
    return generic_laplace(input, lambda x, *args: correlate1d(x, [1, -2, 1], *args), output, mode, cval, axes=axes)


def _gaussian_derivative(
    x: Array, axis: int, output: Out, mode: str, cval: Like, sigma: Each[float], order: int, **options: Any
) -> Array:
    return gaussian_filter(x, sigma, [order * (each == axis) for each in range(x.ndim)], output, mode, cval, **options)


def gaussian_laplace(
    input: Like, sigma: Each[float], output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0,
    *, axes: Axes = None, **kwargs: Any,
) -> Array:  # fmt: skip
    """The sum of a Gaussian's second derivatives. `kwargs` go to `gaussian_filter`."""
    chosen = as_axes(axes, (x := as_image(input)).ndim)
    sigmas = per_axis("sigma", sigma, len(chosen))
    if len(chosen) < x.ndim:
        sigmas = [sigmas[chosen.index(axis)] if axis in chosen else 0 for axis in range(x.ndim)]
    return generic_laplace(x, _gaussian_derivative, output, mode, cval, (sigmas, 2), kwargs, axes=chosen)


def gaussian_gradient_magnitude(
    input: Like, sigma: Each[float], output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0,
    *, axes: Axes = None, **kwargs: Any,
) -> Array:  # fmt: skip
    """The length of a Gaussian's gradient along `axes`. As in SciPy, `sigma` is for all the image's axes."""
    return generic_gradient_magnitude(input, _gaussian_derivative, output, mode, cval, (sigma, 1), kwargs, axes=axes)

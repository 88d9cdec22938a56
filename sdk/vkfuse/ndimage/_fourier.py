"""Filters of an image's Fourier transform. Each multiplies it by one factor for each axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from vkfuse._array import Array, Like
from vkfuse.ndimage._arguments import Each, Out, Output, as_image, known, per_axis
from vkfuse_plan import dtypes


def _scaled(
    input: Like, factor: Callable[[NDArray[Any]], NDArray[Any]], widths: Each[float], n: int, axis: int, output: Out
) -> Array:
    """`factor` takes frequencies times a width. With `n`, `axis` is the real transform of that length."""
    x, is_complex = as_image(input), np.iscomplexobj(factor(np.zeros(0)))
    if x.dtype.char not in ("FD" if is_complex else "fdFD"):
        x = x.astype(dtypes.COMPLEX128 if is_complex else dtypes.FLOAT64)
    out, axis = Output(output, x), normalize_axis_index(axis, x.ndim)
    x = x.astype(np.promote_types(x.dtype, dtypes.usual(out.dtype)), copy=False)
    for each, (length, width) in enumerate(zip(x.shape, per_axis("the width", widths, x.ndim), strict=True)):
        if length > 1:
            frequencies = np.arange(length) / n if each == axis and n >= 0 else np.fft.fftfreq(length)
            factors = factor(frequencies * known(width)).astype(x.dtype if is_complex else np.finfo(x.dtype).dtype)
            x = x * factors.reshape(-1, *[1] * (x.ndim - each - 1))
    return out.deliver(x)


def fourier_gaussian(input: Like, sigma: Each[float], n: int = -1, axis: int = -1, output: Out = None) -> Array:
    return _scaled(input, lambda turns: np.exp(-2 * (np.pi * turns) ** 2), sigma, n, axis, output)


def fourier_uniform(input: Like, size: Each[float], n: int = -1, axis: int = -1, output: Out = None) -> Array:
    return _scaled(input, np.sinc, size, n, axis, output)


def fourier_shift(input: Like, shift: Each[float], n: int = -1, axis: int = -1, output: Out = None) -> Array:
    return _scaled(input, lambda turns: np.exp(-2j * np.pi * turns), shift, n, axis, output)

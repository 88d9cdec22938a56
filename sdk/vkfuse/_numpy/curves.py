"""NumPy's functions for sampled curves and polynomials: slopes, areas, interpolation and values.

Each has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray, holds_arrays, promoted
from vkfuse._core.basic_indexing import Axis, along, as_axes, as_axis
from vkfuse._core.memory_order import arranged
from vkfuse._functions import namespace as xp
from vkfuse._functions.sorting import gathered
from vkfuse_plan import dtypes, graph
from vkfuse_plan.expressions import indexed

_SERIES = {
    "polynomial": "polyval", "chebyshev": "chebval", "legendre": "legval", "hermite": "hermval",
    "hermite_e": "hermeval", "laguerre": "lagval",
}  # fmt: skip


def _steps(spacing: Any, n: int) -> Any:
    """One step for all, or those between `n` coordinates."""
    if np.ndim(spacing) == 0:
        return spacing
    places: Any = asarray(spacing) if holds_arrays(spacing) else np.asarray(spacing)
    if places.shape != (n,) or dtypes.kind_of(places.dtype) not in "iuf":
        raise NotImplementedError
    steps = np.diff(places if dtypes.kind_of(places.dtype) == "f" else places.astype(dtypes.FLOAT64))
    return steps[0] if (steps == steps[0]).all() else steps


def _slopes(x: Array, axis: int, steps: Any, edge_order: int) -> Array:
    """Those of the parabola through each point and its neighbours."""

    def part(start: int | None, stop: int | None) -> Array:
        return x[along(axis, slice(start, stop))]

    def one_sided(points: list[Array], near: Any, far: Any) -> Any:
        if edge_order == 1:
            return (points[1] - points[0]) / near
        whole = near + far
        weights = -(near + whole) / (near * whole), whole / (near * far), -near / (far * whole)
        return points[0] * weights[0] + points[1] * weights[1] + points[2] * weights[2]

    if np.ndim(steps):
        spread = steps.reshape(-1, *[1] * (x.ndim - axis - 1))
        left, right, ends = spread[:-1], spread[1:], (steps[0], steps[1], -steps[-1], -steps[-2])
        weights = -right / (left * (left + right)), (right - left) / (left * right), left / (right * (left + right))
        inner = part(0, -2) * weights[0] + part(1, -1) * weights[1] + part(2, None) * weights[2]
    else:
        inner, step = (part(2, None) - part(0, -2)) / (2.0 * steps), 1.0 * steps
        ends = step, step, -step, -step
    first = one_sided([part(0, 1), part(1, 2), part(2, 3)], *ends[:2])
    last = one_sided([part(-1, None), part(-2, -1), part(-3, -2)], *ends[2:])
    return arranged("gradient", xp.concat([first, inner, last + 0.0], axis).astype(x.dtype, copy=False), None, x)


def _gradient(f: Like, *varargs: Any, axis: Axis = None, edge_order: int = 1) -> Array | tuple[Array, ...]:
    x = asarray(f)
    axes = as_axes("gradient", axis, x.ndim)
    spacings = varargs * len(axes) if len(varargs) == 1 and not np.ndim(varargs[0]) else varargs or (1.0,) * len(axes)
    is_usual = edge_order in (1, 2) and len(spacings) == len(axes) > 0 and dtypes.kind_of(x.dtype) != "b"
    if not is_usual or any(x.shape[each] <= edge_order for each in axes):
        raise NotImplementedError
    x = x.astype(dtypes.floating(x.dtype), copy=False)
    found = tuple(_slopes(x, n, _steps(each, x.shape[n]), edge_order) for n, each in zip(axes, spacings, strict=True))
    return found[0] if len(found) == 1 else found


def _trapezoid(y: Like, x: "Like | None" = None, dx: Like = 1.0, axis: int = -1) -> Array:
    y = asarray(y)
    place = as_axis("trapezoid", axis, y.ndim)
    if x is not None:
        x = asarray(x)
        dx = xp.diff(x).reshape(-1, *[1] * (y.ndim - place - 1)) if x.ndim == 1 else xp.diff(x, axis=axis)
    return xp.sum(xp.multiply(dx, y[along(place, slice(1, None))] + y[along(place, slice(-1))]) / 2.0, axis)


def _interpolated(x: Array, places: Array, values: Array, left: Array, right: Array) -> Array:
    found = values[-1]
    if len(places) > 1:
        index = xp.searchsorted(places[1:-1], x, side="right").astype(indexed.address_dtype(len(places)))
        x0, x1, y0, y1 = (gathered(each, index + step) for each in (places, values) for step in (0, 1))
        slope = gathered(xp.diff(values) / xp.diff(places), index) if x.size > places.size else (y1 - y0) / (x1 - x0)
        # Beside an infinity, one end may give NaN where the other does not.
        found, other = slope * (x - x0) + y0, slope * (x - x1) + y1
        found = xp.where(xp.isnan(found), xp.where((x == x0) | (xp.isnan(other) & (y0 == y1)), y0, other), found)
        found = xp.where(xp.isnan(x), x, xp.where(x == places[-1], values[-1], found))
    return xp.where(x < places[0], left, xp.where(x > places[-1], right, found))


def _interp(
    x: Like, xp: Like, fp: Like, left: "Like | None" = None, right: "Like | None" = None, period: float | None = None
) -> Array:
    x, places, values = map(asarray, (x, xp, fp))
    is_real = "c" not in (dtypes.kind_of(x.dtype), dtypes.kind_of(places.dtype))
    if not is_real or places.ndim != 1 or places.shape != values.shape or not places.size or period == 0:
        raise NotImplementedError
    x, places = x.astype(dtypes.FLOAT64), places.astype(dtypes.FLOAT64)
    values = values.astype(dtypes.result_type(values.dtype, dtypes.FLOAT64))
    if period is not None:
        x, places, values = _one_period(x, places, values, abs(period))
        left = right = None
    ends = [values[n] if each is None else asarray(each, values.dtype) for n, each in ((0, left), (-1, right))]
    real = _interpolated(x, places, *(each.real for each in (values, *ends)))
    if dtypes.kind_of(values.dtype) != "c":
        return real
    imag = _interpolated(x, places, *(each.imag for each in (values, *ends)))
    return wrap(graph.apply("complex", real.node, imag.node), real, imag)


def _one_period(x: Array, places: Array, values: Array, period: float) -> tuple[Array, Array, Array]:
    order = xp.argsort(places := places % period)
    places, values = gathered(places, order), gathered(values, order)
    wrapped = xp.concat([places[-1:] - period, places, places[:1] + period])
    return x % period, wrapped, xp.concat([values[-1:], values, values[:1]])


def _polyval(p: Like, x: Like) -> Array:
    terms: Any = asarray(p) if holds_arrays(p) else np.asarray(p)
    if isinstance(x, np.poly1d) or not terms.ndim or not dtypes.is_supported(terms.dtype):
        raise NotImplementedError
    x = asarray(x)
    return functools.reduce(lambda total, term: total * x + term, terms, xp.zeros_like(x))


def _series(module: str, x: Like, c: Like, tensor: bool = True) -> Any:
    """NumPy's own recurrences use only operators on `x`."""
    if holds_arrays(c) or np.ndim(c) != 1 or not dtypes.is_supported(np.asarray(c).dtype):
        raise NotImplementedError
    (x,) = promoted(x, at_least=dtypes.floating(np.asarray(c).dtype))
    return getattr(importlib.import_module(f"numpy.polynomial.{module}"), _SERIES[module])(x, c)


def _vander(x: Like, N: int | None = None, increasing: bool = False) -> Array:
    (x,) = promoted(x, at_least=dtypes.INT64)
    if x.ndim != 1 or (count := len(x) if N is None else N) < 1:
        raise NotImplementedError
    powers = xp.cumulative_prod(xp.broadcast_to(x[:, None], (len(x), count - 1)), axis=1, include_initial=True)
    return (powers if increasing else powers[:, ::-1]).copy()


def _sinc(x: Like) -> Array:
    angle = math.pi * asarray(x)
    return xp.where(angle == 0, 1, xp.sin(angle) / xp.where(angle == 0, 1, angle))


def _unwrap(p: Like, discont: float | None = None, axis: int = -1, *, period: float = math.tau) -> Array:
    p = asarray(p)
    if dtypes.kind_of(p.dtype) != "f" or type(period) not in (int, float):
        raise NotImplementedError
    axis, half, jumps = as_axis("unwrap", axis, p.ndim), period / 2, xp.diff(p, axis=axis)
    least = (jumps + half) % period - half
    least = xp.where((least == -half) & (jumps > 0), half, least)
    corrections = xp.where(abs(jumps) < (half if discont is None else discont), 0, least - jumps)
    return xp.concat([p[along(axis, slice(1))], p[along(axis, slice(1, None))] + xp.cumsum(corrections, axis)], axis)


CURVES: dict[str, Callable[..., Any]] = {
    "gradient": _gradient,
    "trapezoid": _trapezoid,
    "interp": _interp,
    "polyval": _polyval,
    "vander": _vander,
    "sinc": _sinc,
    "unwrap": _unwrap,
    **{f"polynomial.{module}.{name}": functools.partial(_series, module) for module, name in _SERIES.items()},
}

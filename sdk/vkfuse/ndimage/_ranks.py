"""The least, the greatest or another element of each window."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray

from vkfuse.ndimage._arguments import (  # isort: skip
    Axes, Each, Out, Output, as_axes, as_border, cast, check_line, known, lead_of, per_axis, placed, real_image, warn,
)  # fmt: skip
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites.windows import HIGHEST, WINDOW_RANK
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.expressions.borders import Border
from vkfuse_plan.layout import Shape

Size = Each[int] | None


def as_element(cval: Any, dtype: DType) -> Any:
    """`cval` as C would cast it."""
    number = cval if isinstance(cval, int | np.integer) else known(cval)
    if kind_of(dtype) == "f":
        with np.errstate(over="ignore"):
            return dtype.type(number)
    return np.uint64(int(number) % 2**64 if math.isfinite(number) else 0).astype(dtype)


def ranked(x: Array, footprint: NDArray[Any], before: Shape, border: Border, cval: Any, rank: int) -> Array:
    if footprint.size == 1 and footprint.all():
        return x
    if not x.ndim:
        return ranked(x[None], footprint[None], (0,), border, cval, rank).reshape(())
    working = dtypes.working(x.dtype)
    outside = graph.constant(as_element(cval if border == "constant" else 0, working), working)
    arrays = [graph.cast(x.node, working), *([] if footprint.all() else [asarray(footprint).node])]
    (node,) = WINDOW_RANK(*arrays, outside=outside, size=footprint.shape, before=before, border=border, rank=rank)
    return wrap(node, x)


def box_extreme(x: Array, passes: list[tuple[int, int, int, Border]], cval: Any, rank: int, dtype: DType) -> Array:
    """Each pass has an axis, its taps, those before the element, and a border. Here SciPy casts only the results."""
    for axis, taps, lead, border in passes:
        is_rounded_anyway = kind_of(x.dtype) == "f" and x.dtype == dtype
        if border == "constant" and not is_rounded_anyway and as_element(cval, x.dtype).item() != known(cval):
            x = x.astype(dtypes.FLOAT64)
        size, before = [1] * x.ndim, [0] * x.ndim
        size[axis], before[axis] = taps, lead
        x = cast(ranked(x, np.ones(size, bool), tuple(before), border, cval, rank), dtype)
    return x


def as_footprint(size: Size, footprint: "Like | None", count: int) -> NDArray[np.bool_]:
    if footprint is not None:
        if size is not None:
            warn("ignoring size because footprint is set")
        return np.asarray(footprint).astype(bool)
    if size is None:
        raise RuntimeError("ndimage: give a size or a footprint")
    return np.broadcast_to(True, [max(int(n), 0) for n in per_axis("size", size, count)])


def extreme(
    x: Array, size: Size, footprint: "Like | None", output: Out, mode: Each[str], cval: Like, origin: Each[int],
    axes: Axes, rank: int, *, is_flipped: bool = False,
) -> Array:  # fmt: skip
    out, chosen = Output(output, x), as_axes(axes, x.ndim)
    taps = as_footprint(size, footprint, len(chosen))
    if footprint is not None and not taps.any():
        raise ValueError("ndimage: the footprint must have some true element")
    if footprint is not None and not taps.all():
        window = placed("footprint", taps, origin, chosen, x.ndim, is_flipped=is_flipped)
        return out.deliver(ranked(x, *window, as_border(mode), cval, rank))
    given = {"footprint's shape": taps.shape, "origin": origin, "mode": mode}
    passes = [
        (axis, n, lead_of(shift, n, is_flipped=is_flipped), as_border(border))
        for axis, n, shift, border in zip(
            chosen, *(per_axis(*each, len(chosen)) for each in given.items()), strict=True
        )
        if n > 1
    ]
    return out.deliver(box_extreme(x, passes, cval, rank, out.carried))


def minimum_filter(
    input: Like, size: Size = None, footprint: "Like | None" = None, output: Out = None, mode: Each[str] = "reflect",
    cval: Like = 0.0, origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    return extreme(real_image(input), size, footprint, output, mode, cval, origin, axes, 0)


def maximum_filter(
    input: Like, size: Size = None, footprint: "Like | None" = None, output: Out = None, mode: Each[str] = "reflect",
    cval: Like = 0.0, origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    return extreme(real_image(input), size, footprint, output, mode, cval, origin, axes, HIGHEST)


def minimum_filter1d(
    input: Like, size: int, axis: int = -1, output: Out = None, mode: str = "reflect", cval: Like = 0.0, origin: int = 0
) -> Array:
    check_line(size, origin, mode)
    return minimum_filter(input, size, None, output, mode, cval, origin, axes=(axis,))


def maximum_filter1d(
    input: Like, size: int, axis: int = -1, output: Out = None, mode: str = "reflect", cval: Like = 0.0, origin: int = 0
) -> Array:
    check_line(size, origin, mode)
    return maximum_filter(input, size, None, output, mode, cval, origin, axes=(axis,))


def _rank_filter(
    input: Like, rank_among: Callable[[int], int], size: Size, footprint: "Like | None", output: Out, mode: Each[str],
    cval: Like, origin: Each[int], axes: Axes,
) -> Array:  # fmt: skip
    chosen = as_axes(axes, (x := real_image(input)).ndim)
    taps, before = placed("footprint", as_footprint(size, footprint, len(chosen)), origin, chosen, x.ndim)
    count = int(np.count_nonzero(taps))
    if not -count <= (rank := rank_among(count)) < count:
        raise RuntimeError(f"ndimage: a footprint of {count} elements has no rank {rank}")
    if (rank := rank % count) not in (0, count - 1):
        return Output(output, x).deliver(ranked(x, taps, before, as_border(mode), cval, rank))
    if not isinstance(mode, str):
        modes = dict(zip(chosen, per_axis("mode", mode, len(chosen)), strict=True))
        mode = [modes.get(axis, "constant") for axis in range(x.ndim)]
    origins = [lead - n // 2 for lead, n in zip(before, taps.shape, strict=True)]
    return extreme(x, None, taps, output, mode, cval, origins, None, HIGHEST if rank else 0)


def rank_filter(
    input: Like, rank: int, size: Size = None, footprint: "Like | None" = None, output: Out = None,
    mode: Each[str] = "reflect", cval: Like = 0.0, origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """Element `rank` of each sorted window. A negative one counts from the end."""
    return _rank_filter(input, lambda _: operator.index(rank), size, footprint, output, mode, cval, origin, axes)


def median_filter(
    input: Like, size: Size = None, footprint: "Like | None" = None, output: Out = None, mode: Each[str] = "reflect",
    cval: Like = 0.0, origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """Of an even number of elements, the greater of the middle two."""
    return _rank_filter(input, lambda count: count // 2, size, footprint, output, mode, cval, origin, axes)


def percentile_filter(
    input: Like, percentile: float, size: Size = None, footprint: "Like | None" = None, output: Out = None,
    mode: Each[str] = "reflect", cval: Like = 0.0, origin: Each[int] = 0, *, axes: Axes = None,
) -> Array:  # fmt: skip
    """The element that `percentile` per cent of each sorted window precede. A negative one counts from 100."""
    if not -100 <= (share := known(percentile)) <= 100:
        raise RuntimeError(f"ndimage: a percentile must be from -100 to 100, not {share}")

    def rank_among(count: int) -> int:
        return min(int(count * (share + 100 * (share < 0)) / 100), count - 1)

    return _rank_filter(input, rank_among, size, footprint, output, mode, cval, origin, axes)

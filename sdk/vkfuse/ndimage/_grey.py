"""Morphology of grey images."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._functions import namespace as xp

from vkfuse.ndimage._arguments import (  # isort: skip
    Axes, Each, Out, Output, as_border, as_table, cast, if_array, placed, real_image, warn,
)  # fmt: skip
from vkfuse.ndimage._ranks import Size, as_element, extreme
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites.windows import HIGHEST, extremes
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.expressions import borders


class _Element(NamedTuple):
    """A structuring element, and how it meets the image."""

    size: Size
    footprint: "Like | None"
    structure: "Like | None"
    mode: Each[str]
    cval: Like
    origin: Each[int]
    axes: Axes

    def eroded(self, x: Array, output: Out = None) -> Array:
        return self._applied(x, output, grows=False)

    def dilated(self, x: Array, output: Out = None) -> Array:
        return self._applied(x, output, grows=True)

    def twice(self, x: Array, output: Out, *, grows_first: bool) -> Array:
        """Between the two steps SciPy keeps a bool as a whole byte, which a `structure` may take past 1."""
        between = self._applied(x, Output(None, x).carried, grows=grows_first)
        return self._applied(between, x.dtype if output is None else output, grows=not grows_first)

    def _applied(self, x: Array, output: Out, *, grows: bool) -> Array:
        size, footprint, structure, mode, cval, origin, axes = self
        if structure is not None:
            return Output(output, x).deliver(self._with_heights(x, grows=grows))
        if size is None and footprint is None:
            raise ValueError("ndimage: give a size, a footprint or a structure")
        return extreme(x, size, footprint, output, mode, cval, origin, axes, HIGHEST * grows, is_flipped=grows)

    def _with_heights(self, x: Array, *, grows: bool) -> Array:
        """SciPy adds the first height in float64, and the others in the image's dtype, where they may wrap round."""
        place = functools.partial(placed, origin=self.origin, axes=self.axes, rank=x.ndim, is_flipped=grows)
        heights, before = place("structure", asarray(as_table(self.structure), dtypes.FLOAT64))
        taps = (
            np.ones(heights.shape, bool)
            if self.footprint is None
            else place("footprint", np.asarray(self.footprint) != 0)[0]
        )
        if taps.shape != heights.shape or not taps.any():
            raise ValueError("ndimage: the footprint must have some true element and the structure's shape")
        if not x.size:
            return x
        dtype = np.dtype(np.uint8) if x.dtype == dtypes.BOOL else dtypes.working(x.dtype)
        outside, heights = graph.constant(as_element(self.cval, dtype), dtype), heights if grows else -heights
        node = borders.windows(graph.cast(x.node, dtype), taps.shape, before, as_border(self.mode), outside)
        windows, first = wrap(node, x), tuple(np.argwhere(taps)[0].tolist())
        found: Array = windows[(..., *first)].astype(dtypes.FLOAT64) + heights[first]
        (later := taps.copy())[first] = False
        if not later.any():
            return found
        terms = xp.where(later, windows + cast(heights, dtype), dtype.type(extremes(dtype)[not grows]))
        reduce, join = (xp.max, xp.maximum) if grows else (xp.nanmin if kind_of(dtype) == "f" else xp.min, xp.fmin)
        found = join(found, reduce(terms, axis=tuple(range(x.ndim, 2 * x.ndim))))
        return found


def _operation(formula: Callable[[_Element, Array, Out], Array]) -> Callable[..., Array]:
    """They all take the same arguments."""

    def operation(
        input: Like, size: Size = None, footprint: "Like | None" = None, structure: "Like | None" = None,
        output: Out = None, mode: Each[str] = "reflect", cval: Like = 0.0, origin: Each[int] = 0, *, axes: Axes = None,
    ) -> Array:  # fmt: skip
        if size is not None and footprint is not None:
            warn("ignoring size because footprint is set")
            size = None
        return formula(_Element(size, footprint, structure, mode, cval, origin, axes), real_image(input), output)

    operation.__name__ = operation.__qualname__ = formula.__name__
    operation.__doc__ = formula.__doc__
    return operation


def _difference(a: Array, b: Array) -> Array:
    return a ^ b if a.dtype == b.dtype == dtypes.BOOL else a - b


@_operation
def grey_erosion(element: _Element, x: Array, output: Out) -> Array:
    """The least of each window, after `structure` is subtracted."""
    return element.eroded(x, output)


@_operation
def grey_dilation(element: _Element, x: Array, output: Out) -> Array:
    """The greatest of each mirrored window, after `structure` is added."""
    return element.dilated(x, output)


@_operation
def grey_opening(element: _Element, x: Array, output: Out) -> Array:
    """An erosion, then a dilation."""
    return element.twice(x, output, grows_first=False)


@_operation
def grey_closing(element: _Element, x: Array, output: Out) -> Array:
    """A dilation, then an erosion."""
    return element.twice(x, output, grows_first=True)


@_operation
def morphological_gradient(element: _Element, x: Array, output: Out) -> Array:
    """The dilation less the erosion."""
    out = Output(if_array(output), x)
    return out.deliver(_difference(element.dilated(x), element.eroded(x, out.dtype)))


@_operation
def morphological_laplace(element: _Element, x: Array, output: Out) -> Array:
    """The dilation and the erosion, less twice the image."""
    out = Output(if_array(output), x)
    return out.deliver(element.dilated(x) + element.eroded(x, out.dtype) - x - x)


@_operation
def white_tophat(element: _Element, x: Array, output: Out) -> Array:
    """The image less its opening."""
    out = Output(output, x)
    return out.deliver(_difference(x, element.twice(x, out.dtype, grows_first=False)))


@_operation
def black_tophat(element: _Element, x: Array, output: Out) -> Array:
    """The closing less the image."""
    out = Output(output, x)
    return out.deliver(_difference(element.twice(x, out.dtype, grows_first=True), x))

"""SciPy's conventions for images, `output`, `axes`, `mode` and `origin`, with the exceptions that it raises."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike, NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._client.replies import level_of_user
from vkfuse._conversion import asarray
from vkfuse._core.trees import leaves_of
from vkfuse._numpy.outputs import deliver
from vkfuse._traced_numbers import LiveNumber
from vkfuse_plan import dtypes, graph
from vkfuse_plan.composites.windows import truncated_to
from vkfuse_plan.dtypes import DType, kind_of
from vkfuse_plan.expressions.borders import Border
from vkfuse_plan.layout import Shape

T = TypeVar("T")
# One for all axes, or one for each.
Each: TypeAlias = T | Sequence[T]
Axes: TypeAlias = int | Sequence[int] | None
Out: TypeAlias = Array | NDArray[Any] | DTypeLike | None
# Values that are in this process, or in the daemon.
Table: TypeAlias = Array | NDArray[Any]

_BORDERS: dict[str, Border] = {
    "reflect": "reflect", "grid-mirror": "reflect", "mirror": "mirror", "nearest": "nearest", "wrap": "wrap",
    "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip


def as_table(values: Any) -> Table:
    """Python's floats are float64, as in SciPy."""
    if isinstance(values, list | tuple) and any(isinstance(each, Array) for each in leaves_of(values)):
        return asarray(values, dtypes.FLOAT64)
    return values if isinstance(values, Array) else np.asarray(values)


def as_image(input: Like) -> Array:
    return asarray(input if isinstance(input, np.ndarray) else as_table(input))


def real_image(input: Like) -> Array:
    x = as_image(input)
    if kind_of(x.dtype) == "c":
        raise TypeError(f"ndimage: complex numbers have no order, so this filter cannot take {x.dtype}")
    return x


def known(value: Any) -> float:
    """A number that shapes the work. `jit` traces again for each value of it."""
    pinned = value.tracer.pinned(value.number) if isinstance(value, LiveNumber) else None
    return float(value if pinned is None else pinned)


def is_one(value: Any) -> bool:
    return isinstance(value, str | int | float | None) or (
        not value.ndim if isinstance(value, Array) else not np.iterable(value)
    )


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    values = [value] * count if is_one(value) else list(value)
    if len(values) != count:
        raise RuntimeError(f"ndimage: {name} must be one value or one for each of {count} axes, not {len(values)}")
    return values


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axes is None else normalize_axis_tuple(axes, rank, "axes")


def as_border(mode: Each[str]) -> Border:
    if not isinstance(mode, str):
        raise RuntimeError(f"ndimage: only filters that go axis by axis take a sequence of modes, such as {mode!r}")
    if mode not in _BORDERS:
        raise RuntimeError(f"ndimage: boundary mode must be one of {', '.join(_BORDERS)}, not {mode!r}")
    return _BORDERS[mode]


def lead_of(origin: int, taps: int, *, is_flipped: bool = False) -> int:
    """How many taps lie before the window's own element."""
    if not 0 <= (lead := taps // 2 + operator.index(origin)) < taps:
        raise ValueError(f"ndimage: invalid origin {origin}: it must be from {-(taps // 2)} to {(taps - 1) // 2}")
    return taps - 1 - lead if is_flipped else lead


def check_line(size: int, origin: int, mode: str) -> None:
    """For a filter along one axis, which unlike the others checks these even if it has nothing to do."""
    if operator.index(size) < 1:
        raise RuntimeError(f"ndimage: a filter's size must be at least 1, not {size}")
    lead_of(origin, size)
    as_border(mode)


def placed(
    name: str, window: Any, origin: Each[int], axes: Axes, rank: int, *, is_flipped: bool = False
) -> tuple[Any, Shape]:
    """Weights or a footprint for `axes`, with all the image's axes, and the `lead_of` each."""
    chosen = as_axes(axes, rank)
    if window.ndim != len(chosen) or not window.size:
        raise RuntimeError(f"ndimage: {name} must have {len(chosen)} axes and some elements, not shape {window.shape}")
    # As in SciPy, the window's axes are in the image's order, and so are the origins if there is one for every axis.
    lengths = dict(zip(sorted(chosen), window.shape, strict=True))
    origins = dict(zip(chosen if len(chosen) < rank else lengths, per_axis("origin", origin, len(chosen)), strict=True))
    size = tuple(lengths.get(axis, 1) for axis in range(rank))
    before = tuple(lead_of(origins.get(axis, 0), taps, is_flipped=is_flipped) for axis, taps in enumerate(size))
    return (window[(slice(None, None, -1),) * window.ndim] if is_flipped else window).reshape(size), before


def warn(message: str) -> None:
    warnings.warn(f"ndimage: {message}", stacklevel=level_of_user())


def cast(x: Array, dtype: DType) -> Array:
    """As C converts: floats are truncated, and integers wrap round. SciPy takes bool for a byte."""
    if x.dtype == dtype:
        return x
    if kind_of(x.dtype) == "f":
        x = x.astype(truncated_to(dtype), copy=False)
    return (x.astype(np.uint8) if dtype == dtypes.BOOL else x).astype(dtype, copy=False)


class Output:
    """The dtype that `output` asks for, and the array that it may be."""

    def __init__(self, output: Out, x: Array, shape: Shape | None = None, *, is_complex: bool = False) -> None:
        self._array = output if isinstance(output, Array | np.ndarray) else None
        shape, is_complex = x.shape if shape is None else shape, is_complex or kind_of(x.dtype) == "c"
        if self._array is not None and self._array.shape != shape:
            raise RuntimeError(f"ndimage: output must have shape {shape}, not {self._array.shape}")
        given = x.dtype if output is None else output.dtype if isinstance(output, Array | np.ndarray) else output
        self.dtype = dtypes.supported(given)
        if is_complex and kind_of(self.dtype) != "c":
            if self._array is not None or isinstance(output, str):
                raise RuntimeError(f"ndimage: output must have a complex dtype, not {self.dtype}")
            if output is not None:
                warn("promoting the dtype of output to complex")
            self.dtype = np.promote_types(dtypes.usual(self.dtype), np.complex64)

    @property
    def carried(self) -> DType:
        """What a filter stores between its passes."""
        return np.dtype(np.uint8) if self.dtype == dtypes.BOOL else dtypes.working(self.dtype)

    def deliver(self, result: Array) -> Array:
        """If `output` is NumPy's array, that is what this returns."""
        result = cast(result, self.dtype)
        found: Array = result.copy() if self._array is None else deliver("ndimage", result, self._array, "unsafe")
        return found


def if_array(output: Out) -> Out:
    """For the functions in which SciPy ignores an `output` that is only a dtype."""
    return output if isinstance(output, Array | np.ndarray) else None


def joined(real: Array, imag: Array) -> Array:
    return wrap(graph.apply("complex", real.node, imag.node), real, imag)


def by_parts(function: Callable[[Array, Any, DType], Array], x: Array, cval: Any, dtype: DType) -> Array:
    """`function(x, cval, dtype)`, which is linear and takes only real numbers."""
    if kind_of(x.dtype) != "c" and type(cval) is not float and np.iscomplexobj(cval):
        raise ValueError(f"ndimage: a real image cannot have the complex cval {cval}")
    if kind_of(dtype) != "c":
        return function(x, cval, dtype)
    part = np.finfo(dtype).dtype
    if kind_of(x.dtype) != "c":
        return function(x, cval, part).astype(dtype)
    return joined(function(x.real, cval.real, part), function(x.imag, cval.imag, part))

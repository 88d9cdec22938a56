"""Arrays as text, by NumPy's print options. Only the elements that are shown leave the daemon."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse._core.array_base import ArrayBase
from vkfuse._core.reading import read
from vkfuse_plan import graph, layout

_PREFIX = "Array("


def _is_summarized(x: ArrayBase) -> bool:
    return x.ndim > 0 and x.size > np.get_printoptions()["threshold"]


def _ends(x: ArrayBase) -> NDArray[Any]:
    """Both ends of each long axis, around one element that stands for the rest."""
    edge = max(1, np.get_printoptions()["edgeitems"])
    axes: list[tuple[int, int]] = []
    for n, stride in zip(x.shape, layout.dense(x.shape).strides, strict=True):
        axes += [(2, (n - edge) * stride), (edge, stride)] if n > 2 * edge else [(n, stride)]
    chosen = layout.strided([n for n, _ in axes], [stride for _, stride in axes])
    shown = x if chosen.shape == x.shape else ArrayBase(graph.view(x.node, chosen), x.born)
    ends = read(shown).reshape([min(n, 2 * edge) for n in x.shape])
    for axis, n in enumerate(x.shape):
        if n > 2 * edge:
            ends = np.insert(ends, edge, 0, axis)
    return ends


def as_str(x: ArrayBase) -> str:
    return np.array2string(_ends(x), threshold=0) if _is_summarized(x) else str(read(x))


def _as_numpys_repr(x: ArrayBase) -> str:
    if not _is_summarized(x):
        return repr(read(x)[()] if x.is_scalar else read(x))
    ends = _ends(x)
    with np.printoptions(threshold=0):
        return repr(ends).replace(f"shape={ends.shape}", f"shape={x.shape}")


def as_repr(x: ArrayBase) -> str:
    if x.follows_numpy:
        return _as_numpys_repr(x)
    is_summarized = _is_summarized(x)
    values, threshold = (_ends(x), 0) if is_summarized else (read(x), None)
    text = _PREFIX + np.array2string(values, separator=", ", prefix=_PREFIX, suffix=")", threshold=threshold) + ","
    shape = f"shape={x.shape}, " if is_summarized or (x.size == 0 and x.shape != (0,)) else ""
    details = f"{shape}dtype={x.dtype})"
    fits = len(text.rpartition("\n")[2]) + 1 + len(details) <= np.get_printoptions()["linewidth"]
    return text + (" " if fits else "\n" + " " * len(_PREFIX)) + details

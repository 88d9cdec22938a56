"""NumPy's histograms. NumPy works out the edges, and the daemon finds each value's bin and adds up.

Each function has NumPy's parameters, and raises NotImplementedError for a case that it leaves to NumPy.
"""

import functools
import math
from collections.abc import Callable, Sequence, Sized
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import as_array, asarray, in_usual_dtype, promoted
from vkfuse._core import tape
from vkfuse._core.reading import read
from vkfuse._core.to_host.host_reads import computed_by
from vkfuse._core.trees import leaves_of, mapped_in_sequences
from vkfuse._functions import namespace as xp
from vkfuse._functions.sorting import gathered
from vkfuse_plan import dtypes, graph
from vkfuse_plan.expressions import indexed

# Up to here, float32's rounding moves a value by less than a quarter of a bin.
_MAX_EVEN_BINS = 1 << 19


def _beside(edges: NDArray[Any], x: Array) -> Array:
    """Edges that float32 holds exactly need not take narrow values to float64, which not every GPU has."""
    with np.errstate(over="ignore"):
        narrow = edges.astype(dtypes.FLOAT32)
    return asarray(narrow if np.can_cast(x.dtype, dtypes.FLOAT32) and np.array_equal(narrow, edges) else edges)


def _is_unsorted(x: Array) -> Array:
    """NaN sorts last."""
    return xp.any(~((x[:-1] <= x[1:]) | xp.isnan(x[1:])))


def _digitize(x: Like, bins: Like, right: bool = False) -> Array:
    edges = bins if isinstance(bins, Array) else np.asarray(bins)
    x = as_array(x, edges)
    if edges.ndim != 1 or "c" in (dtypes.kind_of(x.dtype), dtypes.kind_of(edges.dtype)):
        raise NotImplementedError
    search = functools.partial(xp.searchsorted, side="left" if right else "right")
    if not isinstance(edges, Array):
        if not np.all(edges[:-1] <= edges[1:]):
            raise NotImplementedError
        return search(_beside(edges, x), x)
    falls = _is_unsorted(edges)
    found = search(xp.where(falls, edges[::-1], edges), x)
    found = xp.where(falls, edges.size - found, found)
    return wrap(graph.checked(found.node, (falls & _is_unsorted(edges[::-1])).node, "unordered_edges"), found)


def _bins_a_unit(edges: NDArray[Any], dtype: dtypes.DType) -> float | None:
    """None unless a product with this finds a value's bin or its neighbour."""
    count, span = edges.size - 1, float(edges[-1]) - float(edges[0])
    if dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or count > _MAX_EVEN_BINS or not 1e-30 < span < 1e30:
        return None
    places = (edges.astype(np.float64) - float(edges[0])) * (count / span)
    return count / span if np.abs(places - np.arange(count + 1)).max() < 0.25 else None


def _bins_of(x: Array, edges: NDArray[Any]) -> tuple[Array, Array]:
    """Each value's bin, and whether it is in one at all. The last bin holds its upper edge."""
    x, table = promoted(x, _beside(edges, x))
    first, last, final = table[0], table[-1], edges.size - 2
    is_inside = (x >= first) & (x <= last)
    if (scale := _bins_a_unit(edges, x.dtype)) is None:
        return xp.searchsorted(table[1:-1], x, side="right"), is_inside
    near = xp.minimum(xp.where(is_inside, (x - first) * scale, 0).astype(dtypes.INT32), final)
    return near - (x < gathered(table, near)) + ((x >= gathered(table, near + 1)) & (near < final)), is_inside


def _totals(columns: Sequence[Array], edges: Sequence[NDArray[Any]], weights: Array | None) -> Array:
    shape = tuple(each.size - 1 for each in edges)
    if not 0 < (size := math.prod(shape)) < 1 << 62:
        raise NotImplementedError
    found = list(map(_bins_of, columns, edges))
    address = found[0][0].astype(indexed.address_dtype(size), copy=False)
    for (place, _), n in zip(found[1:], shape[1:], strict=True):
        address = address * n + place.astype(address.dtype, copy=False)
    address = xp.where(functools.reduce(xp.logical_and, [is_inside for _, is_inside in found]), address, -1)
    added = asarray(1) if weights is None else weights
    node = indexed.put(graph.full((size,), 0, added.dtype), address.node, added.node, "add")
    return wrap(graph.reshape(node, shape), address, added)


def _on_host(value: Any) -> Any:
    """A count of bins, edges or a range."""
    return mapped_in_sequences(lambda each: in_usual_dtype(read(each)[()] if isinstance(each, Array) else each), value)


def _real_values(a: Like) -> Array:
    x: Array = in_usual_dtype(asarray(a))
    if dtypes.kind_of(x.dtype) in "bc" or x.size == 0:
        raise NotImplementedError
    return x


def _ends(x: Array, bins: Any, bounds: Any) -> NDArray[Any]:
    """All that NumPy has to see of `x` to choose the edges. It waits, unless the range or the edges are given."""
    return read(xp.stack([x.min(), x.max()])) if bounds is None and np.ndim(bins) == 0 else np.empty(0, x.dtype)


def _with_edges_from(name: str, results: Sequence[Array], *sources: Any) -> None:
    """A gradient may reach the weights, but not through edges that NumPy has made."""
    nodes = [each.node for each in leaves_of(sources) if isinstance(each, Array) and tape.is_followed(each.node)]
    for each in results if nodes else ():
        each.node = computed_by(f"numpy.{name}", each.node, nodes)


def _edges(x: Array, bins: Any, bounds: Any) -> tuple[NDArray[Any], list[Any]]:
    """With what they were made from."""
    if isinstance(bins, str):
        raise NotImplementedError
    ends = _ends(x, bins, bounds)
    return np.histogram_bin_edges(ends, _on_host(bins), _on_host(bounds)), [x if ends.size else None, bins, bounds]


def _histogram_bin_edges(a: Like, bins: Any = 10, range: Any = None) -> Array:
    edges, sources = _edges(_real_values(a), bins, range)
    _with_edges_from("histogram_bin_edges", [found := asarray(edges)], sources)
    return found


def _histogram(
    a: Like, bins: Any = 10, range: Any = None, density: bool | None = None, weights: "Like | None" = None
) -> tuple[Array, Array]:
    x, shares = _real_values(a), None if weights is None else asarray(weights)
    if shares is not None and (shares.shape != x.shape or shares.dtype == dtypes.BOOL):
        raise NotImplementedError
    edges, sources = _edges(x, bins, range)
    counts = _totals([x], [edges], shares)
    found = counts / np.diff(edges).astype(dtypes.FLOAT64) / counts.sum() if density else counts, asarray(edges)
    _with_edges_from("histogram", found, sources)
    return found


def _histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: "Like | None" = None
) -> tuple[Array, list[Array]]:
    if isinstance(sample, Array | np.ndarray) and sample.ndim == 2:
        columns = list(asarray(sample).T)
    else:
        columns = promoted(*sample) if len(sample) and np.ndim(sample[0]) else [asarray(sample)]
    columns, count = list(map(_real_values, columns)), len(columns)
    shares = None if weights is None else asarray(weights)
    all_bins, all_bounds = (
        list(bins) if np.iterable(bins) else [bins] * count,
        [None] * count if range is None else range,
    )
    shapes = {each.shape for each in (*columns, shares) if each is not None}
    if len(shapes) != 1 or columns[0].ndim != 1 or not len(all_bins) == len(all_bounds) == count:
        raise NotImplementedError
    if shares is not None and dtypes.kind_of(shares.dtype) == "c":
        raise NotImplementedError
    edges, sources = [], []
    for x, each, bounds in zip(columns, all_bins, all_bounds, strict=True):
        ends = _ends(x, each := _on_host(each), bounds)
        edges.append(np.histogramdd(ends[:, None], [each], [_on_host(bounds)])[1][0])
        sources.append(x if ends.size else None)
    totals = _totals(columns, edges, None if shares is None else shares.astype(dtypes.FLOAT64)).astype(dtypes.FLOAT64)
    if density:
        totals = functools.reduce(xp.divide, np.ix_(*map(np.diff, edges)), totals) / totals.sum()
    found = list(map(asarray, edges))
    _with_edges_from("histogramdd", [totals, *found], sources, bins, range)
    return totals, found


def _histogram2d(
    x: Like, y: Like, bins: Any = 10, range: Any = None, density: bool | None = None, weights: "Like | None" = None
) -> tuple[Array, Array, Array]:
    is_shared = np.iterable(bins) and len(cast(Sized, bins)) not in (1, 2)
    totals, (across, along) = _histogramdd([x, y], [bins, bins] if is_shared else bins, range, density, weights)
    return totals, across, along


HISTOGRAMS: dict[str, Callable[..., Any]] = {
    "digitize": _digitize,
    "histogram": _histogram,
    "histogram_bin_edges": _histogram_bin_edges,
    "histogram2d": _histogram2d,
    "histogramdd": _histogramdd,
}

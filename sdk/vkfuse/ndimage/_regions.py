"""Sums and moments of an image's labelled regions."""

from vkfuse._array import Array, Like, wrap
from vkfuse._functions import namespace as xp
from vkfuse.ndimage._arguments import as_image
from vkfuse_plan import dtypes
from vkfuse_plan.expressions import indexed


class _Regions:
    """Those with the labels in `index`. Without that, all labelled elements are one, and without labels all are."""

    def __init__(self, input: Like, labels: "Like | None", index: "Like | None") -> None:
        self.x, tags = xp.broadcast_arrays(as_image(input), as_image(True if labels is None else labels))
        self._slots = None
        if labels is None or index is None or not (wanted := as_image(index)).ndim:
            self._is_in = tags > 0 if labels is None or index is None else tags == wanted
            return
        self._order = xp.sort(wanted.reshape(-1))
        self._asked, slots = xp.searchsorted(self._order, wanted), xp.searchsorted(self._order, tags)
        self._is_in = xp.searchsorted(self._order, tags, side="right") > slots
        self._slots, self.x = slots, self.x.astype(dtypes.FLOAT64)

    def _sums(self, values: Array) -> Array:
        """In the order of their labels."""
        if self._slots is None:
            return xp.where(self._is_in, values, xp.zeros((), values.dtype)).sum()
        sums, address = xp.zeros(self._order.shape, values.dtype), xp.where(self._is_in, self._slots, -1)
        if not (sums.size and values.size):
            return sums
        return wrap(indexed.put(sums.node, address.node, values.node, "add"), values, address)

    def _means(self, values: Array) -> Array:
        return self._sums(values) / self._sums(xp.ones(values.shape, dtypes.INT64)).astype(dtypes.FLOAT64)

    def _as_asked(self, values: Array) -> Array:
        return values if self._slots is None else values[self._asked]

    def sum(self) -> Array:
        return self._as_asked(self._sums(self.x))

    def mean(self) -> Array:
        return self._as_asked(self._means(self.x))

    def variance(self) -> Array:
        means = self._means(self.x)
        if self._slots is not None and means.size:
            means = means[xp.where(self._is_in, self._slots, 0)]
        apart = self.x - means if means.size else self.x
        return self._as_asked(self._means(xp.real(apart * xp.conj(apart))))


def sum_labels(input: Like, labels: "Like | None" = None, index: "Like | None" = None) -> Array:
    return _Regions(input, labels, index).sum()


def mean(input: Like, labels: "Like | None" = None, index: "Like | None" = None) -> Array:
    return _Regions(input, labels, index).mean()


def variance(input: Like, labels: "Like | None" = None, index: "Like | None" = None) -> Array:
    return _Regions(input, labels, index).variance()


def standard_deviation(input: Like, labels: "Like | None" = None, index: "Like | None" = None) -> Array:
    return xp.sqrt(variance(input, labels, index))

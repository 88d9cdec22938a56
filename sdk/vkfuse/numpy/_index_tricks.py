"""`mgrid`, `ogrid`, `r_` and `c_`."""

from typing import Any

import numpy as np

from vkfuse._array import Array, following_numpy
from vkfuse._conversion import NotNumbers, asarray, holds_arrays, with_numpys_dtypes
from vkfuse._functions import namespace as xp
from vkfuse._numpy.creation import grids
from vkfuse._numpy.host import through_host
from vkfuse.numpy._calls import as_numpys, operands_of, uploaded
from vkfuse_plan import dtypes


def _with_known_bounds(item: Any) -> Any:
    return slice(*map(as_numpys, (item.start, item.stop, item.step))) if isinstance(item, slice) else item


class _Grid:
    """NumPy counts out each axis, and the daemon spreads them over the grid."""

    def __init__(self, *, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple | list):
            return uploaded(np.ogrid[_with_known_bounds(key)])
        lines = np.ogrid[tuple(map(_with_known_bounds, key))]
        if self.sparse:
            return uploaded(lines)
        return following_numpy(xp.stack(grids([asarray(each.ravel()) for each in lines], sparse=False)))


class _Concatenator:
    """`layout` is the axis, the least rank of an item, and where the axes of one that has a lower rank go."""

    def __init__(self, original: Any, layout: tuple[int, int, int]) -> None:
        self._original, self._layout = original, layout

    def __getitem__(self, key: Any) -> Any:
        items = tuple(map(_with_known_bounds, key if isinstance(key, tuple) else (key,)))
        if not holds_arrays(items):
            return uploaded(self._original[items])
        try:
            return following_numpy(with_numpys_dtypes(self._joined, items))
        except (NotImplementedError, NotNumbers):
            return following_numpy(
                through_host(self._original.__getitem__, [items], {}, lacking=None, takes_masks=True)
            )

    def _joined(self, items: tuple[Any, ...]) -> Array:
        axis, rank, place = self._layout
        if isinstance(directive := items[0], str) and directive not in ("r", "c"):
            numbers = [int(each) for each in directive.split(",")]
            items, (axis, rank, place) = items[1:], [*numbers, *self._layout[len(numbers) :]]
        if operands_of(items) == "foreign" or any(isinstance(each, str) for each in items):
            raise NotImplementedError
        items = tuple(np.r_[each] if isinstance(each, slice) else each for each in items)
        parts = [each if type(each) in (int, float, complex) else asarray(each) for each in items]
        dtype = dtypes.result_type(*{each.dtype if isinstance(each, Array) else type(each): 0 for each in parts})
        return xp.concat([_raised(asarray(each, dtype), rank, place) for each in parts], axis)

    def __len__(self) -> int:
        return 0


def _raised(x: Array, rank: int, place: int) -> Array:
    missing = max(0, rank - x.ndim)
    before = min(place if place >= 0 else place + missing + 1, missing)
    return x.reshape(*[1] * before, *x.shape, *[1] * (missing - before))


NAMES = {
    "mgrid": _Grid(sparse=False),
    "ogrid": _Grid(sparse=True),
    "r_": _Concatenator(np.r_, (0, 1, -1)),
    "c_": _Concatenator(np.c_, (-1, 2, 0)),
}

"""NumPy's advanced indexing: integer arrays and masks among slices.

The slices become a view with the indexed axes in front. What is left is a gather or a scatter on those axes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from vkfuse._array import Array, Like, fitted, view_of, wrap, wrap_in_order
from vkfuse._conversion import as_operand, asarray, leaf_types, on_host
from vkfuse._core import counts, memory_order, selections, views
from vkfuse._core.array_base import Alias, Source
from vkfuse._core.basic_indexing import Index, along, as_axis, out_of_bounds, select
from vkfuse._core.live_nodes import are_equal, is_live
from vkfuse._core.sizes import INTS, as_index
from vkfuse._core.tracing import tracing
from vkfuse._core.trees import leaves_of
from vkfuse._functions.elementwise import clip, divmod
from vkfuse._functions.live_slices import LiveSlice, has_live_bound, live_slice
from vkfuse._functions.shapes import broadcast_shapes, ravel
from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout, Shape

IndexArray: TypeAlias = Array | NDArray[Any]
Mode: TypeAlias = Literal["raise", "wrap", "clip"]

# Going through all rows takes less than waiting for their count if they are this short, or this few elements in all.
_SHORT_ROW, _FEW_ELEMENTS = 16, 1 << 20


class _Pick(NamedTuple):
    """An integer array or a mask, and the first axis that it indexes, as the user counts them."""

    array: IndexArray
    axis: int
    is_checked: bool = False

    @property
    def is_mask(self) -> bool:
        return dtypes.kind_of(self.array.dtype) == "b"


class _Selection(NamedTuple):
    # The slices of the key applied, with the axes that `picks` index in front.
    within: Layout
    picks: list[_Pick]
    # How many of the other axes stand before the picked ones in the result.
    place: int


def _index_array(index: Any) -> IndexArray:
    """Values that are known on the host stay there, to be checked at once."""
    if type(index) is not Array and isinstance(index, list | tuple) and Array in leaf_types(index):
        index = asarray(index)
    if isinstance(index, Array):
        known = index.node.attr
        array = np.asarray(known) if isinstance(known, np.generic) else index
    else:
        try:
            array = on_host(index)
        except TypeError as error:
            raise IndexError(f"{index!r:.60} is not an index: {error}") from None
        if array.size == 0 and not isinstance(index, np.ndarray):
            return array.astype(np.intp)
    if dtypes.kind_of(array.dtype) not in "biu":
        raise IndexError(
            f"only integers, slices, ..., None and arrays of integers or bools are valid indices, not {array.dtype}"
        )
    return array


def _is_integer_scalar(index: object) -> bool:
    return type(index) is Array and index.is_scalar and dtypes.kind_of(index.dtype) in "iu"


def _normal(index: Any) -> Any:
    if type(index) is Array and not index.is_scalar:
        return _index_array(index)
    if index is None or index is Ellipsis or isinstance(index, slice | LiveSlice):
        return live_slice(index) if type(index) is slice and has_live_bound(index) else index
    if _is_integer_scalar(index) and isinstance(index.node.attr, np.integer):
        return int(index.node.attr)
    is_integer = (
        hasattr(index, "__index__") and not hasattr(index, "__len__") and not isinstance(index, bool | np.bool_)
    )
    return as_index(index) if is_integer else _index_array(index)


def _is_array(index: object) -> bool:
    return isinstance(index, Array | np.ndarray)


def _is_basic(index: object) -> bool:
    return not isinstance(index, Array | np.ndarray | LiveSlice)


def _axes_taken(index: Any) -> int:
    if _is_array(index) and dtypes.kind_of(index.dtype) == "b":
        return int(index.ndim)
    return int(index is not None and index is not Ellipsis)


def _parse(shape: Shape, key: Sequence[Any]) -> _Selection:
    basic: list[Index] = []
    picks: list[_Pick] = []
    picked_axes: list[int] = []
    places: dict[int, int] = {}  # for each advanced index, the axes of the view that stand before it
    slides: list[tuple[LiveSlice, int]] = []
    axis = rank = 0
    skipped = max(0, len(shape) - sum(map(_axes_taken, key)))
    for number, index in enumerate(key):
        taken = skipped if index is Ellipsis else _axes_taken(index)
        if _is_array(index) or type(index) in INTS:
            places[number] = rank
        if _is_array(index):
            # A 0-d mask indexes a new axis of length one.
            basic += [slice(None)] * taken if taken else [None]
            picks.append(_Pick(index if taken else index.reshape(1), axis))
            picked_axes += range(rank, rank + max(taken, 1))
            rank += max(taken, 1)
        else:
            basic.append(index.from_zero() if type(index) is LiveSlice else index)
            slides += [(index, axis)] if type(index) is LiveSlice else []
            rank += 1 if index is None else 0 if type(index) in INTS else taken
        axis += taken
    view = select(shape, tuple(basic))
    within = layout.permuted(view, [*picked_axes, *(a for a in range(len(view.shape)) if a not in picked_axes)])
    lengths = iter(within.shape)
    for each in picks:
        covered = tuple(next(lengths) for _ in range(each.array.ndim if each.is_mask else 1))
        if each.is_mask and any(n not in (0, length) for n, length in zip(each.array.shape, covered, strict=True)):
            raise IndexError(
                f"a boolean index of shape {each.array.shape} does not match lengths {covered} from axis {each.axis}"
            )
    are_adjacent = bool(picks) and max(places) - min(places) + 1 == len(places)
    for index, axis in slides:  # each gets a new first axis, of all the places where it can lie
        if index.span > (n := shape[axis]):
            raise IndexError(f"jit: a slice of {index.length} has to keep its length, but axis {axis} has size {n}")
        stride = layout.dense(shape).strides[axis]
        within = layout.strided((n - index.span + 1, *within.shape), (stride, *within.strides), within.offset)
        picks.insert(0, _Pick(index.lowest(n), axis, is_checked=True))
    return _Selection(within, picks, places[min(places)] if are_adjacent else 0)


def flatnonzero(x: Like, /) -> Array:
    """The flat positions of the elements that are not zero. Waits for their number."""
    mask = asarray(x).astype(dtypes.BOOL, copy=False)
    return wrap(graph.cast(counts.positions(mask.node), dtypes.INT64), mask)


def unravelled(flat: Array, shape: Shape) -> tuple[Array, ...]:
    """The index along each axis, for flat positions that lie within `shape`."""
    found = []
    for n in shape[:0:-1]:
        flat, index = divmod(flat, max(n, 1))
        found.append(index)
    return (flat, *found[::-1])


def nonzero(x: Like, /) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, one array for each axis. Waits for their number."""
    x = asarray(x)
    if x.ndim == 0:
        raise ValueError("nonzero: takes at least one dimension: use atleast_1d(x)")
    return unravelled(flatnonzero(x), x.shape)


@overload
def where(condition: Like, /) -> tuple[Array, ...]: ...
@overload
def where(condition: Like, x1: Like, x2: Like, /) -> Array: ...
def where(condition: Like, x1: "Like | None" = None, x2: "Like | None" = None, /) -> Array | tuple[Array, ...]:
    """`x1` where `condition` holds and `x2` elsewhere. With the condition alone, `nonzero`."""
    if x1 is None or x2 is None:
        if x1 is not x2:
            raise ValueError("where: give both x1 and x2, or neither")
        return nonzero(condition)
    return wrap_in_order(graph.where(as_operand(condition), as_operand(x1, x2), as_operand(x2, x1)), condition, x1, x2)


def _checked(index: NDArray[Any], axis: int, length: int) -> Array:
    """A host index in the daemon, in as few bits as the axis allows."""
    for extreme in (int(index.min()), int(index.max())) if index.size else ():
        if not -length <= extreme < length:
            raise out_of_bounds(extreme, axis, length)
    return asarray(index, dtypes.INT32 if length < 1 << 31 else dtypes.INT64)


class _Integers(NamedTuple):
    """A selection's picks as one integer array for each axis."""

    arrays: list[Array]
    shape: Shape
    need_check: bool


def _integers(selection: _Selection) -> _Integers:
    spread: list[tuple[IndexArray, int]] = []
    for each in selection.picks:
        parts: Sequence[IndexArray] = each.array.nonzero() if each.is_mask else [each.array]
        spread += [(part, each.axis + number) for number, part in enumerate(parts)]
    try:
        shape = broadcast_shapes(*(index.shape for index, _ in spread))
    except ValueError:
        shapes = " ".join(str(index.shape) for index, _ in spread)
        raise IndexError(f"indexing arrays could not be broadcast together with shapes {shapes}") from None
    arrays = [
        index if isinstance(index, Array) else _checked(index, axis, length) if 0 not in shape else asarray(index)
        for (index, axis), length in zip(spread, selection.within.shape, strict=False)
    ]
    need_check = any(isinstance(x.array, Array) and not (x.is_mask or x.is_checked) for x in selection.picks)
    return _Integers(arrays, shape, need_check)


def _rotated(node: Node, first: int, second: int) -> Node:
    """`node` with its `first` leading axes moved behind the `second` that follow them."""
    if not (first and second):
        return node
    order = [*range(first, first + second), *range(first), *range(first + second, len(node.shape))]
    return graph.view(node, layout.permuted(layout.dense(node.shape), order))


def _lone_mask(selection: _Selection) -> IndexArray | None:
    """The mask, if it is the only array in the key."""
    (first, *others), shape = selection.picks, selection.within.shape
    return first.array if first.is_mask and not others and first.array.shape == shape[: first.array.ndim] else None


def _leading_mask(x: Array, key: Sequence[Any]) -> _Selection | None:
    """What `_parse` gives, sooner, if the key is just one of our masks and fits."""
    if len(key) != 1 or type(mask := key[0]) is not Array or mask.node.dtype != dtypes.BOOL:
        return None
    shape, covered = x.node.shape, mask.node.shape
    return (
        _Selection(layout.dense(shape), [_Pick(mask, 0)], 0) if covered and covered == shape[: len(covered)] else None
    )


def _source(parent: Array, key: tuple[Any, ...]) -> Source:
    return Source(parent, key, lambda: pick(parent, key).node, lambda node, born: store(parent, key, Array(node, born)))


def subscript(x: Array, key: Sequence[Any]) -> Array:
    """`x[key]`. An integer gives a view also if it is a result such as `y.argmax()`, whose value is not read."""
    if (selection := _leading_mask(x, key)) is not None:
        return _masked(x, key[0], selection)
    key = tuple(map(_normal, key))
    if all(map(_is_basic, key)):
        return x[key]
    picked = pick(x, key)
    if all(map(_is_integer_scalar, filter(_is_array, key))) and picked.shape:
        fixed = tuple(each.copy() if _is_array(each) else each for each in key)
        views.derive(picked, x, _source(view_of(x, layout.dense(x.shape)), fixed))
    return picked


def _is_picked_from(view: Array, x: Array, key: Sequence[Any]) -> bool:
    """Whether `view` is the very memory of `x[key]`, for a writable `x`."""

    def comparable(key: Sequence[Any]) -> list[object]:
        return [x.node if isinstance(x, Array) else object() if _is_array(x) else x for x in leaves_of(key)]

    if view.alias is None or (source := view.alias.family.source) is None:
        return False
    whole = Alias(view.alias.family, views.whole_layout(view.alias.family), True)
    return view.alias == whole and source.parent.alias == x.alias and comparable(source.key) == comparable(key)


def _compacted(place: int, rows: Node, mask: Node) -> Node:
    rows = _rotated(rows, place, len(mask.shape))
    flat = graph.reshape(rows, (mask.size, *rows.shape[len(mask.shape) :]))
    return _rotated(indexed.gather(flat, [counts.positions(mask)], check=False), 1, place)


def _can_wait_for_count(x: Array, mask: Array, rest: Shape, place: int) -> bool:
    """Work on an uncounted selection takes all rows, and its order in memory cannot depend on its length."""
    if tracing.get() is not None:
        return is_live(mask.node)
    is_in_order = not rest or (place == 0 and (len(rest) == 1 or x.element_strides is None))
    size = mask.size * math.prod(rest)
    return is_in_order and 0 < size <= max(_FEW_ELEMENTS, _SHORT_ROW * mask.size)


def _masked(x: Array, mask: Array, selection: _Selection) -> Array:
    place, rest = selection.place, selection.within.shape[mask.ndim :]
    rows = _rotated(graph.view(x.node, selection.within), mask.ndim, place)
    if not _can_wait_for_count(x, mask, rest, place):
        return _in_order(wrap(_compacted(place, rows, mask.node), x, mask), x, selection, 1)
    node = selections.select(
        rows, selections.Extent(rest[:place], mask.node, rest[place:]), functools.partial(_compacted, place)
    )
    if tracing.get() is None:
        selections.watch(node, x)
    return wrap(node, x, mask)


def _in_order(picked: Array, x: Array, selection: _Selection, rank: int) -> Array:
    within = layout.compose(selection.within, memory_order.layout_of(x)) or selection.within
    return memory_order.gathered(picked, within, rank, selection.place)


def pick(x: Array, key: Sequence[Any]) -> Array:
    """A copy of `x[key]`, for a key with an array in it."""
    selection = _parse(x.shape, key)
    if isinstance(mask := _lone_mask(selection), Array):
        return _masked(x, mask, selection)
    integers, source = _integers(selection), graph.view(x.node, selection.within)
    node = indexed.gather(source, [each.node for each in integers.arrays], check=integers.need_check)
    picked = wrap(_rotated(node, len(integers.shape), selection.place), x, *integers.arrays)
    return _in_order(picked, x, selection, len(integers.shape))


def _arranged(values: Node, picked: Shape, rest: Shape, place: int) -> Node:
    """`values` broadcast to the shape that indexing would give, then with the picked axes in front."""
    return _rotated(fitted(values, (*rest[:place], *picked, *rest[place:])), place, len(picked))


_Change: TypeAlias = Callable[[Node, Layout], Node]


def _rows_for(values: Node, mask: Node, rest: Shape, place: int) -> Node | None:
    """The values for every element of the mask, with its axes in front, if they are a selection by that mask."""
    extent = selections.extent_of(values)
    if extent is None or len(extent.after) != len(rest) - place or not are_equal(extent.mask, mask):
        return None
    wanted = (*rest[:place], 1, *rest[place:])
    fits = layout.broadcast_shapes((*extent.before, 1, *extent.after), wanted) == wanted
    rows = selections.rows(values) if fits else None
    return _arranged(rows, mask.shape, rest, place) if rows and (rest or rows.shape != mask.shape) else rows


def _choice(mask: Node, rows: Node, rank: int) -> _Change:
    column = graph.reshape(mask, mask.shape + (1,) * rank) if rank else mask
    return lambda base, at: graph.assign(base, at, graph.where(column, rows, graph.view(base, at)))


def _masked_change(selection: _Selection, mask: Node, values: Node) -> _Change:
    """Assignment through one mask. Only values with a length of their own need its count."""
    rest, place = selection.within.shape[len(mask.shape) :], selection.place
    if (rows := _rows_for(values, mask, rest, place)) is None:
        if not values.shape:
            return _choice(mask, values, len(rest))
        counted_axis = place - len(rest) - 1
        count = values.shape[counted_axis] if len(values.shape) >= -counted_axis else 1
        given = _arranged(values, (count,), rest, place)
        if count != 1:
            # A check that came with the read would take the array's values with it.
            if tracing.get() is None and (found := counts.count(mask)) != count:
                raise ValueError(ops.FAULTS["mask_count"][1].format(found=found, size=count))
            return lambda base, at: graph.assign(base, at, indexed.place(graph.view(base, at), mask, given))
        rows = graph.reshape(given, rest)
    return _choice(mask, rows, len(rest))


def _change_at_selections(selection: _Selection, values: Node, add: bool) -> _Change | None:
    """For `x[i[mask], j[mask]] = values`. The updates that the mask leaves out are passed over, not counted."""
    arrays = [each.array for each in selection.picks if not (each.is_mask or each.is_checked)]
    indices = [each.node for each in arrays if isinstance(each, Array)]
    if len(indices) != len(selection.within.shape) or 0 in selection.within.shape:
        return None
    if not all(selections.are_alike(indices[0], each) for each in indices):
        return None
    if (found := selections.all_rows([*indices, values])) is None or found[0].before or found[0].after:
        return None
    mask, (*spread, rows) = found[0].mask, found[1]
    if layout.broadcast_shapes(rows.shape, mask.shape) != mask.shape:
        return None
    spread = [graph.where(mask, each, 0) for each in spread]
    return lambda base, at: indexed.scatter(base, spread, rows, add=add, within=at, only=mask)


def store(x: Array, key: Sequence[Any], source: Array, *, add: bool = False) -> None:
    """`x[key] = source`, or `np.add.at(x, key, source)`."""
    if (selection := _leading_mask(x, key)) is None:
        key = tuple(map(_normal, key))
        if all(map(_is_basic, key)):
            x[key] = x[key] + source if add else source
            return
        if not add and _is_picked_from(source, x, key):  # the end of `x[i] += 1`
            return
        selection = _parse(x.shape, key)
    mask, values = _lone_mask(selection), graph.cast(source.node, x.dtype)
    if mask is not None and not add and (isinstance(mask, Array) or values.size == 1):
        used = [asarray(mask)]
        change = _masked_change(selection, used[0].node, values)
    elif (uncounted := _change_at_selections(selection, values, add)) is not None:
        used, change = [each for each in key if isinstance(each, Array)], uncounted
    else:
        used, shape, need_check = _integers(selection)
        nodes = [each.node for each in used]
        rows = _arranged(values, shape, selection.within.shape[len(used) :], selection.place)
        is_unique = mask is not None or all(each.is_checked for each in selection.picks)

        def change(base: Node, target: Layout) -> Node:
            return indexed.scatter(base, nodes, rows, add=add, check=need_check, unique=is_unique, within=target)

    views.write(x, selection.within, change, wrap(values, x, source, *used).born)


def _by_mode(name: str, indices: Any, length: int, mode: Mode) -> IndexArray:
    index = _index_array(indices)
    index = index.astype(dtypes.INT64) if dtypes.kind_of(index.dtype) == "b" or mode != "raise" else index
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"{name}: mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "raise" or length == 0:
        return index
    if isinstance(index, Array):
        return index % length if mode == "wrap" else clip(index, 0, length - 1)
    return np.asarray(index % length if mode == "wrap" else index.clip(0, length - 1))


def take(x: Like, indices: Like, /, axis: SupportsIndex | None = None, *, mode: Mode = "raise") -> Array:
    x = asarray(x)
    x, axis = (ravel(x), 0) if axis is None else (x, as_axis("take", axis, x.ndim))
    return pick(x, along(axis, _by_mode("take", indices, x.shape[axis], mode))).copy()


def put(x: Array, indices: Like, values: Like, /, mode: Mode = "raise") -> None:
    """`x.flat[indices] = values`."""
    x.flat[_by_mode("put", indices, x.size, mode)] = values


def _index_along(name: str, x: Array, indices: Like, axis: SupportsIndex) -> tuple[IndexArray, int]:
    index = _index_array(indices)
    if dtypes.kind_of(index.dtype) == "b":
        raise IndexError(f"{name}: indices must be integers, not bool")
    if index.ndim != x.ndim:
        raise ValueError(f"{name}: indices of shape {index.shape} must have as many dimensions as shape {x.shape}")
    return index, as_axis(name, axis, x.ndim)


def take_along_axis(x: Like, indices: Like, /, axis: SupportsIndex | None = -1) -> Array:
    x = asarray(x)
    x, axis = (ravel(x), 0) if axis is None else (x, axis)
    index, axis = _index_along("take_along_axis", x, indices, axis)
    resident = index if isinstance(index, Array) else _checked(index, axis, x.shape[axis])
    return wrap(indexed.take_along(x.node, resident.node, axis, check=resident is index), x, resident)


def put_along_axis(x: Array, indices: Like, values: Like, /, axis: SupportsIndex | None) -> None:
    if axis is None:
        return put(x, indices, values)
    index, axis = _index_along("put_along_axis", x, indices, axis)
    x[tuple(index if each == axis else line for each, line in enumerate(np.indices(x.shape, sparse=True)))] = values

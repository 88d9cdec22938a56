"""Stable sorts on NumPy's vectorised unstable one, which is several times quicker than its stable one."""

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS, kind_of
from vkfuse_providers.cpu.blocks import BLOCK_SIZE, Block, Threads, block_shape, blocks, cuts
from vkfuse_providers.cpu.expression import Bound, Values
from vkfuse_providers.cpu.turns import checkpoint

_INDEX_BITS = 32


def _keys(x: Values, order: plan.Order) -> Values:
    """Unsigned integers that ascend in the order wanted."""
    keys: Values
    if kind_of(x.dtype) == "c":
        keys = np.sort(x, axis=None).searchsorted(x).astype(np.uint64)
    else:
        unsigned = np.dtype(f"u{x.itemsize}")
        top = unsigned.type(1 << 8 * x.itemsize - 1)
        keys = x.view(unsigned)
        if kind_of(x.dtype) == "f":
            negative = (x.view(f"i{x.itemsize}") >> 8 * x.itemsize - 1).view(unsigned)
            keys = ((keys & ~top ^ negative) - negative) ^ top
        elif kind_of(x.dtype) == "i":
            keys = keys ^ top
    if order != "ascending":
        keys = ~keys
    if kind_of(x.dtype) == "f" or (kind_of(x.dtype) == "c" and order != "ascending"):
        if kind_of(x.dtype) == "c":
            keys -= 1  # the last place is for NaN alone
        keys[np.isnan(x)] = 0 if order == "largest" else np.iinfo(keys.dtype).max
    return keys


def _least(keys: Values, keep: int) -> Values:
    """The indices of the `keep` least of each row, ties by lowest index, in ascending order of index."""
    bound = np.partition(keys, keep - 1)[:, keep - 1 : keep]
    chosen = keys <= bound
    if np.count_nonzero(chosen) > keep * len(keys):
        tied = keys == bound
        spare = np.count_nonzero(chosen, axis=1, keepdims=True) - keep
        chosen &= ~tied | (np.cumsum(tied[:, ::-1], axis=1)[:, ::-1] > spare)
    index: Values = np.flatnonzero(chosen) % keys.shape[1]
    return index.reshape(-1, keep)


def _argsort(keys: Values) -> Values:
    length = keys.shape[1]
    if keys.itemsize <= 2 or length > 1 << _INDEX_BITS:
        return np.argsort(keys, kind="stable")
    if keys.itemsize == 8:
        index = np.argsort(keys)
        ordered = np.take_along_axis(keys, index, 1)
        is_new = ordered[:, 1:] != ordered[:, :-1]
        if is_new.all():
            return index
        packed = np.zeros_like(keys)
        np.cumsum(is_new, axis=1, dtype=np.uint64, out=packed[:, 1:])
    else:
        packed, index = keys.astype(np.uint64), np.arange(length)
    # With its index below it, each key or rank is unique.
    packed <<= _INDEX_BITS
    packed |= index.view(np.uint64)
    packed.sort()
    packed &= (1 << _INDEX_BITS) - 1
    return packed.view(np.int64)


def _part_length(group: plan.SortGroup) -> int:
    return max(BLOCK_SIZE, 16 * group.keep)


def sorts_values(group: plan.SortGroup) -> bool:
    """Whether it needs no indices. Complex numbers that compare equal can differ in too many ways."""
    return group.keep == group.shape[-1] and not group.gives_indices and ROWS[group.x.dtype].kind != "c"


def length_sorted_at_once(group: plan.SortGroup) -> int:
    length, part = group.shape[-1], _part_length(group)
    return min(length, max(part, length * group.keep // part))


def scratch_nbytes(group: plan.SortGroup) -> int:
    itemsize = ROWS[group.x.dtype].itemsize
    return length_sorted_at_once(group) * (2 + itemsize if sorts_values(group) else 12 + 4 * itemsize)


def _contenders(group: plan.SortGroup, x: Values) -> Values:
    """The indices of elements among which the first `keep` of each row must be, found one cached block at a time."""
    found = []
    for cut in cuts(x.shape[1], _part_length(group)):
        checkpoint()
        keys = _keys(np.ascontiguousarray(x[:, cut]), group.order)
        found.append(_least(keys, min(group.keep, keys.shape[1])) + cut.start)
    return np.concatenate(found, axis=1)


def _sort_values(x: Values, order: plan.Order, out: Values) -> None:
    """In `out` itself. NumPy's sort ascends, and puts NaN last."""
    is_float = kind_of(x.dtype) == "f"
    if order == "ascending" or (is_float and order == "largest"):
        target = out if order == "ascending" else out[:, ::-1]
        target[...] = x
        target.sort()
    else:
        flip = np.negative if is_float else np.invert
        flip(x, out=out).sort()
        flip(out, out=out)
    # Only the signs of zeros can show that the sort was not stable.
    if is_float and np.signbit(zeros := x[x == 0]).any():
        out[out == 0] = zeros


def _sorted_rows(group: plan.SortGroup, x: Values) -> Values:
    if group.keep == x.shape[1]:
        index = _argsort(_keys(x := np.ascontiguousarray(x), group.order))
    else:
        index = _contenders(group, x)
        order = _argsort(_keys(np.take_along_axis(x, index, 1), group.order))
        index = np.take_along_axis(index, order[:, : group.keep], 1)
    return index if group.gives_indices else np.take_along_axis(x, index, 1)


def sort(group: plan.SortGroup, threads: Threads, bound: Bound) -> None:
    stack, length = group.shape[:-1], group.shape[-1]
    x, out = bound.array(group.x, group.shape), bound.output(0, group.results()[0].dtype, (*stack, group.keep))

    def run(rows: Block) -> None:
        source, target = x[rows].reshape(-1, length), out[rows].reshape(-1, group.keep, copy=False)
        if sorts_values(group):
            _sort_values(source, group.order, target)
        else:
            target[...] = _sorted_rows(group, source)

    threads.each(run, blocks(stack, block_shape(stack, size=BLOCK_SIZE // length)))

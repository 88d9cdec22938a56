"""The groups that write parts of their result: assign, concat, scatter and true_positions."""

import math
from collections.abc import Iterator

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTYPES
from vkfuse_plan.layout import Layout
from vkfuse_providers.cpu.blocks import block_shape, blocks, shape_of
from vkfuse_providers.cpu.expression import Bound, Values, collapsed
from vkfuse_providers.cpu.kernels.reductions import widest
from vkfuse_providers.cpu.turns import checkpoint

# The most elements in one copy, which cannot be stopped.
_COPY_SIZE = 1 << 24
# They are sorted in one call.
_MAX_SPARSE_UPDATES = 1 << 20
# Their positions stay in the cache.
_LISTED_AT_ONCE = 1 << 16


def _copy(target: Values, source: Values) -> None:
    if target.size <= _COPY_SIZE:
        target[...] = source
        return
    for block in blocks(target.shape, block_shape(target.shape, size=_COPY_SIZE)):
        checkpoint()
        target[block] = source[block]


def _write(bound: Bound, values: plan.Load, region: Layout) -> None:
    dtype = DTYPES[values.dtype]
    strides = [stride * dtype.itemsize for stride in region.strides]
    target = np.ndarray(region.shape, dtype, bound.outputs[0], region.offset * dtype.itemsize, strides)
    _copy(target, bound.array(values, region.shape))


def _is_in_place(group: plan.AssignGroup | plan.ScatterGroup, bound: Bound) -> bool:
    return bound.inputs[group.base.operand] is bound.outputs[0]


def assign(group: plan.AssignGroup, bound: Bound) -> None:
    if not _is_in_place(group, bound):
        _copy(bound.output(0, group.base.dtype, group.shape), bound.array(group.base, group.shape))
    _write(bound, group.values, Layout(group.region, group.strides, group.offset))


def concat(group: plan.ConcatGroup, bound: Bound) -> None:
    for part, region in group.regions():
        _write(bound, part.load, region)


def _updates(group: plan.ScatterGroup, bound: Bound) -> Iterator[tuple[Values, Values]]:
    """Addresses and values, which last until the next are asked for."""
    size, program = math.prod(group.shape), collapsed(group.body, group.updates)
    body = program.bind(bound)
    for block in blocks(program.shape, block_shape(program.shape)):
        checkpoint()
        address, values = (np.broadcast_to(each, shape_of(block)).ravel() for each in body(block))
        if address.min() < 0 or address.max() >= size:
            inside = (address >= 0) & (address < size)
            address, values = address[inside], values[inside]
        yield address, values


def adds_sparsely(group: plan.ScatterGroup) -> bool:
    """Whether sums need a wider dtype, and finding the addresses that are hit costs less than widening all."""
    is_widened = group.combine == "add" and widest(DTYPES[group.base.dtype]) != group.base.dtype
    return is_widened and math.prod(group.updates) <= min(_MAX_SPARSE_UPDATES, math.prod(group.shape) // 32)


def scatter(group: plan.ScatterGroup, bound: Bound) -> None:
    out = bound.output(0, group.base.dtype, (math.prod(group.shape),))
    dtype = widest(out.dtype) if group.combine == "add" else out.dtype
    if _is_in_place(group, bound) and adds_sparsely(group):
        parts = [(address.copy(), values.astype(dtype)) for address, values in _updates(group, bound)]
        address, values = map(np.concatenate, zip(*parts, strict=True))
        hit, places = np.unique(address, return_inverse=True)
        np.add.at(sums := out[hit].astype(dtype), places, values)
        out[hit] = sums
        return
    result = out if dtype == out.dtype else np.empty(out.shape, dtype)
    if result is not out or not _is_in_place(group, bound):
        _copy(result.reshape(group.shape), bound.array(group.base, group.shape))
    for address, values in _updates(group, bound):
        if group.combine == "add":
            np.add.at(result, address, values.astype(dtype, copy=False))
        else:
            result[address] = values
    if result is not out:
        _copy(out, result)


def true_positions(group: plan.CompositeGroup, bound: Bound) -> None:
    mask, (result,) = group.signature().arrays[0], group.results()
    values, left = bound.array(mask.load, mask.shape), bound.output(0, result.dtype, (result.size,))
    for start in range(0, len(values), _LISTED_AT_ONCE):
        checkpoint()
        found = np.flatnonzero(values[start : start + _LISTED_AT_ONCE])[: len(left)]
        np.add(found, start, out=left[: len(found)], casting="unsafe")
        left = left[len(found) :]
    left[...] = 0

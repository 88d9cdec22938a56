"""The groups that write parts of their result: assign, concat and scatter."""

import math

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


def assign(group: plan.AssignGroup, bound: Bound) -> None:
    _copy(bound.output(0, group.base.dtype, group.shape), bound.array(group.base, group.shape))
    _write(bound, group.values, Layout(group.region, group.strides, group.offset))


def concat(group: plan.ConcatGroup, bound: Bound) -> None:
    for part, region in group.regions():
        _write(bound, part.load, region)


def scatter(group: plan.ScatterGroup, bound: Bound) -> None:
    out, size = bound.output(0, group.base.dtype, group.shape), math.prod(group.shape)
    dtype = widest(out.dtype) if group.combine == "add" else out.dtype
    result = out if dtype == out.dtype else np.empty(group.shape, dtype)
    _copy(result, bound.array(group.base, group.shape))
    flat, program = result.reshape(size), collapsed(group.body, group.updates)
    body = program.bind(bound)
    for block in blocks(program.shape, block_shape(program.shape)):
        checkpoint()
        address, values = (np.broadcast_to(each, shape_of(block)).ravel() for each in body(block))
        if address.min() < 0 or address.max() >= size:
            inside = (address >= 0) & (address < size)
            address, values = address[inside], values[inside]
        if group.combine == "add":
            np.add.at(flat, address, values.astype(dtype, copy=False))
        else:
            flat[address] = values
    if result is not out:
        _copy(out, result)

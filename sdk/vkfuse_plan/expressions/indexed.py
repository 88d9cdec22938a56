"""Indexing by arrays, on two primitives that take flat addresses: `take`, and `scatter`.

The arithmetic from indices to addresses is ordinary elementwise work, so it fuses, and views cost nothing. Each
primitive is the other's gradient: that of `take(table, address)` is `put(zeros, address, gradient, "add")`.
"""

import functools
import math
from collections.abc import Sequence

from vkfuse_plan import dtypes, graph, layout, ops
from vkfuse_plan.attributes import Moving, Scatter, Sort, Within
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions import ordering
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Layout, Shape
from vkfuse_plan.plan import Combine

# With fewer elements than this, or than this for each update, it is quicker to widen them all than to sort the updates.
_MIN_SPARSE_SIZE, _MIN_ELEMENTS_AN_UPDATE = 1 << 20, 64


def address_dtype(size: int) -> DType:
    return dtypes.INT32 if size < 1 << 31 else dtypes.INT64


def take(table: Node, address: Node, within: Within | Moving | None = None) -> Node:
    return Node(ops.TAKE, (address, table), address.shape, table.dtype, within)


def _add_narrow(base: Node, address: Node, values: Node) -> Node:
    """GPUs add whole words, so the sums are taken in a wider dtype."""
    wide = dtypes.FLOAT32 if dtypes.kind_of(base.dtype) == "f" else dtypes.INT32
    values = graph.cast(values, wide)
    if base.size < _MIN_SPARSE_SIZE or base.size < _MIN_ELEMENTS_AN_UPDATE * address.size:
        return graph.cast(put(graph.cast(base, wide), address, values, "add"), base.dtype)
    hit = ordering.sort(graph.reshape(address, (address.size,)), 0)
    place = graph.cast(ordering.searchsorted(hit, address), address_dtype(hit.size))
    sums = put(graph.cast(take(base, hit), wide), place, values, "add")
    return put(base, address, graph.cast(take(sums, place), base.dtype), "set")


def put(base: Node, address: Node, values: Node, combine: Combine) -> Node:
    """`base` with `values` at the flat addresses. One that lies outside it is passed over."""
    if combine == "add" and base.dtype.itemsize < 4:
        return _add_narrow(base, address, values)
    args = base.args
    if base.op == ops.CAST and args and args[0].dtype == base.dtype:  # the group makes its own copy
        base = args[0]
    values = graph.broadcast_to(values, address.shape)
    return Node(ops.SCATTER, (address, values, base), base.shape, base.dtype, Scatter(combine))


def _picked_shape(shape: Shape, indices: Sequence[Node]) -> Shape:
    common: Shape | None = ()
    for index in indices:
        common = None if common is None else layout.broadcast_shapes(common, index.shape)
    if common is None:
        shapes = " ".join(str(index.shape) for index in indices)
        raise IndexError(f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}")
    if 0 not in common and 0 in shape[: len(indices)]:
        raise IndexError(f"an index is out of bounds for an axis with size 0, in an array of shape {shape}")
    return common + shape[len(indices) :]


def _check(index: Node, n: int) -> Node:
    axes, wide = tuple(range(len(index.shape))), dtypes.INT64 if dtypes.kind_of(index.dtype) == "i" else dtypes.UINT64
    worst = graph.cast(graph.reduce("max", index, axes), wide)
    faulty = apply("greater_equal", worst, n)
    if dtypes.kind_of(index.dtype) == "i":
        least = graph.cast(graph.reduce("min", index, axes), wide)
        worst, faulty = graph.where(faulty, worst, least), apply("bitwise_or", faulty, apply("less", least, -n))
    return graph.check(faulty, "index", worst, n)


def _is_within(index: Node, n: int) -> bool:
    """Whether `index` is below `n` by the way it was made: by `argsort`, `argmax` or `argmin` of at most `n` values."""
    source = graph.peel(index)[0]
    args, op, attr = source.args, source.op, source.attr  # another thread may be evaluating it
    if isinstance(attr, Sort):
        return attr.gives_indices and args[0].shape[-1] <= n
    return bool(args) and op in ("argmin", "argmax") and args[0].size <= n * source.size


def _is_position(index: Node) -> bool:
    """Whether it is not negative by the way it was made."""
    composite = getattr(index.attr, "composite", None)
    return index.op == ops.POSITION or (composite is not None and composite.name == "true_positions")


def _scaled(index: Node, n: int, stride: int, dtype: DType, check: bool) -> Node:
    term = graph.cast(index, dtype)
    if dtypes.kind_of(index.dtype) == "i" and not _is_position(index):
        # By the sign's bits, since on a CPU a choice that cannot be predicted costs more than the lookup.
        term = apply("add", term, apply("bitwise_and", apply("bitwise_right_shift", term, 8 * dtype.itemsize - 1), n))
    if check and not _is_within(index, n):
        term = graph.after(_check(index, n), term)
    return term if stride == 1 else apply("multiply", term, stride)


def _positions(seen_as: Layout, size: int, dtype: DType) -> Node:
    """The addresses that `seen_as` picks among `size`."""
    return graph.view(graph.positions(size, dtype), seen_as)


def _addresses(seen_as: Layout, size: int, indices: Sequence[Node], check: bool) -> Node:
    """Where `view[indices]` lies, for the view `seen_as` of an array of `size`."""
    count, dtype = len(indices), address_dtype(max(size, *seen_as.shape))
    rest = Layout(seen_as.shape[count:], seen_as.strides[count:], seen_as.offset)
    leading = zip(indices, seen_as.shape, seen_as.strides, strict=False)
    start = functools.reduce(functools.partial(apply, "add"), (_scaled(*each, dtype, check) for each in leading))
    if not rest.shape and not rest.offset:
        return start
    return apply("add", graph.reshape(start, start.shape + (1,) * len(rest.shape)), _positions(rest, size, dtype))


def gather(x: Node, indices: Sequence[Node], *, check: bool = True) -> Node:
    """NumPy's `x[i0, i1, ...]` for integer arrays on the leading axes. Without `check`, they must be in range."""
    if 0 in (shape := _picked_shape(x.shape, indices)):
        return graph.full(shape, 0, x.dtype)
    table, seen_as = graph.peel(x)
    return take(table, _addresses(seen_as, table.size, indices, check))


def scatter(
    x: Node,
    indices: Sequence[Node],
    values: Node,
    *,
    add: bool = False,
    check: bool = True,
    unique: bool = False,
    within: Layout | None = None,
    only: Node | None = None,
) -> Node:
    """`x` after `x[i0, i1, ...] = values`, or after `np.add.at`. With `within`, the indices address that view of it.

    Where `only` is false, an update is passed over.
    """
    seen_as = layout.dense(x.shape) if within is None else within
    shape = _picked_shape(seen_as.shape, indices)
    values = graph.broadcast_to(values, shape)
    if 0 in shape:
        return x
    address = _addresses(seen_as, x.size, indices, check)
    address = address if only is None else graph.where(only, address, -1)
    return put(x, address, values, "add" if add else "unique" if unique else "set")


def take_along(x: Node, index: Node, axis: int, *, check: bool = True) -> Node:
    """NumPy's `take_along_axis`, for an `index` of the rank of `x`."""
    across = tuple(1 if each == axis else n for each, n in enumerate(x.shape))
    shape = layout.broadcast_shapes(across, index.shape)
    if shape is None:
        raise IndexError(f"shape mismatch: indices of shape {index.shape} do not fit {x.shape} along axis {axis}")
    if 0 in shape:
        return graph.full(shape, 0, x.dtype)
    if x.size == 0:
        raise IndexError(f"an index is out of bounds for axis {axis} with size 0")
    table, seen_as = graph.peel(x)
    dtype = address_dtype(max(table.size, x.shape[axis]))
    starts = _positions(layout.strided(across, seen_as.strides, seen_as.offset), table.size, dtype)
    address = apply("add", starts, _scaled(index, x.shape[axis], seen_as.strides[axis], dtype, check))
    return take(table, address, Within(math.prod(x.shape[axis:])) if seen_as == layout.dense(x.shape) else None)


def topk(x: Node, k: int, axis: int) -> tuple[Node, Node]:
    """The `k` largest along `axis`, and their indices."""
    indices = ordering.largest(x, k, axis)
    return take_along(x, indices, axis, check=False), indices


def running_count(mask: Node) -> Node:
    """For each element of the flat mask, how many are true up to and including it."""
    return graph.scan("sum", graph.cast(graph.reshape(mask, (mask.size,)), address_dtype(mask.size)), 0)


def place(x: Node, mask: Node, values: Node) -> Node:
    """`x` after `x[mask] = values`, for a mask of its leading axes and one row of `values` for each true element."""
    rest, n = x.shape[len(mask.shape) :], values.shape[0]
    values = graph.broadcast_to(values, (n, *rest))
    if mask.size == 0 and n:
        raise ValueError(ops.FAULTS["mask_count"][1].format(found=0, size=n))
    if x.size == 0:
        return x
    counts = running_count(mask)
    total = graph.cast(graph.view(counts, Layout((), (), mask.size - 1)), dtypes.INT64)
    passed = graph.check(apply("not_equal", total, n), "mask_count", total, n)
    if n:
        rows = gather(values, [graph.reshape(apply("subtract", counts, 1), mask.shape)], check=False)
        x = graph.where(graph.reshape(mask, mask.shape + (1,) * len(rest)), rows, x)
    return graph.after(passed, x)

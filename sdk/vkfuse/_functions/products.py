"""Matrix products, and the fused entry points other than `cov`."""

import numpy as np

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import as_array, as_operand, asarray
from vkfuse._core.basic_indexing import Axis, as_axes
from vkfuse._core.small_results import summary
from vkfuse_plan import dtypes, graph, layout
from vkfuse_plan.composites.explained_variance import EXPLAINED_VARIANCE
from vkfuse_plan.composites.image_normalize import IMAGE_NORMALIZE
from vkfuse_plan.composites.power_step import POWER_STEP
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Layout


def _as_matrix(vector: Node, *, is_row: bool) -> Node:
    """A reshape, without the search for strides."""
    base, ((n,), (step,), offset) = graph.peel(vector)
    return graph.view(base, Layout((1, n), (0, step), offset) if is_row else Layout((n, 1), (step, 0), offset))


def matmul(x1: Like, x2: Like, /) -> Array:
    if type(x1) is not Array or type(x2) is not Array:
        x1, x2 = as_array(x1, x2), as_array(x2, x1)
    a, b = x1.node, x2.node
    if not a.shape or not b.shape:
        raise ValueError(f"matmul: {a.shape} @ {b.shape}: an operand has no dimensions; use * for scalars")
    k_a, k_b = a.shape[-1], b.shape[-min(2, len(b.shape))]
    if k_a != k_b:
        raise ValueError(f"matmul: {a.shape} @ {b.shape}: inner sizes {k_a} and {k_b} must match")
    batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"matmul: {a.shape} @ {b.shape}: the stacks could not be broadcast together")
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    dtype = a.dtype if a.dtype == b.dtype else dtypes.result_type(a.dtype, b.dtype)
    counted = dtypes.INT32 if dtype == dtypes.BOOL else dtype
    a = graph.cast(a if len(a.shape) > 1 else _as_matrix(a, is_row=True), counted)
    b = graph.cast(b if len(b.shape) > 1 else _as_matrix(b, is_row=False), counted)
    product = graph.cast(summary(graph.matmul(a, b)), dtype)
    return wrap(product if product.shape == shape else graph.reshape(product, shape), x1, x2)


def real_dtypes(name: str, *arrays: Array) -> tuple[DType, DType]:
    """The dtype of the result, and the one that it is computed in."""
    dtype = dtypes.floating(dtypes.result_type(*[each.node.dtype for each in arrays]))
    if dtypes.kind_of(dtype) == "c":
        raise TypeError(f"{name}: takes real numbers, not {dtype}")
    return dtype, dtypes.working(dtype)


def as_number(name: str, value: Like, dtype: DType) -> Node:
    if type(value) is float or type(value) is int:
        return graph.constant(value, dtype)
    operand = as_operand(value)
    if isinstance(operand, Node) and operand.shape:
        raise ValueError(f"{name} must be a number or a 0-d array, not an array of shape {operand.shape}")
    if dtypes.kind_of(dtypes.result_type(graph.type_of(operand))) == "c":
        raise TypeError(f"{name} must be real")
    # A NumPy scalar is cast here: as a group, a cast from float64 would run on the CPU.
    known = operand.attr if isinstance(operand, Node) else None
    return graph.constant(known, dtype) if isinstance(known, np.generic) else graph.cast(operand, dtype)


def image_normalize(
    x: Like, /, *, axis: Axis = (-2, -1), eps: Like = 1e-6, gain: Like = 1, bias: Like = 0, gamma: "Like | None" = None
) -> Array:
    """`(x - mean) / sqrt(var + eps) * gain + bias` over `axis`; with `gamma`, `maximum(that, 0) ** gamma`."""
    x = asarray(x)
    axes = tuple(sorted(as_axes("image_normalize", axis, x.ndim)))
    dtype, working = real_dtypes("image_normalize", x)
    given = {"eps": eps, "gain": gain, "bias": bias} | ({} if gamma is None else {"gamma": gamma})
    numbers = {name: as_number(f"image_normalize: {name}", value, working) for name, value in given.items()}
    (node,) = IMAGE_NORMALIZE(x.node, dtype=working, axes=axes, **numbers)
    return wrap(graph.cast(summary(node), dtype), x, *given.values())


def power_step(a: Like, b: Like, /, *, eps: Like = 0) -> Array:
    """`p = a @ b` with each column scaled to unit length: `p / sqrt((p ** 2).sum(axis=0) + eps)`."""
    a, b = as_array(a, b), as_array(b, a)
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[1] != b.shape[0]:
        raise ValueError(f"power_step: {a.shape} @ {b.shape}: needs a matrix times a matrix or vector of matching size")
    if b.ndim == 1:
        return power_step(a, b[:, None], eps=eps).reshape(-1)
    dtype, working = real_dtypes("power_step", a, b)
    number = as_number("power_step: eps", eps, working)
    (node,) = POWER_STEP(graph.cast(a.node, working), graph.cast(b.node, working), eps=number)
    return wrap(graph.cast(summary(node), dtype), a, b, eps)


def explained_variance(q: Like, g: Like, /) -> Array:
    """The diagonal of `q.T @ g @ q`, without forming the rest."""
    q, g = as_array(q, g), as_array(g, q)
    if q.ndim != 2 or g.shape != (q.shape[0], q.shape[0]):
        raise ValueError(f"explained_variance: q of shape {q.shape} must be (n, k), and g of shape {g.shape} (n, n)")
    dtype, working = real_dtypes("explained_variance", q, g)
    (node,) = EXPLAINED_VARIANCE(graph.cast(q.node, working), graph.cast(g.node, working))
    return wrap(graph.cast(summary(node), dtype), q, g)

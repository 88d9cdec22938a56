"""FFTs along one axis: their nodes, and the routines of the `host` groups that stand in where there is no kernel."""

import math
from typing import Any, get_args

import numpy as np

from vkfuse_plan import dtypes, graph, layout, ops, plan
from vkfuse_plan.attributes import Fft
from vkfuse_plan.composites import FLOATS, Composite
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DType
from vkfuse_plan.graph import Node
from vkfuse_plan.plan import Norm, Transform

TRANSFORMS: tuple[Transform, ...] = get_args(Transform)


def result_dtype(name: str, dtype: DType) -> DType:
    takes = FLOATS if name == "rfft" else (dtypes.COMPLEX64, dtypes.COMPLEX128)
    if dtype not in takes:
        raise TypeError(f"{name}: takes {takes[0]} or {takes[1]}, not {dtype}")
    return dtypes.finfo_of(dtype).dtype if name == "irfft" else dtypes.result_type(dtype, dtypes.COMPLEX64)


def fft(name: Transform, x: Node, axis: int, n: int, norm: Norm) -> Node:
    """NumPy's function of that name. The operand is cut by a view, and the node pads it."""
    taken, given = plan.fft_lengths(name, n)
    shape, dtype = layout.with_length(x.shape, axis, given), result_dtype(name, x.dtype)
    if 0 in x.shape:
        return graph.full(shape, 0, dtype)
    if x.shape[axis] > taken:
        x = graph.view(x, layout.strided(layout.with_length(x.shape, axis, taken), layout.dense(x.shape).strides))
    return Node(ops.FFT, (x,), shape, dtype, Fft(name, axis, n, norm))


def by_numpy(name: str, x: Any, n: int, norm: Norm) -> Any:
    """Along the last axis."""
    transform = getattr(np.fft, name)  # NumPy imports its fft on first use
    result = transform(x, n, norm=norm)
    # The sums come before the division by their length, and may overflow where the result does not.
    is_scaled = norm != ("forward" if name.startswith("i") else "backward")
    if is_scaled and x.dtype in dtypes.WIDENED and not np.isfinite(result).all():
        return transform(x.astype(dtypes.WIDENED[x.dtype]), n, norm=norm).astype(result.dtype)
    return result


def _routine(name: Transform) -> Composite:
    def shape(x: ArrayType, *, n: int, norm: Norm) -> list[ArrayType]:
        if not x.shape:
            raise ValueError(f"{name}: an array of shape () has no axis to transform")
        size = math.prod(x.shape[:-1]) * plan.fft_lengths(name, n)[1]
        return [ArrayType((size,), result_dtype(name, x.dtype))]

    def compute(x: Any, *, n: int, norm: Norm) -> list[Any]:
        return [by_numpy(name, x, n, norm).ravel()]

    return Composite(name, shape, compute=compute, group=plan.HostGroup)


COMPOSITES: dict[str, Composite] = {name: _routine(name) for name in TRANSFORMS}

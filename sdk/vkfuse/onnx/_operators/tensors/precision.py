"""The dtypes that operators name and compute in."""

from typing import Literal, TypeAlias

from vkfuse._array import Array
from vkfuse_plan import dtypes

# The numbers in `TensorProto.DataType` that vkfuse has a dtype for.
ElementType: TypeAlias = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16]


def is_float(x: Array) -> bool:
    return dtypes.kind_of(x.dtype) == "f"


def widened(x: Array) -> Array:
    """float32 for a narrower float, so that an operator of several steps rounds once."""
    return x.astype(dtypes.working(x.dtype), copy=False)


def floating(x: Array) -> Array:
    """For a formula that leaves the integers, whose result ONNX truncates back to them."""
    return widened(x) if is_float(x) else x.astype(dtypes.FLOAT64)

"""Changes of dtype. `saturate` and `round_mode` concern only floats of 8 bits, which vkfuse does not have."""

import vkfuse as vf
from vkfuse._array import Array
from vkfuse.onnx._operators.tensors.precision import ElementType
from vkfuse.onnx._operators.values import Known, Operators, dtype_of
from vkfuse_plan import dtypes


def cast(x: Array, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(dtype_of(to), copy=False)


def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(like.dtype, copy=False)


def bit_cast(x: Known, *, to: ElementType) -> Array:
    """On the host, since no operation of a plan shows the bits of a float."""
    x, dtype = x.astype(dtypes.INT64) if x.dtype == object else x, dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"BitCast: {x.dtype} and {dtype} must have the same width")
    return vf.asarray(x != 0 if dtype == dtypes.BOOL else x.view(dtype))


OPERATORS: Operators = {"BitCast": {26: bit_cast}, "Cast": {6: cast}, "CastLike": {15: cast_like}}

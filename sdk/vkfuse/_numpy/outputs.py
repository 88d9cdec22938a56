"""NumPy's `out=` and `where=`."""

from typing import Any

import numpy as np

from vkfuse._array import Array, Casting, Like
from vkfuse._functions import namespace as xp
from vkfuse._functions.reductions import as_mask
from vkfuse_plan.dtypes import DType, kind_of


def accumulator(x: Any, out: Any) -> DType | None:
    """The dtype of `out` if it is a float that holds `x`: NumPy then adds and multiplies in it."""
    is_wider = isinstance(out, Array | np.ndarray) and kind_of(out.dtype) in "fc" and isinstance(x, Array | np.ndarray)
    return out.dtype if is_wider and np.can_cast(x.dtype, out.dtype) else None


def deliver(name: str, result: Array, out: Any, casting: Casting, where: Like = True) -> Any:
    """Write `result` into `out`, which is one of our arrays or NumPy's, and return that."""
    if not isinstance(out, Array | np.ndarray):
        raise TypeError(f"{name}: out must be an array, not {type(out).__name__}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"{name}: cannot cast the result from {result.dtype} to {out.dtype} by the rule {casting!r}")
    if xp.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} does not fit into out of shape {out.shape}")
    if isinstance(out, np.ndarray):
        np.copyto(out, result.numpy(), "unsafe", np.asarray(where))
    else:
        out[...] = result if where is True else xp.where(as_mask(where, out.shape), result.astype(out.dtype), out)
    return out

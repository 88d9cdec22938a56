"""NumPy's `out=` and `where=`."""

from typing import Any

import numpy as np

import vkfuse as vf
from vkfuse._array import Array, Like
from vkfuse._methods import Casting
from vkfuse._reductions import as_mask


def deliver(name: str, result: Array, out: Any, casting: Casting, where: Like = True) -> Any:
    """Write `result` into `out`, which is one of our arrays or NumPy's, and return that."""
    if not isinstance(out, Array | np.ndarray):
        raise TypeError(f"{name}: out must be an array, not {type(out).__name__}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"{name}: cannot cast the result from {result.dtype} to {out.dtype} by the rule {casting!r}")
    if vf.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} does not fit into out of shape {out.shape}")
    if isinstance(out, np.ndarray):
        np.copyto(out, result.numpy(), "unsafe", np.asarray(where))
    else:
        out[...] = result if where is True else vf.where(as_mask(where, out.shape), result.astype(out.dtype), out)
    return out

"""An operator of several steps computes float16 and bfloat16 in float32, and rounds once."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from vkfuse._array import Array
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType

_Rest = ParamSpec("_Rest")


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: Array) -> Array:
    return cast(x, dtypes.working(x.dtype))


def rounded_once(function: Callable[Concatenate[Array, _Rest], Array]) -> Callable[Concatenate[Array, _Rest], Array]:
    """`function` gets its first input widened, and its result takes that input's own dtype."""

    @functools.wraps(function)
    def rounded(x: Array, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Array:
        return cast(function(widened(x), *args, **kwargs), x.dtype)

    return rounded

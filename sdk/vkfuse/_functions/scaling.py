"""Powers of two that keep sums of products within a dtype's range. Multiplying by one rounds nothing."""

from vkfuse._array import Array, wrap
from vkfuse._core.basic_indexing import Axis
from vkfuse._core.tape import held
from vkfuse._functions.elementwise import ceil, clip, exp2, log2
from vkfuse._functions.reductions import max
from vkfuse_plan.dtypes import finfo_of


def unit_scale(x: Array, axis: Axis) -> Array:
    """What brings the largest magnitude along `axis` near to 1, with the axes kept. It is a constant to gradients."""
    largest = max(abs(wrap(held(x.node), x)), axis, keepdims=True, initial=0)
    reach = -finfo_of(x.dtype).minexp
    return exp2(-clip(ceil(log2(largest)), -reach, reach))

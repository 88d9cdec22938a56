"""Sampling without replacement, in memory that grows with the sample and not with the population."""

from vkfuse._array import Array, wrap
from vkfuse._functions.creation import arange
from vkfuse._functions.elementwise import maximum, where
from vkfuse._functions.sorting import argsort, gathered
from vkfuse_plan import dtypes
from vkfuse_plan.expressions import indexed


def _with(base: Array, places: Array, values: Array) -> Array:
    """The last of the values for one place wins. Those for places outside `base` are passed over."""
    address = where(places < len(base), places, -1).astype(indexed.address_dtype(len(base)))
    return wrap(indexed.put(base.node, address.node, values.node, "set"), base, places, values)


def start_of_shuffle(partners: Array) -> Array:
    """The start of `0, 1, 2, ...` after Fisher and Yates's swaps: of place `i` with place `partners[i]`, in turn.

    No partner is less than its `i`. Step `i` takes the partner's own number, unless an earlier step had the same
    partner. Then it takes what that step gave away, which earlier steps may in turn have put there.
    """
    steps = arange(len(partners), dtype=dtypes.INT64)
    given_away = _with(steps, partners, steps)
    for _ in range((len(partners) - 1).bit_length()):  # each round follows the chains twice as far back
        given_away = gathered(given_away, given_away)
    order = argsort(partners)
    ordered, before = gathered(partners, order), maximum(steps - 1, 0)
    is_repeated = (gathered(ordered, before) == ordered) & (steps > 0)
    return _with(steps, order, where(is_repeated, gathered(given_away, gathered(order, before)), ordered))

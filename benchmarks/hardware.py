"""The least time in which a device could do a case, by its data sheet."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

# Bytes to or from the device's memory, operations in either precision, and bytes over the bus in one direction.
Resource: TypeAlias = Literal["memory", "float32", "float16", "bus"]
# What a case needs of each, or what a device gives of each in a second.
Amounts: TypeAlias = Mapping[Resource, float]


class Floor(NamedTuple):
    seconds: float
    resource: Resource


def floor(demands: Amounts, rates: Amounts) -> Floor | None:
    """None unless every rate that matters is known, since the missing one might be the bound."""
    if not demands or not demands.keys() <= rates.keys():
        return None
    return max(Floor(amount / rates[resource], resource) for resource, amount in demands.items())

"""What a node's `attr` can be: whatever its operation needs besides its arguments.

A constant has its NumPy scalar, a view its `Layout`, an input a `Source`, and another operation the `Parameters` that
are named after it, if any. So the type tells the operation, and code that reads an attribute tests for that type.
"""

from typing import TypeAlias

import numpy as np
from msgspec import Struct

from vkfuse_plan.layout import Layout
from vkfuse_plan.plan import Combine, Norm, Order, Transform, Window


class Source:
    """Where an input's values are. The client, `jit` and the conformance kit each have their own."""

    __slots__ = ()


class Parameters(Struct, frozen=True, cache_hash=True):
    """Part of the key of a plan. Unlike a named tuple, a struct is made nearly as quickly as a plain tuple."""


Attribute: TypeAlias = np.generic | Layout | Source | Parameters | None


class Input(Parameters, frozen=True):
    """In place of a source, in a graph that is being planned."""

    slot: int


class Scalar(Parameters, frozen=True):
    number: int


class Reduction(Parameters, frozen=True):
    axes: tuple[int, ...]
    ddof: float


class Scan(Parameters, frozen=True):
    op: str
    axis: int


class Fft(Parameters, frozen=True):
    name: Transform
    axis: int
    n: int
    norm: Norm


class Sort(Parameters, frozen=True):
    order: Order
    gives_indices: bool


class Concat(Parameters, frozen=True):
    axis: int


class Assign(Parameters, frozen=True):
    strides: tuple[int, ...]
    offset: int


class Scatter(Parameters, frozen=True):
    combine: Combine


class Convolution(Parameters, frozen=True):
    windows: tuple[Window, Window]


class Within(Parameters, frozen=True):
    """A lookup's promise, which lets its table be stored in another order.

    The address is a sum whose first term is a view of positions. With the table cut into blocks of `span` elements, the
    address lies in the same block as that term, or else the value that is found goes unused.
    """

    span: int


class Moving(Parameters, frozen=True):
    """Marks the lookup that stands for a view in one round of a loop. See fusion/moving_parts.py."""


class Check(Parameters, frozen=True):
    fault: str
    size: int


class Output(Parameters, frozen=True):
    number: int

"""The arrays that cases start from, as leaves of a graph."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.attributes import Source
from vkfuse_plan.dtypes import DTYPES, ROWS, DTypeName
from vkfuse_plan.graph import Node
from vkfuse_providers.oracle import Values

_FLOATS = (0, 1e-40, 1e-20, 1e-8, 1e-3, 0.1, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 7, 20, 89, 100, 1e10, 2**63, 3e38, np.inf)
_INTEGERS = (0, 1, 2, 3, 7, 31, 32, 33, 64, 100, 768, 2**24 + 1, 2**31 - 1, 2**32, 2**53 + 1, 2**63 - 1)


@dataclass
class _Given(Source):
    values: Values


def given(values: ArrayLike, dtype: DTypeName | None = None) -> Node:
    array = np.array(values, None if dtype is None else DTYPES[dtype], order="C")
    return Node(ops.INPUT, (), array.shape, array.dtype, _Given(array))


def values_of(leaf: Node) -> Values:
    assert isinstance(leaf.attr, _Given)
    return leaf.attr.values


def viewed(x: Node, index: Any = ..., order: tuple[int, ...] | None = None) -> Node:
    """NumPy's `x[index].transpose(order)`."""
    addresses = np.arange(x.size).reshape(x.shape)[index].transpose(order or range(len(x.shape)))
    strides = [stride // addresses.itemsize for stride in addresses.strides]
    return graph.view(x, layout.strided(addresses.shape, strides, int(addresses.flat[0])))


def scattered(values: Values) -> Node:
    """The same values, lying transposed, reversed and apart in a larger array, from an odd offset on."""
    index = (slice(-2, 0, -2),) * values.ndim
    base = np.ones([2 * n + 1 for n in values.shape[::-1]], values.dtype)
    base[index] = values.T
    return viewed(given(base), index, tuple(range(values.ndim))[::-1]) if values.ndim else given(values)


# Each example is run in both ways. The keys are for the ends of the cases' names.
LAYOUTS: dict[str, Callable[[Values], Node]] = {"": given, ", strided": scattered}


def normal(*shape: int, dtype: DTypeName = "float32", seed: int = 0) -> Values:
    rng = np.random.default_rng([seed, zlib.crc32(dtype.encode()), *shape])
    values = rng.standard_normal(shape) * (1 if ROWS[dtype].kind in "fc" else 30)
    if ROWS[dtype].kind in "biu":
        return np.asarray(values > 0 if dtype == "bool" else values.astype(np.int64).astype(DTYPES[dtype]))
    return np.asarray(values + 1j * rng.standard_normal(shape) if ROWS[dtype].kind == "c" else values, DTYPES[dtype])


def edges(dtype: DTypeName) -> Values:
    """The values at which implementations differ, and some ordinary ones."""
    if ROWS[dtype].kind == "c":
        return np.append(normal(20, dtype=dtype), np.array([0, 1, -1, 1j], dtype))
    if ROWS[dtype].kind == "f":
        with np.errstate(over="ignore"):
            special = np.array([*_FLOATS, *(-float(each) for each in _FLOATS), np.nan]).astype(DTYPES[dtype])
    else:
        special = np.array([*_INTEGERS, *(-1 - each for each in _INTEGERS), 127, -128, 2**15]).astype(DTYPES[dtype])
    return np.append(special, normal(18, dtype=dtype))


def with_holes(values: Values) -> Values:
    """Some rows of a matrix hold NaN or infinity, and one holds a single value."""
    values = values.copy()
    values[1, 2], values[2, -1], values[2, 0], values[3, 1], values[4] = np.nan, np.nan, np.nan, -np.inf, 3
    return values

"""Seeded random data, made on every core."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Values: TypeAlias = NDArray[Any]
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_BLOCK = 1 << 21


def in_threads(function: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, items))


def uniform(
    shape: tuple[int, ...], low: float = 0, high: float = 1, *, seed: int = 0, dtype: DTypeLike = np.float32
) -> Values:
    values = np.empty(shape, dtype)
    flat = values.reshape(-1)

    def fill(start: int) -> None:
        block = flat[start : start + _BLOCK]
        draws = np.random.default_rng([seed, start]).random(block.size, np.float32)
        draws *= high - low
        draws += low
        block[...] = draws

    in_threads(fill, range(0, flat.size, _BLOCK))
    return values


def sample(length: int, count: int) -> Values:
    """About `count` indices in order, with both ends, where tiles are cut."""
    return np.unique([0, length - 1, *np.random.default_rng(length).integers(length, size=count)])

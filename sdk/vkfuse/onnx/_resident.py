"""One copy of a model's arrays in the daemon for all processes of a user, under a name that says what they are."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

import vkfuse as vf
from vkfuse_plan.dtypes import DType
from vkfuse_plan.errors import NotPublished
from vkfuse_plan.wire.messages import MODEL_PREFIX


class Tensor(Struct, frozen=True, array_like=True):
    """Values in a record."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        return cls(values.dtype, values.shape, values.tobytes())

    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def find(name: str) -> list[vf.Array] | None:
    try:
        tree = vf.lookup(MODEL_PREFIX + name)
    except NotPublished:
        return None
    return tree if isinstance(tree, list) else [each for arrays in tree.values() for each in arrays.values()]


def share(name: str, arrays: Sequence[Any], label: str | None = None) -> list[vf.Array]:
    """The arrays as later processes get them, without views or a memory order. `top` lists those with a label."""
    vf.publish(MODEL_PREFIX + name, list(arrays) if label is None else {label: dict(enumerate(arrays))})
    return find(name) or list(arrays)

"""Dask's peer-to-peer rechunking, which cuts chunks up and sends the parts through the workers' disks as buffers.

So a chunk is downloaded once, within its task, and is ours again when its parts have been joined.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from dask.array.dispatch import concatenate_lookup
from distributed.protocol.serialize import dask_serialize
from numpy.typing import NDArray

from vkfuse._array import Array
from vkfuse._sharing.by_value import park
from vkfuse_plan.dtypes import EXTRA, NAMES, supported


class _Shard(np.ndarray[Any, Any]):
    """Part of what was a vkfuse array."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _marked, (np.asarray(self),)  # only a plain array's buffer leaves the pickle without a copy


def _marked(values: NDArray[Any]) -> _Shard:
    return values.view(_Shard)


def _as_buffer(values: NDArray[Any]) -> NDArray[Any]:
    """No buffer can hold bfloat16, so that travels as integers in a field of its name."""
    name = NAMES[values.dtype]
    return values.view([(name, f"u{values.itemsize}")]) if name in EXTRA else values


def _from_buffer(values: NDArray[Any]) -> NDArray[Any]:
    return values if values.dtype.names is None else values.view(supported(values.dtype.names[0]))


def _joined(shards: Sequence[_Shard], axis: int = 0) -> _Shard:
    return _marked(np.concatenate(shards, axis))


def _left_to_pickle(shard: _Shard) -> NoReturn:
    raise NotImplementedError  # Dask's own format for NumPy's arrays would drop the mark


def register() -> None:
    concatenate_lookup.register(_Shard, _joined)
    dask_serialize.register(_Shard, _left_to_pickle)


def wrappers(shuffle: Any) -> dict[str, Callable[..., Any]]:
    """For the methods of a worker's shuffle plugin."""
    add, get = shuffle.add_partition, shuffle.get_output_partition

    def add_partition(data: object, *args: object, **options: object) -> Any:
        return add(_marked(_as_buffer(data.numpy())) if isinstance(data, Array) else data, *args, **options)

    def get_output_partition(*args: object, **options: object) -> Any:
        data = get(*args, **options)
        return park(_from_buffer(np.asarray(data)), False) if isinstance(data, _Shard) else data

    return {"add_partition": add_partition, "get_output_partition": get_output_partition}

"""A Dask array over a file that each task maps for itself. `da.from_array` would put the values into the graph."""

# mypy: allow-untyped-calls

import os
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from vkfuse._array import Array
from vkfuse._functions import namespace as xp
from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType
from vkfuse_plan.layout import Shape


@dataclass(frozen=True)
class _File:
    path: str
    shape: Shape
    dtype: DType
    # Part of Dask's name for the array, so that results for an older file are not reused.
    modified_ns: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        mapped = np.load(self.path, mmap_mode="r")
        if (mapped.shape, dtypes.supported(mapped.dtype)) != (self.shape, self.dtype):
            found = f"{mapped.dtype} of shape {mapped.shape}"
            raise ValueError(f"load: {self.path} now holds {found}, and not {self.dtype} of shape {self.shape}")
        return xp.asarray(mapped[key])


def load(path: str | os.PathLike[str], /, chunks: Any = "auto") -> da.Array:
    """The array in a `.npy` file, which every worker must find under the same path. `chunks` is as in Dask."""
    path = os.path.abspath(path)
    mapped = np.load(path, mmap_mode="r")
    if not isinstance(mapped, np.ndarray):
        mapped.close()
        raise ValueError(f"load: {path} is an archive, which cannot be mapped: save one array with np.save")
    file = _File(path, mapped.shape, dtypes.supported(mapped.dtype), os.stat(path).st_mtime_ns)
    meta = xp.empty((0,) * file.ndim, file.dtype)
    array: da.Array = da.from_array(file, chunks, asarray=False, meta=meta, inline_array=True)
    return array

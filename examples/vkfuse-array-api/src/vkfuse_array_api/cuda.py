"""What the standard leaves open, for CuPy: reaching the host, waiting for the card, and its pool of memory."""

from typing import Any

import cupy
import numpy as np
from array_api_compat import cupy as xp
from numpy.typing import NDArray

from vkfuse_array_api.provider import StandardProvider
from vkfuse_providers.arrays import Array
from vkfuse_providers.spec import Unavailable

# The rest is for the temporaries of a group, which nothing fuses here.
_SHARE_FOR_ARRAYS = 0.6


class CupyProvider(StandardProvider):
    def __init__(self, memory_limit: int | None) -> None:
        try:
            free_nbytes, _ = cupy.cuda.runtime.memGetInfo()
            card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise Unavailable(f"CuPy finds no card: {error}") from None
        try:
            # CuPy loads its compiler and cuBLAS on first use, and without them every group would fail.
            one = cupy.ones((2, 2), cupy.float32)
            (one @ one + one).get()
        except Exception as error:  # noqa: BLE001 - each missing library has an error of its own
            raise Unavailable(f"CuPy cannot compute ({error}): it needs CUDA's NVRTC, headers and cuBLAS") from None
        super().__init__(xp, memory_limit or int(_SHARE_FOR_ARRAYS * free_nbytes))
        self.device = f"{card} through CuPy {cupy.__version__}"

    def to_host(self, array: Array) -> NDArray[Any]:
        return np.asarray(cupy.asnumpy(array))

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def trim(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

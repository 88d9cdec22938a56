"""The rest of scipy.ndimage, which SciPy itself computes in this process."""

import importlib
from collections.abc import Callable
from typing import Any

from vkfuse._numpy.host import through_host

NAMES = (
    "center_of_mass", "distance_transform_bf", "distance_transform_cdt", "distance_transform_edt", "extrema",
    "find_objects", "fourier_ellipsoid", "generic_filter", "generic_filter1d", "geometric_transform", "histogram",
    "label", "labeled_comprehension", "maximum", "maximum_position", "median", "minimum", "minimum_position",
    "value_indices", "vectorized_filter", "watershed_ift",
)  # fmt: skip


def on_host(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            scipys = getattr(importlib.import_module("scipy.ndimage"), name)
        except ImportError as error:
            raise ImportError(f"vkfuse leaves ndimage.{name} to SciPy, which is not installed") from error
        return through_host(scipys, args, kwargs, lacking=f"ndimage.{name}", library="SciPy")

    function.__name__ = function.__qualname__ = name
    function.__module__ = "vkfuse.ndimage"
    function.__doc__ = f"`scipy.ndimage.{name}`, on a copy of the values in this process."
    return function

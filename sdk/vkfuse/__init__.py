"""Lazy NumPy-style arrays, fused into plans and run by a daemon that owns the GPU."""

# isort: off
from typing import TYPE_CHECKING as _TYPE_CHECKING

from vkfuse._functions import namespace as _namespace
from vkfuse._functions.namespace import *  # noqa: F403
from vkfuse._array import API_VERSIONS as _API_VERSIONS, Array
from vkfuse._client.replies import FallbackWarning
from vkfuse._functions.control import Explanation, eval, explain, fusion, stats, sync
from vkfuse._autodiff.grad import grad, stop_gradient, value_and_grad
from vkfuse._jit.jit import jit
from vkfuse._functions.plugin_operations import Operation
from vkfuse._report import Report, report
from vkfuse._sharing.publishing import lookup, publish, published, unpublish
from vkfuse import fft, linalg, ndimage, nn, optim, random
from vkfuse_plan import dtypes as _dtypes
from vkfuse_plan.errors import (
    ArrayDamaged, ArrayLost, DaemonLost, Error, LimitExceeded, OutOfMemory, PluginError, StorageError, TracingError,
)  # fmt: skip

# They give Array its operators and methods.
from vkfuse._methods import memory as _memory, named as _named, operators as _operators, subscripts as _subscripts  # noqa: F401
from vkfuse._numpy import protocols as _protocols  # noqa: F401

# They make other libraries know it.
from vkfuse._numpy import einops_backend as _einops_backend  # noqa: F401
from vkfuse._sharing import pickling as _pickling  # noqa: F401

__array_api_version__ = _API_VERSIONS[-1]

if _TYPE_CHECKING:
    bfloat16: _dtypes.DType
else:

    def __getattr__(name: str) -> _dtypes.DType:
        """`bfloat16`, whose library is not imported until it is wanted."""
        if name not in _dtypes.EXTRA:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = dtype = _dtypes.DTYPES[name]
        return dtype


__all__ = [
    "Array", "ArrayDamaged", "ArrayLost", "DaemonLost", "Error", "Explanation", "FallbackWarning", "LimitExceeded",
    "Operation", "OutOfMemory", "PluginError", "Report", "StorageError", "TracingError", "__array_api_version__",
    "bfloat16", "eval", "explain", "fft", "fusion", "grad", "jit", "linalg", "lookup", "ndimage", "nn", "optim",
    "publish", "published", "random", "report", "stats", "stop_gradient", "sync", "unpublish", "value_and_grad",
]  # fmt: skip
__all__ += _namespace.__all__

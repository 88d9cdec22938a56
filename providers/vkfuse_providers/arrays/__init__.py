"""For plugins that compute with an array library: functions that take arrays and return them, in place of tasks."""

from vkfuse_providers.arrays.operands import Array, Compute, Operands
from vkfuse_providers.arrays.provider import ArrayProvider, Held
from vkfuse_providers.arrays.results import numpy_task

__all__ = ["Array", "ArrayProvider", "Compute", "Held", "Operands", "numpy_task"]

"""The composites that have a kernel of their own on the GPU, a module each. The others run as their definitions."""

from typing import Any, Protocol

from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.kernels.composites import attention, covariance, true_positions, windows
from vkfuse_providers.gpu.kernels.linalg import routines


class CompositeKernel(Protocol):
    def takes(self, program: Program, group: Any) -> bool:
        """If not, the definition runs: on the GPU if it is in primitives, and otherwise on the CPU."""

    def emit(self, program: Program, group: Any, outputs: Slots, compute: Compute) -> None:
        """Add the dispatches that write the results into `outputs`."""


# By the name of a composite or a routine.
KERNELS: dict[str, CompositeKernel] = {"attention": attention, "covariance": covariance}
KERNELS |= {"window_sum": windows, "window_rank": windows, "true_positions": true_positions}
KERNELS |= dict.fromkeys(routines.EMITTERS, routines)

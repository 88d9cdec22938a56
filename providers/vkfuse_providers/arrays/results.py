"""Running a plugin's function off the event loop, and holding what it returns to what its group promised."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.dtypes import DTYPES, DTypeName
from vkfuse_plan.layout import Shape
from vkfuse_providers.arrays.operands import Array, Compute, Operands
from vkfuse_providers.spec import ENTRY_POINTS, PluginError, Provider, Steps, Task


def result_shapes(group: plan.Group) -> list[Shape]:
    match group:
        case plan.BaseComposite():
            return [each.shape for each in group.signature().outputs]
        case plan.RowwiseGroup():
            return group.stored_shapes
        case plan.ReductionGroup():
            shape = group.kept
        case plan.SortGroup():
            shape = (*group.shape[:-1], group.keep)
        case plan.CheckGroup():
            shape = (1,)
        case _:
            shape = group.shape
    return [shape] * len(group.results())


def _described(value: object) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def checked_results(provider: str, group: plan.Group, compute: Compute, operands: Operands) -> Sequence[Array]:
    name = group.name if isinstance(group, plan.CustomGroup) else ENTRY_POINTS[group.kind]
    try:
        with np.errstate(all="ignore"):
            results = compute(operands)
    except SystemExit as error:  # it would end the daemon
        raise PluginError(f"{name} on {provider} raised {error!r}") from None
    slots = group.results()
    if not isinstance(results, list | tuple) or len(results) != len(slots):
        found = f"{len(results)} results" if isinstance(results, list | tuple) else _described(results)
        raise PluginError(f"{name} on {provider} returned {found}: it must return a list of {len(slots)}")
    for result, slot, shape in zip(results, slots, result_shapes(group), strict=True):
        dtype = getattr(result, "dtype", None)
        if dtype is None or dtype != getattr(operands.xp, slot.dtype) or tuple(result.shape) != shape:
            wanted = f"{slot.dtype} of shape {shape}"
            raise PluginError(f"{name} on {provider} returned {_described(result)}: it must return {wanted}")
    return results


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="vkfuse-plugin")


@dataclass(frozen=True)
class NumpyTask:
    provider: Provider[Any]
    group: plan.Group
    compute: Compute

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any], scalars: Sequence[bytes]) -> None:
        provider = self.provider

        def flat(operand: int, dtype: DTypeName) -> Array:
            return np.frombuffer(provider.host_bytes(inputs[operand]).toreadonly(), DTYPES[dtype])

        results = checked_results(provider.name, self.group, self.compute, Operands(np, flat, scalars, np.asarray))
        for buffer, result in zip(outputs, results, strict=True):
            np.ndarray(result.shape, result.dtype, provider.host_bytes(buffer))[...] = result

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Any], scalars: Sequence[bytes], /) -> Steps:
        yield _threads().submit(self._run, inputs, outputs, scalars)


def numpy_task(provider: Provider[Any], group: plan.Group, compute: Compute) -> Task[Any]:
    """A task for `cpu`, whose buffers are host memory. `compute` gets NumPy arrays.

    A daemon runs it in a worker process, which loads the plugin and has it prepare the group again.
    """
    return NumpyTask(provider, group, compute)

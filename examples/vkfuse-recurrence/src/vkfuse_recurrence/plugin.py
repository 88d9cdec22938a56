"""The daemon's half: NumPy code, which any daemon can run, and GLSL so that arrays need not leave a GPU."""

import math
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkfuse_plan import plan
from vkfuse_providers.spec import Declined, Example, OperationInfo, Provider, Replacement, Task, hookimpl
from vkfuse_recurrence import NAME, shape_rule

VKFUSE_API_VERSION = 1

# One thread walks a whole line, which takes too long past this. Software Vulkan would also cut the loop short.
MAX_GPU_STEPS = 1 << 14


def compute(a: NDArray[Any], b: NDArray[Any], *, reverse: bool) -> NDArray[Any]:
    result, h = np.empty(a.shape, a.dtype), np.zeros(a.shape[:-1], a.dtype)
    for t in range(a.shape[-1])[:: -1 if reverse else 1]:
        result[..., t] = h = a[..., t] * h + b[..., t]
    return result


def examples() -> Iterator[Example]:
    rng = np.random.default_rng(0)
    for shape, reverse in (((1,), False), ((3, 101, 33), False), ((2, 500), True)):
        yield Example([rng.random(shape, np.float32), rng.standard_normal(shape, np.float32)], {"reverse": reverse})


def on_gpu(provider: Provider[Any], group: plan.CustomGroup) -> Task[Any]:
    from vkfuse_providers.gpu.extension import THREADS, glsl_task

    if group.name != NAME:
        raise Declined(f"it has code for {NAME} only")
    (a, b), lines, steps = group.operands, math.prod(group.shape[:-1]), group.shape[-1]
    if group.dtype != "float32" or steps > MAX_GPU_STEPS:
        raise Declined(f"its GLSL takes float32, and up to {MAX_GPU_STEPS} steps")
    return glsl_task(
        provider,
        group,
        files(__package__).joinpath("recurrence.glsl").read_text(encoding="utf-8"),
        reads={"a": (a.load, a.shape), "b": (b.load, b.shape)},
        writes=["h"],
        numbers={"lines": lines, "steps": steps, "reverse": bool(dict(group.options)["reverse"])},
        workgroups=math.ceil(lines / THREADS),
    )


@hookimpl
def vkfuse_operations() -> list[OperationInfo]:
    return [OperationInfo(NAME, shape_rule, compute, examples)]


@hookimpl
def vkfuse_replacements() -> list[Replacement]:
    return [Replacement("custom", ["kompute", "vulkan"], on_gpu)]

"""For plugins that bring their own GLSL to `kompute` and `vulkan`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vkfuse_plan import plan
from vkfuse_plan.dtypes import ROWS
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen.handwritten import Given, add_glsl
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.gpu.provider import GpuProvider
from vkfuse_providers.spec import Declined, PluginError, Provider, Task

__all__ = ["THREADS", "glsl_task"]


def glsl_task(
    provider: Provider[Any],
    group: plan.Group,
    glsl: str,
    *,
    reads: Mapping[str, tuple[plan.Load, Shape]],
    writes: Sequence[str],
    numbers: Mapping[str, Given] = {},
    workgroups: int,
) -> Task[Any]:
    """A task that calls `void run(uint workgroup)` of `glsl` in each of `workgroups`, of `THREADS` threads each.

    For each name `x` in `reads`, `read_x(i)` gives element `i` of that operand in C order, whatever its strides. For
    each name `y` in `writes`, one for each of the group's results, `write_y(i, value)` stores one. Each of `numbers`
    is a global variable: a uint for an int, a float for Python's float, and otherwise of its own dtype. None of their
    values is compiled in, so new ones reuse the shader.
    """
    if not isinstance(provider, GpuProvider):
        raise Declined(f"{provider.name} does not run GLSL")
    results = group.results()
    if not len(writes) == len(set(writes)) == len(results):
        raise PluginError(f"glsl_task: `writes` must be a list of {len(results)} names, not {writes!r}")
    if not isinstance(workgroups, int | np.integer) or workgroups < 1:
        raise PluginError(f"glsl_task: `workgroups` must be a whole number from 1 on, not {workgroups!r}")
    for name, read in reads.items():
        if not (isinstance(read, Sequence) and len(read) == 2 and isinstance(read[0], plan.Load)):
            raise PluginError(f"glsl_task: {name} in `reads` must be a pair of a Load and its shape, not {read!r}")
    for name in (*reads, *writes, *numbers):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise PluginError(f"glsl_task: {name!r} cannot be a name in GLSL")
    program = Program.for_group(provider.machine, group)
    for step, _ in group.leaves():
        program.machine.check_dtype(step.dtype)
    # A plugin's GLSL is written for real numbers, and counts on being spared the others.
    if any(ROWS[each.dtype].kind == "c" for each in (*results, *(step for step, _ in group.leaves()))):
        raise Declined("a plugin's GLSL takes no complex numbers: use real numbers to stay on the GPU")
    targets = dict(zip(writes, enumerate(results, program.input_count), strict=True))
    add_glsl(program, glsl, reads=reads, writes=targets, numbers=numbers, workgroups=workgroups)
    return provider.task_of(program)

"""For plugins that bring their own GLSL to `kompute` and `vulkan`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import DTYPES, NAMES
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu import operations
from vkfuse_providers.gpu.codegen import Source
from vkfuse_providers.gpu.device import THREADS
from vkfuse_providers.gpu.geometry import Geometry
from vkfuse_providers.gpu.program import MAX_INDEX, Dispatch, Program
from vkfuse_providers.gpu.provider import GpuProvider
from vkfuse_providers.gpu.routine import Routine
from vkfuse_providers.spec import Declined, PluginError, Provider, Task

__all__ = ["THREADS", "glsl_task"]

_Given: TypeAlias = plan.Number | int | float | np.integer[Any] | np.floating[Any]


def _word(source: Source, value: int) -> str:
    return f"{source.number((value % (1 << 32)).to_bytes(8, 'little'))}.x"


def _read(source: Source, load: plan.Load, address: str) -> str:
    return operations.from_bits(load.dtype, f"read_{source.name(load.operand)}({address})")


def _reader(source: Source, name: str, load: plan.Load, shape: Shape) -> str:
    lengths, (strides,) = layout.collapse(shape, [load.strides])
    if math.prod(shape) > MAX_INDEX:
        raise Declined(f"{name} has more than {MAX_INDEX} elements")
    lines = [f"uint address = {_word(source, load.offset)};"]
    for length, stride in zip(lengths[:0:-1], strides[:0:-1], strict=True):
        n = _word(source, length)
        lines.append(f"address += index % {n} * {_word(source, stride)}; index /= {n};")
    lines.append(f"return {_read(source, load, f'address + index * {_word(source, strides[0])}')};")
    return f"{operations.TYPES[load.dtype]} read_{name}(uint index) {{ {' '.join(lines)} }}"


def _as_step(name: str, number: _Given) -> plan.Number:
    if isinstance(number, int | np.integer):
        if not 0 <= number < 1 << 32:
            raise Declined(f"{name} = {number} does not fit in a uint")
        return plan.Constant("uint32", np.uint32(number).tobytes())
    if isinstance(number, float | np.floating):
        with np.errstate(over="ignore"):
            value = number if isinstance(number, np.floating) else np.float32(number)
        return plan.Constant(NAMES[value.dtype], value.tobytes())
    if not isinstance(number, plan.Number):
        raise PluginError(f"glsl_task: {name} must be an int, a float or one of the group's numbers, not {number!r}")
    return number


def _number(source: Source, number: plan.Number) -> tuple[str, str]:
    """Its type and its value."""
    if isinstance(number, plan.Load):
        return operations.TYPES[number.dtype], _read(source, number, _word(source, number.offset))
    bits = source.number(number.index if isinstance(number, plan.Scalar) else number.value)
    return operations.TYPES[number.dtype], operations.from_bits(number.dtype, bits)


def glsl_task(
    provider: Provider[Any],
    group: plan.Group,
    glsl: str,
    *,
    reads: Mapping[str, tuple[plan.Load, Shape]],
    writes: Sequence[str],
    numbers: Mapping[str, _Given] = {},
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
    if len(writes) != len(results):
        raise PluginError(f"glsl_task: `writes` must be a list of {len(results)} names, not {writes!r}")
    if not isinstance(workgroups, int | np.integer) or workgroups < 1:
        raise PluginError(f"glsl_task: `workgroups` must be a whole number from 1 on, not {workgroups!r}")
    for name, read in reads.items():
        if not (isinstance(read, Sequence) and len(read) == 2 and isinstance(read[0], plan.Load)):
            raise PluginError(f"glsl_task: {name} in `reads` must be a pair of a Load and its shape, not {read!r}")
    for name in (*reads, *writes, *numbers):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise PluginError(f"glsl_task: {name!r} cannot be a name in GLSL")
    program = Program.for_group(provider._machine, group)
    steps = {name: _as_step(name, number) for name, number in numbers.items()}
    for step in (*(leaf for leaf, _ in group.leaves()), *steps.values()):
        program.machine.check_dtype(step.dtype)
    loads = [load for load, _ in reads.values()] + [each for each in steps.values() if isinstance(each, plan.Load)]
    outputs = [(slot, result.dtype) for slot, result in enumerate(results, program.input_count)]
    inputs = [(load.operand, load.dtype) for load in loads]
    source = Source(program, inputs, outputs)
    if source.folds_floats and any(DTYPES[dtype].kind == "f" for _, dtype in inputs + outputs):
        raise Declined(
            "without the feature float_controls, a plugin's GLSL may lose NaN and infinity: update the driver"
        )

    lines = [_reader(source, name, *operand) for name, operand in reads.items()]
    for name, (slot, dtype) in zip(writes, outputs, strict=True):
        store = f"write_{source.name(slot)}(index, {operations.to_bits(dtype, 'value')});"
        lines.append(f"void write_{name}(uint index, {operations.TYPES[dtype]} value) {{ {store} }}")
    typed = {name: _number(source, step) for name, step in steps.items()}
    lines += [f"{kind} {name};" for name, (kind, _) in typed.items()]
    setting = " ".join(f"{name} = {value};" for name, (_, value) in typed.items())
    # With `#line`, glslang's errors count the plugin's own lines.
    lines += ["#line 1", glsl, f"void main() {{ if (is_spare_group()) return; {setting} run(group_number()); }}"]

    geometry = Geometry([(1,)], [])
    kernel = source.kernel("\n".join(lines), THREADS, geometry.constants([]))
    traffic = sum(slot.nbytes for slot in results) + sum(8 * math.prod(shape) for _, shape in reads.values())
    program.add(
        Dispatch(
            kernel, source.reads, source.writes, tuple(source.numbers), geometry.words([]), int(workgroups), traffic
        )
    )
    return Routine(program, provider._stream, provider._memory)

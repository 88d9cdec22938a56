"""For plugins that bring their own GLSL to `kompute` and `vulkan`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from vkfuse_plan import layout, plan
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


def _number(source: Source, name: str, number: plan.Number | int) -> tuple[str, str]:
    """Its type and its value."""
    if isinstance(number, int):
        if not 0 <= number < 1 << 32:
            raise Declined(f"{name} = {number} does not fit in a uint")
        return "uint", _word(source, number)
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
    numbers: Mapping[str, plan.Number | int] = {},
    workgroups: int,
) -> Task[Any]:
    """A task that calls `void run(uint workgroup)` of `glsl` in each of `workgroups`, of `THREADS` threads each.

    For each name `x` in `reads`, `read_x(i)` gives element `i` of that operand in C order, whatever its strides. For
    each name `y` in `writes`, one for each of the group's results, `write_y(i, value)` stores one. Each of `numbers`
    is a global variable, a uint if it is an int. None of their values is compiled in, so new ones reuse the shader.
    """
    if not isinstance(provider, GpuProvider):
        raise Declined(f"{provider.name} does not run GLSL")
    results = group.results()
    if len(writes) != len(results) or workgroups < 1:
        raise PluginError(f"glsl_task: the group needs {len(results)} names in `writes`, and at least one workgroup")
    for name in (*reads, *writes, *numbers):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise PluginError(f"glsl_task: {name!r} cannot be a name in GLSL")
    program = Program.for_group(provider._machine, group)
    for step, _ in group.leaves():
        program.machine.check_dtype(step.dtype)
    loads = [load for load, _ in reads.values()] + [each for each in numbers.values() if isinstance(each, plan.Load)]
    outputs = [(slot, result.dtype) for slot, result in enumerate(results, program.input_count)]
    source = Source(program, [(load.operand, load.dtype) for load in loads], outputs)

    lines = [_reader(source, name, *operand) for name, operand in reads.items()]
    for name, (slot, dtype) in zip(writes, outputs, strict=True):
        store = f"write_{source.name(slot)}(index, {operations.to_bits(dtype, 'value')});"
        lines.append(f"void write_{name}(uint index, {operations.TYPES[dtype]} value) {{ {store} }}")
    typed = {name: _number(source, name, number) for name, number in numbers.items()}
    lines += [f"{kind} {name};" for name, (kind, _) in typed.items()]
    setting = " ".join(f"{name} = {value};" for name, (_, value) in typed.items())
    # With `#line`, glslang's errors count the plugin's own lines.
    lines += ["#line 1", glsl, f"void main() {{ if (is_spare_group()) return; {setting} run(group_number()); }}"]

    geometry = Geometry([(1,)], [])
    kernel = source.kernel("\n".join(lines), THREADS, geometry.constants([]))
    traffic = sum(slot.nbytes for slot in results) + sum(8 * math.prod(shape) for _, shape in reads.values())
    program.add(
        Dispatch(kernel, source.reads, source.writes, tuple(source.numbers), geometry.words([]), workgroups, traffic)
    )
    return Routine(program, provider._stream, provider._memory)

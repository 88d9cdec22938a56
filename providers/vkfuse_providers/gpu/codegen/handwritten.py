"""A dispatch of GLSL that is written by hand, and reads and writes arrays by name."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from vkfuse_plan import layout, plan
from vkfuse_plan.dtypes import NAMES, ROWS
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Geometry
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Program
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.spec import Declined, PluginError

Given: TypeAlias = plan.Number | int | float | np.integer[Any] | np.floating[Any]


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


def _as_step(name: str, number: Given) -> plan.Number:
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


def typed_number(source: Source, number: plan.Number) -> tuple[str, str]:
    """Its type and its value."""
    if isinstance(number, plan.Load):
        return operations.TYPES[number.dtype], _read(source, number, _word(source, number.offset))
    bits = source.number_bits(number)
    return operations.TYPES[number.dtype], operations.from_bits(number.dtype, bits)


def add_glsl(
    program: Program,
    glsl: str,
    *,
    reads: Mapping[str, tuple[plan.Load, Shape]],
    writes: Mapping[str, tuple[int, plan.Slot]],
    numbers: Mapping[str, Given] = {},
    workgroups: int,
) -> None:
    """As `extension.glsl_task` describes. Each of `writes` is a slot of the program, and what it holds."""
    steps = {name: _as_step(name, number) for name, number in numbers.items()}
    for step in (*(load for load, _ in reads.values()), *steps.values()):
        program.machine.check_dtype(step.dtype)
    loads = [load for load, _ in reads.values()] + [each for each in steps.values() if isinstance(each, plan.Load)]
    outputs = [(slot, result.dtype) for slot, result in writes.values()]
    inputs = [(load.operand, load.dtype) for load in loads]
    source = Source(program, inputs, outputs)
    if source.folds_floats and any(ROWS[dtype].kind in "fc" for _, dtype in inputs + outputs):
        raise Declined("without the feature float_controls, its GLSL may lose NaN and infinity: update the driver")

    lines = [_reader(source, name, *operand) for name, operand in reads.items()]
    for name, (slot, dtype) in zip(writes, outputs, strict=True):
        store = f"write_{source.name(slot)}(index, {operations.to_bits(dtype, 'value')});"
        lines.append(f"void write_{name}(uint index, {operations.TYPES[dtype]} value) {{ {store} }}")
    typed = {name: typed_number(source, step) for name, step in steps.items()}
    lines += [f"{kind} {name};" for name, (kind, _) in typed.items()]
    setting = " ".join(f"{name} = {value};" for name, (_, value) in typed.items())
    # With `#line`, glslang's errors count the lines of `glsl`.
    lines += ["#line 1", glsl, f"void main() {{ if (is_spare_group()) return; {setting} run(group_number()); }}"]

    geometry, text = Geometry([(1,)], []), "\n".join(lines)
    work = sum(result.nbytes for _, result in writes.values())
    work += sum(8 * math.prod(shape) for _, shape in reads.values())
    source.dispatch(text, geometry.constants([]), geometry.words([]), int(workgroups), work, threads=THREADS)

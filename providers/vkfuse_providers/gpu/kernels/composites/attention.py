"""Attention in one dispatch, which keeps the scores in registers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import vkfuse_shaders
from vkfuse_plan import layout, ops, plan
from vkfuse_plan.composites.attention import Zeroed
from vkfuse_providers.gpu.codegen import operations
from vkfuse_providers.gpu.codegen.geometry import Access, Geometry, Mode, power_of_two, times
from vkfuse_providers.gpu.codegen.handwritten import typed_number
from vkfuse_providers.gpu.codegen.program import Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.products.product import operand_mode

# As in attention.comp: a workgroup's queries and threads, a block's keys, which are also a panel's columns, and the
# shared memory.
_ROWS, _THREADS, _BLOCK, _SHARED_NBYTES = 32, 128, 64, 30 << 10
# Wider values leave no registers, and the sums of more blocks would be rounded too often.
_MAX_WIDTH, _MAX_KEYS = 256, 128 * _BLOCK
# With so few keys, the definition's further dispatches take longer than workgroups that are mostly idle.
_FEW_KEYS = 256
# A multiply-add takes about as long as this many bytes of memory traffic.
_WORK_PER_TERM = 0.3


def takes(program: Program, group: plan.CompositeGroup) -> bool:
    machine, ((*batch, length, width), _, (*_, count, columns)) = program.machine, [x.shape for x in group.operands[:3]]
    if "float_controls" not in machine.features or "float32" in machine.flushed:
        return False
    if program.limits.shared_nbytes < _SHARED_NBYTES or width > _MAX_WIDTH or columns > _MAX_WIDTH or count > _MAX_KEYS:
        return False
    groups, cores = math.prod(batch) * -(-length // _ROWS), machine.cores.count or program.speeds.cores
    is_quicker = (count <= _FEW_KEYS and groups <= 4 * cores) or (2 * length >= _ROWS and groups >= cores)
    return program.choices.pick("fusion", "fused" if is_quicker else "staged") == "fused"


def _reads(source: Source, loads: Sequence[plan.Load], numbers: Mapping[str, str]) -> Iterator[str]:
    for name, load in zip(("query", "key", "value"), loads, strict=True):
        lanes = [operations.from_bits(load.dtype, f"lane_of(bits, {lane}u)") for lane in range(4)]
        widened = ", ".join(operations.apply(ops.CAST, "float32", [(each, load.dtype)]) for each in lanes)
        scaled = f" * {numbers[f'{name}_scale']}" if f"{name}_scale" in numbers else ""
        read = f"Quad bits = {source.reader(load.operand)}(at, mode(access));"
        yield f"    if (access == {name.upper()}) {{ {read} values = vec4({widened}){scaled}; }}"


def _masks(source: Source, masks: Sequence[plan.Load], numbers: Mapping[str, str]) -> Iterator[str]:
    if "scale" in numbers:
        yield f"    values *= {numbers['scale']};"
    if "divisor" in numbers:
        yield from (f"    values[{lane}] = divide_f32(values[{lane}], {numbers['divisor']});" for lane in range(4))
    for access, mask in enumerate(masks, 4):
        bits = f"{source.reader(mask.operand)}(addresses({access}u, row, columns), GATHER)"
        if mask.dtype == "bool":
            yield f"    values = mix(vec4({numbers['fill']}), values, notEqual({bits}.low, uvec4(0u)));"
        else:
            yield f"    values += values_f32({bits});"


def emit(program: Program, group: plan.CompositeGroup, outputs: Slots, compute: Compute) -> None:
    _, (query, key, value, *masks), given, options, (result,) = group.signature()
    (*batch, length, width), (*_, count, columns) = query.shape, value.shape
    loads, mask_loads = [query.load, key.load, value.load], [each.load for each in masks]
    read = [*loads, *mask_loads, *(each for each in given.values() if isinstance(each, plan.Load))]
    source = Source(program, [(each.operand, each.dtype) for each in read], [(outputs[0], "float32")])
    source.include("reals.glsl", "float32")
    numbers = {name: typed_number(source, step)[1] for name, step in given.items()}

    strides = layout.dense(result.shape).strides
    strides = (*strides[:-3], strides[-2], strides[-3], strides[-1]) if options["swaps_heads"] else strides
    matrices = [*loads, plan.Load("float32", outputs[0], 0, strides)]
    # The rows and columns of each matrix are single axes, and the kernel knows their lengths otherwise.
    geometry = Geometry([tuple(batch), (2,), (2,)], [Access(x.offset, x.strides) for x in (*matrices, *mask_loads)])
    modes = [Mode.VECTOR if operand_mode(each) == (Mode.VECTOR, True) else Mode.GATHER for each in matrices]
    text = vkfuse_shaders.source(
        "attention.comp",
        rows=_ROWS,
        accesses=len(geometry.accesses),
        reads="\n".join(_reads(source, loads, numbers)),
        masks="\n".join(_masks(source, mask_loads, numbers)),
        write=f"write4_{source.name(outputs[0])}",
    )
    depth, panels = min(max(power_of_two(-(-width // 4)), 4), _BLOCK // 4), -(-columns // _BLOCK)
    constants = (*geometry.constants(modes), depth, panels, get_args(Zeroed).index(options["zeroed"]))
    groups = math.prod(batch) * (per_matrix := -(-length // _ROWS))
    work = times(groups * count * (width + columns), _ROWS * _WORK_PER_TERM)
    words = geometry.words([length, count, width, columns, per_matrix])
    source.dispatch(text, constants, words, groups, work, threads=_THREADS)

"""The dispatches that list a mask's true elements: see true_positions.comp."""

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.symbols import opaque
from vkfuse_providers.gpu.codegen.geometry import Geometry
from vkfuse_providers.gpu.codegen.program import MAX_INDEX, Compute, Program, Slots
from vkfuse_providers.gpu.codegen.shader import Source
from vkfuse_providers.gpu.kernels.elementwise import copy

_ELEMENTS_A_THREAD = 32
# Each workgroup adds up the counts of all before it.
_MAX_GROUPS = 4096


@opaque
def _shares(size: int, threads: int) -> tuple[int, int]:
    """The tiles of each workgroup, and the workgroups."""
    tiles = -(-size // (_ELEMENTS_A_THREAD * threads))
    rounds = -(-tiles // _MAX_GROUPS)
    return rounds, -(-tiles // rounds)


def takes(program: Program, group: plan.CompositeGroup) -> bool:
    return group.signature().arrays[0].shape[0] <= MAX_INDEX


def emit(program: Program, group: plan.CompositeGroup, outputs: Slots, compute: Compute) -> None:
    mask, (result,) = group.signature().arrays[0], group.results()
    (size,), slot, start = mask.shape, mask.load.operand, mask.load.offset
    if mask.load.strides != (1,) or start % _ELEMENTS_A_THREAD:
        slot, start = program.new_slot(size), 0
        copy(program, mask.load, mask.shape, [slot])
    rounds, groups = _shares(size, program.threads)
    totals = program.new_slot(4 * _MAX_GROUPS)
    source = Source(program, [(slot, "uint64")], [(outputs[0], result.dtype), (totals, "uint32")])
    names = {"mask": source.name(slot), "out": source.name(outputs[0]), "totals": source.name(totals)}
    text, geometry = vkfuse_shaders.source("true_positions.comp", **names), Geometry([(1,)], [])
    words = geometry.words([size, result.size, rounds, groups, start // 8])
    if size > _ELEMENTS_A_THREAD * program.threads:
        source.dispatch(text, (*geometry.constants([]), True), words, groups, size)
    source.dispatch(text, (*geometry.constants([]), False), words, groups, size + 2 * result.nbytes)

"""Dispatches for elementwise groups, assignments and concatenations."""

import math
from collections.abc import Sequence

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.layout import Layout, Shape
from vkfuse_providers.gpu.codegen import Source, Target, dense_targets, loads_of, traffic
from vkfuse_providers.gpu.device import THREADS
from vkfuse_providers.gpu.geometry import Access, Geometry, Mode
from vkfuse_providers.gpu.program import Dispatch, Program, Slots

# Further rounds spread a thread's set-up over more elements, but only once there are workgroups to spare.
_GROUPS_TO_FILL = 4096
_MAX_ROUNDS = 8


def _map(program: Program, body: plan.Expression, shape: Shape, targets: Sequence[Target], *, is_padded: bool) -> None:
    source = Source(
        program, loads_of(body), [(target.slot, dtype) for target, dtype in zip(targets, body.dtypes, strict=True)]
    )
    text = vkfuse_shaders.source("elementwise.comp", body=source.expression("body", body, "uvec4", targets))
    geometry, count = Geometry([shape], source.accesses), math.prod(shape)
    modes = [geometry.mode(index, 0) for index in range(len(source.accesses))]
    for index in range(-len(targets), 0):
        if is_padded:
            modes[index] = Mode.FLAT
        elif count % 4:
            modes[index] = Mode.GATHER
    rounds = min(max(count // (4 * THREADS * _GROUPS_TO_FILL), 1), _MAX_ROUNDS)
    kernel = source.kernel(text, THREADS, geometry.constants(modes))
    words, groups = geometry.words([count, rounds]), -(-count // (4 * THREADS * rounds))
    program.add(
        Dispatch(kernel, source.reads, source.writes, tuple(source.numbers), words, groups, traffic(body, shape))
    )


def elementwise(program: Program, group: plan.ElementwiseGroup, outputs: Slots) -> None:
    _map(program, group.body, group.shape, dense_targets(outputs, group.shape), is_padded=True)


def copy(program: Program, values: plan.Load, shape: Shape, outputs: Slots) -> None:
    elementwise(program, plan.ElementwiseGroup(shape, plan.Expression((values,), (0,))), outputs)


def _write(program: Program, values: plan.Load, region: Layout, slot: int) -> None:
    target = Target(slot, Access(region.offset, region.strides))
    _map(program, plan.Expression((values,), (0,)), region.shape, [target], is_padded=False)


def assign(program: Program, group: plan.AssignGroup, outputs: Slots) -> None:
    copy(program, group.base, group.shape, outputs)
    _write(program, group.values, Layout(group.region, group.strides, group.offset), outputs[0])


def concat(program: Program, group: plan.ConcatGroup, outputs: Slots) -> None:
    for part, region in group.regions():
        _write(program, part.load, region, outputs[0])

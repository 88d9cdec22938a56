"""Dispatches for elementwise groups and assignments."""

import math
from collections.abc import Sequence

import vkfuse_shaders
from vkfuse_plan import plan
from vkfuse_plan.layout import Shape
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


def assign(program: Program, group: plan.AssignGroup, outputs: Slots) -> None:
    elementwise(program, plan.ElementwiseGroup(group.shape, plan.Expression((group.base,), (0,))), outputs)
    region = Target(outputs[0], Access(group.offset, group.strides))
    _map(program, plan.Expression((group.values,), (0,)), group.region, [region], is_padded=False)

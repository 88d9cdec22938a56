"""The arithmetic of an epilogue that is the same for a whole channel, such as a batch norm's root, done once."""

from collections.abc import Container

from vkfuse_plan import layout, ops, plan
from vkfuse_plan.layout import Shape
from vkfuse_providers.gpu.codegen.program import Program
from vkfuse_providers.gpu.codegen.shader import loads_of
from vkfuse_providers.gpu.kernels.elementwise import elementwise


def _costly(epilogue: plan.Expression, axes: Container[int]) -> list[int]:
    """The last steps that vary only along `axes`, and that cost more than the loads that would replace them."""
    # For each such step, its cost and the number of its loads.
    found: dict[int, tuple[int, int]] = {}
    wanted = set(epilogue.outputs)
    for index, step in enumerate(epilogue.steps):
        if isinstance(step, plan.Apply):
            if all(arg in found for arg in step.args):
                costs, loads = zip(*map(found.__getitem__, step.args), strict=True)
                found[index] = ops.COSTS[step.op] + sum(costs), sum(loads)
            else:
                wanted.update(step.args)
        elif isinstance(step, plan.Load | plan.Position):
            if all(axis in axes or not stride for axis, stride in enumerate(step.strides)):
                found[index] = 0, 1
        elif not isinstance(step, plan.Result):
            found[index] = 0, 0
    return [index for index, (cost, loads) in found.items() if index in wanted and loads and cost > ops.MEDIUM]


def with_invariants_prepared(
    program: Program, epilogue: plan.Expression, shape: Shape, axes: Container[int]
) -> plan.Expression:
    """`epilogue`, which now loads what is costly and varies only along `axes`."""
    chosen = _costly(epilogue, axes)
    # Each takes a binding, so there must be no more of them than the loads that go.
    rest = epilogue.only(epilogue.outputs, dict.fromkeys(chosen, plan.Scalar("bool", 0)))
    if not chosen or len(set(loads_of(rest))) + len(chosen) > len(set(loads_of(epilogue))):
        return epilogue
    small = layout.dense(tuple(n if axis in axes else 1 for axis, n in enumerate(shape)))
    group = plan.ElementwiseGroup(small.shape, epilogue.only(chosen))
    with program.preparation():
        slots = [program.new_slot(each.nbytes) for each in group.results()]
        elementwise(program, group, slots)
    loads = [plan.Load(dtype, slot, 0, small.strides) for dtype, slot in zip(group.body.dtypes, slots, strict=True)]
    return epilogue.only(epilogue.outputs, dict(zip(chosen, loads, strict=True)))

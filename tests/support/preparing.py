"""A plugin that gives small groups preparations on any device, which otherwise takes large ones and tensor cores.

A product copies each operand, in two steps. An elementwise group with a `maximum` is computed in a preparation and then
copied, which makes one of several arrays and scalars.
"""

from msgspec.structs import replace

from vkfuse_plan import graph, layout, plan
from vkfuse_plan.fusion import lowering
from vkfuse_providers.gpu.kernels import groups
from vkfuse_providers.spec import ProviderInfo, Unavailable, hookimpl

VKFUSE_API_VERSION = 1

_matmul, _elementwise = groups.matmul, groups.elementwise


def _copy(program, load, shape, slot):
    groups._compute(program, [(graph.copy(lowering.as_node(load, shape)), slot)])
    return plan.Load(load.dtype, slot, 0, layout.dense(shape).strides)


def _prepared(program, load, shape):
    with program.preparation():
        for _ in range(2):
            load = _copy(program, load, shape, program.new_slot(lowering.as_node(load, shape).nbytes))
    return load


def _preparing_matmul(program, group, outputs, compute):
    a = _prepared(program, group.a, (*group.batch, group.m, group.k))
    b = _prepared(program, group.b, (*group.batch, group.k, group.n))
    _matmul(program, replace(group, a=a, b=b), outputs, compute)


def _preparing_elementwise(program, group, outputs):
    if len(outputs) > 1 or not any(getattr(step, "op", None) == "maximum" for step in group.body.steps):
        _elementwise(program, group, outputs)
        return
    (result,) = group.results()
    with program.preparation():
        _elementwise(program, group, [slot := program.new_slot(result.nbytes)])
    _copy(program, plan.Load(result.dtype, slot, 0, (1,)), (result.size,), outputs[0])


groups.matmul, groups.elementwise = _preparing_matmul, _preparing_elementwise


def _refuse(_settings, _named):
    raise Unavailable("a plugin has to bring something")


@hookimpl
def vkfuse_provider():
    return ProviderInfo("preparing", -1, _refuse)

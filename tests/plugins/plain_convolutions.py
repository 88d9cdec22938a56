"""A plugin that knows only plain products, and convolutions of one tap whose results have their channels first."""

import numpy as np

from vkfuse_providers.arrays import ArrayProvider, numpy_task
from vkfuse_providers.spec import ProviderInfo, Replacement, hookimpl

VKFUSE_API_VERSION = 1


def _compute(group, operands):
    if group.kind == "matmul_epilogue":
        product = operands.load(group.a, (group.m, group.k)) @ operands.load(group.b, (group.k, group.n))
    else:
        x, w = (operands.load(each.load, each.shape) for each in (group.x, group.w))
        product = np.einsum("ngchw,gfc->ngfhw", x, w[..., 0, 0])
    return operands.evaluate(group.epilogue, group.shape, lambda step, args: getattr(np, step.op)(*args), [product])


class Plain(ArrayProvider):
    def check_array(self, slot):
        """It has float16 too."""

    def convolution(self, group):
        return self.task(group, lambda operands: _compute(group, operands))

    matmul_epilogue = convolution


def plain_task(provider, group):
    return numpy_task(provider, group, lambda operands: _compute(group, operands))


@hookimpl
def vkfuse_provider():
    return ProviderInfo("plain", -1, lambda settings, named: Plain(np, settings.memory_limit))


@hookimpl
def vkfuse_replacements():
    return [Replacement(each, ["cpu"], plain_task) for each in ("convolution", "matmul_epilogue")]

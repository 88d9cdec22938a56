"""A provider that takes plain products and convolutions from a built-in one, and tells groups by their class."""

from plain_convolutions import plain_task

from vkfuse_plan import plan
from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.spec import ProviderInfo, hookimpl

VKFUSE_API_VERSION = 1


class WithProducts(CpuProvider):
    matmul_epilogue = plain_task


class WithConvolutions(WithProducts):
    def prepare(self, group):
        return plain_task(self, group) if isinstance(group, plan.ConvolutionGroup) else super().prepare(group)


@hookimpl
def vkfuse_provider():
    return ProviderInfo("wrapping", -1, lambda settings, named: WithConvolutions(settings))

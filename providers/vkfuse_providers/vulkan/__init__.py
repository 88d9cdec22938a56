"""The `vulkan` provider: the GPU through the Vulkan API directly."""

from typing import Any

from vkfuse_providers.spec import Provider, ProviderInfo, hookimpl
from vkfuse_settings import Settings

VKFUSE_API_VERSION = 1


def _open(settings: Settings, named: bool) -> Provider[Any]:
    from vkfuse_providers.gpu.commands.driver import VulkanDriver
    from vkfuse_providers.gpu.provider import GpuProvider

    return GpuProvider("vulkan", settings, named, VulkanDriver)


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("vulkan", 10, _open)

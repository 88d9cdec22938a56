"""The `vulkan` provider: the GPU through the Vulkan API directly."""

import functools
from typing import Any

from vkfuse_providers.spec import Provider, ProviderInfo, hookimpl
from vkfuse_settings import Settings

VKFUSE_API_VERSION = 1


def _open(settings: Settings, named: bool) -> Provider[Any]:
    from vkfuse_providers.gpu.commands.driver import RecordingDriver
    from vkfuse_providers.gpu.provider import GpuProvider
    from vkfuse_providers.vulkan.maker import VulkanMaker

    return GpuProvider("vulkan", settings, named, functools.partial(RecordingDriver, VulkanMaker))


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("vulkan", 10, _open)

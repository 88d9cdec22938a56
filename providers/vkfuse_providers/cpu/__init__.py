"""The `cpu` provider: NumPy, fused by evaluating in cache-sized blocks on a thread pool."""

from vkfuse_providers.cpu.provider import CpuProvider
from vkfuse_providers.spec import ProviderInfo, hookimpl

VKFUSE_API_VERSION = 1


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("cpu", 0, lambda settings, _named: CpuProvider(settings))

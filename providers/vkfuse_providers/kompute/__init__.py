"""The `kompute` provider: the GPU through Kompute."""

from typing import Any

from vkfuse_providers.spec import Provider, ProviderInfo, Unavailable, hookimpl
from vkfuse_settings import Settings

VKFUSE_API_VERSION = 1


def _open(settings: Settings, named: bool) -> Provider[Any]:
    try:
        from vkfuse_providers.kompute.driver import KomputeDriver
    except ImportError as error:
        raise Unavailable(f"kp does not load ({error}): scripts/run in vkfuse's source builds it") from None
    from vkfuse_providers.gpu.provider import GpuProvider

    return GpuProvider("kompute", settings, named, KomputeDriver)


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("kompute", 20, _open)

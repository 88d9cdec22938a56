"""The provider `cupy`, whose matrix products are cuBLAS's. CUDA_VISIBLE_DEVICES chooses the card."""

from typing import Any

from vkfuse_providers.spec import Provider, ProviderInfo, Unavailable, hookimpl
from vkfuse_settings import Settings

VKFUSE_API_VERSION = 1


def _open(settings: Settings, _named: bool) -> Provider[Any]:
    try:
        from vkfuse_array_api.cuda import CupyProvider
    except ImportError as error:
        raise Unavailable(f"{error}: install array-api-compat, and CuPy for your CUDA, such as cupy-cuda12x") from None
    return CupyProvider(settings.memory_limit)


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("cupy", -1, _open)

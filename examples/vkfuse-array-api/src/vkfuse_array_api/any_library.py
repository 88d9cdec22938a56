"""The provider `array-api`, on the module that ARRAY_API_MODULE names in the daemon's environment."""

import importlib
import os
from typing import Any

from vkfuse_providers.spec import Provider, ProviderInfo, Unavailable, hookimpl
from vkfuse_settings import Settings

VKFUSE_API_VERSION = 1


def _open(settings: Settings, _named: bool) -> Provider[Any]:
    from vkfuse_array_api.provider import StandardProvider

    name = os.environ.get("ARRAY_API_MODULE") or "array_api_strict"
    try:
        xp = importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{name} does not load ({error}): install it, or set ARRAY_API_MODULE") from None
    if not hasattr(xp, "__array_namespace_info__"):
        raise Unavailable(f"{name} is no namespace of the array API standard: array_api_compat may have one for it")
    return StandardProvider(xp, settings.memory_limit)


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("array-api", -1, _open)

"""The `kompute` provider: the GPU through Kompute."""

import functools
import logging
from typing import Any

from vkfuse_providers.spec import Provider, ProviderInfo, Unavailable, hookimpl
from vkfuse_settings import Settings

VKFUSE_API_VERSION = 1

_CURE = "scripts/run in vkfuse's source builds it"


def _open(settings: Settings, named: bool) -> Provider[Any]:
    try:
        from vkfuse_providers.kompute.maker import KomputeMaker, has_addition
    except ImportError as error:
        raise Unavailable(f"kp does not load ({error}): {_CURE}") from None
    from vkfuse_providers.gpu.commands.driver import RecordingDriver
    from vkfuse_providers.gpu.provider import GpuProvider
    from vkfuse_providers.kompute.plain import PlainDriver

    if has_addition() and "async_submit" not in settings.disabled_features:
        return GpuProvider("kompute", settings, named, functools.partial(RecordingDriver, KomputeMaker))
    if has_addition():
        fault = "it is slower than `vulkan` while async_submit is among the disabled_features"
    else:
        fault = f"it is slower than `vulkan` without vkfuse's addition to kp: {_CURE}"
    if not named:
        raise Unavailable(fault)
    logging.getLogger("vkfuse").warning("kompute was named, but %s", fault)
    return GpuProvider("kompute", settings, named, PlainDriver)


@hookimpl
def vkfuse_provider() -> ProviderInfo:
    return ProviderInfo("kompute", 20, _open)

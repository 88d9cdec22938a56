"""The GPU provider that `COUNTED_CORES_OF` names, on a device that says that it has 32 processors."""

import dataclasses
import importlib
import os

from vkfuse_providers.gpu.device import cores, features
from vkfuse_providers.spec import ProviderInfo, hookimpl

VKFUSE_API_VERSION = 1


def _open(settings, named):
    features.find_cores = lambda device: dataclasses.replace(cores.find_cores(device), count=32)
    module = importlib.import_module(f"vkfuse_providers.{os.environ['COUNTED_CORES_OF']}")
    return module.vkfuse_provider().open(settings, named)


@hookimpl
def vkfuse_provider():
    return ProviderInfo("counted", -1, _open)

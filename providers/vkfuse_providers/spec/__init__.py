"""All that a plugin and the daemon know of each other. docs/providers.md is the manual."""

from vkfuse_plan.custom import ArrayType
from vkfuse_plan.errors import PluginError
from vkfuse_providers.spec.hooks import API_VERSION, Example, OperationInfo, ProviderInfo, Replacement, hookimpl
from vkfuse_providers.spec.promises import Change, Promise, Promiser
from vkfuse_providers.spec.provider import (
    ENTRY_POINTS,
    HOST,
    Declined,
    DeviceLost,
    HostBytes,
    InPlace,
    Ledger,
    Preparer,
    Provider,
    SharedMemory,
    Task,
    Timing,
    Unavailable,
)  # fmt: skip
from vkfuse_providers.spec.steps import Awaited, Latch, Steps, Stoppable, Verdict
from vkfuse_providers.spec.trials import Trials, Use

__all__ = [
    "API_VERSION", "ENTRY_POINTS", "HOST", "ArrayType", "Awaited", "Change", "Declined", "DeviceLost", "Example",
    "HostBytes", "InPlace", "Latch", "Ledger", "OperationInfo", "PluginError", "Preparer", "Promise", "Promiser",
    "Provider", "ProviderInfo", "Replacement", "SharedMemory", "Steps", "Stoppable", "Task", "Timing", "Trials",
    "Unavailable", "Use", "Verdict", "hookimpl",
]  # fmt: skip

"""The hooks of a plugin, which is a module that its package names in the entry-point group `vkfuse`.

The module sets `VKFUSE_API_VERSION` to the version that it was written for, and implements at least one hook. Every
daemon imports it, so heavy imports belong in the functions that the hooks hand over.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pluggy
from numpy.typing import NDArray

from vkfuse_plan import custom, plan
from vkfuse_providers.spec.provider import ENTRY_POINTS, Provider, Task
from vkfuse_settings import Settings

# It goes up when a change here, or in a group's fields, could break a plugin. A new hook or entry point does not.
API_VERSION = 1

hookspec = pluggy.HookspecMarker("vkfuse")
hookimpl = pluggy.HookimplMarker("vkfuse")


def check_provider_name(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name) or name == "auto":
        rule = "lower-case letters, digits, dots, dashes and underscores, and is not auto"
        raise ValueError(f"{name!r} cannot name a provider: a name has {rule}")


@dataclass(frozen=True)
class ProviderInfo:
    """`open(settings, named)` starts the provider or raises Unavailable. `named` is false when `auto` is trying it.

    `auto` tries providers from the highest `priority` down, and ends at `cpu`, which has 0.
    """

    name: str
    priority: int
    open: Callable[[Settings, bool], Provider[Any]]

    def __post_init__(self) -> None:
        check_provider_name(self.name)
        if not (isinstance(self.priority, int) and callable(self.open)):
            raise TypeError(f"provider {self.name}: ProviderInfo takes a name, a whole number and a function")


@dataclass(frozen=True)
class Replacement:
    """On each of `providers`, `prepare(provider, group)` is asked before the provider's own `entry_point`.

    It returns a task on that provider's buffers, or raises Declined to leave the group to the provider.
    """

    entry_point: str
    providers: Sequence[str]
    prepare: Callable[[Provider[Any], Any], Task[Any]]
    # As a provider's.
    extra_dtypes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.entry_point not in ENTRY_POINTS.values():
            raise ValueError(f"{self.entry_point!r} is no entry point: choose from {', '.join(ENTRY_POINTS.values())}")
        if isinstance(self.providers, str) or not self.providers or not callable(self.prepare):
            raise TypeError(f"{self.entry_point}: Replacement takes a list of providers' names, then a function")
        for name in self.providers:
            check_provider_name(name)


class Example(NamedTuple):
    """One call of an operation."""

    operands: Sequence[NDArray[Any]]
    options: Mapping[str, custom.Option] = {}


@dataclass(frozen=True)
class OperationInfo:
    """The daemon's half of an operation, which clients call through a `vkfuse.Operation` of the same name.

    `shape` is the same rule as the client's. `compute(*operands, **options)` takes read-only NumPy arrays and returns
    one, or a tuple if there are several results. It runs in a worker process of the daemon. The conformance kit runs
    `examples()`. Code for a device may differ from `compute` by `tolerance` times the largest magnitude in a result.
    """

    name: str
    shape: custom.ShapeRule
    compute: Callable[..., NDArray[Any] | Sequence[NDArray[Any]]]
    examples: Callable[[], Iterable[Example]] = tuple
    tolerance: float = 1e-5

    def __post_init__(self) -> None:
        custom.checked_name(self.name)
        if not all(map(callable, (self.shape, self.compute, self.examples))):
            raise TypeError(f"operation {self.name}: shape, compute and examples must be functions")

    def results(self, group: plan.CustomGroup, operands: Iterable[NDArray[Any]]) -> Sequence[Any]:
        """What `compute` returns, as a list even if there is one result."""
        found: Any = self.compute(*operands, **dict(group.options))
        return found if group.further else [found]


@hookspec
def vkfuse_provider() -> ProviderInfo:
    """Bring a whole device."""
    raise NotImplementedError


@hookspec
def vkfuse_replacements() -> Iterable[Replacement]:
    """Replace entry points of providers that other plugins bring."""
    raise NotImplementedError


@hookspec
def vkfuse_operations() -> Iterable[OperationInfo]:
    """Add operations."""
    raise NotImplementedError

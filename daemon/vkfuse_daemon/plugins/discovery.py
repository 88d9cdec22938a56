"""Finding the installed plugins. One that is at fault is left out whole, with the reason, and the others load."""

import difflib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

import pluggy

from vkfuse_providers.extensions import Extensions
from vkfuse_providers.spec import API_VERSION, OperationInfo, PluginError, ProviderInfo, Replacement, hooks

HOOKS = tuple(name for name in vars(hooks) if name.startswith("vkfuse_"))

T = TypeVar("T")


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    version: str
    provider: ProviderInfo | None = None
    replacements: tuple[Replacement, ...] = ()
    operations: tuple[OperationInfo, ...] = ()
    # Why it is skipped, if it is.
    fault: str | None = None

    @property
    def claims(self) -> list[str]:
        """What no other plugin may have too."""
        claims = [f"the name {self.name}", *(f"the operation {each.name}" for each in self.operations)]
        return claims + ([f"the provider {self.provider.name}"] if self.provider else [])


@dataclass(frozen=True)
class Installed:
    plugins: tuple[Plugin, ...]

    @property
    def providers(self) -> dict[str, ProviderInfo]:
        """In the order that `auto` tries them."""
        infos = [plugin.provider for plugin in self.plugins if plugin.provider]
        return {info.name: info for info in sorted(infos, key=lambda info: -info.priority)}

    @property
    def extensions(self) -> Extensions:
        return Extensions(
            [(plugin.name, each) for plugin in self.plugins for each in plugin.replacements],
            {each.name: (plugin.name, each) for plugin in self.plugins for each in plugin.operations},
            _installed_extensions,
        )

    @property
    def skipped(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.fault is not None]


def _check_spelling(module: object, manager: pluggy.PluginManager) -> None:
    """pluggy passes over a function without the decorator, and refuses an unknown hook without a hint."""
    marked = {caller.name for caller in manager.get_hookcallers(module) or ()}
    for name in dir(module):
        if name in HOOKS and name not in marked:
            raise PluginError(f"{name} lacks the decorator @hookimpl")
        if name not in HOOKS and (name in marked or (name.startswith("vkfuse_") and callable(getattr(module, name)))):
            raise PluginError(f"{name} is no hook: did you mean {difflib.get_close_matches(name, HOOKS, 1, 0)[0]}?")
    if not marked:
        raise PluginError(f"it implements none of the hooks {', '.join(HOOKS)}")


def _all_of(kind: type[T], hook: str, answers: object) -> tuple[T, ...]:
    found = tuple(answers) if isinstance(answers, Iterable) else None
    if found is None or not all(isinstance(each, kind) for each in found):
        raise PluginError(f"{hook} must give {kind.__name__} objects, not {answers!r}")
    return found


def _asked(plugin: Plugin, module: object) -> Plugin:
    version = getattr(module, "VKFUSE_API_VERSION", None)
    if version is None:
        raise PluginError(f"it does not set VKFUSE_API_VERSION, which is {API_VERSION} for this vkfuse")
    if version != API_VERSION:
        raise PluginError(f"it has VKFUSE_API_VERSION {version!r} and this vkfuse {API_VERSION}: upgrade the older")
    # A manager for each plugin, so that every fault has one owner.
    manager = pluggy.PluginManager("vkfuse")
    manager.add_hookspecs(hooks)
    manager.register(module, plugin.name)
    _check_spelling(module, manager)
    relay = manager.hook
    providers = _all_of(ProviderInfo, "vkfuse_provider", relay.vkfuse_provider())
    plugin = replace(
        plugin,
        provider=providers[0] if providers else None,
        replacements=_all_of(Replacement, "vkfuse_replacements", next(iter(relay.vkfuse_replacements()), ())),
        operations=_all_of(OperationInfo, "vkfuse_operations", next(iter(relay.vkfuse_operations()), ())),
    )
    if not (plugin.provider or plugin.replacements or plugin.operations):
        raise PluginError("its hooks return nothing")
    return plugin


def _load(entry_point: EntryPoint, owners: dict[str, str]) -> Plugin:
    package = entry_point.dist
    bare = Plugin(entry_point.name, *((package.name, package.version) if package else (entry_point.module, "")))
    try:
        plugin = _asked(bare, entry_point.load())
    except PluginError as error:
        return replace(bare, fault=str(error))
    except (Exception, SystemExit) as error:  # noqa: BLE001 - one broken plugin must not take the others with it
        return replace(bare, fault=f"loading {entry_point.value} raised {type(error).__name__}: {error}")
    mine: dict[str, str] = {}
    for claim in plugin.claims:
        if owner := owners.get(claim) or mine.get(claim):
            return replace(bare, fault=f"{claim} already belongs to {owner}")
        mine[claim] = f"plugin {plugin.name} of {plugin.package}"
    owners.update(mine)
    return plugin


def _rank(entry_point: EntryPoint) -> tuple[bool, str, str]:
    """The first to claim a name has it. vkfuse's own go first, so that installing a package cannot displace `cpu`."""
    package = entry_point.dist.name if entry_point.dist else ""
    return package != "vkfuse", entry_point.name, package


def find_plugins() -> Installed:
    owners: dict[str, str] = {}
    return Installed(tuple(_load(each, owners) for each in sorted(entry_points(group="vkfuse"), key=_rank)))


@functools.cache
def _installed_extensions() -> Extensions:
    """For worker processes."""
    return find_plugins().extensions

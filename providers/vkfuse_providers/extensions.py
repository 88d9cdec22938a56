"""Whose code runs a group: that of a plugin that replaces its entry point or adds its operation, or the provider's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vkfuse_plan import custom, plan
from vkfuse_plan.dtypes import DTYPES, EXTRA
from vkfuse_providers.arrays import Array, Operands
from vkfuse_providers.arrays.results import NumpyTask
from vkfuse_providers.spec import (
    ENTRY_POINTS,
    HOST,
    ArrayType,
    Declined,
    OperationInfo,
    PluginError,
    Provider,
    Replacement,
    Task,
)  # fmt: skip
from vkfuse_providers.spec.provider import check_extra_dtypes

# The entry points that take a special case of another's work.
_GENERAL = {"channels_last_convolution": "convolution", "fused_matmul": "matmul_epilogue", "fused_fft": "host"}


def _overrides_only(provider: Provider[Any], general: str, special: str) -> bool:
    """Whether the provider's last word on the general case was written without the special one in mind."""
    owners = (vars(each) for each in (provider, *type(provider).__mro__))
    return special not in next(names for names in owners if names.keys() & {special, general, "prepare"})


class Prepared(NamedTuple):
    task: Task[Any]
    # The plugin whose code the task is, unless it is the provider's own.
    plugin: str | None = None
    # For `explain`: whose code runs, and who declined.
    notes: tuple[str, ...] = ()


def checked_task(task: object, group: plan.Group, owner: str) -> Task[Any]:
    if not callable(task):
        cure = "return a task, or raise Declined"
        raise PluginError(f"{ENTRY_POINTS.get(group.kind, group.kind)} of {owner} returned {task!r}: {cure}")
    return task


def _prepared_again(
    find: "Callable[[], Extensions]", provider: Provider[Any], group: plan.Group, *, is_replaced: bool
) -> Task[Any]:
    found = replace(find(), find_again=None)
    if isinstance(group, plan.CustomGroup):
        found.check(group)  # the plugin may have changed on disk since the daemon loaded it
    return (found.prepare if is_replaced else found.prepare_own)(provider, group).task


@dataclass(frozen=True)
class Extensions:
    """Each replacement and operation comes after the name of its plugin. Replacements are asked in order."""

    replacements: Sequence[tuple[str, Replacement]] = ()
    operations: Mapping[str, tuple[str, OperationInfo]] = field(default_factory=dict)
    # How a worker process finds the same plugins. Without it, their NumPy code runs on a thread.
    find_again: "Callable[[], Extensions] | None" = None

    def check(self, group: plan.CustomGroup) -> None:
        """Raises PluginError unless the operation is here and gives this result. Code for a device relies on that."""
        if group.name not in self.operations:
            raise PluginError(
                f"the daemon has no operation {group.name!r}: install its plugin in the daemon's environment and "
                "restart the daemon with `vkfuse stop`; `vkfuse providers` shows what loads"
            )
        plugin, operation = self.operations[group.name]
        operands = [ArrayType(each.shape, DTYPES[each.load.dtype]) for each in group.operands]
        try:
            found = custom.result_types(group.name, operation.shape, operands, group.options)
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"{group.name}: the shape rule of the daemon's plugin {plugin} raised {error!r}"
            ) from error
        claimed = tuple(ArrayType(each.shape, DTYPES[each.dtype]) for each in group.signature().outputs)
        if found != claimed:
            ours, theirs = (" and ".join(map(str, each)) for each in (found, claimed))
            raise PluginError(
                f"{group.name}: the client expects {theirs}, but the shape rule of the daemon's plugin {plugin} gives "
                f"{ours}: install one version of it for both, and restart the daemon with `vkfuse stop`"
            )

    def wants_parts(self, provider: Provider[Any], group: plan.Group) -> bool:
        """Whether the group is a special case of what a plugin replaces, and so would pass that plugin by."""
        if (general := _GENERAL.get(group.kind)) is None:
            return False
        replaced = {each.entry_point for _, each in self.replacements if provider.name in each.providers}
        return group.kind not in replaced and (general in replaced or _overrides_only(provider, general, group.kind))

    def _kept_apart(
        self, task: Task[Any], provider: Provider[Any], group: plan.Group, *, is_replaced: bool
    ) -> Task[Any]:
        """A plugin's NumPy code may take long, hold the GIL or crash."""
        if self.find_again is None or provider.name != HOST or not isinstance(task, NumpyTask):
            return task
        return provider.in_worker(group, functools.partial(_prepared_again, self.find_again, is_replaced=is_replaced))

    def prepare_own(self, provider: Provider[Any], group: plan.Group) -> Prepared:
        """As if nothing were replaced."""
        if not (isinstance(group, plan.CustomGroup) and provider.name == HOST):
            if not EXTRA.issubset(provider.extra_dtypes):
                check_extra_dtypes(group.extra_dtypes(), provider.extra_dtypes, provider.name)
            return Prepared(checked_task(provider.prepare(group), group, f"provider {provider.name}"))
        plugin, operation = self.operations[group.name]

        def compute(operands: Operands) -> Sequence[Array]:
            return operation.results(group, [operands.load(each.load, each.shape) for each in group.operands])

        task = self._kept_apart(NumpyTask(provider, group, compute), provider, group, is_replaced=False)
        return Prepared(task, plugin, (f"the NumPy code of plugin {plugin}",))

    def prepare(self, provider: Provider[Any], group: plan.Group) -> Prepared:
        """Raises Declined if every plugin does, and then the provider."""
        declined: list[str] = []
        for plugin, each in self.replacements:
            if each.entry_point == ENTRY_POINTS.get(group.kind) and provider.name in each.providers:
                try:
                    check_extra_dtypes(group.extra_dtypes(), each.extra_dtypes, "it")
                    task = each.prepare(provider, group)
                except Declined as reason:
                    declined.append(f"plugin {plugin} declined: {reason}")
                except SystemExit as error:  # it would end the daemon
                    raise PluginError(f"{each.entry_point} of plugin {plugin} raised {error!r}") from None
                else:
                    task = self._kept_apart(
                        checked_task(task, group, f"plugin {plugin}"), provider, group, is_replaced=True
                    )
                    return Prepared(task, plugin, (f"the {each.entry_point} of plugin {plugin}", *declined))
        try:
            own = self.prepare_own(provider, group)
        except Declined as reason:
            raise Declined("; ".join([str(reason), *declined])) from None
        return own._replace(notes=(*own.notes, *declined))

"""`vkfuse providers test`: the conformance kit on all that one plugin brings."""

import contextlib
import faulthandler
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from vkfuse_daemon.commands.authoring.names import slug
from vkfuse_daemon.plugins.discovery import Installed, Plugin, find_plugins
from vkfuse_daemon.plugins.opening import open_named
from vkfuse_plan.errors import Error
from vkfuse_providers import conformance
from vkfuse_providers.conformance import Outcome
from vkfuse_providers.spec import ENTRY_POINTS, HOST, DeviceLost, Unavailable
from vkfuse_settings import Settings

# A case that takes this long has hung. The stacks are printed, and the command ends.
_HANG_S = 300


def _find(name: str, installed: Installed) -> Plugin:
    by_name = [each for each in installed.plugins if slug(name) == slug(each.name)]
    by_provider = [each for each in installed.plugins if each.provider and slug(name) == slug(each.provider.name)]
    by_package = [each for each in installed.plugins if slug(name) == slug(each.package)]
    found = [each for each in installed.plugins if each.name == name] or by_name or by_provider or by_package
    if len(found) != 1:
        what = f"{name!r} could mean several plugins" if found else f"no plugin is called {name!r}"
        choices = ", ".join(f"{each.name} ({each.package})" for each in found or installed.plugins)
        raise Error(f"{what}: choose from {choices}. A plugin counts once it is installed in vkfuse's environment")
    if found[0].fault is not None:
        raise Error(f"plugin {found[0].name} is skipped: {found[0].fault}")
    return found[0]


def _parts(
    plugin: Plugin, installed: Installed, settings: Settings, only: Collection[str], on: Collection[str]
) -> Iterator[tuple[str, Iterable[Outcome]]]:
    operations = {name: operation for name, (_, operation) in installed.extensions.operations.items()}
    if plugin.provider is not None:
        with contextlib.closing(open_named(plugin.provider.name, installed, settings)) as provider:
            yield (
                f"provider {provider.name} on {provider.device}",
                conformance.check_provider(provider, only, operations),
            )
    for operation in plugin.operations if "custom" in only or not only else ():
        with contextlib.closing(open_named(HOST, installed, settings)) as host:
            yield f"operation {operation.name}", conformance.check_operation(host, plugin.name, operation)
    for each in (each for each in plugin.replacements if each.entry_point in only or not only):
        was_tried = False
        for name in (name for name in each.providers if name in on or not on):
            try:
                provider = open_named(name, installed, settings)
            except Unavailable as error:
                print(f"{each.entry_point} is not tried on {name}: {error}")
                continue
            with contextlib.closing(provider):
                was_tried, title = True, f"{each.entry_point} on {name}, {provider.device}"
                yield title, conformance.check_replacement(provider, each, operations)
        if not was_tried:
            yield each.entry_point, [Outcome(each.entry_point, "any case at all", "FAILED", "it ran on no provider")]


def _report(outcomes: Iterable[Outcome], *, verbose: bool) -> Counter[str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for subject, case, verdict, detail in outcomes:
        faulthandler.dump_traceback_later(_HANG_S, exit=True)
        counts[subject][verdict] += 1
        if verbose or verdict == "FAILED":
            print(f"  {verdict} {subject}: {case}\n{textwrap.indent(detail, '      ')}".rstrip(), flush=True)
    for subject, verdicts in counts.items():
        print(f"  {subject:<19} {', '.join(f'{n} {verdict}' for verdict, n in verdicts.items())}", flush=True)
    return sum(counts.values(), Counter())


def test(name: str, settings: Settings, only: Collection[str], on: Collection[str], *, verbose: bool) -> None:
    """Raises Error unless something ran and nothing failed."""
    if unknown := set(only).difference(ENTRY_POINTS.values()):
        raise Error(f"{min(unknown)!r} is no entry point: choose from {', '.join(ENTRY_POINTS.values())}")
    installed, total = find_plugins(), Counter[str]()
    plugin = _find(name, installed)
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HANG_S, exit=True)
    try:
        for title, outcomes in _parts(plugin, installed, settings, only, on):
            print(title, flush=True)
            total += _report(outcomes, verbose=verbose)
    except Unavailable as error:
        raise Error(str(error)) from None
    except DeviceLost as error:
        raise Error(f"the device was lost while {plugin.name} was tested: {error}") from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    summary = f"{total['passed']} passed, {total['declined']} declined, {total['FAILED']} failed"
    if total["FAILED"] or not total["passed"]:
        raise Error(f"{plugin.name} does not conform: {summary}")
    print(f"{plugin.name} conforms{' in ' if only else ''}{', '.join(only)}: {summary}")

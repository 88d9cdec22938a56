"""Opening the providers that the settings ask for."""

import logging
from dataclasses import dataclass
from typing import Any

from vkfuse_daemon.plugins.calibration import calibrate
from vkfuse_daemon.plugins.discovery import Installed, find_plugins
from vkfuse_plan.errors import Error
from vkfuse_providers.extensions import Extensions
from vkfuse_providers.spec import HOST as HOST
from vkfuse_providers.spec import Provider, ProviderInfo, Unavailable
from vkfuse_settings import Settings

log = logging.getLogger("vkfuse")


@dataclass(frozen=True)
class Providers:
    """`main` gets all that it accepts, and `host` the rest. Without a GPU they are the same."""

    main: Provider[Any]
    host: Provider[Any]
    # Why `main` is the main provider.
    reason: str
    installed: tuple[str, ...]
    extensions: Extensions
    verifies: bool
    # Less work than this, on arrays that are on the host, stays there. See calibration.py.
    small_work: int = 0

    @property
    def all(self) -> list[Provider[Any]]:
        return [self.main] if self.main is self.host else [self.main, self.host]

    @property
    def moving_limits(self) -> tuple[int, int]:
        """In bytes, the largest part that a client's loop had better look up than send new sizes for, and its array.

        That pays only where a plan with the same sizes is replayed. Each page of an array takes a binding.
        """
        return (0, 0) if (joiner := self.main.joiner) is None else (256 << 20, 2 * joiner.max_array_nbytes)


def installed() -> list[ProviderInfo]:
    """Every installed provider, in the order that `auto` tries them."""
    return list(find_plugins().providers.values())


def open_provider(info: ProviderInfo, settings: Settings, *, named: bool = True) -> Provider[Any]:
    """Raises Unavailable for whatever goes wrong in the plugin."""
    try:
        provider = info.open(settings, named)
    except (Unavailable, Error):
        raise
    except (Exception, SystemExit) as error:
        log.warning("provider %s raised as it started", info.name, exc_info=error)
        raise Unavailable(f"it raised {type(error).__name__}: {error}") from error
    if not isinstance(provider, Provider):
        raise Unavailable(f"its function `open` returned {provider!r}, which is no Provider")
    provider.name = info.name
    return provider


def open_named(name: str, found: Installed, settings: Settings) -> Provider[Any]:
    if name not in found.providers:
        skipped = "".join(f"; plugin {each.name} was skipped: {each.fault}" for each in found.skipped)
        raise Unavailable(f"unknown provider {name!r}: choose from auto, {', '.join(found.providers)}{skipped}")
    try:
        return open_provider(found.providers[name], settings)
    except Unavailable as error:
        raise Unavailable(f"provider {name} cannot start: {error}") from None


def _choose(found: Installed, settings: Settings, host: Provider[Any]) -> tuple[Provider[Any], str]:
    if settings.provider != "auto":
        main = host if settings.provider == HOST else open_named(settings.provider, found, settings)
        return main, "named in the settings"
    passed_over: list[str] = []
    for name, info in found.providers.items():
        if name == HOST:
            break
        try:
            but = f", after these were passed over ({'; '.join(passed_over)})" if passed_over else ""
            return open_provider(info, settings, named=False), f"the first provider with a GPU{but}"
        except Unavailable as error:
            passed_over.append(f"{name}: {error}")
    reason = f"no GPU provider could start ({'; '.join(passed_over)})"
    if settings.device.lower() != "auto":
        raise Unavailable(f"device {settings.device!r} was named, but {reason}")
    return host, reason


def open_providers(settings: Settings) -> Providers:
    """Raises Unavailable if the provider that the settings name cannot start."""
    found = find_plugins()
    for plugin in found.skipped:
        log.warning("skipping plugin %s of %s: %s", plugin.name, plugin.package, plugin.fault)
    host = open_named(HOST, found, settings)
    main, reason = _choose(found, settings, host)
    if main is not host and host.ledger is not None:
        main.share_memory(host.ledger)
    is_chosen = settings.provider == "auto" and main is not host
    small_work = calibrate(main, host, settings.cache_dir).small_work if is_chosen else 0
    return Providers(main, host, reason, tuple(found.providers), found.extensions, settings.verify, small_work)

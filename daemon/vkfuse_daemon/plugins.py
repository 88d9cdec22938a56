"""Finding providers, and opening the ones that the settings ask for."""

import logging
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from vkfuse_daemon.calibration import calibrate
from vkfuse_providers import spec
from vkfuse_providers.spec import Provider, ProviderInfo, Unavailable
from vkfuse_settings import Settings

log = logging.getLogger("vkfuse")
HOST = "cpu"


@dataclass(frozen=True)
class Providers:
    """`main` gets all that it accepts, and `host` the rest. Without a GPU they are the same."""

    main: Provider[Any]
    host: Provider[Any]
    # Why `main` is the main provider.
    reason: str
    installed: tuple[str, ...]
    # Less work than this, on arrays that are on the host, stays there. See calibration.py.
    small_work: int = 0

    @property
    def all(self) -> list[Provider[Any]]:
        return [self.main] if self.main is self.host else [self.main, self.host]


def installed() -> list[ProviderInfo]:
    """Every installed provider, in the order that `auto` tries them."""
    plugins = pluggy.PluginManager("vkfuse")
    plugins.add_hookspecs(spec)
    for entry_point in entry_points(group="vkfuse"):
        try:
            plugins.register(entry_point.load(), entry_point.name)
        except Exception as error:  # noqa: BLE001 - one broken plugin must not take the others with it
            log.warning("skipping plugin %s: %r", entry_point.name, error)
    return sorted(plugins.hook.vkfuse_provider(), key=lambda info: -info.priority)


def open_providers(settings: Settings) -> Providers:
    """Raises Unavailable if the provider that the settings name cannot start."""
    infos = {info.name: info for info in installed()}
    if settings.provider != "auto" and settings.provider not in infos:
        raise Unavailable(f"unknown provider {settings.provider!r}: choose from auto, {', '.join(infos)}")
    host = infos[HOST].open(settings, True)
    if settings.provider != "auto":
        try:
            main = host if settings.provider == HOST else infos[settings.provider].open(settings, True)
        except Unavailable as error:
            raise Unavailable(f"provider {settings.provider} cannot start: {error}") from None
        return Providers(main, host, "named in the settings", tuple(infos))
    passed_over = []
    for name, info in infos.items():
        if name == HOST:
            break
        try:
            main = info.open(settings, False)
        except Unavailable as error:
            passed_over.append(f"{name}: {error}")
        else:
            small_work = calibrate(main, host, settings.cache_dir).small_work
            return Providers(main, host, "the first provider with a GPU", tuple(infos), small_work)
    reason = f"no GPU provider could start ({'; '.join(passed_over)})"
    if settings.device.lower() != "auto":
        raise Unavailable(f"device {settings.device!r} was named, but {reason}")
    return Providers(host, host, reason, tuple(infos))

"""The checks in order, each printed as it ends."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path

from vkfuse_daemon.commands.doctor import installation, machine, trials
from vkfuse_daemon.commands.doctor.findings import Finding
from vkfuse_daemon.plugins import opening
from vkfuse_plan.errors import Error
from vkfuse_settings import Settings, SettingsError, load_settings
from vkfuse_settings.settings import named_settings, with_defaults

_NEEDS = {"cpu": (), "kompute": ("a Vulkan device", "glslang", "kp"), "vulkan": ("a Vulkan device", "glslang")}


def _check_machine(named_glslang: Path | None) -> Generator[Finding, None, dict[str, bool]]:
    """Returns whether each of the providers' needs is met."""
    files = machine.device_files(Path("/dev"))
    try:
        found = machine.survey()
    except machine.Broken as error:
        cure = "VK_LOADER_DEBUG=driver vulkaninfo --summary  # then reinstall or remove the last driver that it names"
        yield Finding("FAULT", "driver", f"listing the Vulkan devices {error}", cure)
        devices = []
    else:
        yield from machine.check_vulkan(found, files)
        devices = list(found.devices)
    has_gpu = any(device.is_hardware for device in devices)
    yield from machine.check_device_files(files, has_gpu=has_gpu)
    yield from (glslang := list(machine.check_glslang(named_glslang, has_gpu=has_gpu)))
    yield (kp := machine.check_kp())
    return {"a Vulkan device": bool(devices), "glslang": glslang[0].level == "ok", "kp": kp.level == "ok"}


def _check_provider(name: str, settings: Settings, variables: Mapping[str, str], met: Mapping[str, bool]) -> Finding:
    is_named = name == settings.provider
    if not (lacking := [need for need in _NEEDS.get(name, ()) if not met[need]]):
        return trials.try_provider(name, settings, variables, must_start=is_named or name in _NEEDS)
    text = f"it needs {' and '.join(lacking)}"
    if is_named:
        return Finding("FAULT", name, f"the settings name it, but {text}", "export VKFUSE_PROVIDER=auto")
    return Finding("advice", name, f"not tried: {text}")


def findings(flags: Mapping[str, object]) -> Iterator[Finding]:
    named_glslang = None
    with contextlib.suppress(SettingsError):  # it has its own finding below
        named_glslang = load_settings(flags).glslang
    met = yield from _check_machine(named_glslang)
    yield from installation.check_plugins()
    try:
        settings = with_defaults(named := named_settings(flags))
    except SettingsError as error:
        yield Finding("FAULT", "settings", str(error), "correct or remove that, and run `vkfuse doctor` again")
        return
    names = [info.name for info in opening.installed()]
    yield installation.check_choice(settings, names)
    yield (runtime_dir := installation.check_runtime_dir(settings))
    yield installation.check_folder("cache_dir", settings.cache_dir)
    variables = {f"VKFUSE_{name.upper()}": str(flags[name]) for name in ("config", "device") if flags.get(name)}
    for name in names:
        yield _check_provider(name, settings, variables, met)
    auto, automatic = trials.try_auto(variables)
    yield auto
    if runtime_dir.level == "ok":
        yield from installation.check_daemon(settings, named, automatic)


def doctor(flags: Mapping[str, object]) -> None:
    """Raises Error if anything that should work does not."""
    faulty = []
    for finding in findings(flags):
        print(finding, flush=True)
        faulty += [finding.subject] if finding.level == "FAULT" else []
    if faulty:
        raise Error(f"there are faults in: {', '.join(dict.fromkeys(faulty))}")
    print("\nNothing is broken.")

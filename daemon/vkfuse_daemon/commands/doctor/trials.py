"""A small plan on each provider, checked against NumPy. Each gets a private daemon, whose crash harms nothing."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

import vkfuse as vf
from vkfuse_daemon.commands.doctor.findings import Finding
from vkfuse_daemon.commands.doctor.machine import BUILD_KP
from vkfuse_daemon.private import Crashed, private_daemon
from vkfuse_providers.spec import Unavailable
from vkfuse_settings import Settings

_TIMEOUT_S = 120
# Settings that can keep a sound provider from working.
_RESTRICTING = ("device", "device_limits", "disabled_features", "memory_limit")


def _formulas(xp: Any, x: Any) -> dict[str, Any]:
    return {"elementwise": xp.maximum(x * 3 - x[0], 1), "reduction": (x * x).sum(axis=1), "matmul": x @ x.T}


def _wrong_answers() -> list[str]:
    # Whole numbers give exact answers in any order, and this many travel through shared memory.
    x = np.random.default_rng(0).integers(-9, 10, (97, 83)).astype(np.float32)
    ours, expected = _formulas(vf, vf.asarray(x)), _formulas(np, x)
    vf.eval(*ours.values())
    return [name for name in ours if not np.array_equal(ours[name].numpy(), expected[name])]


def _cure(name: str, settings: Settings) -> str:
    defaults = Settings()
    if changed := [each for each in _RESTRICTING if getattr(settings, each) != getattr(defaults, each)]:
        variables = " ".join(f"VKFUSE_{each.upper()}" for each in changed)
        return f"unset {variables}  # or correct {', '.join(changed)} wherever else you set it"
    if name == "cpu":
        return "pip install --force-reinstall numpy"
    return "export VKFUSE_PROVIDER=cpu  # or any provider that is ok here, until this one or its driver is mended"


def try_provider(name: str, settings: Settings, variables: Mapping[str, str], *, must_start: bool) -> Finding:
    """Unless `must_start`, a provider may say that it has nothing to run on."""
    try:
        with private_daemon(name, variables) as daemon:
            watchdog = threading.Timer(_TIMEOUT_S, daemon.kill)
            watchdog.start()
            try:
                wrong, stats = _wrong_answers(), vf.stats()
            finally:
                watchdog.cancel()
    except Unavailable as error:
        if must_start or isinstance(error, Crashed):
            return Finding("FAULT", name, str(error), _cure(name, settings))
        return Finding("advice", name, str(error))
    except vf.Error as error:
        return Finding("FAULT", name, f"a small plan failed: {error}", _cure(name, settings))
    if wrong:
        return Finding("FAULT", name, f"wrong answers on {stats['device']}: {', '.join(wrong)}", _cure(name, settings))
    text = f"a small plan gave NumPy's answers on {stats['device']}"
    if stats["fallbacks"]:
        return Finding("advice", name, f"{text}, but partly on the CPU: {'; '.join(stats['fallbacks'])}")
    if name == "kompute" and "async_submit" not in (*stats["features"], *settings.disabled_features):
        lack = "this kp lacks vkfuse's addition, and with it float64, tensor cores and quick submissions"
        return Finding("advice", name, f"{text}, but {lack}", BUILD_KP)
    return Finding("ok", name, text)


def try_auto(variables: Mapping[str, str]) -> tuple[Finding, str | None]:
    """Also gives the provider that it picks."""
    try:
        with private_daemon("auto", variables):
            stats = vf.stats()
    except (Unavailable, vf.Error) as error:
        cure = "export VKFUSE_PROVIDER=cpu  # until the faults above are cured"
        return Finding("FAULT", "auto", str(error), cure), None
    return Finding("ok", "auto", "picks {provider} on {device}: {reason}".format_map(stats)), stats["provider"]

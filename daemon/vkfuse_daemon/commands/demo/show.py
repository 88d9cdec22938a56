"""The demo from first line to last, as the user sees it."""

import itertools
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path

import numpy as np

import vkfuse as vf
from vkfuse_daemon.commands.demo import images, stages
from vkfuse_daemon.commands.demo.images import PATCH, BadInput, Values
from vkfuse_daemon.commands.demo.stages import Stage
from vkfuse_daemon.plugins import opening
from vkfuse_daemon.private import describe_device, private_daemon
from vkfuse_providers.spec import Unavailable


def _say(text: str) -> None:
    print(text, flush=True)


def _counted(stacks: Sequence[Values]) -> str:
    count = sum(map(len, stacks))
    sizes = ", ".join(dict.fromkeys(f"{stack.shape[2]}x{stack.shape[1]}" for stack in stacks))
    return f"{count:,} grey image{'s' * (count > 1)} of {sizes}"


def _gather(paths: Sequence[Path]) -> list[Values]:
    if not paths:
        stacks = [images.synthetic()]
        _say(f"No files were given, so the input is synthetic: {_counted(stacks)}, made from seeded noise.")
        return stacks
    stacks = []
    for path in paths:
        loaded = images.load(path)
        _say(f"{images.shown(path)}: {_counted(loaded)}")
        stacks += loaded
    if len(stacks) == 1 and len(images.patches(stacks[0])) == 1:
        raise BadInput(f"a PCA needs at least two patches of {PATCH}x{PATCH} pixels, and this image holds one")
    return stacks


def _show(stage: Stage) -> bool:
    _say(f"  {stage.title}")
    groups = [f"{group.kind} {group.summary} on {group.provider}" for group in stage.explanation.groups]
    for group, run in itertools.groupby(groups):
        _say(f"    group  {len(list(run))} x {group}")
    _say(f"    time   {1000 * stage.ours_s:.1f} ms with transfers; NumPy {1000 * stage.numpy_s:.1f} ms")
    verdict = "ok" if stage.is_right else "WRONG"
    _say(f"    error  {stage.error:.1e} against float64 NumPy, {stage.allowed:.1e} allowed: {verdict}")
    return stage.is_right


def _shares(variances: Values, total: float) -> str:
    return ", ".join(f"{max(each, 0) / total:.1%}" for each in variances)


def _on_current_daemon(stacks: Sequence[Values]) -> bool:
    """Stops at the first wrong stage, whose result the next one would need."""
    stage, patches = stages.normalize(stacks)
    if not _show(stage):
        return False
    stage, cov = stages.covariance(patches)
    if not _show(stage):
        return False
    stage, variances = stages.components(cov)
    if not _show(stage):
        return False
    if (total := np.trace(cov)) > 0:
        exact = np.linalg.eigvalsh(cov.astype(np.float64))[::-1][: len(variances)]
        _say(f"  They explain {_shares(variances, total)} of the variance (by eigvalsh: {_shares(exact, total)}).")
    else:
        _say("  All patches are the same, so there is no variance to explain.")
    for reason, count in vf.stats()["fallbacks"].items():
        _say(f"  {count} groups fell to the CPU: {reason}")
    return True


def demo(paths: Sequence[Path], providers: Sequence[str]) -> None:
    """Raises Error unless every answer was right. Without `providers`, it tries all that are installed."""
    stacks = _gather(paths)
    right: list[str] = []
    failed: list[str] = []
    for name in providers or [info.name for info in opening.installed()]:
        try:
            with private_daemon(name):
                _say(f"\n{name} on {describe_device(vf.stats()['device'])}")
                (right if _on_current_daemon(stacks) else failed).append(name)
        except Unavailable as error:
            _say(f"\n{name} was not run: {error}")
            failed += [name] if providers else []
        except (vf.Error, BrokenExecutor) as error:
            _say(f"  {name} failed: {error}")
            failed.append(name)
    if failed or not right:
        raise vf.Error(f"the demo failed on {', '.join(failed)}" if failed else "no provider could start")
    _say(f"\nEvery answer was right on {', '.join(right)}.")

"""What a jitted plan of many groups costs the daemon to run again, beside a plan of one."""

import functools
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import vkfuse as vf
from benchmarks import oracles
from benchmarks.cases import Bench, Case, NotMeasured, gpu_targets, on_provider, once
from benchmarks.data import uniform

_GROUPS = 100
_SIDE = 16
_MAX_TIMES = 2


class _Account(NamedTuple):
    # The daemon's time in this client's turns, which leaves out polling and waits for the device.
    active_s: float
    groups: int


def _account() -> _Account:
    report = vf.report()
    (ours,) = (client for client in report.clients if client["pid"] == os.getpid())
    return _Account(ours["active_s"], sum(report.stats["groups_run"].values()))


def _round(bench: Bench, replay: Callable[[], object], groups: int) -> float:
    """The calls are queued, since a wait after each would add the same time to both plans and flatter their ratio."""
    calls = 0

    def call() -> None:
        nonlocal calls
        calls += 1
        replay()

    before = _account()
    replace(bench.timer, rounds=1).seconds(call, vf.sync)
    after = _account()
    if (ran := after.groups - before.groups) != calls * groups:
        raise NotMeasured(f"the daemon ran {ran} groups for {calls} calls of a plan that should have {groups}")
    return (after.active_s - before.active_s) / calls


@on_provider()
def _daemon_seconds(bench: Bench, groups: int) -> float:
    """Each group is a product with a weight of its own. Those are orthogonal, so values and errors keep their size."""
    values = uniform((_SIDE, _SIDE), -1, 1)
    weights = np.linalg.qr(uniform((groups, _SIDE, _SIDE), -1, 1, seed=1)).Q
    oracle = oracles.products_in_series(functools.reduce(np.matmul, weights, values.astype(np.float64)), groups)
    x, resident = vf.asarray(values), [vf.asarray(each) for each in weights]

    @vf.jit
    def model(x: vf.Array) -> vf.Array:
        for weight in resident:
            x = x @ weight
        return x

    oracle.check(model(x).numpy())
    _, *times = (_round(bench, lambda: model(x), groups) for _ in range(1 + bench.timer.rounds))
    oracle.check(model(x).numpy())
    return statistics.median(times)


def replay(bench: Bench) -> Iterator[Case]:
    one, many = (once(functools.partial(_daemon_seconds, bench, groups)) for groups in (1, _GROUPS))
    yield Case("the daemon's time for a jitted plan of 1 group", one, [])
    yield Case(f"the daemon's time for a jitted plan of {_GROUPS} groups", many, [])
    limits = gpu_targets(_MAX_TIMES, kompute=_MAX_TIMES)
    yield Case(f"{_GROUPS} groups and not 1", lambda: many() / one(), [], limits, unit="x")

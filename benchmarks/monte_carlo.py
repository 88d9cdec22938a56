"""A European call priced by simulation, with the random numbers drawn on the device."""

import functools
import math
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import Bench, Case, NotMeasured, Rival, gpu_targets, on_provider
from benchmarks.oracles import Oracle, WrongAnswer
from benchmarks.peers import Peer

_STEPS = 256
_SPOT, _STRIKE, _RATE, _VOLATILITY, _YEARS = 100.0, 105.0, 0.05, 0.2, 1.0
_DRIFT = (_RATE - _VOLATILITY**2 / 2) * _YEARS / _STEPS
_SHOCK = _VOLATILITY * math.sqrt(_YEARS / _STEPS)
_DISCOUNT = math.exp(-_RATE * _YEARS)
# A right answer is further out than this once in 1.7 million.
_STANDARD_ERRORS = 5
_SAMPLED_PATHS = 64
# For each step: exp's four, and the roundings around it.
_STEP_RTOL = 5 * 2.0**-23


def _moment(power: int) -> float:
    """The mean of the final price to this power, counting as zero the paths that end below the strike."""
    centre, spread = math.log(_SPOT) + _STEPS * _DRIFT, _VOLATILITY * math.sqrt(_YEARS)
    share = NormalDist().cdf((centre - math.log(_STRIKE)) / spread + power * spread)
    return math.exp(power * centre + (power * spread) ** 2 / 2) * share


def _check(price: float, paths: int) -> None:
    """Against Black and Scholes's closed form."""
    mean = _moment(1) - _STRIKE * _moment(0)
    variance = _moment(2) - 2 * _STRIKE * _moment(1) + _STRIKE**2 * _moment(0) - mean**2
    errors = abs(price / _DISCOUNT - mean) / math.sqrt(variance / paths)
    if not errors <= _STANDARD_ERRORS:
        raise WrongAnswer(f"the price {price:.4f} is {errors:.3g} standard errors from {_DISCOUNT * mean:.4f}")


def _walk(xp: Any, s: Any, normal: Callable[[], Any]) -> Any:
    for _ in range(_STEPS):
        s *= xp.exp(_DRIFT + _SHOCK * normal())
    return s


def _price(xp: Any, s: Any, normal: Callable[[], Any]) -> Any:
    return _DISCOUNT * (_walk(xp, s, normal) - _STRIKE).clip(0).mean()


def _check_paths(paths: int) -> None:
    """The first few against float64 NumPy on the same numbers: a shorter draw is the start of a longer one."""
    count, rng, twin = min(paths, _SAMPLED_PATHS), vf.random.default_rng(1), vf.random.default_rng(1)
    expected = _walk(np, np.full(count, _SPOT), lambda: twin.standard_normal(count).numpy().astype(np.float64))
    oracle = Oracle((paths,), np.s_[:count], expected, _STEPS * _STEP_RTOL * expected)
    oracle.check(_walk(vf, vf.full(paths, _SPOT), lambda: rng.standard_normal(paths)).numpy())


def _time_ours(bench: Bench, paths: int, *, is_jitted: bool) -> float:
    rng, evaluations = vf.random.default_rng(0), 0

    def simulate() -> Any:
        return _price(vf, vf.full(paths, _SPOT), lambda: rng.standard_normal(paths))

    price = vf.jit(simulate) if is_jitted else simulate

    def evaluate() -> None:
        nonlocal evaluations
        evaluations += 1
        vf.eval(price())

    with on_provider():
        _check_paths(paths)
        _check(first := float(price()), paths)
        before = vf.stats()["plans_run"]
        seconds = bench.timer.seconds(evaluate, vf.sync)
        if (ran := vf.stats()["plans_run"] - before) < evaluations:
            raise NotMeasured(f"the daemon ran {ran} plans for {evaluations} evaluations")
        _check(last := float(price()), paths)
    if first == last:
        raise WrongAnswer("two simulations drew the same numbers")
    return seconds


def _time_peer(bench: Bench, peer: Peer, paths: int) -> float:
    xp = peer.module
    if peer.name == "torch":
        start = functools.partial(xp.full, (paths,), _SPOT, device=peer.device)
        normal = functools.partial(xp.randn, paths, device=peer.device)
    else:
        start = functools.partial(xp.full, paths, _SPOT, xp.float32)
        normal = functools.partial(xp.random.default_rng(0).standard_normal, paths, xp.float32)
    _check(float(_price(xp, start(), normal)), paths)
    return bench.timer.seconds(lambda: _price(xp, start(), normal), peer.wait)


def monte_carlo(bench: Bench) -> Iterator[Case]:
    paths = bench.length(5_000_000 if bench.has_gpu_sizes else 200_000)
    names = {"torch": ("PyTorch", gpu_targets(4.0)), "numpy": ("NumPy", {})}
    rivals = [
        Rival(
            names[peer.name][0], functools.cache(functools.partial(_time_peer, bench, peer, paths)), names[peer.name][1]
        )
        for peer in bench.peers
        if peer.name in names
    ]
    for is_jitted in (False, True):
        name = f"{paths} paths, {_STEPS} steps{', jit' * is_jitted}"
        ours = functools.partial(_time_ours, bench, paths, is_jitted=is_jitted)
        yield Case(name, ours, rivals, work=(paths * _STEPS, "steps/s"))

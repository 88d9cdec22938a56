"""A jitted encoder of MiniLM's size, called with a number of tokens that it has not seen."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import vkfuse as vf
from benchmarks import networks, oracles
from benchmarks.cases import PEER_SLACK, Bench, Case, Rival, gpu_targets, on_provider
from benchmarks.data import Values, uniform
from benchmarks.peers import Peer

_LONGEST = 128
_SPACING = 8
_MAX_FURTHER_S = 3e-3
# A difference of two times may come out as nothing, or less.
_LEAST_S = 1e-6


class _Times(NamedTuple):
    first_s: float
    warm_s: float


def _times(
    bench: Bench, weights: Mapping[str, Values], prepare: Callable[[Values], Callable[[], Values]], slack: float = 1
) -> _Times:
    """Medians over new lengths. Each lies between two that came before, and so in a class that has been met."""
    tokens = uniform((1, max(3 * _SPACING, min(_LONGEST, bench.length(_LONGEST))), len(weights["0.out"])), -1, 1)
    met = range(_SPACING, tokens.shape[1] + 1, _SPACING)
    for length in met:
        prepare(tokens[:, :length])()
    firsts, warms, answers = [], [], {}
    for length in [each + 3 for each in met[:-1]]:
        call, times = prepare(tokens[:, :length]), []
        for _ in range(1 + bench.timer.rounds):
            start = time.perf_counter()
            answers[length] = call()
            times.append(time.perf_counter() - start)
        firsts.append(times[0])
        warms.append(statistics.median(times[1:]))
    # Afterwards, since BLAS's threads go on spinning after a check and would slow only the next first call.
    for length, answer in answers.items():
        oracles.encoder(weights, tokens[:, :length]).check(answer, slack=slack)
    return _Times(statistics.median(firsts), statistics.median(warms))


@on_provider()
def _time_ours(bench: Bench, weights: Mapping[str, Values]) -> _Times:
    resident = {name: vf.asarray(each) for name, each in weights.items()}
    model = vf.jit(lambda x: networks.encoder(vf.nn, resident, x))

    def prepare(tokens: Values) -> Callable[[], Values]:
        x = vf.asarray(tokens)
        vf.sync()
        return lambda: model(x).numpy()

    return _times(bench, weights, prepare)


def _time_torch(bench: Bench, peer: Peer, weights: Mapping[str, Values]) -> _Times:
    torch, resident = peer.module, {name: peer.put(each) for name, each in weights.items()}

    def prepare(tokens: Values) -> Callable[[], Values]:
        x = peer.put(tokens)
        peer.wait()
        return lambda: peer.get(networks.encoder(torch.nn.functional, resident, x))

    with torch.inference_mode():
        return _times(bench, weights, prepare, PEER_SLACK)


def lengths(bench: Bench) -> Iterator[Case]:
    weights = networks.encoder_weights(networks.ENCODER_HEADS * bench.length(32, axes=2))
    ours = functools.cache(functools.partial(_time_ours, bench, weights))
    theirs = [
        functools.cache(functools.partial(_time_torch, bench, x, weights)) for x in bench.peers if x.name == "torch"
    ]

    def case(name: str, pick: Callable[[_Times], float], **more: Any) -> Case:
        def picked(times: Callable[[], _Times]) -> Callable[[], float]:
            return lambda: pick(times())

        return Case(name, picked(ours), [Rival("PyTorch", picked(each)) for each in theirs], **more)

    yield case(f"a warm call of a {networks.ENCODER_LAYERS}-layer encoder", lambda times: times.warm_s)
    yield case(
        "what its first call at a new length adds",
        lambda times: max(times.first_s - times.warm_s, _LEAST_S),
        limits=gpu_targets(_MAX_FURTHER_S, kompute=_MAX_FURTHER_S),
    )

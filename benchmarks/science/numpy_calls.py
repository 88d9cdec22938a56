"""Calls of `vkfuse.numpy` that take several of our operations, beside the same calls in CuPy or NumPy."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import PEER_SLACK, Bench, Case, Rival, on_provider
from benchmarks.data import uniform
from benchmarks.oracles import Oracle
from benchmarks.peers import Peer

_RTOL = 1e-10
_PEERS = {"cupy": "CuPy", "numpy": "NumPy"}
# Each takes the module, two long vectors and an ascending short one.
_CALLS: dict[str, Callable[..., Any]] = {
    "weighted histogram": lambda np, x, y, _: np.histogram(x, 1000, weights=y)[0],
    "histogram2d": lambda np, x, y, _: np.histogram2d(x, y, 50)[0],
    "interp": lambda np, x, y, short: np.interp(x, short, y[: len(short)]),
    "convolve": lambda np, x, _, short: np.convolve(x, short, "same"),
    "polyval": lambda np, x, _, short: np.polyval(short[-8:], x),
    "nanmedian of rows": lambda np, x, *_: np.nanmedian(x[: len(x) // 4 * 4].reshape(4, -1), 1),
    "add.reduceat": lambda np, x, *_: np.add.reduceat(x, np.arange(0, len(x), 100)),
}


def _time_ours(bench: Bench, call: Callable[..., vf.Array], oracle: Oracle) -> float:
    with on_provider():
        oracle.check(call().numpy())
        return bench.timer.seconds(lambda: vf.eval(call()), vf.sync)


def _time_peer(bench: Bench, peer: Peer, call: Callable[..., Any], values: list[Any], oracle: Oracle) -> float:
    work = functools.partial(call, peer.module, *map(peer.put, values))
    oracle.check(peer.get(work()), slack=PEER_SLACK)
    return bench.timer.seconds(work, peer.wait)


def numpy_calls(bench: Bench) -> Iterator[Case]:
    n, ours = bench.length(10_000_000 if bench.has_gpu_sizes else 1_000_000), importlib.import_module("vkfuse.numpy")
    values = [uniform((length,), seed=seed, dtype=np.float64) for seed, length in enumerate((n, n, min(n, 1001)))]
    values[-1].sort()
    resident = list(map(ours.asarray, values))
    for name, call in _CALLS.items():
        expected = call(np, *values)
        oracle = Oracle(expected.shape, ..., expected, _RTOL * np.abs(expected).max(), dtype="float64")
        rivals = [
            Rival(_PEERS[peer.name], functools.partial(_time_peer, bench, peer, call, values, oracle))
            for peer in bench.peers
            if peer.name in _PEERS
        ]
        measure = functools.partial(_time_ours, bench, functools.partial(call, ours, *resident), oracle)
        yield Case(f"{name}, {n}", measure, rivals)

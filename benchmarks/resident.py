"""The rows whose inputs and results stay on the device."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import vkfuse as vf
from benchmarks import formulas, oracles
from benchmarks.cases import Bench, Case, Rival, Targets, gpu_targets
from benchmarks.data import Values, uniform
from benchmarks.formulas import BIAS, GAIN, GAMMA
from benchmarks.hardware import Amounts
from benchmarks.oracles import Oracle
from benchmarks.peers import Peer
from benchmarks.side_by_side import Inputs, Way, label


def chain(bench: Bench) -> Iterator[Case]:
    x = uniform((bench.length(1 << 28 if bench.has_gpu_sizes else 1 << 24),), 0, 4 * math.pi)
    ways = {
        "torch": Way("torch.compile", formulas.chain, gpu_targets(1.1), is_compiled=True),
        "numpy": Way("NumPy", formulas.chain, {"cpu": 2.5}),
        "numexpr": Way("numexpr", formulas.chain_numexpr, {"cpu": 1.0}),
    }
    ours = functools.partial(formulas.chain, vf)
    yield Inputs(bench, x).case(label(x.shape), ours, ways, oracles.chain(x), {"memory": 2 * x.nbytes})


def _copy_seconds(bench: Bench, peer: Peer, x: Values) -> float:
    """The time to read `x` once and write it once."""
    source, target = peer.put(x), peer.put(x.copy())
    copy = functools.partial(target.__setitem__, ..., source)
    copy()
    peer.wait()
    return bench.timer.seconds(copy, peer.wait)


def reduce(bench: Bench) -> Iterator[Case]:
    side = bench.length(16384 if bench.has_gpu_sizes else 4096, axes=2)
    x, y = uniform((side, side)), uniform((side, side), seed=1)
    inputs = Inputs(bench, x, y)
    copy_seconds = functools.cache(lambda peer: _copy_seconds(bench, peer, x))

    def case(name: str, formula: Callable[..., Any], in_torch: Callable[..., Any], oracle: Oracle, reads: int) -> Case:
        ways = {
            "torch": Way("torch.compile", lambda _, a, b: in_torch(a, b), gpu_targets(1.0), is_compiled=True),
            "numpy": Way("NumPy", lambda _, a, b: formula(a, b), {}),
        }
        made = inputs.case(f"{name}, {label(x.shape)}", formula, ways, oracle, {"memory": reads * x.nbytes})
        copies = [
            Rival(
                f"{peer.name} copy bandwidth",
                functools.partial(lambda peer: copy_seconds(peer) * reads / 2, peer),
                gpu_targets(0.85) if peer.name == "torch" else {},
            )
            for peer in bench.peers[:1]
        ]
        return replace(made, rivals=[*made.rivals, *copies])

    def over(axis: int | None) -> Iterator[Case]:
        where = "all" if axis is None else f"axis {axis}"
        yield case(f"sum {where}", lambda a, _: a.sum(axis), lambda a, _: a.sum(dim=axis), oracles.total(axis, x), 1)
        yield case(
            f"var {where}",
            lambda a, _: a.var(axis),
            lambda a, _: a.var(dim=axis, correction=0),
            oracles.variance(axis, x),
            1,
        )
        yield case(
            f"(a * b).sum {where}",
            lambda a, b: (a * b).sum(axis),
            lambda a, b: (a * b).sum(dim=axis),
            oracles.total(axis, x, y),
            2,
        )

    for axis in (0, 1, None):
        yield from over(axis)


def distances(bench: Bench) -> Iterator[Case]:
    x = uniform((bench.length(1_000_000 if bench.has_gpu_sizes else 50_000), 300))
    point = uniform(x.shape[1:], seed=1)
    ways = {"torch": Way("PyTorch", formulas.distances, {}), "numpy": Way("NumPy", formulas.distances, {"cpu": 2})}
    ours = functools.partial(formulas.distances, vf)
    yield Inputs(bench, x, point).case(label(x.shape), ours, ways, oracles.distances(x, point), {"memory": x.nbytes})


def image(bench: Bench) -> Iterator[Case]:
    x = uniform((16 if bench.has_gpu_sizes else 2, bench.length(2160, axes=2), bench.length(3840, axes=2)))
    ways = {
        "torch": Way(
            "torch.compile",
            lambda torch, x: torch.relu(formulas.normalize_torch(torch, x) * GAIN + BIAS) ** GAMMA,
            gpu_targets(1.1),
            is_compiled=True,
        ),
        "numpy": Way(
            "NumPy", lambda np, x: np.maximum(formulas.normalize_numpy(np, x) * GAIN + BIAS, 0) ** GAMMA, {"cpu": 2.5}
        ),
        "numexpr": Way("numexpr", formulas.image_numexpr, {"cpu": 1.0}),
    }
    ours = functools.partial(vf.image_normalize, gain=GAIN, bias=BIAS, gamma=GAMMA)
    oracle = oracles.image(x, gain=GAIN, bias=BIAS, gamma=GAMMA)
    # Two reads and a write: the statistics come first.
    yield Inputs(bench, x).case(label(x.shape), ours, ways, oracle, {"memory": 3 * x.nbytes})


def covariance(bench: Bench) -> Iterator[Case]:
    ways = {
        "torch": Way("torch.cov", lambda torch, x: torch.cov(x.T), gpu_targets(1.3)),
        "numpy": Way("NumPy", lambda np, x: np.cov(x, rowvar=False, dtype=np.float32), {"cpu": 0.9}),
    }
    for rows, columns in [(200_000, 1024), (4_000_000, 32)] if bench.has_gpu_sizes else [(50_000, 256)]:
        x = uniform((bench.length(rows), columns))
        # One triangle, after a pass for the means.
        demands: Amounts = {"float32": x.size * (columns + 1), "memory": 2 * x.nbytes}
        yield Inputs(bench, x).case(label(x.shape), vf.cov, ways, oracles.covariance(x), demands)


def _products(
    bench: Bench, dtype: Literal["float32", "float16"], torch_targets: Targets, numpy_targets: Targets
) -> Iterator[Case]:
    def ours(a: vf.Array, b: vf.Array, bias: vf.Array) -> vf.Array:
        return vf.maximum(a @ b + bias, 0)

    ways = {"torch": Way("PyTorch", lambda torch, a, b, bias: torch.addmm(bias, a, b).relu_(), torch_targets)}
    if numpy_targets:
        ways["numpy"] = Way("NumPy", lambda np, a, b, bias: np.maximum(a @ b + bias, 0), numpy_targets)
    for sizes in [(4096,) * 3, (8192,) * 3, (1000, 777, 1333)] if bench.has_gpu_sizes else [(2048,) * 3, (1300,) * 3]:
        m, k, n = (bench.length(size, axes=2) for size in sizes)
        values = [uniform(shape, -1, 1, seed=seed, dtype=dtype) for seed, shape in enumerate([(m, k), (k, n), (n,)])]
        oracle = oracles.relu_matmul(*values)
        demands: Amounts = {dtype: 2 * m * k * n, "memory": (m * k + k * n + m * n) * values[0].itemsize}
        yield Inputs(bench, *values).case(label((m, k, n)), ours, ways, oracle, demands)


def matmul(bench: Bench) -> Iterator[Case]:
    return _products(bench, "float32", gpu_targets(0.8), {"cpu": 0.9})


def matmul16(bench: Bench) -> Iterator[Case]:
    """Only the GPU providers can reach tensor cores."""
    if bench.provider in (targets := gpu_targets(0.45)):
        yield from _products(bench, "float16", targets, {})

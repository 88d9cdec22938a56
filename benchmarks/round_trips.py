"""The rows that time the way between a client and the device."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks import formulas, oracles
from benchmarks.cases import Bench, Case, Rival, Targets, gpu_limits, gpu_targets, on_provider
from benchmarks.data import Values, uniform
from benchmarks.peers import Peer

_LAZY_OPERATIONS = 100


@dataclass(frozen=True)
class _Memory:
    """A kind of host array: `empty(shape, dtype)` makes one, and PyTorch's like of it may be pinned."""

    name: str
    empty: Callable[..., Values]
    is_pinned: bool
    targets: Targets


_MEMORIES = [
    _Memory("an ordinary array", np.empty, False, gpu_targets(1.0)),
    _Memory("host_empty", vf.host_empty, True, gpu_targets(0.9)),
]


def _transfers(bench: Bench, memory: _Memory, x: Values) -> Iterator[Case]:
    oracle = oracles.copy(x)
    host = memory.empty(x.shape, x.dtype)

    def up() -> float:
        host[...] = x
        oracle.check(vf.asarray(host).numpy())
        return bench.timer.seconds(lambda: vf.asarray(host), vf.sync)

    def down() -> float:
        resident = vf.asarray(x)
        host[...] = 0
        oracle.check(resident.numpy(out=host))
        return bench.timer.seconds(lambda: resident.numpy(out=host))

    def in_torch(peer: Peer, is_up: bool) -> float:
        tensor = peer.module.from_numpy(x.copy())
        tensors = [tensor.pin_memory() if memory.is_pinned else tensor, peer.put(x)]
        source, target = tensors if is_up else reversed(tensors)
        oracle.check(peer.get(target.zero_().copy_(source)))
        return bench.timer.seconds(lambda: target.copy_(source), peer.wait)

    name = f"PyTorch {'pinned' if memory.is_pinned else 'pageable'}"
    torches = [peer for peer in bench.peers if peer.name == "torch"]
    for direction, measure in (("up from", up), ("down to", down)):
        rivals = [Rival(name, functools.partial(in_torch, peer, measure is up), memory.targets) for peer in torches]
        label = f"{x.nbytes / 2**20:.3g} MiB {direction} {memory.name}"
        yield Case(label, measure, rivals, work=(x.nbytes, "B/s"), demands={"bus": x.nbytes})


def transfer(bench: Bench) -> Iterator[Case]:
    x = uniform((bench.length(1 << 26 if bench.has_gpu_sizes else 1 << 24),))
    for memory in _MEMORIES:
        yield from _transfers(bench, memory, x)


def latency(bench: Bench) -> Iterator[Case]:
    x = uniform((1024,))
    total = oracles.total(None, x[None] + 1)

    def round_trip(array: Any, function: Callable[[Any], Any] = formulas.small_call) -> float:
        total.check(np.array(float(function(array)), np.float32))
        return bench.timer.seconds(lambda: float(function(array)))

    def build(array: Any) -> Any:
        for _ in range(_LAZY_OPERATIONS):
            array = array + 1
        return array

    def operation(array: Any, get: Callable[[Any], Values]) -> float:
        oracles.additions(x, _LAZY_OPERATIONS).check(get(build(array)))
        return bench.timer.seconds(lambda: build(array)) / _LAZY_OPERATIONS

    def rivals(measure: Callable[[Peer], float]) -> list[Rival]:
        return [Rival(peer.name, functools.partial(measure, peer)) for peer in bench.peers[:1]]

    eager = rivals(lambda peer: round_trip(peer.put(x)))
    yield Case("float((x + 1).sum())", on_provider()(lambda: round_trip(vf.asarray(x))), eager, gpu_limits(170e-6))
    yield Case(
        "float((x + 1).sum()), jit",
        on_provider()(lambda: round_trip(vf.asarray(x), vf.jit(formulas.small_call))),
        eager,
        gpu_limits(110e-6),
    )
    yield Case(
        "recording one more lazy operation",
        lambda: operation(vf.asarray(x), np.asarray),
        rivals(lambda peer: operation(peer.put(x), peer.get)),
        limits=gpu_targets(5e-6, kompute=5e-6),
    )

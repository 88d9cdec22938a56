"""One process that runs a model on a batch, from host arrays to host arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import oracles
from benchmarks.cases import Bench, Case, Rival, Targets, gpu_targets, on_provider
from benchmarks.data import Values, sample, uniform
from benchmarks.models import runtimes, setups
from benchmarks.models.architectures import BERT_BASE, MINILM, RESNET50, Bert, ResNet
from benchmarks.oracles import Oracle
from benchmarks.peers import Peer, Torch

# The plan is made by the first, and is a replay by the last.
_WARM_UP_CALLS = 3


class _Batch(NamedTuple):
    size: int
    # A sentence's tokens, or an image's side.
    length: int


@dataclass(frozen=True)
class _Goals:
    # Beside PyTorch, by dtype.
    on_gpu: Mapping[str, float]
    # Beside ONNX Runtime, in float32.
    on_cpu: Targets = field(default_factory=dict)


def _input(model: Bert | ResNet, batch: _Batch) -> Values:
    if isinstance(model, Bert):
        return setups.tokens(model, *batch)
    return uniform((batch.size, 3, batch.length, batch.length), -2, 2)


@functools.cache
def _expected(model: Bert | ResNet, batch: _Batch) -> Values:
    """For the first of the batch and the last."""
    x = _input(model, batch)
    return np.concatenate(setups.in_float64(model, [x[each, None] for each in sample(batch.size, 0)]))


def _oracle(model: Bert | ResNet, batch: _Batch, dtype: str) -> Oracle:
    expected = _expected(model, batch)
    oracle = oracles.products_in_series(expected, model.depth, dtype)
    return replace(oracle, shape=(batch.size, *expected.shape[1:]), index=sample(batch.size, 0))


def _opened(peer: Peer | None, model: Bert | ResNet, dtype: str, path: Path) -> runtimes.Function:
    if isinstance(peer, Torch):
        return runtimes.in_torch(peer, model, setups.weights_of(model), dtype)
    library = ("vkfuse", "") if peer is None else (peer.name, peer.device)
    return runtimes.in_session(runtimes.open_session(*library, path), model)


def _seconds(bench: Bench, function: runtimes.Function, x: Values, oracle: Oracle, slack: float) -> float:
    for _ in range(_WARM_UP_CALLS):
        oracle.check(answer := function(x), slack=slack)

    def run() -> None:
        nonlocal answer
        answer = function(x)

    seconds = bench.timer.seconds(run)
    oracle.check(answer, slack=slack)
    return seconds


def _cases(
    bench: Bench, name: str, full: Bert | ResNet, dtype: str, batches: Mapping[_Batch, _Goals]
) -> Iterator[Case]:
    model = setups.scaled(bench, full)

    def measure(opened: Callable[[Peer | None], runtimes.Function], batch: _Batch, peer: Peer | None = None) -> float:
        x, oracle = _input(model, batch), _oracle(model, batch, dtype)
        x = x.astype(dtype) if isinstance(model, ResNet) else x
        with on_provider() if peer is None else contextlib.nullcontext():
            return _seconds(bench, opened(peer), x, oracle, setups.slack_of(peer, dtype))

    def targets(peer: Peer, goals: _Goals) -> Targets:
        if isinstance(peer, Torch):
            return gpu_targets(goals.on_gpu[dtype]) if dtype in goals.on_gpu else {}
        return goals.on_cpu if dtype == "float32" else {}

    with setups.exported(model, dtype) as path:
        peers, opened = setups.peers_of(bench), functools.cache(lambda peer: _opened(peer, model, dtype, path))
        for (count, length), goals in batches.items():
            batch = _Batch(min(count, bench.length(count, axes=3)), min(length, bench.length(length, axes=3)))
            timed = functools.partial(measure, opened, batch)
            rivals = [Rival(setups.title_of(x), functools.partial(timed, x), targets(x, goals)) for x in peers]
            if isinstance(model, Bert):
                what, work = f"{batch.size}x{batch.length} tokens", (batch.size, "sentences/s")
            else:
                what, work = f"batch {batch.size} of {batch.length}x{batch.length}", (batch.size, "images/s")
            yield Case(f"{setups.label(bench, name)}, {what}, {dtype}", timed, rivals, work=work)


def minilm(bench: Bench, dtype: str = "float32") -> Iterator[Case]:
    alone, together = _Goals({"float32": 1.5}), _Goals({"float32": 1.2, "float16": 0.9}, {"cpu": 0.6})
    return _cases(bench, "MiniLM", MINILM, dtype, {_Batch(1, 24): alone, _Batch(32, 96): together})


def bert(bench: Bench, dtype: str = "float32") -> Iterator[Case]:
    batch = _Batch(24, 384) if bench.has_gpu_sizes else _Batch(2, 128)
    return _cases(bench, "BERT-base", BERT_BASE, dtype, {batch: _Goals({"float32": 1.5, "float16": 0.65})})


def resnet50(bench: Bench, dtype: str = "float32") -> Iterator[Case]:
    batch = _Batch(64 if bench.has_gpu_sizes else 4, 224)
    return _cases(bench, "ResNet-50", RESNET50, dtype, {batch: _Goals({"float32": 1.3, "float16": 0.6})})

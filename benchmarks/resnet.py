"""ResNet-18 inference with random weights: its speed, and the memory that eight processes need to serve it."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

import vkfuse as vf
from benchmarks import networks, oracles
from benchmarks.cases import PEER_SLACK, Bench, Case, NotMeasured, Rival, gpu_targets, on_provider
from benchmarks.data import Values, sample, uniform
from benchmarks.gauges import Gauge
from benchmarks.oracles import Oracle
from benchmarks.peers import Peer
from benchmarks.processes import WORKERS, start_worker
from benchmarks.worker import WIDTH_VARIABLE

_DEPTH = 18


def _oracle(weights: Mapping[str, Values], images: Values) -> Oracle:
    index = sample(len(images), 1)
    expected = networks.resnet(networks.NumpyLayers, weights, images[index].astype(np.float64))
    return replace(oracles.products_in_series(expected, _DEPTH), shape=(len(images), networks.CLASSES), index=index)


def _time_ours(bench: Bench, weights: Mapping[str, Values], images: Values, oracle: Oracle) -> float:
    resident, x, evaluations = {name: vf.asarray(each) for name, each in weights.items()}, vf.asarray(images), 0
    model = vf.jit(lambda x: networks.resnet(vf.nn, resident, x))

    def evaluate() -> None:
        nonlocal evaluations
        evaluations += 1
        model(x)

    with on_provider():
        oracle.check(model(x).numpy())
        before = vf.stats()["plans_run"]
        seconds = bench.timer.seconds(evaluate, vf.sync)
        if (ran := vf.stats()["plans_run"] - before) != evaluations:
            raise NotMeasured(f"the daemon ran {ran} plans for {evaluations} evaluations")
        oracle.check(model(x).numpy())
    return seconds


def _time_torch(bench: Bench, peer: Peer, weights: Mapping[str, Values], images: Values, oracle: Oracle) -> float:
    torch, resident = peer.module, {name: peer.put(each) for name, each in weights.items()}
    model = functools.partial(networks.resnet, torch.nn.functional, resident, peer.put(images))
    with torch.inference_mode():
        oracle.check(peer.get(model()), slack=PEER_SLACK)
        return bench.timer.seconds(model, peer.wait)


def _serving_nbytes(
    bench: Bench, gauge: Gauge, weights: Mapping[str, Values], images: Values, peer: Peer | None
) -> float:
    """What the workers have added once they have worked side by side."""
    oracle = _oracle(weights, images)
    with gauge.watching(bench.provider if peer is None else None) as added, contextlib.ExitStack() as stack:
        if peer is None:
            for name, each in weights.items():
                vf.publish(name, each)
        variables = {WIDTH_VARIABLE: str(len(weights["stem"]))}
        team = [stack.enter_context(start_worker("resnet", peer, images, oracle, variables)) for _ in range(WORKERS)]
        for worker in team:
            worker.figure()
        for worker in team:
            worker.work_for(2 * bench.timer.round_s)
        for worker in team:
            worker.figure()
        nbytes = added([worker.pid for worker in team])
        for worker in team:
            worker.dismiss()
    return nbytes


def _memory(bench: Bench, torches: Sequence[Peer], weights: Mapping[str, Values], images: Values) -> Case:
    measure = functools.partial(_serving_nbytes, bench, gauge := Gauge(torches), weights, images)
    rivals = [Rival(f"{WORKERS} torch processes", functools.partial(measure, peer)) for peer in torches]
    name = f"{gauge.name} of {WORKERS} workers, batch {len(images)} each"
    return Case(name, functools.partial(measure, None), rivals, unit="B")


def resnet(bench: Bench) -> Iterator[Case]:
    count, side, width = (bench.length(full, axes=4) for full in (64 if bench.has_gpu_sizes else 8, 224, 64))
    weights, images = networks.resnet_weights(width), uniform((count, 3, side, side), -2, 2)
    given, torches = (weights, images, _oracle(weights, images)), [x for x in bench.peers if x.name == "torch"]
    rivals = [Rival("PyTorch", functools.partial(_time_torch, bench, x, *given), gpu_targets(0.5)) for x in torches]
    name = f"ResNet-18{f' of width {width}' * (width != 64)}, batch {count} of {side}x{side}, jit"
    yield Case(name, functools.partial(_time_ours, bench, *given), rivals, work=(count, "images/s"))
    if bench.has_gpu_sizes:
        yield _memory(bench, torches, weights, images[: max(1, count // WORKERS)])

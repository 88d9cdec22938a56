"""One step of gradient descent on a 784-1024-1024-10 network, with its batch and parameters on the device."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks.cases import PEER_SLACK, Bench, Case, NotMeasured, Rival, gpu_targets, on_provider
from benchmarks.data import Values, uniform
from benchmarks.networks import perceptron_loss, perceptron_weights
from benchmarks.oracles import PRODUCT_RTOL, ULP, Oracle, WrongAnswer
from benchmarks.peers import Peer

_RATE = 0.05
_CLASSES = 10
# Nearer to a ReLU's kink than this, float32 may be on its other side, and have another gradient.
_MARGIN = 2e-5

Layers = Sequence[Sequence[Values]]


def _before_relus(layers: Layers, x: Values) -> list[Values]:
    """Each layer's result in float64, which for the last is the logits."""
    found: list[Values] = []
    for weight, bias in layers:
        found.append((np.maximum(found[-1], 0) if found else x.astype(np.float64)) @ weight.T + bias)
    return found


def _batch(layers: Layers, size: int) -> tuple[Values, Values]:
    """Random rows, of which the few that lie at a kink are left out."""
    x = uniform((2 * size, layers[0][0].shape[1]), -1, 1)
    is_clear = np.min([np.abs(each).min(1) for each in _before_relus(layers, x)[:-1]], 0) > _MARGIN
    return x[is_clear][:size], np.random.default_rng(0).integers(_CLASSES, size=size)


def _oracles(layers: Layers, x: Values, labels: Values) -> list[Oracle]:
    """For the loss, and then for each parameter after the first step."""
    *hidden, logits = _before_relus(layers, x)
    chances, is_label = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), labels[:, None] == np.arange(_CLASSES)
    loss, grad, found = -np.log(chances[is_label]).mean(), (chances - is_label) / len(x), list[Oracle]()
    for (weight, bias), into in zip(layers[::-1], [x, *(np.maximum(each, 0) for each in hidden)][::-1], strict=True):
        for old, factor in ((bias, np.ones(len(x))), (weight, into)):
            bound = _RATE * PRODUCT_RTOL * np.linalg.norm(np.abs(grad.T) @ np.abs(factor)) + ULP * np.linalg.norm(old)
            found.insert(0, Oracle(old.shape, ..., old - _RATE * (grad.T @ factor), bound, in_norm=True))
        grad = grad @ weight * (into > 0)
    return [Oracle((), ..., loss, PRODUCT_RTOL * loss), *found]


def _check(oracles: Sequence[Oracle], answers: Iterable[Values], slack: float = 1) -> None:
    for oracle, answer in zip(oracles, answers, strict=True):
        oracle.check(answer, slack=slack)


def _time_ours(bench: Bench, layers: Layers, batch: Sequence[Values], oracles: Sequence[Oracle]) -> float:
    optimizer, (x, labels) = vf.optim.SGD(_RATE), map(vf.asarray, batch)
    start = [list(map(vf.asarray, layer)) for layer in layers]

    @vf.jit
    def step(params: Any, state: Any, x: vf.Array, labels: vf.Array) -> tuple[Any, ...]:
        loss, grads = vf.value_and_grad(perceptron_loss, 1)(vf.nn, params, x, labels)
        return loss, *optimizer.update(params, grads, state)

    with on_provider():
        loss, params, state = step(start, optimizer.init(start), x, labels)
        _check(oracles, (each.numpy() for each in (loss, *itertools.chain(*params))))
        first, steps, before = float(loss), 0, vf.stats()["plans_run"]

        def train() -> None:
            nonlocal loss, params, state, steps
            loss, params, state = step(params, state, x, labels)
            steps += 1

        for _ in range(2):  # the steps that write in place have kernels of their own
            train()
        vf.sync()
        seconds = bench.timer.seconds(train, vf.sync)
        if (ran := vf.stats()["plans_run"] - before) != steps:
            raise NotMeasured(f"the daemon ran {ran} plans for {steps} steps")
        if not float(loss) < first:
            raise WrongAnswer(f"{steps} steps took the loss from {first:.4f} to {loss:.4f}")
    return seconds


def _time_torch(bench: Bench, peer: Peer, layers: Layers, batch: Sequence[Values], oracles: Sequence[Oracle]) -> float:
    torch, (x, labels) = peer.module, map(peer.put, batch)
    params = [[peer.put(each).requires_grad_() for each in layer] for layer in layers]
    optimizer = torch.optim.SGD(itertools.chain(*params), _RATE)

    def step() -> Any:
        optimizer.zero_grad()
        loss = perceptron_loss(torch.nn.functional, params, x, labels)
        loss.backward()
        optimizer.step()
        return loss

    _check(oracles, (peer.get(each.detach()) for each in (step(), *itertools.chain(*params))), PEER_SLACK)
    return bench.timer.seconds(step, peer.wait)


def training(bench: Bench) -> Iterator[Case]:
    size, width = bench.length(4096 if bench.has_gpu_sizes else 256, axes=2), bench.length(1024, axes=2)
    layers = perceptron_weights(widths := (784, width, width, _CLASSES))
    batch = _batch(layers, size)
    given = layers, batch, _oracles(layers, *batch)
    rivals = [
        Rival("PyTorch", functools.partial(_time_torch, bench, peer, *given), gpu_targets(0.8))
        for peer in bench.peers
        if peer.name == "torch"
    ]
    name = f"SGD step of {'-'.join(map(str, widths))}, batch {size}, jit"
    yield Case(name, functools.partial(_time_ours, bench, *given), rivals, work=(size, "samples/s"))

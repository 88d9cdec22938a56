"""GPT-2 continues a prompt with the likeliest tokens. Its cache stays on the device, and the host reads each token."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import vkfuse as vf
from benchmarks import oracles
from benchmarks.cases import Bench, Case, Rival, gpu_targets, on_provider
from benchmarks.data import Values
from benchmarks.models import runtimes, setups
from benchmarks.models.architectures import GPT2, Gpt2
from benchmarks.networks import ENCODER_HEADS, NumpyLayers
from benchmarks.oracles import WrongAnswer
from benchmarks.peers import Peer, Torch

_PROMPT = 32
# The first traces, and the second finds the plans that the first made.
_WARM_UP_RUNS = 2

# Takes the prompt. Yields each new token, and a function that reads the logits that it was chosen by.
_Generator = Callable[[Values], Iterator[tuple[int, Callable[[], Values]]]]


def _empty_cache(model: Gpt2) -> dict[str, Values]:
    empty = np.zeros((1, ENCODER_HEADS, 0, model.width // ENCODER_HEADS), np.float32)
    return {f"past_key_values.{layer}.{kind}": empty for layer in range(model.layers) for kind in ("key", "value")}


def _in_vkfuse(model: Gpt2, path: Path) -> _Generator:
    session = runtimes.open_session("vkfuse", "", path)

    @vf.jit
    def step(ids: vf.Array, cache: dict[str, vf.Array]) -> tuple[vf.Array, vf.Array, dict[str, vf.Array]]:
        past = cache["past_key_values.0.key"].shape[2]
        total = past + ids.shape[1]
        mask, positions = vf.ones((1, total), np.int64), vf.arange(past, total)[None]
        outputs = session(input_ids=ids, attention_mask=mask, position_ids=positions, **cache)
        logits, cache = outputs["logits"][0, -1], {x: outputs[x.replace("past_key_values", "present")] for x in cache}
        return logits.argmax().reshape(1, 1), logits, cache

    def generate(prompt: Values) -> Iterator[tuple[int, Callable[[], Values]]]:
        ids, cache = vf.asarray(prompt), {name: vf.asarray(each) for name, each in _empty_cache(model).items()}
        while True:
            ids, logits, cache = step(ids, cache)
            yield int(ids.item()), logits.numpy

    return generate


def _in_torch(model: Gpt2, peer: Torch) -> _Generator:
    torch, weights = peer.module, runtimes.resident(peer, setups.weights_of(model), "float32")

    def generate(prompt: Values) -> Iterator[tuple[int, Callable[[], Values]]]:
        ids, cache = peer.put(prompt), list[Any]()
        while True:
            with torch.inference_mode():
                logits = model.forward(torch, torch.nn.functional, weights, ids, cache)[0, -1]
                ids = logits.argmax().reshape(1, 1)
            yield ids.item(), functools.partial(peer.get, logits)

    return generate


def _in_runtime(model: Gpt2, peer: Peer, path: Path) -> _Generator:
    session = runtimes.open_session(peer.name, peer.device, path)
    place = "cpu" if peer.device == "CPUExecutionProvider" else "cuda"

    def generate(ids: Values) -> Iterator[tuple[int, Callable[[], Values]]]:
        cache, total = {name: peer.module.OrtValue.ortvalue_from_numpy(x) for name, x in _empty_cache(model).items()}, 0
        while True:
            past, total, binding = total, total + ids.shape[1], session.io_binding()
            mask, positions = np.ones((1, total), np.int64), np.arange(past, total)[None]
            for name, each in {"input_ids": ids, "attention_mask": mask, "position_ids": positions}.items():
                binding.bind_cpu_input(name, each)
            binding.bind_output("logits")
            for name, each in cache.items():
                binding.bind_ortvalue_input(name, each)
                binding.bind_output(name.replace("past_key_values", "present"), place)
            session.run_with_iobinding(binding)
            output, *presents = binding.get_outputs()
            logits, cache = output.numpy()[0, -1].copy(), dict(zip(cache, presents, strict=True))
            ids = logits.argmax().reshape(1, 1)
            yield int(ids.item()), logits.copy

    return generate


@functools.cache
def _expected(model: Gpt2, text: tuple[int, ...]) -> Values:
    """The logits after each token, computed at once and without a cache."""
    return np.asarray(model.forward(np, NumpyLayers, setups.weights_of(model), np.array([text]), [])[0])


def _check(model: Gpt2, prompt: Values, chosen: tuple[int, ...], last_logits: Values, slack: float) -> None:
    """Rounding may decide between two tokens, so the oracle follows those that were chosen."""
    expected = _expected(model, (*prompt[0].tolist(), *chosen[:-1]))[-len(chosen) :]
    (oracle := oracles.products_in_series(expected[-1], model.depth)).check(last_logits, slack=slack)
    # The bound is on the norm of all the logits' errors, and each of two may have several times its share.
    allowed = 10 * slack * oracle.bound / model.vocabulary**0.5
    if (behind := (expected.max(1) - expected[np.arange(len(chosen)), chosen]).max()) > allowed:
        raise WrongAnswer(f"a token was chosen whose logit is {behind:.3g} below the greatest")


def gpt2(bench: Bench) -> Iterator[Case]:
    model, count = setups.scaled(bench, GPT2), min(512, bench.length(96 if bench.has_gpu_sizes else 16, axes=3))
    prompt = setups.tokens(model, 1, min(_PROMPT, bench.length(_PROMPT, axes=3)))

    def opened(peer: Peer | None) -> _Generator:
        if peer is None:
            return _in_vkfuse(model, path)
        return _in_torch(model, peer) if isinstance(peer, Torch) else _in_runtime(model, peer, path)

    def measure(peer: Peer | None = None) -> float:
        # By the text that came out.
        last_logits: dict[tuple[int, ...], Values] = {}

        def run() -> None:
            steps, chosen = generate(prompt), []
            for _ in range(count):
                token, read_logits = next(steps)
                chosen.append(token)
            last_logits[tuple(chosen)] = read_logits()

        with on_provider() if peer is None else contextlib.nullcontext():
            generate = opened(peer)
            for _ in range(_WARM_UP_RUNS):
                run()
            seconds = bench.timer.seconds(run)
        for chosen, logits in last_logits.items():
            _check(model, prompt, chosen, logits, setups.slack_of(peer))
        return seconds / count

    with setups.exported(model) as path:
        rivals = [
            Rival(setups.title_of(x), functools.partial(measure, x), gpu_targets(1.5) if isinstance(x, Torch) else {})
            for x in setups.peers_of(bench)
        ]
        name = f"{setups.label(bench, 'GPT-2')}, each of {count} tokens after a prompt of {prompt.size}"
        yield Case(name, measure, rivals, work=(1, "tokens/s"))

"""What the rows of models have in common: sizes, files, peers and expected answers."""

import contextlib
import functools
import importlib
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import PEER_SLACK, Bench, Skipped
from benchmarks.data import Values, in_threads
from benchmarks.models.architectures import Bert, Gpt2, ResNet, Weights
from benchmarks.networks import ENCODER_HEADS, NumpyLayers
from benchmarks.peers import OnnxRuntime, Peer, Torch

Model = TypeVar("Model", bound=Bert | Gpt2 | ResNet)

_GPU_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider")
# The usual slack would let a peer give any answer in float16.
_FLOAT16_PEER_SLACK = 4


def scaled(bench: Bench, model: Model) -> Model:
    def fewer(layers: int) -> int:
        return max(1, round(float(layers * bench.scale ** (1 / 3))))

    if isinstance(model, ResNet):
        return replace(model, blocks=tuple(map(fewer, model.blocks)), width=bench.length(model.width, axes=3))
    width, vocabulary = ENCODER_HEADS * bench.length(model.width // ENCODER_HEADS, axes=3), model.vocabulary
    return replace(model, layers=fewer(model.layers), width=width, vocabulary=bench.length(vocabulary, axes=3))


def label(bench: Bench, name: str) -> str:
    return name if bench.scale == 1 else f"scaled {name}"


@functools.lru_cache(1)
def weights_of(model: Bert | Gpt2 | ResNet) -> Weights:
    return model.weights()


@contextlib.contextmanager
def exported(model: Bert | Gpt2 | ResNet, dtype: str = "float32") -> Iterator[Path]:
    if importlib.util.find_spec("onnx") is None:
        raise Skipped("onnx is not installed: pip install '.[onnx]'")
    from benchmarks.models.exports import export

    with tempfile.TemporaryDirectory(prefix="vkfuse-") as folder:
        (path := Path(folder, "model.onnx")).write_bytes(export(model, weights_of(model), dtype))
        yield path


def tokens(model: Bert | Gpt2, count: int, length: int) -> Values:
    return np.random.default_rng([count, length]).integers(model.vocabulary, size=(count, length))


def in_float64(model: Bert | ResNet, inputs: Sequence[Values]) -> list[Values]:
    weights = {name: each.astype(np.float64) for name, each in weights_of(model).items()}
    # Many inputs keep the cores busy by themselves.
    with threadpool_limits(1 if len(inputs) > 2 else None):
        return in_threads(
            lambda x: model.forward(NumpyLayers, weights, x.astype(np.float64) if x.dtype.kind == "f" else x), inputs
        )


def peers_of(bench: Bench) -> list[Peer]:
    """PyTorch, and ONNX Runtime where it can use the same kind of device as vkfuse."""
    peers: list[Peer] = [each for each in bench.peers if isinstance(each, Torch)]
    if not bench.peers:
        return peers
    if importlib.util.find_spec("onnxruntime") is None:
        return _without_runtime(peers, "is not installed")
    wanted = _GPU_PROVIDERS if bench.has_gpu_sizes and bench.provider != "cpu" else ["CPUExecutionProvider"]
    found = [each for each in importlib.import_module("onnxruntime").get_available_providers() if each in wanted]
    return [*peers, OnnxRuntime(found[0])] if found else _without_runtime(peers, "has no GPU provider")


def _without_runtime(peers: list[Peer], why: str) -> list[Peer]:
    print(f"ONNX Runtime {why}, so it is not timed.", flush=True)
    return peers


def title_of(peer: Peer) -> str:
    return "PyTorch" if isinstance(peer, Torch) else str(peer)


def slack_of(peer: Peer | None, dtype: str = "float32") -> float:
    return 1 if peer is None else PEER_SLACK if dtype == "float32" else _FLOAT16_PEER_SLACK

"""A model as a function from a host array to a host array, in each library. Timed workers import this."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Values
from benchmarks.models.architectures import Bert, ResNet, Weights
from benchmarks.peers import Torch

Function = Callable[[Values], Values]


def open_session(library: str, device: str, path: Path, *, threads: int = 0) -> Any:
    """`device` is ONNX Runtime's name for a provider, and 0 `threads` are its default."""
    if library == "vkfuse":
        return importlib.import_module("vkfuse.onnx").InferenceSession(path)
    runtime = importlib.import_module(library)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    provider = device, {"use_tf32": "0"} if device == "CUDAExecutionProvider" else {}
    session = runtime.InferenceSession(path, options, [provider])
    if device not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime could not start its {device}")
    return session


def in_session(session: Any, model: Bert | ResNet) -> Function:
    return lambda x: session.run(None, model.feed(x))[0]


def resident(peer: Torch, weights: Weights, dtype: str) -> Weights:
    return {name: peer.put(each).to(getattr(peer.module, dtype)) for name, each in weights.items()}


def in_torch(peer: Torch, model: Bert | ResNet, weights: Weights, dtype: str) -> Function:
    torch, tensors = peer.module, resident(peer, weights, dtype)

    def function(x: Values) -> Values:
        with torch.inference_mode():
            return peer.get(model.forward(torch.nn.functional, tensors, peer.put(x)))

    return function


def embedder(library: str, device: str, model: Bert, path: Path) -> Function:
    """One worker's, with one thread. PyTorch reads its weights from the .npz beside `path`."""
    if library != "torch":
        return in_session(open_session(library, device, path, threads=1), model)
    with np.load(path.with_suffix(".npz")) as weights:
        return in_torch(Torch(device), model, weights, "float32")

"""Many processes that each run an encoder of MiniLM's size on single sentences, as the workers of a server do."""

import functools
from collections.abc import Callable, Iterator

import vkfuse as vf
from benchmarks import networks, oracles, serving
from benchmarks.cases import PEER_SLACK, Bench, Case, gpu_targets, on_provider, once
from benchmarks.data import Values, uniform
from benchmarks.peers import Torch
from benchmarks.serving import Request, Served

_LENGTHS = (8, 13, 21, 32, 47, 64, 95, 128)
_WEIGHTS_NAME = "encoder weights"

_Model = Callable[[Values], Values]


def _our_model() -> _Model:
    weights = vf.lookup(_WEIGHTS_NAME)
    model = vf.jit(lambda tokens: networks.encoder(vf.nn, weights, tokens))
    return lambda tokens: model(tokens).numpy()


def _torch_model(device: str, width: int) -> _Model:
    peer = Torch(device)
    torch, weights = peer.module, {name: peer.put(each) for name, each in networks.encoder_weights(width).items()}

    def model(tokens: Values) -> Values:
        with torch.inference_mode():
            return peer.get(networks.encoder(torch.nn.functional, weights, peer.put(tokens)))

    return model


def encoder(bench: Bench) -> Iterator[Case]:
    width = networks.ENCODER_HEADS * bench.length(32 if bench.has_gpu_sizes else 8, axes=2)
    counts, weights = serving.counts_of(bench), networks.encoder_weights(width)
    inputs = (uniform((1, length, width), -1, 1, seed=length) for length in _LENGTHS)
    sentences = [Request(tokens, oracles.some_tokens(oracles.encoder(weights, tokens))) for tokens in inputs]

    @once
    @on_provider()
    def ours() -> dict[int, Served]:
        vf.publish(_WEIGHTS_NAME, weights)
        try:
            return serving.serve(bench, counts, functools.partial(serving.worker, _our_model, sentences, 1))
        finally:
            vf.unpublish(_WEIGHTS_NAME)

    def in_torch(device: str) -> dict[int, Served]:
        load = functools.partial(_torch_model, device, width)
        return serving.serve(bench, counts, functools.partial(serving.worker, load, sentences, PEER_SLACK))

    torches = {
        peer.name: once(functools.partial(in_torch, peer.device)) for peer in bench.peers if peer.name == "torch"
    }
    for count in counts:
        case = functools.partial(serving.case, count, ours)
        yield case("single sentences", Served.seconds_a_request, torches, gpu_targets(1.5), work=(1, "jobs/s"))
        yield case("p99 of a request", Served.p99_s, torches)
        yield from serving.submission_cases(count, ours)

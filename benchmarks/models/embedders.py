"""Processes that each embed single sentences with MiniLM, as the workers of a server do, and what one more costs."""

import contextlib
import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import vkfuse as vf
from benchmarks import oracles, serving
from benchmarks.cases import Bench, Case, Rival, gpu_targets, on_provider, once
from benchmarks.gauges import Gauge
from benchmarks.models import runtimes, setups
from benchmarks.models.architectures import MINILM, Bert
from benchmarks.peers import Peer
from benchmarks.processes import start_worker
from benchmarks.serving import Request, Served
from benchmarks.worker import MODEL_VARIABLE
from vkfuse_daemon.commands.bench.memory import resident_nbytes

_SHORTEST, _LONGEST, _USUAL = 8, 128, 24


@functools.cache
def _sentences(model: Bert, lengths: Sequence[int]) -> list[Request]:
    sentences = [setups.tokens(model, 1, length) for length in lengths]
    answers = zip(sentences, setups.in_float64(model, sentences), strict=True)
    return [Request(ids, oracles.some_tokens(oracles.products_in_series(y, model.depth))) for ids, y in answers]


@contextlib.contextmanager
def _files(model: Bert) -> Iterator[Path]:
    with setups.exported(model) as path:
        np.savez(path.with_suffix(".npz"), **setups.weights_of(model))
        yield path


def embedders(bench: Bench) -> Iterator[Case]:
    model, counts, gauge = setups.scaled(bench, MINILM), serving.counts_of(bench), Gauge(bench.peers)
    longest = min(_LONGEST, max(_SHORTEST + 1, bench.length(_LONGEST if bench.has_gpu_sizes else 32, axes=3)))

    def serve(peer: Peer | None) -> dict[int, Served]:
        library = ("vkfuse", "") if peer is None else (peer.name, peer.device)
        load, sentences = functools.partial(runtimes.embedder, *library, model, path), range(_SHORTEST, longest + 1)
        prepare = functools.partial(serving.worker, load, _sentences(model, sentences), setups.slack_of(peer))
        with gauge.watching(bench.provider if peer is None else None) as added:
            return serving.serve(bench, counts, prepare, added)

    with _files(model) as path:
        ours = once(functools.partial(serve, None))
        theirs = {peer.name: once(functools.partial(serve, peer)) for peer in setups.peers_of(bench)}
        for count in counts:
            what = f"{setups.label(bench, 'MiniLM')} on {_SHORTEST} to {longest} tokens"
            case = functools.partial(serving.case, count, ours)
            yield case(what, Served.seconds_a_request, theirs, gpu_targets(3), work=(1, "jobs/s"))
            yield case("p99 of a request", Served.p99_s, theirs, gpu_targets(1))
            yield case(
                gauge.name, Served.memory_nbytes, theirs, gpu_targets(10, kompute=10) if gauge.is_gpu else {}, unit="B"
            )
            yield from serving.submission_cases(count, ours)


class _Costs(NamedTuple):
    seconds: float
    host_nbytes: float
    gpu_nbytes: float


def new_embedder(bench: Bench) -> Iterator[Case]:
    model, gauge = setups.scaled(bench, MINILM), Gauge(bench.peers)

    def gpu_nbytes() -> int:
        return gauge.nbytes([]) if gauge.is_gpu else int(vf.stats()["device_bytes"])

    def start(peer: Peer | None) -> _Costs:
        variables = {MODEL_VARIABLE: json.dumps([str(path), dataclasses.asdict(model)])}
        before = gpu_nbytes()
        with start_worker("embed", peer, *_sentences(model, (_USUAL,))[0], variables) as worker:
            worker.figure()
            seconds = worker.age_s()
            if peer is None:
                worker.check_no_driver()
            # The daemon may have given back a pool meanwhile.
            return _Costs(seconds, resident_nbytes(worker.pid), max(0, gpu_nbytes() - before))

    @on_provider()
    def beside_another() -> _Costs:
        ((ids, oracle),) = _sentences(model, (_USUAL,))
        first = runtimes.embedder("vkfuse", "", model, path)
        oracle.check(first(ids))
        return _Costs(*map(statistics.median, zip(*(start(None) for _ in range(bench.timer.rounds)), strict=True)))

    def measures(field: str, *, with_peers: bool = True) -> tuple[Callable[[], float], list[Rival]]:
        def read(costs: Callable[[], _Costs]) -> Callable[[], float]:
            return lambda: getattr(costs(), field)

        return read(ours), [Rival(name, read(costs)) for name, costs in theirs.items() if with_peers]

    with _files(model) as path:
        ours = once(beside_another)
        theirs = {setups.title_of(x): once(functools.partial(start, x)) for x in setups.peers_of(bench)}
        name = f"one more worker of {setups.label(bench, 'MiniLM')} to its first result"
        yield Case(name, *measures("seconds"), gpu_targets(0.6, kompute=0.6))
        yield Case("its host memory", *measures("host_nbytes"), gpu_targets(80 << 20, kompute=80 << 20), unit="B")
        if gauge.is_gpu or vf.stats()["device_bytes"]:
            yield Case("its GPU memory", *measures("gpu_nbytes", with_peers=gauge.is_gpu), gpu_targets(0), unit="B")

"""Many processes that each run an encoder of MiniLM's size on single sentences, as the workers of a server do."""

import functools
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import vkfuse as vf
from benchmarks import networks, oracles
from benchmarks.cases import PEER_SLACK, Bench, Case, NotMeasured, Rival, Targets, gpu_targets, on_provider, once
from benchmarks.crowd import Crowd, Job, Round, gathered, p99_s
from benchmarks.data import Values, uniform
from benchmarks.oracles import Oracle
from benchmarks.peers import Torch

_LENGTHS = (8, 13, 21, 32, 47, 64, 95, 128)
_WEIGHTS_NAME = "encoder weights"
# A p99 needs more requests than an ordinary round has.
_TIMES_A_ROUND = 3

_Model = Callable[[Values], Values]


class _Sentence(NamedTuple):
    tokens: Values
    oracle: Oracle


class _Served(NamedTuple):
    rounds: Sequence[Round]
    # The daemon's, during those rounds.
    submissions: int
    recordings: int

    def seconds_a_request(self) -> float:
        return statistics.median(each.elapsed_s / each.jobs for each in self.rounds)

    def p99_s(self) -> float:
        return p99_s(self.rounds)

    def percent_recorded(self) -> float:
        return 100 * self.recordings / self._counted_submissions()

    def requests_a_submission(self) -> float:
        return sum(each.jobs for each in self.rounds) / self._counted_submissions()

    def _counted_submissions(self) -> int:
        if not self.submissions:
            raise NotMeasured("the daemon counted no submission")
        return self.submissions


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


def _worker(load: Callable[[], _Model], sentences: Sequence[_Sentence], slack: float, seed: int) -> Job:
    """It checks its latest answer for each sentence."""
    model, draws = load(), random.Random(seed)
    # Twice, since jit traces the first length before it knows that lengths change.
    for _ in range(2):
        answers = [model(each.tokens) for each in sentences]

    def run() -> None:
        which = draws.randrange(len(sentences))
        answers[which] = model(sentences[which].tokens)

    def check() -> None:
        for sentence, answer in zip(sentences, answers, strict=True):
            sentence.oracle.check(answer, slack=slack)

    return Job(run, check)


def _timed(bench: Bench, crowd: Crowd) -> _Served:
    crowd.work_for(bench.timer.round_s)
    before = vf.stats()
    rounds = [crowd.work_for(_TIMES_A_ROUND * bench.timer.round_s) for _ in range(bench.timer.rounds)]
    after = vf.stats()
    return _Served(rounds, *(after[name] - before[name] for name in ("submissions", "recordings_made")))


def _serve(bench: Bench, counts: Sequence[int], prepare: Callable[[int], Job]) -> dict[int, _Served]:
    """By the number of processes. The most go first, so that none has to start twice."""
    served = {}
    with gathered(max(counts), prepare) as crowd:
        for count in sorted(counts, reverse=True):
            crowd.keep_first(count)
            served[count] = _timed(bench, crowd)
    return served


def _cases(
    count: int, ours: Callable[[], Mapping[int, _Served]], theirs: Sequence[Callable[[], Mapping[int, _Served]]]
) -> Iterator[Case]:
    def read(figure: Callable[[_Served], float], side: Callable[[], Mapping[int, _Served]]) -> Callable[[], float]:
        return lambda: figure(side()[count])

    def both(figure: Callable[[_Served], float], targets: Targets) -> tuple[Callable[[], float], list[Rival]]:
        return read(figure, ours), [Rival(f"{count} torch processes", read(figure, each), targets) for each in theirs]

    name = f"{count} processes"
    yield Case(f"{name}, single sentences", *both(_Served.seconds_a_request, gpu_targets(1.5)), work=(1, "jobs/s"))
    yield Case(f"{name}, p99 of a request", *both(_Served.p99_s, {}))
    if vf.stats()["submissions"]:
        recorded = read(_Served.percent_recorded, ours)
        yield Case(f"{name}, submissions that needed a new recording", recorded, [], unit="%")
        yield Case(f"{name}, requests a submission", read(_Served.requests_a_submission, ours), [], unit="")


def encoder(bench: Bench) -> Iterator[Case]:
    width = networks.ENCODER_HEADS * bench.length(32 if bench.has_gpu_sizes else 8, axes=2)
    counts = sorted({bench.length(8, axes=2), bench.length(32, axes=2)}) if bench.has_gpu_sizes else [2, 4]
    weights = networks.encoder_weights(width)
    inputs = (uniform((1, length, width), -1, 1, seed=length) for length in _LENGTHS)
    sentences = [_Sentence(tokens, oracles.encoder(weights, tokens)) for tokens in inputs]

    @on_provider()
    def ours() -> dict[int, _Served]:
        vf.publish(_WEIGHTS_NAME, weights)
        try:
            return _serve(bench, counts, functools.partial(_worker, _our_model, sentences, 1))
        finally:
            vf.unpublish(_WEIGHTS_NAME)

    def in_torch(device: str) -> dict[int, _Served]:
        load = functools.partial(_torch_model, device, width)
        return _serve(bench, counts, functools.partial(_worker, load, sentences, PEER_SLACK))

    torches = [once(functools.partial(in_torch, peer.device)) for peer in bench.peers if peer.name == "torch"]
    served = once(ours)
    for count in counts:
        yield from _cases(count, served, torches)

"""Many processes that each run a model on single requests, and the figures of that."""

import contextlib
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import vkfuse as vf
from benchmarks.cases import Bench, Case, NotMeasured, Rival
from benchmarks.data import Values
from benchmarks.oracles import Oracle
from vkfuse_daemon.commands.bench.crowd import Job, Round, gathered, percentile_s

# A p99 needs more requests than an ordinary round has.
_TIMES_A_ROUND = 3
_FIRST_REQUESTS = 8


class Request(NamedTuple):
    given: Values
    oracle: Oracle


class Served(NamedTuple):
    rounds: Sequence[Round]
    # The daemon's, during those rounds.
    submissions: int
    recordings: int
    nbytes: int

    def seconds_a_request(self) -> float:
        return statistics.median(each.elapsed_s / each.jobs for each in self.rounds)

    def p99_s(self) -> float:
        return percentile_s(self.rounds, 99)

    def memory_nbytes(self) -> float:
        return self.nbytes

    def percent_recorded(self) -> float:
        return 100 * self.recordings / self._counted_submissions()

    def requests_a_submission(self) -> float:
        return sum(each.jobs for each in self.rounds) / self._counted_submissions()

    def _counted_submissions(self) -> int:
        if not self.submissions:
            raise NotMeasured("the daemon counted no submission")
        return self.submissions


# One library's measurements, by the number of processes.
Side = Callable[[], Mapping[int, Served]]


def counts_of(bench: Bench) -> list[int]:
    return sorted({bench.length(8, axes=2), bench.length(32, axes=2)}) if bench.has_gpu_sizes else [2, 4]


def worker(load: Callable[[], Callable[[Values], Values]], requests: Sequence[Request], slack: float, seed: int) -> Job:
    """It has met every request. It keeps the oracle's sample of each answer, and checks them after the round."""
    model, draws, unchecked = load(), random.Random(seed), list[tuple[Oracle, Values]]()

    def answer(request: Request) -> None:
        unchecked.append((request.oracle, request.oracle.sample_of(model(request.given))))

    def check() -> None:
        while unchecked:
            oracle, values = unchecked.pop()
            oracle.check_sample(values, slack=slack)

    # The first ones twice, since jit traces them before it knows that lengths change.
    for request in *requests, *requests[:_FIRST_REQUESTS]:
        answer(request)
    return Job(lambda: answer(draws.choice(requests)), check)


def serve(
    bench: Bench,
    counts: Sequence[int],
    prepare: Callable[[int], Job],
    nbytes_of: Callable[[Sequence[int]], int] = lambda pids: 0,
) -> dict[int, Served]:
    """The most processes go first, so that none has to start twice."""
    served = {}
    with gathered(max(counts), prepare) as crowd:
        for count in sorted(counts, reverse=True):
            crowd.keep_first(count)
            crowd.work_for(bench.timer.round_s)
            before = vf.stats()
            rounds = [crowd.work_for(_TIMES_A_ROUND * bench.timer.round_s) for _ in range(bench.timer.rounds)]
            after = vf.stats()
            submissions, recordings = (after[name] - before[name] for name in ("submissions", "recordings_made"))
            served[count] = Served(rounds, submissions, recordings, nbytes_of(crowd.pids))
    return served


def case(
    count: int,
    ours: Side,
    name: str,
    figure: Callable[[Served], float],
    theirs: Mapping[str, Side] = {},
    targets: Mapping[str, float] = {},
    **more: Any,
) -> Case:
    """`theirs` is by library, and `targets` are beside PyTorch."""

    def read(side: Side) -> Callable[[], float]:
        return lambda: figure(side()[count])

    rivals = [
        Rival(f"{count} {library} processes", read(side), targets if library == "torch" else {})
        for library, side in theirs.items()
    ]
    return Case(f"{count} processes, {name}", read(ours), rivals, **more)


def submission_cases(count: int, ours: Side) -> Iterator[Case]:
    """None for a provider that runs work as it comes."""
    submissions = 0
    with contextlib.suppress(Exception):  # the other cases have reported it
        submissions = ours()[count].submissions
    if submissions:
        yield case(count, ours, "submissions that needed a new recording", Served.percent_recorded, unit="%")
        yield case(count, ours, "requests a submission", Served.requests_a_submission, unit="")

"""Many client processes that send the same small plan, and what that costs the daemon."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

import vkfuse as vf
from benchmarks import oracles
from benchmarks.cases import NotMeasured, on_provider
from benchmarks.data import uniform
from benchmarks.oracles import WrongAnswer
from benchmarks.timing import Timer


@dataclass(frozen=True)
class Load:
    """Each figure is for one job. A provider that runs work as it comes has no submissions."""

    seconds: float
    daemon_cpu_s: float
    submissions: float | None


def checked_job(seed: int = 0) -> Callable[[], None]:
    """A round trip on 1,024 resident values. It has run once."""
    x = uniform((1024,), seed=seed)
    array = vf.asarray(x)
    first = float((array + 1).sum())
    oracles.total(None, x[None] + 1).check(np.array(first, np.float32))

    def job() -> None:
        if (answer := float((array + 1).sum())) != first:
            raise WrongAnswer(f"one job gave {first} and then {answer}")

    return job


def cpu_seconds(pid: int) -> float:
    """Of all a process's threads. The clock's number is what clock_getcpuclockid, which Python lacks, would give."""
    return time.clock_gettime(~pid << 3 | 2)


def _client(orders: Connection, environment: dict[str, str], seed: int) -> None:
    """Answers each moment that it is sent with the number of jobs that it did until then."""
    os.environ.clear()  # the fork server's is that of the first crowd
    os.environ.update(environment)
    try:
        job = checked_job(seed)
        orders.send(0)
        while True:
            end, count = orders.recv(), 0
            while not count or time.monotonic() < end:
                job()
                count += 1
            orders.send(count)
    except WrongAnswer as error:
        orders.send(error)


def _jobs_done(crowd: list[Connection]) -> int:
    try:
        answers = [each.recv() for each in crowd]
    except EOFError:
        raise NotMeasured("a client exited") from None
    if wrong := next((each for each in answers if isinstance(each, WrongAnswer)), None):
        raise wrong
    return sum(answers)


@contextlib.contextmanager
def _crowd(count: int) -> Iterator[list[Connection]]:
    # Importing NumPy in each client would take longer than the measurement.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "numpy.random", "numpy.ma"])
    with contextlib.ExitStack() as stack:
        crowd = []
        for seed in range(count):
            ours, theirs = map(stack.enter_context, context.Pipe())
            client = context.Process(target=_client, args=(theirs, dict(os.environ), seed))
            client.start()
            stack.callback(client.join)
            stack.callback(client.kill)
            theirs.close()
            crowd.append(ours)
        _jobs_done(crowd)
        yield crowd


def _round(crowd: list[Connection], round_s: float) -> Load:
    before = vf.stats()
    cpu_s, began = cpu_seconds(before["pid"]), time.monotonic()
    for each in crowd:
        each.send(began + round_s)
    jobs = _jobs_done(crowd)
    elapsed_s, cpu_s = time.monotonic() - began, cpu_seconds(before["pid"]) - cpu_s
    after = vf.stats()
    if (ran := after["plans_run"] - before["plans_run"]) != jobs:
        raise NotMeasured(f"the daemon ran {ran} plans for {jobs} jobs")
    submissions = (after["submissions"] - before["submissions"]) / jobs if after["submissions"] else None
    return Load(elapsed_s / jobs, cpu_s / jobs, submissions)


def load(timer: Timer, clients: int) -> Load:
    """The round with the median rate, after one to warm up."""
    with on_provider(), _crowd(clients) as crowd:
        _, *rounds = (_round(crowd, timer.round_s) for _ in range(1 + timer.rounds))
    median_s = statistics.median_high(each.seconds for each in rounds)
    return next(each for each in rounds if each.seconds == median_s)

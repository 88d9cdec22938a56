"""What it costs the daemon when a crowd of clients sends the same small plan."""

import functools
import statistics
from dataclasses import dataclass

import numpy as np

import vkfuse as vf
from benchmarks import formulas, oracles, usage
from benchmarks.cases import NotMeasured, on_provider
from benchmarks.data import uniform
from benchmarks.oracles import WrongAnswer
from benchmarks.timing import Timer
from vkfuse_daemon.commands.bench.crowd import Crowd, Job, gathered


@dataclass(frozen=True)
class Load:
    """Each figure is for one job. A provider that runs work as it comes has no submissions."""

    seconds: float
    daemon_cpu_s: float
    submissions: float | None


def checked_job(seed: int = 0, *, is_jitted: bool = False) -> Job:
    """A round trip on 1,024 resident values. It has run once."""
    x = uniform((1024,), seed=seed)
    array, function = vf.asarray(x), vf.jit(formulas.small_call) if is_jitted else formulas.small_call
    first = float(function(array))
    oracles.total(None, x[None] + 1).check(np.array(first, np.float32))

    def run() -> None:
        if (answer := float(function(array))) != first:
            raise WrongAnswer(f"one job gave {first} and then {answer}")

    return Job(run)


def _round(crowd: Crowd, round_s: float) -> Load:
    before = vf.stats()
    cpu_s = usage.cpu_seconds(before["pid"])
    done = crowd.work_for(round_s)
    jobs, cpu_s = done.jobs, usage.cpu_seconds(before["pid"]) - cpu_s
    after = vf.stats()
    if (ran := after["plans_run"] - before["plans_run"]) != jobs:
        raise NotMeasured(f"the daemon ran {ran} plans for {jobs} jobs")
    submissions = (after["submissions"] - before["submissions"]) / jobs if after["submissions"] else None
    return Load(done.elapsed_s / jobs, cpu_s / jobs, submissions)


def load(timer: Timer, clients: int, *, is_jitted: bool = False) -> Load:
    """The round with the median rate, after one to warm up."""
    with on_provider(), gathered(clients, functools.partial(checked_job, is_jitted=is_jitted)) as crowd:
        _, *rounds = (_round(crowd, timer.round_s) for _ in range(1 + timer.rounds))
    median_s = statistics.median_high(each.seconds for each in rounds)
    return next(each for each in rounds if each.seconds == median_s)

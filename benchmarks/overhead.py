"""What the daemon spends on small jobs as clients multiply, and on nothing."""

import functools
import time
from collections.abc import Iterator

import vkfuse as vf
from benchmarks import crowd
from benchmarks.cases import Bench, Case, NotMeasured, on_provider


def _under(bench: Bench, clients: int) -> Iterator[Case]:
    load = functools.cache(lambda: crowd.load(bench.timer, clients))

    def jobs_a_submission() -> float:
        if not (submissions := load().submissions):
            raise NotMeasured("the daemon counted no submission")
        return 1 / submissions

    name = f"{clients} client{'s' * (clients > 1)}"
    yield Case(f"{name}, float((x + 1).sum())", lambda: load().seconds, [], work=(1, "jobs/s"))
    yield Case(f"{name}, the daemon's CPU time a job", lambda: load().daemon_cpu_s, [])
    if vf.stats()["submissions"]:
        yield Case(f"{name}, jobs a submission", jobs_a_submission, [], unit="")


def overhead(bench: Bench) -> Iterator[Case]:
    def idle() -> float:
        """With a client that holds an array. The supervisor's pings count, on both sides."""
        job = crowd.checked_job()
        pid = vf.stats()["pid"]
        with open(f"/proc/{pid}/stat") as stat:
            pids = pid, int(stat.read().rpartition(")")[2].split()[1])
        time.sleep(bench.timer.round_s)
        cpu_s, began = sum(map(crowd.cpu_seconds, pids)), time.monotonic()
        time.sleep(3 * bench.timer.rounds * bench.timer.round_s)
        share = (sum(map(crowd.cpu_seconds, pids)) - cpu_s) / (time.monotonic() - began)
        job()
        return 100 * share

    for clients in sorted({1, bench.length(8, axes=2), bench.length(32, axes=2)}):
        yield from _under(bench, clients)
    yield Case("an idle daemon's share of one core", on_provider()(idle), [], unit="%")

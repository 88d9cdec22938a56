"""What the daemon spends on small jobs as clients multiply, and on nothing."""

import time
from collections.abc import Iterator

import vkfuse as vf
from benchmarks import small_calls, usage
from benchmarks.cases import Bench, Case, NotMeasured, Targets, gpu_limits, on_provider, once

_JOBS_A_SECOND = 35_000


def _under(bench: Bench, clients: int, limits: Targets, *, is_jitted: bool = False) -> Iterator[Case]:
    load = once(lambda: small_calls.load(bench.timer, clients, is_jitted=is_jitted))

    def jobs_a_submission() -> float:
        if not (submissions := load().submissions):
            raise NotMeasured("the daemon counted no submission")
        return 1 / submissions

    name = f"{clients} client{'s' * (clients > 1)}{', jit' * is_jitted}"
    yield Case(f"{name}, float((x + 1).sum())", lambda: load().seconds, [], limits, work=(1, "jobs/s"))
    yield Case(f"{name}, the daemon's CPU time a job", lambda: load().daemon_cpu_s, [])
    if vf.stats()["submissions"]:
        yield Case(f"{name}, jobs a submission", jobs_a_submission, [], unit="")


def overhead(bench: Bench) -> Iterator[Case]:
    def idle() -> float:
        """With a client that holds an array. The supervisor's pings count, on both sides."""
        job = small_calls.checked_job()
        pid = vf.stats()["pid"]
        pids = pid, usage.parent_of(pid)
        time.sleep(bench.timer.round_s)
        cpu_s, began = sum(map(usage.cpu_seconds, pids)), time.monotonic()
        time.sleep(3 * bench.timer.rounds * bench.timer.round_s)
        share = (sum(map(usage.cpu_seconds, pids)) - cpu_s) / (time.monotonic() - began)
        job.run()
        return 100 * share

    *fewer, most = sorted({1, bench.length(8, axes=2), bench.length(32, axes=2)})
    for clients in fewer:
        yield from _under(bench, clients, {})
    for is_jitted in (False, True):
        yield from _under(bench, most, gpu_limits(1 / _JOBS_A_SECOND), is_jitted=is_jitted)
    yield Case("an idle daemon's share of one core", on_provider()(idle), [], unit="%")

"""A great many client processes on one daemon, each making small calls. Every answer is checked.

The time is cut into rounds, with one more to warm up. After each the daemon is measured, and it must end level.
"""

import sys
import time
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import typer

import vkfuse as vf
from benchmarks import usage
from benchmarks.cases import NotMeasured, on_provider
from benchmarks.oracles import WrongAnswer
from benchmarks.small_calls import checked_job
from vkfuse_daemon.commands.bench.crowd import Round, allow_descriptors, gathered, percentile_s
from vkfuse_daemon.commands.bench.memory import resident_nbytes
from vkfuse_daemon.private import private_daemon
from vkfuse_plan.limits import MAX_CLIENTS
from vkfuse_providers.spec import Unavailable


class NotLevel(Exception):
    """The daemon has grown since the warm-up."""


class Level(NamedTuple):
    """The daemon between two rounds."""

    pid: int
    clients: int
    memory_mib: int
    device_bytes: int


def _level() -> Level:
    stats = vf.stats()
    # This process is a client too.
    return Level(stats["pid"], stats["clients"] - 1, resident_nbytes(stats["pid"]) >> 20, stats["device_bytes"])


def _print_row(*cells: object) -> None:
    print(*(f"{cell:>13}" for cell in cells), flush=True)


def _summarise(rounds: Sequence[Round], user_s: float, system_s: float) -> None:
    counts = np.sum([list(map(len, each.times)) for each in rounds], axis=0)
    calls, elapsed_s = counts.sum(), sum(each.elapsed_s for each in rounds)
    print(f"{calls / elapsed_s:,.0f} calls a second, with a p99 of {1e3 * percentile_s(rounds, 99):.1f} ms.")
    print(f"The slowest client made {counts.min()} calls, and the fastest {counts.max()}.")
    user_us, system_us = 1e6 * user_s / calls, 1e6 * system_s / calls
    print(
        f"A call took {user_us:.0f} us of user time and {system_us:.0f} us of system time on the daemon's main thread."
    )


def _check_level(first: Level, last: Level) -> None:
    has_moved = {
        "pid": last.pid != first.pid,
        "clients": last.clients != first.clients,
        "memory_mib": last.memory_mib > first.memory_mib + usage.MEMORY_SLACK_MIB,
        "device_bytes": last.device_bytes > first.device_bytes,
    }
    if any(has_moved.values()):
        raise NotLevel(f"the daemon did not end level in {', '.join(filter(has_moved.get, has_moved))}")


def _run(client_count: int, round_s: float, round_count: int) -> None:
    began, rounds = time.monotonic(), list[Round]()
    with on_provider(), gathered(client_count, checked_job) as crowd:
        print(f"{client_count} clients had their first answers after {time.monotonic() - began:.1f} s.")
        _print_row("round", "calls/s", *Level._fields)
        warm_up = crowd.work_for(round_s)
        first = last = _level()
        _print_row("warm-up", round(warm_up.jobs / warm_up.elapsed_s), *first)
        before = usage.main_thread_seconds(first.pid)
        for number in range(1, round_count + 1):
            rounds.append(done := crowd.work_for(round_s))
            _print_row(number, round(done.jobs / done.elapsed_s), *(last := _level()))
        _summarise(rounds, *np.subtract(usage.main_thread_seconds(last.pid), before))
    _check_level(first, last)
    print(f"{sum(each.jobs for each in rounds)} calls were right, and the daemon ended level.")


def main(
    provider: str = "auto",
    clients: Annotated[int, typer.Option(min=1, max=MAX_CLIENTS - 1)] = 1000,
    seconds: Annotated[float, typer.Option(min=0.1)] = 60,
    rounds: Annotated[int, typer.Option(min=1)] = 10,
) -> None:
    """Crowd a private daemon. Exits with 1 for a wrong answer, an error, a restart or a leak."""
    try:
        allow_descriptors(clients)
        with private_daemon(provider):
            _run(clients, seconds / rounds, rounds)
    except (NotLevel, NotMeasured, Unavailable, WrongAnswer, vf.Error) as error:
        sys.exit(f"many_clients: {type(error).__name__}: {error}")


if __name__ == "__main__":
    typer.run(main)

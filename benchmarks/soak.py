"""Mixed clients on one daemon, with one killed every second. Every answer is checked, and the daemon must end level.

One client is always in a decomposition that would take hours, and the runtime directory is deleted every few seconds.
The time is cut into rounds. After each, all clients are killed and the daemon is measured.
"""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, MutableSequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

import vkfuse as vf
from benchmarks import usage
from benchmarks.oracles import WrongAnswer
from benchmarks.soak_jobs import JOBS, SHAPES, TABLE_NAME, Values, endless_decomposition, table
from vkfuse._client.session import session
from vkfuse_daemon.commands.bench.memory import resident_nbytes
from vkfuse_daemon.private import private_daemon
from vkfuse_providers.spec import Unavailable
from vkfuse_settings import load_settings

_KILL_EVERY_S = 1.0
_KILLS_PER_CLEAN_UP = 3
_SETTLE_S = 30

_FORK = multiprocessing.get_context("fork")


class Failed(Exception):
    """The soak found a fault."""


class Level(NamedTuple):
    """The daemon without clients."""

    pid: int
    arrays: int
    resident_bytes: int
    scratch_bytes: int
    descriptors: int
    segments: int
    memory_mib: int


def _work(
    jobs: Iterable[tuple[Callable[[Values], None], tuple[int, int]]], seed: int, done: Callable[[], None]
) -> None:
    warnings.simplefilter("ignore", vf.FallbackWarning)
    values = np.random.default_rng(seed)
    for job, shape in jobs:
        try:
            job(values.integers(-9, 10, shape).astype(np.float32))
        except (WrongAnswer, vf.Error) as error:
            sys.exit(f"soak: {job.__name__} of {shape} with seed {seed}: {error!r}")
        done()


def _start_client(seed: int, counts: MutableSequence[int], place: int) -> BaseProcess:
    def done() -> None:
        counts[place] += 1

    choose = random.Random(seed).choice
    jobs = ((choose(JOBS) if place else endless_decomposition, choose(SHAPES)) for _ in itertools.count())
    client = _FORK.Process(target=_work, args=(jobs, seed, done), daemon=True)
    client.start()
    return client


def _kill(client: BaseProcess) -> None:
    client.kill()
    client.join()
    if client.exitcode != -signal.SIGKILL:
        raise Failed(f"a client ended by itself, with status {client.exitcode}")


def _level() -> Level:
    def measure() -> Level | None:
        stats = vf.stats()
        process = Path(f"/proc/{stats['pid']}")
        memory_mib = resident_nbytes(stats["pid"], "RssAnon") >> 20
        descriptors, segments = len(os.listdir(process / "fd")), (process / "maps").read_text().count("memfd:vkfuse")
        held = stats["arrays"], stats["resident_bytes"], stats["scratch_bytes"]
        # Each worker process has a socket, and they come and go.
        level = Level(stats["pid"], *held, descriptors - stats["workers"], segments, memory_mib)
        return level if stats["clients"] == 1 else None

    deadline, before = time.monotonic() + _SETTLE_S, None
    while (level := measure()) is None or level != before:
        if time.monotonic() > deadline:
            raise Failed(f"the daemon had not settled {_SETTLE_S} s after its last client")
        before = level
        time.sleep(0.2)
    session.close()
    return level


def _round(seconds: float, client_count: int, rng: random.Random) -> tuple[int, int]:
    """How many jobs were checked, and how many clients killed."""
    counts: MutableSequence[int] = _FORK.RawArray("q", client_count)
    clients = [_start_client(rng.getrandbits(32), counts, place) for place in range(client_count)]
    kills, began = max(1, round(seconds / _KILL_EVERY_S)), time.monotonic()
    try:
        for number in range(1, kills + 1):
            time.sleep(max(0, began + number * _KILL_EVERY_S - time.monotonic()))
            _kill(clients[place := rng.randrange(client_count)])
            clients[place] = _start_client(rng.getrandbits(32), counts, place)
            if number % _KILLS_PER_CLEAN_UP == 1:
                shutil.rmtree(load_settings().runtime_dir, ignore_errors=True)  # the daemon may be putting it back
        deadline = time.monotonic() + _SETTLE_S  # on a busy machine, a short round may be over before its first job
        while not sum(counts) and time.monotonic() < deadline and all(client.is_alive() for client in clients):
            time.sleep(0.05)
        for client in clients:
            _kill(client)
    finally:
        for client in clients:
            client.kill()
    if not sum(counts):
        raise Failed("no job was finished in a whole round")
    return sum(counts), kills + client_count


def _warm_up() -> None:
    """Every kernel is compiled before the first measure."""
    vf.publish(TABLE_NAME, vf.asarray(table()))
    session.close()
    client = _FORK.Process(target=_work, args=(itertools.product(JOBS, SHAPES), 0, lambda: None))
    client.start()
    client.join()
    if client.exitcode:
        raise Failed(f"a client ended by itself, with status {client.exitcode}")


def _soak(seconds: float, rounds: int, client_count: int, seed: int) -> None:
    rng, levels, jobs, kills = random.Random(seed), [], 0, 0
    _warm_up()
    print(*(f"{name:>14}" for name in ("jobs", "kills", *Level._fields)))
    for _ in range(rounds):
        more_jobs, more_kills = _round(seconds / rounds, client_count, rng)
        jobs, kills = jobs + more_jobs, kills + more_kills
        levels.append(_level())
        print(*(f"{figure:>14}" for figure in (jobs, kills, *levels[-1])), flush=True)
    first, last = levels[0], levels[-1]
    moved = [name for name in Level._fields if name != "memory_mib" and getattr(first, name) != getattr(last, name)]
    if any(level.scratch_bytes for level in levels):
        raise Failed("work went on after its client was killed")
    if moved := moved + ["memory_mib"] * (last.memory_mib > first.memory_mib + usage.MEMORY_SLACK_MIB):
        raise Failed(f"the daemon did not end level in {', '.join(moved)}")
    print(f"{jobs} jobs were right, {kills} clients were killed, and the daemon ended level.")


def main(
    provider: str = "auto",
    seconds: Annotated[float, typer.Option(min=1)] = 600,
    rounds: Annotated[int, typer.Option(min=2)] = 10,
    clients: Annotated[int, typer.Option(min=2)] = 6,
    seed: int = 0,
) -> None:
    """Soak a private daemon. Exits with 1 for a wrong answer, an error, a restart or a leak."""
    try:
        with private_daemon(provider):
            _soak(seconds, rounds, clients, seed)
    except (Failed, Unavailable, vf.Error) as error:
        sys.exit(f"soak: {error}")


if __name__ == "__main__":
    typer.run(main)

"""Many client processes that repeat a job side by side, in rounds, and time each repeat."""

import contextlib
import gc
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple
from unittest import mock

import numpy as np

import vkfuse as vf
from benchmarks.cases import NotMeasured
from benchmarks.data import Values
from benchmarks.oracles import WrongAnswer

# Importing these in each client would take longer than the measurement, and memory that a thousand do not have.
_SHARED_MODULES = (__name__, "benchmarks.small_calls", "numpy.random", "numpy.ma", "typer", "vkfuse_daemon.private")
# Or each client would have a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# For each client: a round is announced this far ahead, so that the first to hear of it has no head start.
_NOTICE_S = 2e-4
_PATIENCE_S = 300
# The daemon holds three for each client, and refuses clients once three quarters of its limit are in use.
_DESCRIPTORS_A_CLIENT, _SPARE_DESCRIPTORS = 4, 256

_CONTEXT = multiprocessing.get_context("forkserver")


class Job(NamedTuple):
    """Either may raise WrongAnswer. `check` follows each round, and is not timed."""

    run: Callable[[], None]
    check: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Round:
    elapsed_s: float
    # For each client, the seconds of each of its jobs.
    times: Sequence[Values]

    @property
    def jobs(self) -> int:
        return sum(map(len, self.times))


def p99_s(rounds: Sequence[Round]) -> float:
    """Of all the jobs of all clients."""
    return float(np.percentile(np.concatenate([times for each in rounds for times in each.times]), 99))


def _client(orders: Connection, environment: dict[str, str], prepare: Callable[[int], Job], seed: int) -> None:
    """Answers each span of time that it is sent with the moments between its jobs, of which it does at least one."""
    gc.freeze()  # a collection would copy every page of objects that came from the fork server
    os.environ.clear()  # the fork server's is that of the first crowd
    os.environ.update(environment)
    try:
        job = prepare(seed)
        moments: list[float] = []
        while True:
            job.check()
            orders.send(np.array(moments))
            begin, end = orders.recv()
            time.sleep(max(0, begin - time.monotonic()))
            moments = [time.monotonic()]
            while len(moments) == 1 or moments[-1] < end:
                job.run()
                moments.append(time.monotonic())
    except WrongAnswer as error:
        orders.send(error)
    except vf.Error as error:
        orders.send(NotMeasured(f"client {seed} got {error!r}"))
    except (EOFError, ConnectionError):
        pass  # whoever gave the orders has gone


class Crowd:
    def __init__(self) -> None:
        self._clients: list[tuple[BaseProcess, Connection]] = []

    def _answers(self, due: float) -> list[Values]:
        answers = []
        for number, (process, orders) in enumerate(self._clients):
            if not orders.poll(max(0, due + _PATIENCE_S - time.monotonic())):
                raise NotMeasured(f"client {number} has not answered for {_PATIENCE_S} s")
            try:
                answers.append(orders.recv())
            except (EOFError, ConnectionError):
                process.join()
                raise NotMeasured(f"client {number} exited with status {process.exitcode}") from None
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        return answers

    def start(self, count: int, prepare: Callable[[int], Job]) -> None:
        _CONTEXT.set_forkserver_preload(list(_SHARED_MODULES))
        with mock.patch.dict(os.environ, _ONE_THREAD):  # the fork server loads BLAS, so it needs them too
            for seed in range(count):
                ours, theirs = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_client, args=(theirs, dict(os.environ), prepare, seed))
                with theirs:
                    process.start()
                self._clients.append((process, ours))
        self._answers(time.monotonic())

    def work_for(self, seconds: float) -> Round:
        begin = time.monotonic() + _NOTICE_S * len(self._clients)
        for _, orders in self._clients:
            with contextlib.suppress(ConnectionError):  # its missing answer will tell
                orders.send((begin, begin + seconds))
        moments = self._answers(begin + seconds)
        return Round(float(max(each[-1] for each in moments)) - begin, list(map(np.diff, moments)))

    def keep_first(self, count: int) -> None:
        """The others end. They may not stay idle, since the daemon spins only while it has few clients."""
        self._clients, leaving = self._clients[:count], self._clients[count:]
        for process, _ in leaving:
            process.kill()
        for process, orders in leaving:
            process.join()
            process.close()
            orders.close()


def allow_descriptors(clients: int) -> None:
    """Raises this process's limit. The fork server inherits it, so this has to come before the first crowd."""
    needed = _DESCRIPTORS_A_CLIENT * clients + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise NotMeasured(f"{clients} clients need {needed} descriptors, and the hard limit (ulimit -Hn) is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


@contextlib.contextmanager
def gathered(count: int, prepare: Callable[[int], Job]) -> Iterator[Crowd]:
    """Each client has called `prepare` with its number, all side by side. It has to be picklable."""
    crowd = Crowd()
    try:
        crowd.start(count, prepare)
        yield crowd
    finally:
        crowd.keep_first(0)

"""Many client processes that repeat a job side by side, in rounds, and time each repeat."""

import contextlib
import gc
import multiprocessing
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkfuse_daemon.private import with_variables
from vkfuse_plan.errors import Error
from vkfuse_settings.processes import describe_ending

# Importing these in each client would take longer than the measurement, and memory that a thousand do not have.
_SHARED_MODULES = (__name__, "numpy.random", "numpy.ma", "typer")
# Or each client would have a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# For each client: a round is announced this far ahead, so that the first to hear of it has no head start.
_NOTICE_S = 2e-4
_PATIENCE_S = 300
# The daemon holds three for each client, and refuses clients once three quarters of its limit are in use.
_DESCRIPTORS_A_CLIENT, _SPARE_DESCRIPTORS = 4, 256

_CONTEXT = multiprocessing.get_context("forkserver")


class CrowdError(Error):
    """The clients could not start, or one of them failed."""


class Job(NamedTuple):
    """`check` follows each round, and is not timed. What either raises is raised again where the orders are given."""

    run: Callable[[], None]
    check: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Round:
    elapsed_s: float
    # For each client, the seconds of each of its jobs.
    times: Sequence[NDArray[np.float64]]

    @property
    def jobs(self) -> int:
        return sum(map(len, self.times))


def percentile_s(rounds: Sequence[Round], percent: float) -> float:
    """Of all the jobs of all clients."""
    return float(np.percentile(np.concatenate([times for each in rounds for times in each.times]), percent))


def _client(orders: Connection, environment: dict[str, str], seed: int) -> None:
    """Is sent `prepare`. Answers each span of time after that with the moments between its jobs, at least one."""
    gc.freeze()  # a collection would copy every page of objects that came from the fork server
    os.environ.clear()  # the fork server's is that of the first crowd
    os.environ.update(environment)
    try:
        job = orders.recv()(seed)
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
    except (EOFError, ConnectionError):
        pass  # whoever gave the orders has gone
    except Error as error:
        orders.send(CrowdError(f"client {seed} got {type(error).__name__}: {error}"))
    except Exception as error:  # noqa: BLE001 - it is raised again
        error.add_note(f"In client {seed}: {traceback.format_exc()}")
        orders.send(error)


def _start_fork_server(module: str) -> None:
    """It and its children keep SIGINT blocked, so that Ctrl-C reaches only the process that will end them."""
    _CONTEXT.set_forkserver_preload([*_SHARED_MODULES, module])
    resource_tracker.ensure_running()  # first, since it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Crowd:
    def __init__(self, patience_s: float | None) -> None:
        self._clients: list[tuple[BaseProcess, Connection]] = []
        self._patience_s = patience_s

    @property
    def pids(self) -> list[int]:
        return [process.pid for process, _ in self._clients if process.pid is not None]

    def _tell(self, order: object) -> None:
        for _, orders in self._clients:
            with contextlib.suppress(ConnectionError):  # its missing answer will tell
                orders.send(order)

    def _answer_of(self, number: int) -> NDArray[np.float64]:
        process, orders = self._clients[number]
        try:
            answer: NDArray[np.float64] | Exception = orders.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise CrowdError(f"client {number} {describe_ending(process.exitcode or 0)}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _answers(self, due: float, on_each: Callable[[], object] = lambda: None) -> list[NDArray[np.float64]]:
        answers, silent = {}, {orders: number for number, (_, orders) in enumerate(self._clients)}
        while silent:
            timeout_s = None if self._patience_s is None else due + self._patience_s - time.monotonic()
            if not (ready := set(wait(list(silent), timeout_s))):
                raise CrowdError(f"client {min(silent.values())} has not answered for {self._patience_s} s")
            for number in [silent.pop(orders) for orders in list(silent) if orders in ready]:
                answers[number] = self._answer_of(number)
                on_each()
        return [answers[number] for number in sorted(answers)]

    def start(self, count: int, prepare: Callable[[int], Job], on_ready: Callable[[], object]) -> None:
        with with_variables(_ONE_THREAD):  # the fork server loads BLAS, so it needs them too
            _start_fork_server(getattr(prepare, "func", prepare).__module__)
            for seed in range(count):
                ours, theirs = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_client, args=(theirs, dict(os.environ), seed))
                with theirs:
                    process.start()
                self._clients.append((process, ours))
        # Only now, so that a client whose start was interrupted, and which nobody knows to end, has nothing to do.
        self._tell(prepare)
        self._answers(time.monotonic(), on_ready)

    def work_for(self, seconds: float) -> Round:
        begin = time.monotonic() + _NOTICE_S * len(self._clients)
        self._tell((begin, begin + seconds))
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
        raise CrowdError(f"{clients} clients need {needed} descriptors, and the hard limit (ulimit -Hn) is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


@contextlib.contextmanager
def gathered(
    count: int,
    prepare: Callable[[int], Job],
    *,
    on_ready: Callable[[], object] = lambda: None,
    patience_s: float | None = _PATIENCE_S,
) -> Iterator[Crowd]:
    """Each client has called `prepare` with its number, all side by side. It has to be picklable."""
    crowd = Crowd(patience_s)
    try:
        crowd.start(count, prepare, on_ready)
        yield crowd
    finally:
        crowd.keep_first(0)

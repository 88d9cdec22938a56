"""The rows that time whole processes."""

import contextlib
import functools
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from benchmarks import oracles
from benchmarks.cases import PEER_SLACK, Bench, Case, NotMeasured, Rival, gpu_targets, on_provider
from benchmarks.data import Values, uniform
from benchmarks.oracles import Oracle
from benchmarks.peers import Peer
from vkfuse_daemon.commands.bench.memory import resident_nbytes
from vkfuse_daemon.private import private_daemon

WORKERS = 8
_IMAGE_SHAPE = (1, 256, 256)
_DRIVERS = re.compile(r"libvulkan|libcuda|libnvidia|/dev/dri|/dev/nvidia")
# vkfuse's, PyTorch's and the graphics drivers'.
_CACHE_VARIABLES = (
    "VKFUSE_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "__GL_SHADER_DISK_CACHE_PATH",
)


class _Worker:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.pid = process.pid
        self._started = time.perf_counter()

    def age_s(self) -> float:
        return time.perf_counter() - self._started

    def check_no_driver(self) -> None:
        if driver := _DRIVERS.search(Path(f"/proc/{self.pid}/maps").read_text(errors="replace")):
            raise NotMeasured(f"a client has mapped {driver[0]}, so it may hold GPU memory of its own")

    def work_for(self, seconds: float) -> None:
        print(seconds, file=self._process.stdin, flush=True)

    def dismiss(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def figure(self) -> float:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise NotMeasured(f"a worker exited with status {self._process.wait()}")
        return float(line)


@contextlib.contextmanager
def start_worker(
    job: str, peer: Peer | None, x: Values, oracle: Oracle, variables: Mapping[str, str] = {}
) -> Iterator[_Worker]:
    """A process of `peer`'s, or of vkfuse's if that is None. Its last answer is checked when the block ends."""
    with tempfile.TemporaryDirectory(prefix="vkfuse-") as folder:
        path = Path(folder, "values.npy")
        np.save(path, x)
        library = ("vkfuse", "") if peer is None else (peer.name, peer.device)
        command = [sys.executable, "-m", "benchmarks.worker", job, *library, str(path)]
        environment = {**os.environ, **variables}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as run:
            try:
                yield _Worker(run)
            except BaseException:
                run.kill()
                raise
        if run.returncode:
            raise NotMeasured(f"a worker exited with status {run.returncode}")
        oracle.check(np.load(path), slack=1 if peer is None else PEER_SLACK)


def workers(bench: Bench) -> Iterator[Case]:
    def seconds_a_job(peer: Peer | None) -> float:
        with contextlib.ExitStack() as stack:
            images = [uniform(_IMAGE_SHAPE, seed=seed) for seed in range(WORKERS)]
            team = [stack.enter_context(start_worker("normalize", peer, x, oracles.image(x))) for x in images]
            for worker in team:
                worker.figure()
            rates = []
            for _ in range(1 + bench.timer.rounds):
                start = time.perf_counter()
                for worker in team:
                    worker.work_for(2 * bench.timer.round_s)
                rates.append(sum(worker.figure() for worker in team) / (time.perf_counter() - start))
            for worker in team:
                worker.dismiss()
        return 1 / statistics.median(rates[1:])

    rivals = [
        Rival(
            f"{WORKERS} {peer.name} processes",
            functools.partial(seconds_a_job, peer),
            gpu_targets(3) if peer.name == "torch" else {},
        )
        for peer in bench.peers[:1]
    ]
    ours = on_provider()(lambda: seconds_a_job(None))
    yield Case(f"{WORKERS} processes, 256x256", ours, rivals, work=(1, "jobs/s"))


def worker_cost(bench: Bench) -> Iterator[Case]:
    x = uniform(_IMAGE_SHAPE)
    oracle = oracles.image(x)

    def start(peer: Peer | None) -> tuple[float, float]:
        with start_worker("normalize", peer, x, oracle) as worker:
            worker.figure()
            seconds = worker.age_s()
            if peer is None:
                worker.check_no_driver()
            return seconds, resident_nbytes(worker.pid)

    @functools.cache
    def costs(peer: Peer | None) -> list[float]:
        if peer is not None:
            return list(start(peer))
        with on_provider():
            starts = [start(None) for _ in range(1 + bench.timer.rounds)]
        return [statistics.median(each) for each in zip(*starts[1:], strict=True)]

    def measures(which: int) -> tuple[Callable[[], float], list[Rival]]:
        def cost(peer: Peer | None = None) -> float:
            return costs(peer)[which]

        return cost, [Rival(peer.name, functools.partial(cost, peer)) for peer in bench.peers[:1]]

    yield Case("a new process to its first result", *measures(0), limits=gpu_targets(0.3, kompute=0.3))
    yield Case("its host memory (no GPU driver)", *measures(1), gpu_targets(60 << 20, kompute=60 << 20), unit="B")


def first_call(bench: Bench) -> Iterator[Case]:
    x = uniform((bench.length(1 << 20),), 0, 4 * math.pi)
    oracle = oracles.chain(x)

    def cold(peer: Peer | None) -> float:
        with contextlib.ExitStack() as stack:
            caches = dict.fromkeys(_CACHE_VARIABLES, stack.enter_context(tempfile.TemporaryDirectory(prefix="vkfuse-")))
            if peer is None:
                stack.enter_context(private_daemon(bench.provider, caches))
                stack.enter_context(on_provider())
            return stack.enter_context(start_worker("chain", peer, x, oracle, caches)).figure()

    torches = [peer for peer in bench.peers if peer.name == "torch"]
    yield Case(
        "the chain, new processes and empty caches",
        lambda: statistics.median(cold(None) for _ in range(bench.timer.rounds)),
        [Rival("torch.compile", functools.partial(cold, peer), gpu_targets(10)) for peer in torches],
    )

"""Runs rows on providers. Whatever fails is reported, and the rest goes on."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks import processes, report, resident, round_trips
from benchmarks.cases import Bench, Case, NotMeasured, Skipped
from benchmarks.encoder import encoder
from benchmarks.fairness import fairness
from benchmarks.growth import growth
from benchmarks.jit_calls import jit_calls
from benchmarks.kernels import attention, convolutions, linear, topk
from benchmarks.lengths import lengths
from benchmarks.models import batches, embedders, generation
from benchmarks.monte_carlo import monte_carlo
from benchmarks.oracles import WrongAnswer
from benchmarks.overhead import overhead
from benchmarks.record import Result
from benchmarks.replay import replay
from benchmarks.resnet import resnet
from benchmarks.science import complex_and_masks, factorisations, large_arrays, transforms
from benchmarks.science.images import images
from benchmarks.science.npbench import npbench
from benchmarks.science.numpy_calls import numpy_calls
from benchmarks.training import training
from benchmarks.writes import writes
from vkfuse_daemon.commands.bench.crowd import CrowdError

ROWS: dict[str, Callable[[Bench], Iterator[Case]]] = {
    "chain": resident.chain,
    "reduce": resident.reduce,
    "distances": resident.distances,
    "image": resident.image,
    "covariance": resident.covariance,
    "matmul": resident.matmul,
    "matmul16": resident.matmul16,
    "attention": attention.attention,
    "linear": linear.linear,
    "few-rows": linear.few_rows,
    "quantised": linear.quantised,
    "stacks": linear.stacks,
    "convolution": convolutions.convolution,
    "depthwise": convolutions.depthwise,
    "topk": topk.topk,
    "float64-products": large_arrays.products,
    "sort": large_arrays.sorts,
    "cumsum": large_arrays.running_sums,
    "bins": large_arrays.bins,
    "fft": transforms.fft,
    "numpy-calls": numpy_calls,
    "complex": complex_and_masks.complex_numbers,
    "masks": complex_and_masks.masks,
    "monte-carlo": monte_carlo,
    "workers": processes.workers,
    "worker-cost": processes.worker_cost,
    "first-call": processes.first_call,
    "transfer": round_trips.transfer,
    "latency": round_trips.latency,
    "jit": jit_calls,
    "fairness": fairness,
    "training": training,
    "resnet": resnet,
    "writes": writes,
    "lengths": lengths,
    "encoder": encoder,
    "replay": replay,
    "overhead": overhead,
    "growth": growth,
    "factorisations": factorisations.factorisations,
    "small-matrices": factorisations.small_matrices,
    "npbench": npbench,
    "ndimage": images,
    "embedders": embedders.embedders,
    "new-embedder": embedders.new_embedder,
    "minilm": batches.minilm,
    "minilm-f16": functools.partial(batches.minilm, dtype="float16"),
    "bert": batches.bert,
    "bert-f16": functools.partial(batches.bert, dtype="float16"),
    "gpt2": generation.gpt2,
    "resnet50": batches.resnet50,
    "resnet50-f16": functools.partial(batches.resnet50, dtype="float16"),
}


class Runner:
    def __init__(self) -> None:
        self.results: list[Result] = []
        self.failures: list[str] = []
        # A peer is timed once, however many providers there are.
        self._theirs: dict[tuple[str, str, str], float] = {}

    def fail(self, message: str) -> None:
        self.failures.append(message)
        print(f"FAILED {message}", flush=True)

    @contextlib.contextmanager
    def _reporting(self, *what: str) -> Iterator[None]:
        try:
            yield
        except Skipped as reason:
            print(f"Skipping {what[-1]}: {reason}", flush=True)
        except Exception as error:  # noqa: BLE001 - the other cases still run, and the exit status tells
            if not isinstance(error, WrongAnswer | NotMeasured | CrowdError):
                traceback.print_exc(file=sys.stderr)
            self.fail(f"{', '.join(what)}: {type(error).__name__}: {error}")

    def _record(self, result: Result) -> None:
        self.results.append(result)
        print(report.line(result), flush=True)

    def _run_case(self, provider: str, row: str, case: Case) -> None:
        limit = case.limits.get(provider)
        alone = Result(row, case.name, provider, case.unit, case.work, case.measure(), limit, case.demands)
        recorded = len(self.results)
        for rival in case.rivals:
            with self._reporting(rival.name, row, case.name):
                key = row, case.name, rival.name
                if key not in self._theirs:
                    self._theirs[key] = rival.measure()
                target = rival.targets.get(provider)
                self._record(replace(alone, peer=rival.name, theirs=self._theirs[key], target=target))
        if len(self.results) == recorded:
            self._record(alone)

    def run(self, bench: Bench, rows: Sequence[str]) -> None:
        for row in rows:
            with self._reporting(bench.provider, row):
                for case in ROWS[row](bench):
                    with self._reporting(bench.provider, row, case.name):
                        self._run_case(bench.provider, row, case)

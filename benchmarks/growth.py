"""How time and memory grow with the elements, the graph's nodes and the clients."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import vkfuse as vf
from benchmarks import formulas, oracles, small_calls
from benchmarks.cases import Bench, Case, on_provider
from benchmarks.data import Values, uniform
from benchmarks.oracles import Oracle
from vkfuse_daemon.private import private_daemon
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_plan.graph import Node
from vkfuse_plan.wire.validate import validate

_FACTOR, _MAX_TIMES = 10, 12
_MAX_FUSING_S = 0.5
# One temporary of the input's size would make it 1.5.
_MAX_PEAK_TIMES = 1.25
_COLUMNS = 1000

# The graphs that are fused: each is one of these steps, over and over.
_STEPS: dict[str, Callable[[Node], Node]] = {
    "a chain": lambda x: graph.apply("add", x, 1.0),
    "diamonds": lambda x: graph.apply("add", graph.apply("sin", x), graph.apply("cos", x)),
    "centrings": lambda x: graph.apply("subtract", x, graph.reduce("mean", x, (0,), keepdims=True)),
    "products": lambda x: graph.apply("tanh", graph.matmul(x, x)),
}
_Work = tuple[Callable[[vf.Array], vf.Array], Callable[[Values], Oracle]]
_WORK: dict[str, _Work] = {
    "the chain": (lambda x: formulas.chain(vf, x.ravel()), lambda x: oracles.chain(x.ravel())),
    "var axis 0": (lambda x: x.var(0), functools.partial(oracles.variance, 0)),
}


@on_provider()
def _seconds(bench: Bench, x: Values, work: _Work) -> float:
    (formula, oracle), array = work, vf.asarray(x)
    oracle(x).check(formula(array).numpy())
    return bench.timer.seconds(lambda: vf.eval(formula(array)), vf.sync)


def _seconds_of_operations(bench: Bench, count: int) -> float:
    """Recording them, and running them."""

    def build(array: vf.Array) -> vf.Array:
        for _ in range(count):
            array = array + 1
        return array

    return _seconds(bench, uniform((1024,)), (build, lambda x: oracles.additions(x, count)))


@functools.cache  # no provider has a part in it
def _fusing_seconds(name: str, nodes: int, rounds: int) -> tuple[float, float]:
    """For a tenth of the nodes, and for all. The SDK would evaluate so long a graph in parts, so this goes without."""

    def build(count: int) -> Node:
        x = Node(ops.INPUT, (), (4, 4), dtypes.FLOAT32)
        for _ in range(math.ceil(count / (len(graph.toposort([_STEPS[name](x)])) - 1))):
            x = _STEPS[name](x)
        return x

    def fuse(root: Node, repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            planned = make_plan(trace([root]))
        elapsed_s = time.perf_counter() - began
        validate(planned.plan)
        return elapsed_s / repeats

    few, many = build(nodes // _FACTOR), build(nodes)
    few_s, many_s = zip(*((fuse(few, 3), fuse(many, 1)) for _ in range(rounds)), strict=True)
    return statistics.median(few_s), statistics.median(many_s)


def _daemon_nbytes(field: str) -> int:
    return 1024 * int(Path(f"/proc/{vf.stats()['pid']}/status").read_text().partition(f"{field}:")[2].split()[0])


def _peak_times(bench: Bench, x: Values) -> float:
    """In a new daemon, whose pools are empty. A device's memory is kept until it idles, so the last is the peak."""
    with private_daemon(bench.provider), on_provider():
        at_start_nbytes = vf.stats()["device_bytes"]
        array = vf.asarray(x)
        besides_nbytes = _daemon_nbytes("VmRSS") - x.nbytes  # Python, and the segment that the upload came through
        vf.eval(*(results := [formula(array) for formula, _ in _WORK.values()]))
        vf.sync()
        if not vf.stats()["slabs_made"]:
            peak_nbytes = _daemon_nbytes("VmHWM") - besides_nbytes
        else:
            peak_nbytes = vf.stats()["device_bytes"] - at_start_nbytes
        for result, (_, oracle) in zip(results, _WORK.values(), strict=True):
            oracle(x).check(result.numpy())
        # Small arrays may fit in memory that the daemon had from the start.
        return max(1, peak_nbytes / (x.nbytes + sum(result.nbytes for result in results)))


def growth(bench: Bench) -> Iterator[Case]:
    def times(name: str, few: int, seconds: Callable[[int], float]) -> Case:
        label = f"time for {_FACTOR * few} {name} over that for {few}"
        return Case(label, lambda: seconds(_FACTOR * few) / seconds(few), [], {bench.provider: _MAX_TIMES}, unit="x")

    def of_elements(work: _Work, count: int) -> float:
        return _seconds(bench, x[: count // _COLUMNS], work)

    def of_nodes(name: str, count: int) -> float:
        return _fusing_seconds(name, _FACTOR * nodes, bench.timer.rounds)[count > nodes]

    # Even the smaller array should not fit in a cache.
    x = uniform((_FACTOR * bench.length(16_000 if bench.has_gpu_sizes else 8_000), _COLUMNS), 0, 4 * math.pi)
    for name, work in _WORK.items():
        yield times(f"elements of {name}", x.size // _FACTOR, functools.partial(of_elements, work))
    peak = functools.partial(_peak_times, bench, x)
    yield Case("peak memory over that of inputs and outputs", peak, [], {bench.provider: _MAX_PEAK_TIMES}, unit="x")

    clients = max(1, round(3 * min(1, bench.scale)))
    yield times("clients' one job each", clients, lambda count: count * small_calls.load(bench.timer, count).seconds)

    nodes = bench.length(1000)
    yield times("operations", nodes, functools.partial(_seconds_of_operations, bench))
    for name in _STEPS:
        yield times(f"nodes fused in {name}", nodes, functools.partial(of_nodes, name))
        fusing = functools.partial(of_nodes, name, _FACTOR * nodes)
        yield Case(f"fusing {_FACTOR * nodes} nodes in {name}", fusing, [], {bench.provider: _MAX_FUSING_S})

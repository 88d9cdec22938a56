"""`vkfuse bench` from first line to last, as the user sees it."""

import contextlib
import functools
import math
import signal
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

import vkfuse as vf
from vkfuse._report import in_bytes
from vkfuse.onnx import InferenceSession
from vkfuse_daemon.commands.bench import feeds, worker
from vkfuse_daemon.commands.bench.crowd import Round, allow_descriptors, gathered, percentile_s
from vkfuse_daemon.commands.bench.feeds import Feed
from vkfuse_daemon.commands.bench.lengths import Lengths, Span, parse_dims
from vkfuse_daemon.commands.bench.memory import resident_nbytes
from vkfuse_daemon.private import describe_device, private_daemon
from vkfuse_providers.spec import Unavailable
from vkfuse_settings import Settings

# Workers wait for each other at the end of a round, so rounds are long and only the progress bar needs several.
_ROUND_S = 2
_WARM_UP_SHARE = 0.2
_INPUTS_SHOWN = 6


@contextlib.contextmanager
def _stage(what: str, steps: int = 1) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. A terminal gets a bar that goes away, and anything else a line."""
    if not (console := Console(stderr=True)).is_terminal:
        print(f"{what}...", file=sys.stderr, flush=True)
        yield lambda: None
        return
    counted = (BarColumn(), MofNCompleteColumn()) if steps > 1 else ()
    with Progress(SpinnerColumn(), TextColumn(what, markup=False), *counted, console=console, transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task(what, total=steps))


def _print_table(rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    print(*(f"{name:<{width}}  {value}" for name, value in rows.items()), sep="\n", end="\n\n", flush=True)


def _described(requests: Sequence[Feed], given: Feed) -> dict[str, str]:
    rows = {}
    for name, first in list(requests[0].items())[:_INPUTS_SHOWN]:
        axes = zip(*(feed[name].shape for feed in requests), strict=True)
        shape = ", ".join(str(Span(min(lengths), max(lengths))) for lengths in axes)
        rows[f"input {name}"] = f"{first.dtype}[{shape}], {'given' if name in given else 'made up'}"
    more = len(requests[0]) - _INPUTS_SHOWN
    return rows | ({"other inputs": str(more)} if more > 0 else {})


def _requests(model: Path, dims: Mapping[str, Span], given: Feed) -> tuple[InferenceSession, list[Feed]]:
    """Each has run once, so its kernels are built."""
    with _stage("Opening the model"):
        try:
            session = InferenceSession(model)
        except OSError as error:
            raise vf.Error(f"the model cannot be read: {error}") from None
    args = feeds.needed(
        [*session.get_inputs(), *(x for x in session.get_overridable_initializers() if x.name in given)], given
    )
    lengths = Lengths(args, dims, {name: each.shape for name, each in given.items()})
    requests, stats = feeds.make(args, lengths.draws(), given), vf.stats()
    head = {"model": str(model), "device": f"{stats['provider']} on {describe_device(stats['device'])}"}
    spans = ", ".join(f"{name}={span}" for name, span in lengths.spans.items())
    _print_table(head | _described(requests, given) | ({"lengths": spans} if spans else {}))
    with _stage("Compiling for the first requests", len(requests)) as advance:
        for feed in requests:
            try:
                session.run(None, feed)
            except (ValueError, TypeError, IndexError, ArithmeticError, NotImplementedError) as error:
                cause = "; ".join([str(error), *getattr(error, "__notes__", ())])
                raise vf.Error(
                    f"the model does not run on these inputs: {cause}\nSet its lengths with --dim, or give it real "
                    "inputs with --inputs."
                ) from None
            advance()
    return session, requests


def _figures(rounds: Sequence[Round], pids: Sequence[int]) -> dict[str, str]:
    stats, jobs, elapsed_s = vf.stats(), sum(x.jobs for x in rounds), sum(x.elapsed_s for x in rounds)
    rows = {
        "workers": str(len(pids)),
        "requests": f"{jobs:,} in {elapsed_s:.1f} s",
        "requests a second": f"{jobs / elapsed_s:,.1f}",
        **{f"latency, p{percent}": f"{1e3 * percentile_s(rounds, percent):,.2f} ms" for percent in (50, 99)},
        "weights, held once": in_bytes(stats["published_bytes"]),
        "device memory": in_bytes(stats["device_bytes"]) if stats["device_bytes"] else "none",
        "host memory, daemon": in_bytes(resident_nbytes(stats["pid"])),
        "host memory, each worker": in_bytes(statistics.mean(map(resident_nbytes, pids))),
    }
    return rows | ({"work that fell to the CPU": "; ".join(stats["fallbacks"])} if stats["fallbacks"] else {})


def _measure(model: Path, requests: Sequence[Feed], workers: int, seconds: float) -> None:
    prepare, count = functools.partial(worker.prepare, model, requests), math.ceil(seconds / _ROUND_S)
    with contextlib.ExitStack() as stack:
        with _stage("Starting the workers", workers) as advance:
            crowd = stack.enter_context(gathered(workers, prepare, on_ready=advance, patience_s=None))
        with _stage("Warming up"):
            crowd.work_for(_WARM_UP_SHARE * min(seconds, 5 * _ROUND_S))
        rounds = []
        with _stage(f"Measuring for {seconds:g} s", count) as advance:
            for _ in range(count):
                rounds.append(crowd.work_for(seconds / count))
                advance()
        _print_table(_figures(rounds, crowd.pids))


def bench(
    model: Path, settings: Settings, *, workers: int, seconds: float, dims: Sequence[str], inputs: Path | None
) -> None:
    if not math.isfinite(seconds):
        raise vf.Error(f"--seconds must be a finite number, not {seconds}")
    spans, given = parse_dims(dims), {} if inputs is None else feeds.read_given(inputs)
    allow_descriptors(workers)
    for ending in signal.SIGTERM, signal.SIGHUP:  # so that the workers and the daemon end too
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        with _stage("Starting a daemon"):
            try:
                stack.enter_context(private_daemon(settings.provider, {"VKFUSE_DEVICE": str(settings.device)}))
            except Unavailable as error:
                raise vf.Error(str(error)) from None
        _holder_of_the_weights, requests = _requests(model, spans, given)
        _measure(model, requests, workers, seconds)

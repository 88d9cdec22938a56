"""The command line: choose rows, providers, sizes and peers, then report."""

import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import vkfuse as vf
from benchmarks import chart, report
from benchmarks.cases import Bench
from benchmarks.hardware import Resource
from benchmarks.peers import Peer, Torch, host_peers, why_no_cuda
from benchmarks.record import Record
from benchmarks.runner import ROWS, Runner
from benchmarks.science import npbench_checkout
from benchmarks.timing import Timer
from vkfuse_daemon.plugins import opening
from vkfuse_daemon.private import describe_device, private_daemon
from vkfuse_providers.spec import Unavailable

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Sizes(StrEnum):
    GPU = "gpu"
    CPU = "cpu"


def _torch(device: str) -> Peer:
    try:
        peer = Torch(device)
        peer.wait()
    except (ImportError, RuntimeError, AssertionError) as error:
        raise typer.BadParameter(f"PyTorch cannot run on {device}: {error}", param_hint="--peer-device") from None
    return peer


def _choose(wants_peer: bool, device: str | None, sizes: Sizes | None) -> tuple[list[Peer], Sizes]:
    if sizes is not None and not wants_peer:
        return [], sizes
    if device is None and (why := why_no_cuda()) is not None:
        print(f"{why}, so the GPU peers cannot be timed.")
        return host_peers() if wants_peer else [], sizes or Sizes.CPU
    return [_torch(device or "cuda")] if wants_peer else [], sizes or Sizes.GPU


def _sheet(what: str) -> Any:
    return typer.Option(min=1e-9, help=what, rich_help_panel="The device's data sheet, for the hardware limits")


def _for_npbench(what: str, **limits: Any) -> Any:
    return typer.Option(help=what, rich_help_panel="The row npbench", **limits)


def _load(path: Path) -> Record:
    try:
        return Record.load(path)
    except ValueError as error:
        raise typer.BadParameter(f"{path} was not written by --json: {error}", param_hint="--from") from None


def _publish(record: Record, json_file: Path | None, chart_file: Path | None) -> None:
    print(report.table(record))
    for failure in record.failures:
        print(f"FAILED {failure}")
    if json_file is not None:
        record.save(json_file)
    if chart_file is not None:
        try:
            chart_file.write_text(chart.svg(record), encoding="utf-8")
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--chart") from None


@app.command()
def main(
    rows: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(ROWS)}. All by default.")] = None,
    provider: Annotated[
        list[str] | None, typer.Option(help="May be repeated. By default all that start, but not cpu at GPU sizes.")
    ] = None,
    sizes: Annotated[Sizes | None, typer.Option(help="By default gpu when PyTorch has a device, or else cpu.")] = None,
    scale: Annotated[float, typer.Option(min=1e-9, help="Multiply the large arrays' element counts by this.")] = 1,
    peer: Annotated[bool, typer.Option(help="Time the peers too.")] = True,
    peer_device: Annotated[str | None, typer.Option(help="PyTorch's device, if not cuda.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Each figure is the median of this many rounds.")] = 3,
    round_s: Annotated[float, typer.Option(min=0, help="The shortest round, in seconds.")] = 0.2,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results here.")] = None,
    chart_file: Annotated[
        Path | None, typer.Option("--chart", dir_okay=False, help="Draw the ratios to the peers here, as SVG.")
    ] = None,
    saved: Annotated[
        Path | None,
        typer.Option("--from", exists=True, dir_okay=False, help="Run nothing: report the results that --json wrote."),
    ] = None,
    npbench: Annotated[Path | None, _for_npbench("Your checkout of github.com/spcl/npbench.")] = None,
    preset: Annotated[str, _for_npbench("NPBench's sizes: S, M, L or paper.")] = "L",
    program: Annotated[list[str] | None, _for_npbench("May be repeated. All by default.")] = None,
    limit_s: Annotated[float, _for_npbench("A program finishes if no call takes longer.", min=1e-3, max=1e5)] = 3.5,
    memory_gb_s: Annotated[float | None, _sheet("Memory bandwidth, in GB/s.")] = None,
    float32_tflop_s: Annotated[float | None, _sheet("float32 arithmetic, in TFLOP/s.")] = None,
    float16_tflop_s: Annotated[float | None, _sheet("Dense float16 matrix arithmetic, in TFLOP/s.")] = None,
    bus_gb_s: Annotated[float | None, _sheet("The bus to the host in one direction, in GB/s.")] = None,
) -> None:
    """Time vkfuse beside its peers, and check its answers. Exits with 1 if a case fails, not for a missed target."""
    started = time.monotonic()
    if unknown := [row for row in rows or () if row not in ROWS]:
        raise typer.BadParameter(f"unknown row {unknown[0]!r}: choose from {', '.join(ROWS)}")
    for option, path in (("--json", json_file), ("--chart", chart_file)):
        if path is not None and not path.parent.is_dir():
            raise typer.BadParameter(f"{path.parent} is not a folder", param_hint=option)
    sheet: dict[Resource, tuple[float | None, float]] = {
        "memory": (memory_gb_s, 1e9),
        "float32": (float32_tflop_s, 1e12),
        "float16": (float16_tflop_s, 1e12),
        "bus": (bus_gb_s, 1e9),
    }
    hardware = {resource: figure * unit for resource, (figure, unit) in sheet.items() if figure is not None}
    if saved is not None:
        if rows or provider:
            raise typer.BadParameter("it reports the whole file, so it takes no row or provider", param_hint="--from")
        record = _load(saved)
        _publish(replace(record, hardware={**record.hardware, **hardware}), json_file, chart_file)
        raise typer.Exit(1 if record.failures else 0)
    try:
        programs = [] if npbench is None else npbench_checkout.programs(npbench, preset, program or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--npbench") from None
    peers, sizes = _choose(peer, peer_device, sizes)
    setup = f"Sizes: {sizes}{'' if scale == 1 else f' times {scale:g} (the targets are for full size)'}."
    print(f"{setup} Peers: {', '.join(map(str, peers)) or 'none'}.", flush=True)
    names = provider or [info.name for info in opening.installed() if sizes is Sizes.CPU or info.name != opening.HOST]
    runner, devices = Runner(), {}
    try:
        for name in names:
            try:
                with private_daemon(name):
                    devices[name] = vf.stats()["device"]
                    print(f"\n{name} on {describe_device(devices[name])}", flush=True)
                    bench = Bench(name, peers, Timer(rounds, round_s), sizes is Sizes.GPU, scale, programs, limit_s)
                    runner.run(bench, rows or list(ROWS))
            except Unavailable as error:
                if provider:
                    runner.fail(str(error))
                else:
                    print(f"\nSkipping {name}: {error}", flush=True)
        if not devices and not provider:
            runner.fail("no provider could start")
    finally:  # an interrupted run keeps what it measured
        print(f"\nTook {time.monotonic() - started:.0f} s.\n")
        settings = list(map(str, peers)), sizes, scale, rounds, round_s
        _publish(Record(devices, *settings, runner.results, runner.failures, hardware), json_file, chart_file)
    raise typer.Exit(1 if runner.failures else 0)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")

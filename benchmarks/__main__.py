"""The command line: choose rows, providers, sizes and peers, then report."""

import json
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import vkfuse as vf
from benchmarks import report
from benchmarks.cases import Bench
from benchmarks.peers import Peer, Torch, host_peers, why_no_cuda
from benchmarks.runner import ROWS, Runner
from benchmarks.timing import Timer
from vkfuse_daemon import plugins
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
) -> None:
    """Time vkfuse beside its peers, and check its answers. Exits with 1 if a case fails, not for a missed target."""
    started = time.monotonic()
    if unknown := [row for row in rows or () if row not in ROWS]:
        raise typer.BadParameter(f"unknown row {unknown[0]!r}: choose from {', '.join(ROWS)}")
    if json_file is not None and not json_file.parent.is_dir():
        raise typer.BadParameter(f"{json_file.parent} is not a folder", param_hint="--json")
    peers, sizes = _choose(peer, peer_device, sizes)
    setup = f"Sizes: {sizes}{'' if scale == 1 else f' times {scale:g} (the targets are for full size)'}."
    print(f"{setup} Peers: {', '.join(map(str, peers)) or 'none'}.", flush=True)
    names = provider or [info.name for info in plugins.installed() if sizes is Sizes.CPU or info.name != plugins.HOST]
    runner, devices = Runner(), {}
    try:
        for name in names:
            try:
                with private_daemon(name):
                    devices[name] = vf.stats()["device"]
                    print(f"\n{name} on {describe_device(devices[name])}", flush=True)
                    bench = Bench(name, peers, Timer(rounds, round_s), sizes is Sizes.GPU, scale)
                    runner.run(bench, rows or list(ROWS))
            except Unavailable as error:
                if provider:
                    runner.fail(str(error))
                else:
                    print(f"\nSkipping {name}: {error}", flush=True)
        if not devices and not provider:
            runner.fail("no provider could start")
    finally:  # an interrupted run keeps what it measured
        print(f"\n{report.table(runner.results)}\n\nTook {time.monotonic() - started:.0f} s.")
        for failure in runner.failures:
            print(f"FAILED {failure}")
        if json_file is not None:
            record = {
                "devices": devices,
                "peers": list(map(str, peers)),
                "sizes": sizes,
                "scale": scale,
                "rounds": rounds,
                "round_s": round_s,
                "results": [result.as_json() for result in runner.results],
                "failures": runner.failures,
            }
            json_file.write_text(json.dumps(record, indent=2) + "\n")
    raise typer.Exit(1 if runner.failures else 0)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")

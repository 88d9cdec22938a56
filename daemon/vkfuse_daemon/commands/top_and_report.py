"""`vkfuse report` and `vkfuse top`: clients that only look, and start no daemon."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from vkfuse._client.connecting import reach_daemon
from vkfuse._client.greeting import ask_daemon
from vkfuse._report import Report, in_bytes, write_trace
from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_plan.wire import messages
from vkfuse_settings import Settings


@contextlib.contextmanager
def _asking(settings: Settings) -> Iterator[Callable[[bool], dict[str, Any]]]:
    if ask_daemon(settings) is None:
        raise DaemonLost(f"no daemon is running in {settings.runtime_dir}")
    whichever = dataclasses.replace(settings, provider="auto", device="auto", autostart=False)

    def ask(wants_spans: bool) -> dict[str, Any]:
        answer = connection.ask(messages.Report(wants_spans))
        assert isinstance(answer, dict)
        return answer

    with contextlib.closing(reach_daemon(whichever)) as connection:
        yield ask


def report(settings: Settings, trace: Path | None) -> None:
    with _asking(settings) as ask:
        answer = ask(trace is not None)
    print(Report.of(answer))
    if trace is not None:
        try:
            write_trace(answer, trace)
        except OSError as error:
            raise Error(f"the trace cannot be written: {error}") from None
        print(f"\nThe timeline is in {trace}, for Perfetto.")


def _command_of(pid: int) -> Text:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
    except OSError:
        words = []
    line = " ".join([*map(os.path.basename, words[:1]), *words[1:]])
    return Text("".join(each if each.isprintable() else " " for each in line))


def _screen(before: dict[str, Any], now: dict[str, Any]) -> Group:
    elapsed_s, stats = now["uptime_s"] - before["uptime_s"], now["stats"]
    earlier = {row["number"]: row for row in before["clients"]}

    def rate(row: dict[str, Any], name: str) -> float:
        return float((row[name] - earlier.get(row["number"], {}).get(name, 0)) / elapsed_s)

    titles = ("pid", "arrays", "resident", "queued", "plans/s", "up/s", "down/s", "daemon")
    columns = [Column(title, justify="right", no_wrap=True) for title in titles]
    table = Table(*columns, Column("command", no_wrap=True, ratio=1), box=None, expand=True, pad_edge=False)
    rows = [row for row in now["clients"] if row["pid"] != os.getpid()]
    for row in sorted(rows, key=lambda row: (-rate(row, "active_s"), -row["resident_bytes"])):
        table.add_row(
            str(row["pid"]),
            str(row["arrays"]),
            in_bytes(row["resident_bytes"]),
            str(row["queued"]),
            f"{rate(row, 'plans_run'):.0f}",
            in_bytes(rate(row, "uploaded_bytes")),
            in_bytes(rate(row, "downloaded_bytes")),
            f"{rate(row, 'active_s'):.0%}",
            _command_of(row["pid"]),
        )
    head = f"{stats['provider']} on {stats['device']}, pid {stats['pid']}, {stats['clients'] - 1} clients"
    if stats["device_busy_us"]:
        head += f", {(stats['device_busy_us'] - before['stats']['device_busy_us']) / 1e6 / elapsed_s:.0%} busy"
    names = ("resident", "published", "device", "host", "pooled")
    memory = ", ".join(f"{name} {in_bytes(stats[f'{name}_bytes'])}" for name in names)
    models = [Text(f"model {x['name']}: {in_bytes(x['bytes'])}, {x['clients']} clients") for x in now["models"]]
    return Group(Text(head), Text(memory), *models, Text(), table)


def top(settings: Settings, interval_s: float, *, once: bool) -> None:
    console = Console()

    def screens() -> Iterator[Group]:
        before, pause_s = ask(False), interval_s if once else min(interval_s, 0.2)
        while True:
            time.sleep(pause_s)
            yield _screen(before, now := ask(False))
            before, pause_s = now, interval_s

    with _asking(settings) as ask, contextlib.suppress(KeyboardInterrupt):
        if once or not console.is_terminal:
            console.print(next(screens()))
            return
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for screen in screens():
                live.update(screen, refresh=True)

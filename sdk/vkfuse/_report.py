"""Where the daemon's time and memory went, and what follows from that. Every figure is counted or timed."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vkfuse._client.session import session
from vkfuse._core import slow_loops
from vkfuse_plan.wire import messages

# A cost that is smaller than this, or than this share of all time, gets no advice.
_WORTH_S, _WORTH_SHARE = 0.05, 0.3
_ENOUGH_RUNS = 100


def in_bytes(nbytes: float) -> str:
    power = min(4, max(0, int(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes:.0f} B"


def _in_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _caches(stats: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """For each cache that has been asked, its hits and misses."""
    found = {
        "plans replayed by id": (max(0, stats["plans_run"] - stats["plans_received"]), stats["plans_received"]),
        "plans shared between clients": (stats["plans_received"] - stats["plans_placed"], stats["plans_placed"]),
        "shaders from disk": (stats["kernels_loaded"], stats["kernels_compiled"]),
        "submissions replayed": (stats["submissions"] - stats["recordings_made"], stats["recordings_made"]),
    }
    return {name: counts for name, counts in found.items() if sum(counts)}


def _advice(stats: Mapping[str, Any], seconds: Mapping[str, float]) -> Iterator[str]:
    def weighs(*stages: str) -> bool:
        return sum(map(seconds.__getitem__, stages)) > max(_WORTH_S, _WORTH_SHARE * sum(seconds.values()))

    yield from stats.get("advice", ())
    for reason, count in stats["fallbacks"].items():
        yield f"{count} of {sum(stats['groups_run'].values())} groups fell to the CPU: {reason}"
    if stats["spilled_bytes"]:
        yield (
            f"{in_bytes(stats['spilled_bytes'])} were spilled to make room, and moving arrays took "
            f"{_in_seconds(seconds['migrate'])}: raise memory_limit, or drop arrays sooner"
        )
    if stats["plans_run"] >= _ENOUGH_RUNS and 2 * stats["plans_received"] > stats["plans_run"]:
        yield (
            f"{stats['plans_received']} plans were sent for {stats['plans_run']} runs, {stats['plans_for_new_sizes']} "
            "of them for new offsets or sizes: repeat the same operations, or pad inputs to fewer shapes"
        )
    if weighs("compile") and stats["kernels_compiled"]:
        yield f"compiling took {_in_seconds(seconds['compile'])}: keep cache_dir, and the next start skips much of it"
    if weighs("upload", "download"):
        yield (
            f"moving {in_bytes(stats['uploaded_bytes'])} up and {in_bytes(stats['downloaded_bytes'])} down took "
            f"{_in_seconds(seconds['upload'] + seconds['download'])}: keep results resident, publish what several "
            "processes read, and transfer through host_empty arrays"
        )
    if weighs("overhead") and stats["requests"] >= _ENOUGH_RUNS:
        yield (
            f"{stats['requests']} calls spent {_in_seconds(seconds['overhead'])} in overhead and "
            f"{_in_seconds(seconds['compute'])} computing: read less often, or give each call more data"
        )
    if weighs("queue"):
        yield f"clients waited {_in_seconds(seconds['queue'])} for their turn: more workers will not make this faster"


def _tuning(stats: Mapping[str, Any]) -> Iterator[str]:
    if stats["groups_profiled"]:
        yield f"timed {stats['groups_profiled']} classes of shapes, and {stats['groups_improved']} got quicker variants"
    if stats["groups_to_profile"]:
        yield f"{stats['groups_to_profile']} wait for idle time and free memory"
    if stats["device_tuning_us"]:
        yield f"took {_in_seconds(stats['device_tuning_us'] / 1e6)} of the idle device's time"


@dataclass(frozen=True, repr=False)
class Report:
    """The daemon's account of all its clients' work since it started. Print it, or read its fields."""

    stats: dict[str, Any]
    uptime_s: float
    # By stage. Clients and the device work side by side, so these may add up to more than `uptime_s`.
    seconds: dict[str, float]
    overhead_per_call_s: float
    hit_rates: dict[str, float]
    advice: list[str]
    # This user's, or everyone's for whoever runs the daemon.
    clients: list[dict[str, Any]]

    @classmethod
    def of(cls, answer: Mapping[str, Any]) -> Self:
        stats, seconds = answer["stats"], answer["seconds"]
        rates = {name: hits / (hits + misses) for name, (hits, misses) in _caches(stats).items()}
        per_call_s, advice = seconds["overhead"] / stats["requests"], list(_advice(stats, seconds))
        return cls(stats, answer["uptime_s"], seconds, per_call_s, rates, advice, answer["clients"])

    def __repr__(self) -> str:
        stats, total_s = self.stats, sum(self.seconds.values()) or 1
        memory = ["resident_bytes", "published_bytes", "device_bytes", "host_bytes", "pooled_bytes", "spilled_bytes"]
        sections = {
            "time": [
                *(f"{stage:<10}{_in_seconds(s):>10}{s / total_s:>6.0%}" for stage, s in self.seconds.items()),
                f"{_in_seconds(self.overhead_per_call_s)} of overhead for each of {stats['requests']} calls",
            ],
            "caches": [
                f"{name:<30}{self.hit_rates[name]:>5.0%} of {sum(counts)}" for name, counts in _caches(stats).items()
            ],
            "memory": [f"{name[:-6]:<10}{in_bytes(stats[name]):>10}" for name in memory],
            "fusion": [
                f"saved {in_bytes(stats['fusion_saved_bytes'])} of memory traffic in {stats['plans_run']} plans",
                *(f"stored {in_bytes(nbytes)} because {why}" for why, nbytes in stats["fusion_breaks"].items()),
            ],
            "plans": [
                f"{stats['plans_received']} received, {stats['plans_for_new_sizes']} made for new offsets or sizes",
                f"{stats['sizes_checked']} runs brought new offsets or sizes to a plan that was there",
            ],
            "writes": [
                f"{stats['writes_in_place']} in place",
                *(f"copied {in_bytes(nbytes)} because {why}" for why, nbytes in stats["write_copies"].items()),
            ],
            "groups": [f"{count} on {name}" for name, count in stats["groups_run"].items()],
            "tuning": list(_tuning(stats)),
            "advice": self.advice,
        }
        lines = [f"{stats['provider']} on {stats['device']}, up {self.uptime_s:.0f} s"]
        for title, rows in sections.items():
            lines += ["", title, *(f"  {row}" for row in rows or ["none"])]
        return "\n".join(lines)


def write_trace(answer: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """In the Trace Event format: a track for each client, and one for the device."""
    spans: list[Any] = [*answer["spans"], *((0, stage, "", *times) for stage, *times in answer["device_spans"])]
    daemon = answer["stats"]["pid"]
    events = [{"ph": "M", "name": "process_name", "pid": daemon, "args": {"name": "vkfuse"}}]
    for track in sorted({span[0] for span in spans}):
        name = f"client {track}" if track else answer["stats"]["device"]
        events.append({"ph": "M", "name": "thread_name", "pid": daemon, "tid": track or daemon, "args": {"name": name}})
    for track, stage, label, began, ended in spans:
        start_us = round(began * 1e6)
        timing = {"ts": start_us, "dur": round(ended * 1e6) - start_us, "pid": daemon, "tid": track or daemon}
        events.append({"ph": "X", "name": f"{stage} {label}".strip(), "cat": stage, **timing})
    Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def report(*, trace: str | os.PathLike[str] | None = None) -> Report:
    """Time by stage, cache hit rates, memory, fusion and advice. `trace` names a file for a Perfetto timeline."""
    answer = session.ask(messages.Report(trace is not None))
    assert isinstance(answer, dict)
    if trace is not None:
        write_trace(answer, trace)
    found = Report.of(answer)
    return replace(found, advice=[*slow_loops.advice(), *found.advice])

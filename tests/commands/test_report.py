"""`report` and `top` show what was counted and timed."""

import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.daemons import COMMAND, PATIENCE_S, ROOT, vkfuse

import vkfuse as vf

N = 100_000
COLUMN, MATRIX = np.ones((500, 1), np.float32), np.ones((500, 200), np.float32)


def change(name, work):
    before = vf.stats()[name]
    vf.eval(work)
    after = vf.stats()[name]
    return (
        after - before
        if name != "fusion_breaks"
        else {k: v - before.get(k, 0) for k, v in after.items() - before.items()}
    )


@pytest.mark.providers("cpu")
def test_saved_bytes_are_the_writes_and_reads_of_what_was_never_stored(provider):
    x, column = vf.asarray(MATRIX), vf.asarray(COLUMN)
    assert change("fusion_saved_bytes", x + 1) == 0
    assert change("fusion_saved_bytes", (x + 1) * 2) == 2 * 4 * N
    y = x + 1
    assert change("fusion_saved_bytes", y * vf.sin(y)) == (3 + 2) * 4 * N
    assert change("fusion_saved_bytes", (x > 0).max()) == 2 * N
    assert change("fusion_saved_bytes", x * (column + 1)) == 2 * 4 * 500
    assert change("fusion_saved_bytes", x.T @ x + 1) == 2 * 4 * 200**2
    assert change("fusion_saved_bytes", vf.image_normalize(x)) >= 2 * 4 * N
    with vf.fusion(False):
        assert change("fusion_saved_bytes", (x + 1) * 2) == 0


@pytest.mark.providers("cpu")
def test_what_broke_a_fusion_is_named_with_its_bytes(provider):
    x = vf.asarray(MATRIX)
    assert change("fusion_breaks", vf.exp(x) + 1) == {}
    assert change("fusion_breaks", vf.exp(x) @ x.T) == {"a matmul_epilogue group reads its operands from memory": 4 * N}
    assert change("fusion_breaks", x - x.max(axis=0)) == {}
    assert change("fusion_breaks", x[:100] - x.max(axis=0)) == {
        "a reduction group has to finish before its result is read": 800
    }


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", ["kompute", "vulkan"])
def test_a_report_times_each_stage_and_advises_on_what_it_counted(start_daemon, tmp_path, name):
    daemon = start_daemon(name, cache_dir=tmp_path / "cache", memory_limit="8MiB")
    # On a busy machine, even the kernels that the daemon starts with take long enough to be named.
    assert all(each.startswith("compiling took") for each in vf.report().advice)
    assert vf.report().seconds["download"] == 0
    arrays = [vf.asarray(np.ones(1 << 19, np.float32)) for _ in range(5)]
    assert [(x * 2).numpy().max() for x in arrays * 2] == [2] * 10
    assert vf.sort(vf.asarray([2j, 1j])).tolist() == [1j, 2j]
    report = vf.report()
    assert all(0 < spent < report.uptime_s for stage, spent in report.seconds.items() if stage != "store")
    assert report.hit_rates["plans replayed by id"] == 9 / 11 and report.hit_rates["shaders from disk"] == 0
    assert report.overhead_per_call_s == report.seconds["overhead"] / report.stats["requests"]
    assert "1 of 11 groups fell to the CPU" in report.advice[0] and "raise memory_limit" in report.advice[1]

    done = vkfuse("report", "--trace", trace := tmp_path / "a trace.json", **daemon.environment)
    assert done.returncode == 0 and report.advice[0] in done.stdout and "82% of 11" in done.stdout
    spans = sorted(
        (x["tid"], x["ts"], x["dur"], x["cat"]) for x in json.loads(trace.read_text())["traceEvents"] if "ts" in x
    )
    stages = {track: {span[3] for span in each} for track, each in itertools.groupby(spans, lambda span: span[0])}
    assert stages[os.getpid()] == {"upload", "compile", "migrate", "compute", "download"}
    assert "compute" in stages[daemon.pid] and len(stages) == 2
    # Perfetto drops spans that overlap on one track.
    assert all(a[1] + a[2] <= b[1] for a, b in itertools.pairwise(spans) if a[0] == b[0])


@pytest.mark.providers("cpu")
def test_top_lists_each_client_and_keeps_its_command_line_as_text(empty_daemon):
    script = (
        "import sys, numpy, vkfuse as vf; x = vf.asarray(numpy.ones(3 << 17)); vf.sync(); print(flush=True); input()"
    )
    command, pipes = (
        [sys.executable, "-c", script, "[red]\x1b[2J"],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(command, env=empty_daemon.environment, **pipes) as client:
        client.stdout.readline()
        done = vkfuse("top", "--interval-s", "0.05", **empty_daemon.environment | {"COLUMNS": "400"})
        ours, theirs = pty.openpty()
        # A shell's background job, as this run may be, hands down an ignored SIGINT.
        with subprocess.Popen(
            ["env", "--default-signal=INT", *COMMAND, "top"],
            env=empty_daemon.environment | {"TERM": "xterm"},
            stdout=theirs,
        ) as live:
            shown = b""
            while str(client.pid).encode() not in shown:
                shown += os.read(ours, 4096)
            live.send_signal(signal.SIGINT)
            assert live.wait(PATIENCE_S) == 0
        os.close(ours), os.close(theirs)
        client.communicate(b"\n")
    head, _, _, _, row = done.stdout.splitlines()
    assert "1 clients" in head and row.split()[:4] == [str(client.pid), "1", "3.0", "MiB"] and "[red] [2J" in row


@pytest.mark.parametrize("command", ["top", "report"])
def test_looking_starts_no_daemon(command):
    done = vkfuse(command, VKFUSE_AUTOSTART="true")
    assert done.returncode == 1 and "no daemon is running" in done.stderr


def test_every_documented_figure_is_there_on_every_provider(provider):
    table = (ROOT / "docs/insight.md").read_text().partition("\n## stats\n")[2].partition("\n## ")[0]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    assert "kernels_loaded" in names
    assert {*names, "device_compute_us"} <= set(vf.stats())

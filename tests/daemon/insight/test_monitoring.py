"""The log and the metrics."""

import http.client
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.daemons import COMMAND, PATIENCE_S, status_in, vkfuse, wait_until

import vkfuse as vf
from vkfuse_daemon.insight import metrics
from vkfuse_daemon.state.counters import Counters


def test_lines_for_the_journal_carry_a_priority_and_no_time(fragile_variables, tmp_path):
    with (tmp_path / "journal").open("w") as journal:
        stream = os.fstat(journal.fileno())
        environment = os.environ | fragile_variables | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        with subprocess.Popen([*COMMAND, "serve"], env=environment, stderr=journal) as daemon:
            try:
                wait_until(lambda: status_in(Path(os.environ["VKFUSE_RUNTIME_DIR"])), "it answers")
                with pytest.raises(vf.Error):
                    vf.asarray(np.float32([1, 2])).sum().item()
            finally:
                daemon.terminate()
    lines = (tmp_path / "journal").read_text().splitlines()
    assert lines[0].startswith("<6>serving fragile on CPU")
    assert all(re.match("<[36]>", line) for line in lines)
    assert r"<3>  <0>forged\x1b[2J" in lines


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_every_count_by_reason_or_provider_is_a_metric():
    counters, label = Counters(), 'a "b"'
    tables = {name: table for name, table in vars(counters).items() if isinstance(table, dict)}
    for table in tables.values():
        table[label] = 3
    families = metrics.families({"provider": "", "device": "", **counters.figures()})
    samples = [each for family in families for each in family.samples]
    found = {each.name: each.value for each in samples if label in each.labels.values()}
    assert found == {f"vkfuse_{name}_total": 3 for name in tables} and "write_copies" in tables


def test_metrics_are_the_status_and_come_back_after_a_restart(start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = vkfuse("serve", "--provider", "cpu", "--metrics-port", port)
    assert f"vkfuse: metrics_port {port} cannot be used: Address already in use" in refused.stderr
    daemon = start_daemon(metrics_port=port)
    x = vf.asarray(np.ones(100, np.float32))
    assert x.sum().item() == 100
    wanted = {
        ("vkfuse_clients",): 1,
        ("vkfuse_uploaded_bytes_total",): 400,
        ("vkfuse_groups_run_total", "cpu"): 1,
        ("vkfuse_restarts_total",): 0,
        ("vkfuse_info", daemon.status()["device"], "cpu"): 1,
    }
    assert scrape(port).items() >= wanted.items()
    with open("/proc/net/tcp") as table:
        assert [row[1] for row in map(str.split, table) if row[1].endswith(f":{port:04X}") and row[3] == "0A"] == [
            f"0100007F:{port:04X}"
        ]
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: (daemon.status() or {}).get("restarts"), "it has restarted")
    assert scrape(port)["vkfuse_restarts_total",] == 1
    assert "signal 9" in daemon.read_output()

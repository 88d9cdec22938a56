"""The run of many clients with a few, and that it can fail."""

import re
import subprocess
import sys

import pytest
from support.daemons import PATIENCE_S, ROOT

SHORT = ["benchmarks.many_clients", "--seconds", "0.4", "--rounds", "2"]


def with_limit(limit, clients):
    """`limit` is the options of the shell's `ulimit`."""
    command = [sys.executable, "-m", *SHORT, "--provider", "cpu", "--clients", str(clients)]
    shell = ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh"]
    return subprocess.run([*shell, *command], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S)


def test_more_clients_than_the_soft_limit_has_descriptors_for_are_all_served():
    done = with_limit("-Sn 64", 30)
    assert (done.returncode, done.stderr) == (0, "")
    rows = re.findall(r"^ +(warm-up|\d) +\d+ +\d+ +(\d+) +\d+ +\d+$", done.stdout, re.MULTILINE)
    assert rows == [("warm-up", "30"), ("1", "30"), ("2", "30")]
    slowest, fastest = map(int, re.search(r"made (\d+) calls, and the fastest (\d+)", done.stdout).groups())
    calls = int(re.search(r"(\d+) calls were right, and the daemon ended level", done.stdout)[1])
    assert 0 < 30 * slowest <= calls <= 30 * fastest


def test_a_hard_limit_that_is_too_low_is_named():
    done = with_limit("-n 256", 1000)
    assert (done.returncode, "the hard limit (ulimit -Hn) is 256" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("name", "variables", "said"),
    [
        ("skewed", {}, "WrongAnswer"),
        ("doomed", {}, "got DaemonLost"),
        ("swelling", {"SWELLING": "host"}, "not end level in memory_mib\n"),
        ("swelling", {"SWELLING": "device"}, "not end level in device_bytes\n"),
    ],
)
def test_a_fault_is_found(run, name, variables, said):
    done = run(*SHORT, "--clients", 2, "--provider", name, plugins=[name], **variables)
    assert (done.returncode, said in done.stderr) == (1, True), done.stdout + done.stderr

"""The short form of the soak, and that it can fail."""

import pytest

SHORT = ["benchmarks.soak", "--seconds", 2, "--rounds", 2, "--clients", 3]


def test_the_daemon_ends_level(run):
    done = run(*SHORT, "--provider", "cpu", "--seconds", 4)
    assert done.stdout.endswith("10 clients were killed, and the daemon ended level.\n"), done.stdout + done.stderr


@pytest.mark.parametrize(("name", "said"), [("skewed", "wrong answer"), ("leaky", "not end level in descriptors")])
def test_a_fault_is_found(run, name, said):
    done = run(*SHORT, "--provider", name, plugins=[name])
    assert (done.returncode, said in done.stderr) == (1, True), done.stdout + done.stderr

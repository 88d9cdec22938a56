"""The check that CI runs each test somewhere."""

import subprocess
import sys

from support.daemons import ROOT


def check(folder, *runs):
    """Each run is the cases of test_tensor_cores, by whether they were skipped."""
    for number, run in enumerate(runs):
        cases = [
            f'<testcase classname="tests.values.test_tensor_cores" name="{name}">{"<skipped/>" * is_skipped}</testcase>'
            for name, is_skipped in run.items()
        ]
        (folder / f"{number}.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")
    command = [sys.executable, ROOT / ".ci/check_skips.py", *folder.glob("*.xml")]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_test_must_run_somewhere_unless_it_takes_hardware(tmp_path):
    first = {"test_a[tensor]": True, "test_a[tensor2]": True, "test_b": False}
    assert check(tmp_path, first, {"test_a[tensor]": False, "test_b": True}).returncode == 0
    done = check(tmp_path, first, {"test_a[tensor]": True})
    assert done.returncode == 1
    assert "never run: tests.values.test_tensor_cores.test_a[tensor]" in done.stdout

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def run(tmp_path):
    """`run(module, *arguments, plugins=[...], **variables)` is `python -m module`, with some faulty providers."""

    def run(module, *arguments, plugins=(), **variables):
        package = tmp_path / "site" / "faulty_providers-0.dist-info"
        package.mkdir(parents=True, exist_ok=True)
        (package / "METADATA").write_text("Name: faulty-providers\nVersion: 0\n")
        entry_points = [f"{name} = faulty_providers:{name}" for name in plugins]
        (package / "entry_points.txt").write_text("\n".join(["[vkfuse]", *entry_points]))
        paths = [package.parent, HERE, HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "COLUMNS": "200"} | variables
        command = [sys.executable, "-m", module, *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.daemons import with_plugins

HERE = Path(__file__).parent


@pytest.fixture
def run(tmp_path):
    """`run(module, *arguments, plugins=[...], **variables)` is `python -m module`, with some faulty providers."""

    def run(module, *arguments, plugins=(), **variables):
        installed = with_plugins(tmp_path, HERE, **{name: f"faulty_providers:{name}" for name in plugins})
        environment = os.environ | installed | {"COLUMNS": "200"} | variables
        command = [sys.executable, "-m", module, *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run

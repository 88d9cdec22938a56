import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from support.daemons import ROOT, vkfuse, with_plugins


@pytest.fixture(scope="session")
def packages(_isolated, tmp_path_factory):
    """A folder with a new provider in `new provider`, and in `site` that and the examples, built and installed."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "packages"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "done").exists():
            made = vkfuse("providers", "new", "3D Café_Board", "--directory", folder / "new provider")
            assert made.returncode == 0, made.stderr
            uv = shutil.which("uv", path=os.pathsep.join([str(ROOT / ".uv" / "bin"), os.environ["PATH"]]))
            sources = [folder / "new provider", *(each.parent for each in ROOT.glob("examples/*/pyproject.toml"))]
            options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder / "site"]
            # uv would take a package whose pyproject.toml has not changed from its cache.
            fresh = [f"--refresh-package={each.name}" for each in sources[1:]]
            subprocess.run([uv, "pip", "install", *options, *fresh, *sources], check=True, cwd=folder)
            (folder / "done").touch()
    return folder


@pytest.fixture(scope="session")
def installed(packages):
    """Variables under which those packages are there."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(packages / "site"), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory):
    names = {"operations": "planted:operations", "sorter": "planted:sorter"}
    return start_module_daemon(
        further_variables=with_plugins(tmp_path_factory.mktemp("site"), Path(__file__).parent, **names)
    )

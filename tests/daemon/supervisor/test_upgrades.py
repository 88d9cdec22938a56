"""A daemon that is still running when vkfuse is upgraded."""

import json
import os
import shutil
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.daemons import (
    COMMAND,
    PATIENCE_S,
    autostarting,
    only_lavapipe,
    run_python,
    status_in,
    vkfuse,
    wait_until,
)

from vkfuse_plan.wire.greetings import PROTOCOL_VERSION

_PACKAGES = ("vkfuse", "vkfuse_daemon", "vkfuse_plan", "vkfuse_providers", "vkfuse_settings", "vkfuse_shaders")
_CLIENT = """
import sys, warnings, vkfuse as vf
warnings.showwarning = lambda message, *_: print(message)
try:
    print(vf.stats()["pid"])
    exec(sys.argv[1])
except vf.Error as error:
    print(error)
"""
_RACE = """
import multiprocessing, vkfuse as vf
def client(_):
    barrier.wait()
    return vf.stats()["pid"]
context = multiprocessing.get_context("fork")
barrier = context.Barrier(6)
with context.Pool(6) as pool:
    print(*set(pool.map(client, range(6), chunksize=1)))
"""


@pytest.fixture
def site(tmp_path):
    """A second installation."""
    for name in _PACKAGES:
        shutil.copytree(Path(find_spec(name).origin).parent, tmp_path / "site" / name)
    return tmp_path / "site"


@pytest.fixture
def ours(tmp_path):
    with autostarting(tmp_path) as environment:
        yield environment


@pytest.fixture
def theirs(ours, site):
    return ours | {"PYTHONPATH": str(site)}


def client(environment, then=""):
    return run_python(_CLIENT, environment, then)


def make_older(site):
    """Its Hello has another field too."""
    path = site / "vkfuse_plan" / "wire" / "greetings.py"
    text = path.read_text().replace(f"VERSION = {PROTOCOL_VERSION}", f"VERSION = {PROTOCOL_VERSION - 1}")
    path.write_text(text.replace("would_start: bool = False", "would_start: bool = False\n    gone: int = 0"))


def test_a_daemon_of_another_protocol_is_replaced_only_if_it_holds_nothing(site, ours, theirs, tmp_path):
    make_older(site)
    old = client(theirs, "vf.publish('w', vf.ones(2))")
    assert client(ours).startswith("the daemon is an older version of vkfuse")
    assert json.loads(vkfuse("status", "--json", **ours).stdout)["pid"] == int(old)
    assert client(theirs, "vf.unpublish('w')") == old
    assert "`vkfuse stop`" in client(ours | {"VKFUSE_AUTOSTART": "false"})
    new = run_python(_RACE, ours)
    assert new != old and status_in(tmp_path / "run")["pid"] == int(new)
    client(ours, "vf.publish('w', vf.ones(2))")
    assert client(theirs).startswith("the daemon is a newer version of vkfuse")
    assert vkfuse("stop", **theirs).stdout == f"stopped daemon {new}\n"


def test_one_that_somebody_runs_is_never_replaced_nor_restarted_with_mixed_code(site, ours, theirs, tmp_path):
    make_older(site)
    with subprocess.Popen([*COMMAND, "serve"], env=theirs, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            pid = wait_until(lambda: status_in(tmp_path / "run"), "it answers")["pid"]
            assert client(ours).startswith("the daemon is an older version of vkfuse")
            (site / "vkfuse_daemon" / "new.py").touch()
            assert client(theirs).endswith(f"only in its memory\n{pid}")
            os.kill(pid, signal.SIGKILL)
            assert "vkfuse has been upgraded since: start it again" in daemon.communicate(timeout=PATIENCE_S)[1]
        finally:
            daemon.kill()


def test_new_code_with_the_same_protocol(site, theirs):
    old = client(theirs, "vf.publish('w', vf.ones(2))")
    (site / "vkfuse_daemon" / "new.py").touch()
    warning, *rest = client(theirs, "print(vf.lookup('w').tolist()); vf.unpublish('w')").splitlines()
    assert (warning.startswith("vkfuse has been upgraded"), rest) == (True, [old, "[1.0, 1.0]"])
    assert vkfuse("report", **theirs).returncode == 0
    assert int(run_python(_RACE, theirs)) != int(old)


_WORK = """
x = vf.arange(16.0).reshape(4, 4) + vf.eye(4)
vf.publish("x", x, persist=True)
for y in (x @ x, vf.sort(x), vf.cumsum(x, axis=0), x[vf.asarray([1])], vf.linalg.inv(x), vf.fft.rfft(x), x.var()):
    y.numpy()
print(vf.linalg.svdvals(vf.eye(600)).sum().item())
"""


def opened_by(pid):
    return " ".join(map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir()))


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_a_daemon_and_its_workers_keep_their_code_when_the_files_change(site, ours, theirs, tmp_path, name):
    chosen = only_lavapipe() | {"VKFUSE_PROVIDER": name, "VKFUSE_STATE_DIR": str(tmp_path / "state")}
    chosen |= {"VKFUSE_CACHE_DIR": str(tmp_path / "cache"), "VKFUSE_VERIFY": "true"}
    pid = client(theirs | chosen, "vf.publish('w', vf.empty(0))")
    wait_until(lambda: "vkfuse-code" in opened_by(pid), "it has its own copy")
    shutil.rmtree(site)
    # The environment's own vkfuse would stand in for one that had merely gone.
    for package in _PACKAGES:
        (site / package).mkdir(parents=True)
        (site / package / "__init__.py").write_text("raise ImportError('this is the new version')")
    assert client(ours | chosen, _WORK).splitlines()[1:] == [pid, "600.0"]
    assert "new version" not in (tmp_path / "run" / "daemon.log").read_text()

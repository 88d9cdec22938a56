"""A new kernel holds up nobody else, and needs no folder to be there."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS, PATIENCE_S, freeze, only_lavapipe, process_state, run_python, wait_until
from support.oracle import equal

import vkfuse as vf
from vkfuse_providers.gpu.compiling.builds import Build, Builders

X = np.arange(100, dtype=np.int32)
NEW_KERNEL = "import numpy as np, vkfuse as vf; print((vf.asarray(np.arange(100, dtype=np.int32)) // 7).numpy().sum())"


def small_call_works():
    return equal(vf.asarray(X) * 3, X * 3)


def helpers_of(daemon):
    found = []
    for children in Path(f"/proc/{daemon.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [
                pid for pid in children.read_text().split() if "dry_run" in Path(f"/proc/{pid}/cmdline").read_text()
            ]
    return list(map(int, found))


def mesa_folder(pid):
    """Where the process's lavapipe reads and writes compiled kernels."""
    variables = dict(each.split("=", 1) for each in Path(f"/proc/{pid}/environ").read_text().split("\0") if each)
    return Path(variables["MESA_SHADER_CACHE_DIR"]).resolve()


def compiled_by_mesa(folder):
    return len(list(folder.glob("*/??/*")))


@contextlib.contextmanager
def endless_build(daemon):
    """A client whose new kernel is being built by a helper that is frozen. Gives both."""
    assert small_call_works()
    (helper,), before = helpers_of(daemon), vf.stats()["kernels_compiled"]
    freeze(helper)
    options = {"env": daemon.environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", NEW_KERNEL], **options) as client:
        try:
            wait_until(lambda: vf.stats()["kernels_compiled"] > before, "the build has begun")
            wait_until(lambda: len(list(daemon.dumps.glob("*.constants"))) == before + 1, "glslang is done")
            yield client, helper
        finally:
            client.kill()


@pytest.fixture
def start_on_lavapipe(start_daemon, tmp_path):
    def start(name, variables=(), **settings):
        variables = only_lavapipe() | {"MESA_SHADER_CACHE_DIR": str(tmp_path / "mesa")} | dict(variables)
        folders = {"cache_dir": tmp_path / "cache", "dump_shaders": tmp_path / "dumps"}
        daemon = start_daemon(name, further_variables=variables, **folders, **settings)
        daemon.dumps = folders["dump_shaders"]
        return daemon

    return start


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("vulkan", {}),
        ("kompute", {"MESA_SHADER_CACHE_DISABLE": "true"}),
        ("vulkan", {"MESA_SHADER_CACHE_DIR": "/proc"}),
    ],
    ids=["vulkan", "kompute-cache off", "vulkan-cache unwritable"],
)
def test_others_are_served_during_a_build_and_the_queue_compiles_nothing(start_on_lavapipe, name, variables):
    daemon = start_on_lavapipe(name, variables)
    with endless_build(daemon) as (client, helper):
        folder = mesa_folder(helper)
        before = compiled_by_mesa(folder)
        assert all(small_call_works() for _ in range(20)) and client.poll() is None
        os.kill(helper, signal.SIGCONT)
        assert int(client.communicate(timeout=PATIENCE_S)[0]) == (X // 7).sum()
    # The daemon has the helper's cache open, and would have added to it if the helper's kernel were not its own.
    assert f"{folder}/mesa_shader_cache/index" in Path(f"/proc/{daemon.pid}/maps").read_text()
    assert small_call_works() and compiled_by_mesa(folder) == before + 1
    daemon.kill()
    wait_until(lambda: not process_state(helper), "the helper has gone too")
    assert folder.exists() == (not variables)


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_build_may_outlast_the_watchdog_and_its_crash_fails_one_request(start_on_lavapipe, name):
    daemon = start_on_lavapipe(name, silence_timeout_s=3)
    with endless_build(daemon) as (client, helper):
        began_s = daemon.status()["uptime_s"]
        wait_until(lambda: daemon.status()["uptime_s"] > began_s + 4, "the watchdog's time has passed")
        os.kill(helper, signal.SIGKILL)
        assert "compiling a kernel ended with Killed" in client.communicate(timeout=PATIENCE_S)[0]
    assert "ended with Killed" in daemon.read_output()
    assert int(run_python(NEW_KERNEL, daemon.environment)) == (X // 7).sum()
    assert small_call_works() and vf.stats()["pid"] == daemon.pid


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_a_build_ends_with_the_last_client_that_waits_for_it(start_on_lavapipe, name):
    daemon = start_on_lavapipe(name)
    with endless_build(daemon) as (first, helper):
        uploaded_bytes = vf.stats()["uploaded_bytes"]
        with subprocess.Popen([sys.executable, "-c", NEW_KERNEL], env=daemon.environment) as second:
            try:
                wait_until(lambda: vf.stats()["uploaded_bytes"] > uploaded_bytes, "the second has sent its work")
                arrays = vf.stats()["arrays"]
                first.kill()
                wait_until(lambda: vf.stats()["arrays"] < arrays, "the first has been dropped")
                assert process_state(helper) and second.poll() is None
            finally:
                second.kill()
        wait_until(lambda: not process_state(helper), "the helper has been ended")
    assert int(run_python(NEW_KERNEL, daemon.environment)) == (X // 7).sum()


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", GPU_PROVIDERS)
def test_kernels_compile_once_every_folder_is_removed_or_unusable(start_on_lavapipe, tmp_path, name):
    (tmp_path / "temporary").mkdir()
    daemon = start_on_lavapipe(name, {"TMPDIR": str(tmp_path / "temporary")})
    assert small_call_works()
    shutil.rmtree(tmp_path)
    assert equal(vf.asarray(X) - 5, X - 5)
    assert compiled_by_mesa(tmp_path / "mesa") and any(daemon.dumps.iterdir()) and any(tmp_path.glob("cache/*/*.spv"))
    shutil.rmtree(tmp_path)
    tmp_path.touch()
    assert equal(vf.asarray(X) & 5, X & 5)
    assert compiled_by_mesa(folder := mesa_folder(helpers_of(daemon)[0]))
    daemon.stop()
    assert not folder.exists()


FULL_DISK = """
import pathlib, resource, sys
from vkfuse_providers import diskcache
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
diskcache.store(pathlib.Path(sys.argv[1], "kernel"), bytes(1000))
"""


def test_a_cache_that_has_no_room_is_left_as_it_was(tmp_path):
    run_python(FULL_DISK, os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}, tmp_path)
    assert not any(tmp_path.iterdir())


def test_plans_take_turns_and_a_build_that_nobody_wants_is_not_run(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    builders, order, gate, builds = Builders(), [], threading.Event(), {}
    builders.start(Build(lambda _: gate.wait()), 0)
    for plan in ("a1 a2 a3 a4", "b1 b2"):
        for place, name in enumerate(plan.split()):
            builds[name] = Build(lambda _, name=name: order.append(name))
            builders.start(builds[name], place)
    builds["a3"].abandon()
    gate.set()
    builds["a4"].result()
    builders.close()
    assert order == ["a1", "b1", "a2", "b2", "a4"]

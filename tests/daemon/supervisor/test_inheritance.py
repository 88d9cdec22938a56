"""The daemon does not depend on whoever started it, and names the limits that it cannot leave."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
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

from vkfuse_daemon.commands.doctor.installation import check_daemon
from vkfuse_settings import Settings, cgroups

_CONFINE = """
import os, resource, signal, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("900")
for limit, soft in ((resource.RLIMIT_CPU, 500), (resource.RLIMIT_FSIZE, 1 << 27), (resource.RLIMIT_STACK, 1 << 20)):
    resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 900))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR2])
os.umask(0)
"""
_PID = "import vkfuse as vf; print(vf.stats()['pid'])"
_TELL_ALARM = """
import atexit, os, pathlib, signal
atexit.register(lambda: pathlib.Path(__file__).with_name(f"alarm {os.getpid()}").write_text(str(signal.alarm(0))))
"""
_TMPDIR_OF_WORKERS = """
import pathlib, vkfuse as vf
vf.linalg.svdvals(vf.eye(600)).numpy()
lists = pathlib.Path(f"/proc/{vf.stats()['pid']}/task").glob("*/children")
workers = [pid for each in lists for pid in each.read_text().split()]
print({b"TMPDIR=" in pathlib.Path(f"/proc/{pid}/environ").read_bytes() for pid in workers})
"""


def variables_of(pid):
    return dict(each.partition("=")[::2] for each in Path(f"/proc/{pid}/environ").read_text().split("\0"))


def check_is_shed(pid):
    for limit in (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE):
        assert resource.prlimit(pid, limit) == (resource.getrlimit(limit)[1],) * 2
    assert (resource.prlimit(pid, resource.RLIMIT_NOFILE), resource.prlimit(pid, resource.RLIMIT_STACK)[0]) == (
        (900, 900), 8 << 20,
    )  # fmt: skip
    state = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line)
    ignored = {number for number in range(2, 32) if int(state["SigIgn"], 16) >> (number - 1) & 1}
    assert (ignored, int(state["SigBlk"], 16), state["Umask"]) == ({signal.SIGPIPE, signal.SIGXFSZ}, 0, "0077")
    assert Path(f"/proc/{pid}/cwd").readlink() == Path("/")


def test_a_daemon_that_a_confined_worker_starts_has_the_whole_machine(tmp_path):
    workers = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536", "PYTHONWARNINGS": "error", "TMPDIR": "/a"}
    with autostarting(tmp_path) as environment:
        relative = {"PATH": "tools", "LD_LIBRARY_PATH": f"lib:{os.environ.get('LD_LIBRARY_PATH', '/lib')}"}
        script = f"{_CONFINE}os.nice(3)\n{_PID}"
        pid = int(run_python(script, environment | workers | relative, cwd=tmp_path))
        status = status_in(tmp_path / "run")
        check_is_shed(status["supervisor_pid"])
        assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
        assert os.sched_getscheduler(pid) == os.SCHED_OTHER
        assert Path(f"/proc/{pid}/fd/1").readlink() == tmp_path / "run" / "daemon.log"
        found = variables_of(pid)
        assert not found.keys() & workers.keys()
        assert found["PATH"].startswith(f"{tmp_path}/tools:") and "/usr/bin" in found["PATH"].split(":")
        assert found["LD_LIBRARY_PATH"].startswith(f"{tmp_path}/lib:")
        # Only a privileged process may take back its niceness.
        assert int(status["limits"].get("nice", 0)) == os.getpriority(os.PRIO_PROCESS, pid)
        assert status["limits"].get("oom_score_adj") != "900"
        assert "open files (RLIMIT_NOFILE): 900" in vkfuse("status", **environment).stdout
        *_, limits = check_daemon(Settings(runtime_dir=tmp_path / "run"), {}, None)
        assert (limits.level, "open files (RLIMIT_NOFILE): 900" in limits.text) == ("advice", True)


def test_serve_sheds_accidents_and_keeps_the_scheduling_that_it_was_given(tmp_path):
    (tmp_path / "here").mkdir()
    script = f"""{_CONFINE}
signal.alarm(1000)
os.close(0), os.close(1)
os.execv(sys.executable, sys.argv[1:])
"""
    command = [sys.executable, "-c", script, *COMMAND, "serve", "--provider=cpu", "--runtime-dir=../run"]
    read, write = os.pipe()
    (tmp_path / "sitecustomize.py").write_text(_TELL_ALARM)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path / "here"), "PYTHONPATH": paths}
    with subprocess.Popen(command, env=environment, cwd=tmp_path / "here", pass_fds=[write]) as daemon:
        try:
            os.close(write)
            status = wait_until(lambda: status_in(tmp_path / "run"), "it answers")
            with open(read, "rb") as pipe:
                assert pipe.read() == b""
            (tmp_path / "here").rmdir()
            check_is_shed(daemon.pid)
            client = os.environ | {"VKFUSE_RUNTIME_DIR": str(tmp_path / "run"), "VKFUSE_PROVIDER": "cpu"}
            assert run_python(_TMPDIR_OF_WORKERS, client) == "{False}"
            assert len(os.sched_getaffinity(status["pid"])) == 1
            assert status["limits"].items() >= {("scheduling policy", "batch"), ("OMP_NUM_THREADS", "1")}
            os.kill(status["pid"], signal.SIGKILL)
            wait_until(lambda: (now := status_in(tmp_path / "run")) and now["restarts"], "it has restarted")
        finally:
            daemon.terminate()
        assert daemon.wait(PATIENCE_S) == 0
    assert (tmp_path / f"alarm {daemon.pid}").read_text() == "0"


def test_kernels_compile_after_the_starters_folders_have_gone(tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "job.toml").write_text('cache_dir = "../cache"\nprovider = "vulkan"')
    with autostarting(tmp_path) as environment:
        environment |= only_lavapipe() | {"VKFUSE_PROVIDER": "", "VKFUSE_CACHE_DIR": ""}
        script = "import sys, vkfuse as vf; print(getattr(vf, sys.argv[1])(vf.zeros(9)).sum().item())"
        assert (
            run_python(script, environment | {"TMPDIR": str(job), "VKFUSE_CONFIG": "job.toml"}, "cos", cwd=job) == "9.0"
        )
        shutil.rmtree(job)
        before = status_in(tmp_path / "run")["kernels_compiled"]
        assert run_python(script, environment, "exp") == "9.0"
        assert status_in(tmp_path / "run")["kernels_compiled"] > before
    assert not job.exists()


def test_the_daemon_takes_its_starters_folders_as_they_are(tmp_path):
    script = "import vkfuse as vf; vf.publish('w', vf.ones(2), persist=True)"
    with autostarting(tmp_path) as environment:
        run_python(script, environment | {"XDG_STATE_HOME": str(tmp_path / "a-$HOME"), "VKFUSE_STATE_DIR": ""})
    assert len(list(tmp_path.glob("a-$HOME/vkfuse/arrays-v1/*/*.npy"))) == 1


@pytest.mark.parametrize("executable", ["/bin/false", ""])
def test_a_host_that_embeds_python_and_sets_its_module_path_itself(tmp_path, executable):
    """As uWSGI does. Python starts without its virtual environment."""
    (tmp_path / "typer.py").write_text("raise SystemExit('the script has a module of this name')")
    script = f"import json, sys; sys.path[1:], sys.executable = json.loads(sys.argv[1]), sys.argv[2]\n{_PID}"
    with autostarting(tmp_path) as environment:
        environment.pop("PYTHONPATH", None)
        command = [os.path.realpath(sys.executable), "-c", script, json.dumps(sys.path), executable]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, timeout=PATIENCE_S)
        assert done.returncode == 0, done.stderr
        assert status_in(tmp_path / "run")["pid"] == int(done.stdout)


@pytest.mark.parametrize(
    ("groups", "files", "cores", "tasks"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/pids.max": "99"}, 1.5, 99),
        (
            "2:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "500", "cpu,cpuacct/cpu.cfs_period_us": "1000"},
            0.5,
            None,
        ),
        (
            "2:cpu:/\n1:pids:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9", "pids/pids.max": "7"},
            None,
            7,
        ),
    ],
)
def test_the_limits_of_cgroups(tmp_path, groups, files, cores, tasks):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert (cgroups.allowed_cores(tmp_path), cgroups.allowed_tasks(tmp_path)) == (cores, tasks)

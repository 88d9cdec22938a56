"""The first client starts the daemon."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.daemons import COMMAND, PATIENCE_S, run_python, status_in, variables, wait_until

import vkfuse as vf


@pytest.fixture
def environment(tmp_path):
    chosen = os.environ | variables({"runtime_dir": tmp_path / "run", "autostart": "true", "provider": "cpu"})
    yield chosen
    if status_in(tmp_path / "run"):
        subprocess.run([*COMMAND, "stop"], env=chosen, check=True, capture_output=True)


# The clients are forked before any has connected, so that they arrive together.
_RACE = """
import multiprocessing, vkfuse as vf

def client(number):
    barrier.wait()
    assert (vf.ones(2) * number).sum().item() == 2 * number
    return vf.stats()["pid"]

context = multiprocessing.get_context("fork")
barrier = context.Barrier(16)
with context.Pool(16) as pool:
    print(*pool.map(client, range(16), chunksize=1))
"""


def test_sixteen_racing_clients_get_one_daemon(environment, tmp_path):
    pids = run_python(_RACE, environment).split()
    assert pids == [str(status_in(tmp_path / "run")["pid"])] * 16
    assert (tmp_path / "run" / "daemon.log").read_text().count("\n") == 1


def test_the_daemon_takes_no_descriptor_directory_or_session_from_its_client(environment, tmp_path):
    script = "import vkfuse as vf; print(vf.stats()['pid'])"
    environment = environment | {"VKFUSE_RUNTIME_DIR": "run"}
    with (tmp_path / "inherited").open("w") as inherited:
        pid = int(run_python(script, environment, cwd=tmp_path, stdin=inherited, pass_fds=[inherited.fileno()]))
    opened = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened.append(fd.readlink())
    assert tmp_path / "run" / "daemon.log" in opened
    assert tmp_path / "inherited" not in opened
    assert Path(f"/proc/{pid}/cwd").readlink() == Path("/")
    assert os.getsid(pid) != os.getsid(0)


def test_the_daemon_stays_for_an_idle_client_and_exits_after_it(environment, tmp_path):
    script = "import time, vkfuse as vf; x = vf.asarray([1, 2]); vf.sync(); time.sleep(1.5); print(x.sum().item())"
    assert run_python(script, environment | {"VKFUSE_IDLE_TIMEOUT_S": "1"}) == "3"
    wait_until(lambda: not (tmp_path / "run" / "link.sock").exists(), "the daemon has left")


def test_a_killed_daemon_is_replaced_by_the_next_call(environment):
    script = """
import os, select, signal, vkfuse as vf
first = vf.stats()["pid"]
ended = os.pidfd_open(first)
os.kill(first, signal.SIGKILL)
select.select([ended], [], [])
print(vf.ones(3).sum().item(), vf.stats()["pid"] != first)
"""
    assert run_python(script, environment) == "3.0 True"


def test_a_python_built_without_memfds(environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import fcntl, os
for module in (os, fcntl):
    for name in [name for name in dir(module) if any(part in name for part in ("memfd", "MFD_", "SEAL", "pidfd"))]:
        delattr(module, name)
""")
    paths = os.pathsep.join(filter(None, [str(tmp_path), environment.get("PYTHONPATH")]))
    script = "import os, vkfuse as vf; print(hasattr(os, 'memfd_create'), vf.ones(1 << 16).numpy().sum())"
    assert run_python(script, environment | {"PYTHONPATH": paths}) == "False 65536.0"


def test_a_provider_that_cannot_start_gives_the_client_its_reason(environment):
    environment = environment | {"VKFUSE_PROVIDER": "kompute", "VKFUSE_DEVICE": "abacus"}
    command = [sys.executable, "-c", "import vkfuse; vkfuse.sync()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    assert "Error: the daemon could not start" in done.stderr
    assert "provider kompute cannot start: no device 'abacus'" in done.stderr


def test_with_autostart_off_the_error_names_the_cure():
    script = "import vkfuse as vf\ntry: vf.sync()\nexcept vf.DaemonLost as error: print(error)"
    assert "vkfuse serve" in run_python(script, os.environ)


def test_a_client_that_names_another_provider_is_refused(start_daemon):
    start_daemon("cpu")
    os.environ["VKFUSE_PROVIDER"] = "kompute"
    with pytest.raises(vf.Error, match="asks for provider 'kompute', but the running daemon uses 'cpu'"):
        vf.sync()
    os.environ["VKFUSE_PROVIDER"] = "auto"
    assert vf.stats()["provider"] == "cpu"


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("VKFUSE_DEVICE", "abacus", "asks for device 'abacus', but the running daemon uses"),
        ("VKFUSE_DEVICE", "77", "asks for device '77'"),
        ("VKFUSE_PROVIDER", "vulcan", "unknown provider 'vulcan': choose from auto, kompute, vulkan, cpu"),
    ],
)
def test_a_client_that_names_what_the_daemon_does_not_have_is_refused(start_daemon, name, value, said):
    daemon = start_daemon("vulkan")
    script = "import vkfuse as vf\ntry: print(vf.stats()['device'])\nexcept vf.Error as error: print(error)"
    assert said in run_python(script, daemon.environment | {name: value})
    device = daemon.status()["device"]
    assert run_python(script, daemon.environment | {"VKFUSE_DEVICE": device[:5].upper()}) == device

"""Real daemons for tests, and the processes that use them."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import vkfuse as vf
from vkfuse._client.greeting import greet
from vkfuse._client.session import session
from vkfuse_plan.errors import DaemonLost
from vkfuse_plan.wire import greetings
from vkfuse_settings import RuntimeDir
from vkfuse_settings.runtime import _dial_spare

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
COMMAND = [sys.executable, "-m", "vkfuse_daemon"]
ROOT = Path(__file__).parents[2]
PATIENCE_S = 60
GPU_PROVIDERS = ["kompute", "vulkan"]
PROVIDERS = ["cpu", *GPU_PROVIDERS]
# The `provider` fixture's kompute goes without these, so that the kernels for devices that lack them are tested too.
BARE_DEVICE = ["float64", "int64", "float16", "host_import", "cooperative_matrix"]
NO_DRIVER = {"VK_ICD_FILENAMES": "/nonexistent", "VK_DRIVER_FILES": "/nonexistent"}
# For a daemon that runs few kernels on much data: there, lavapipe's optimiser pays for itself.
OPTIMISED = {"GALLIVM_PERF": ""}

# What points the SDK at one daemon. It refuses a daemon whose settings are not those that it names.
POINTERS = ("VKFUSE_RUNTIME_DIR", "VKFUSE_PROVIDER", "VKFUSE_CACHE_DIR")

_COMPLAINT = re.compile(
    r"Traceback|Fatal Python|the serving process|VUID-|Validation (Error|Warning|Performance)|SYNC-HAZARD|UNASSIGNED-"
)


def wait_until(condition, what):
    """The first true value of `condition()`. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting until {what}")
        time.sleep(0.02)
    return value


def status_in(runtime_dir):
    """The figures of the daemon in `runtime_dir`, or None. Asking does not make this process a client."""
    with contextlib.closing(RuntimeDir(runtime_dir)) as runtime:
        link = runtime.dial()
    if link is None:
        return None
    with link, contextlib.suppress(DaemonLost):  # it was just leaving
        return greet(link, greetings.Status()).stats


def require_features(*features):
    """Skips the test unless the daemon in use has these. `.ci/run` sees to it that some run has them."""
    __tracebackhide__ = True
    if lacking := set(features).difference(vf.stats()["features"]):
        pytest.skip(f"needs the feature {max(lacking)}")


def process_state(pid):
    """The kernel's letter for it, or None once it has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return None if state == "Z" and len(os.listdir(f"/proc/{pid}/task")) == 1 else state


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: process_state(pid) == "T", "the process has stopped")


@contextlib.contextmanager
def supervisor_frozen(runtime_dir):
    """For deleting its files, which it might otherwise put back halfway. By then it listens at its spare address."""
    with wait_until(lambda: _dial_spare(Path(runtime_dir)), "the supervisor listens") as link:
        pid = greet(link, greetings.Status()).stats["supervisor_pid"]
    freeze(pid)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def variables(settings):
    return {f"VKFUSE_{name.upper()}": str(value) for name, value in settings.items()}


def with_plugins(folder, module_folder, **entry_points):
    """Variables under which these providers, given as `name="module:object"`, count as installed."""
    package = folder / "site" / "faulty_providers-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: faulty-providers\nVersion: 0\n")
    (package / "entry_points.txt").write_text("\n".join(["[vkfuse]", *map(" = ".join, entry_points.items())]))
    paths = [package.parent, module_folder, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def without_addition(folder):
    """Variables under which kp is as its makers ship it. The addition does nothing until it is called."""
    (folder / "sitecustomize.py").write_text("import kp; del kp.vkfuse")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def environment_in(folder):
    """A line for sitecustomize.py, under which the Python environment keeps its data, and so its glslang, in there."""
    return f"import sysconfig; sysconfig.get_config_vars()['base'] = {str(folder)!r}"


def only_lavapipe():
    """Variables that hide every other Vulkan driver."""
    folders = [Path(sys.prefix, "share"), Path("/usr/local/share"), Path("/usr/share"), Path("/etc")]
    named = [Path(each) for name in NO_DRIVER for each in os.environ.get(name, "").split(":") if "lvp_icd" in each]
    found = named[:1] or [path for folder in folders for path in folder.glob("vulkan/icd.d/lvp_icd*.json")]
    assert found, "lavapipe is not installed"
    return dict.fromkeys(NO_DRIVER, ":".join(map(str, found))) | {"VKFUSE_DEVICE": "auto"}


def vkfuse(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE_S)


def run_python(script, environment, *arguments, **options):
    """The standard output of `script`, which must succeed."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Daemon:
    """`vkfuse serve`, with its output in a file. `process` is the supervisor, and `pid` its first serving process."""

    def __init__(self, folder, provider, *, validated, further_variables=(), has_plain_kp=False, **settings):
        settings = {"runtime_dir": folder / "run", "state_dir": folder / "state", "provider": provider, **settings}
        settings.setdefault("cache_dir", os.environ["VKFUSE_CACHE_DIR"])
        if validated and provider in GPU_PROVIDERS:  # to the layer, dispatches on one slab conflict without a barrier
            settings["disabled_features"] = ",".join(filter(None, [settings.get("disabled_features"), "overlap"]))
        if provider in GPU_PROVIDERS:  # or on most real GPUs, work in idle time would change figures and variants
            settings.setdefault("selection", "estimate")
        self.provider = provider
        self.runtime_dir = Path(settings["runtime_dir"])
        self.log = folder / "output.log"
        self.process = self.pid = None
        self._variables = variables(settings) | dict(further_variables)
        self._validated = validated and provider in GPU_PROVIDERS
        self._has_plain_kp = has_plain_kp
        self._log_read = 0

    @property
    def environment(self):
        """For a process that is to use this daemon."""
        return os.environ | self._variables

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self, **options):
        environment = self.environment | ({"VK_INSTANCE_LAYERS": VALIDATION_LAYER} if self._validated else {})
        # The synchronization checks cannot follow the barriers of a plain kp. Newer layers have a variable for them.
        if self.provider not in GPU_PROVIDERS or self._has_plain_kp:
            environment.pop("VK_LAYER_VALIDATE_SYNC", None)
        elif "VK_LAYER_VALIDATE_SYNC" not in environment:
            environment["VK_LAYER_ENABLES"] = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                **options,
            )
        status = wait_until(lambda: not self.is_running or self.status(), "the daemon answers")
        if status is True:
            pytest.fail(f"the {self.provider} daemon could not start:\n{self.log.read_text()}", pytrace=False)
        self.pid = status["pid"]
        # The Vulkan loader passes over a layer that is not installed without a word.
        if self._validated and "khronos_validation" not in Path(f"/proc/{self.pid}/maps").read_text():
            self.stop()
            pytest.fail(f"{VALIDATION_LAYER} did not load: install it, or pass --no-validation-layer", pytrace=False)

    def status(self):
        return status_in(self.runtime_dir)

    def use(self):
        """Point this process's SDK here. Its arrays in any other daemon are lost."""
        session.close()
        os.environ.update({name: self._variables[name] for name in POINTERS})

    def kill(self):
        self.process.kill()
        self.process.wait()
        wait_until(lambda: self.pid is None or not process_state(self.pid), "the serving process has gone too")

    def stop(self):
        if self.is_running:
            self.process.terminate()
            try:
                status = self.process.wait(PATIENCE_S)
            finally:
                self.kill()
            assert status == 0, f"the daemon ended with status {status}:\n{self.log.read_text()[-4000:]}"

    def read_output(self):
        """What the daemon has written since the last call. It is no longer held against it."""
        with self.log.open(errors="replace") as log:
            log.seek(self._log_read)
            fresh = log.read()
            self._log_read = log.tell()
        return fresh

    def check_output(self):
        """Fails if the daemon has restarted, or written a traceback or a validation message, since the last check."""
        if found := _COMPLAINT.search(fresh := self.read_output()):
            pytest.fail(f"the {self.provider} daemon complained:\n{fresh[found.start() :][:4000]}", pytrace=False)


@contextlib.contextmanager
def autostarting(folder):
    """The environment of a client that starts its own daemon in `folder`, which is stopped afterwards."""
    chosen = variables({"runtime_dir": folder / "run", "autostart": "true", "provider": "cpu"})
    try:
        yield os.environ | chosen
    finally:
        if status_in(folder / "run"):
            vkfuse("stop", **chosen)

"""Fixtures that start real daemons. A provider that cannot start fails its tests."""

import contextlib
import gc
import inspect
import os
import shutil
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, settings

from vkfuse._client.session import session
from vkfuse._core import history, runs, slow_loops
from vkfuse._numpy import host
from vkfuse_plan.fusion.plan_cache import PlanCache

pytest.register_assert_rewrite("support")
from support import effort, turns  # noqa: E402
from support.daemons import BARE_DEVICE, GPU_PROVIDERS, POINTERS, PROVIDERS, Daemon, variables, wait_until  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

KIND_OF_FOLDER = {
    **dict.fromkeys(["client", "commands", "daemon", "dask_arrays", "plugins", "providers"], "waiting"),
    **dict.fromkeys(["fuzz", "planner", "sdk", "settings"], "quick"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--no-validation-layer", action="store_true", help="run the GPU providers without the Vulkan validation layer"
    )
    parser.addoption("--thorough", action="store_true", help="run every case on both GPU providers, at full size")
    parser.addoption("--examples-times", type=int, default=1, help="run this many times more random graphs")


def pytest_configure(config):
    effort.is_thorough = config.getoption("--thorough")
    # OpenBLAS's threads spin after each call and in every new process. This is before pytest's workers start.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Keeps the tests from the user's daemon, settings and caches. Only VKFUSE_DEVICE is passed on."""
    folder = tmp_path_factory.mktemp("isolated")
    base = tmp_path_factory.getbasetemp()
    whole_run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    (folder / "config.toml").touch()
    own = {
        "config": folder / "config.toml",
        "runtime_dir": folder / "run",
        "cache_dir": whole_run / "kernels",
        "provider": "auto",
        "autostart": "false",
        # Not the newest on the machine: the scripts choose it by the PATH, so that an old and a new one are tested.
        "glslang": shutil.which("glslangValidator") or "",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("VKFUSE_") and name != "VKFUSE_DEVICE"]:
            patch.delenv(name)
        for name, value in variables(own).items():
            patch.setenv(name, value)
        # Not the setting: each daemon has a state_dir of its own, and would refuse a client that named this one.
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        # LLVM's optimiser is nearly half of what lavapipe spends on the tests. Set this to nothing to have it.
        patch.setenv("GALLIVM_PERF", os.environ.get("GALLIVM_PERF", "nopt"))
        # With subgroups of four and not eight, lavapipe compiles in two thirds of the time.
        if not effort.is_thorough:
            patch.setenv("LP_NATIVE_VECTOR_WIDTH", os.environ.get("LP_NATIVE_VECTOR_WIDTH", "128"))
        # The tests start hundreds of processes, and without bytecode each takes a second longer.
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(whole_run / "bytecode"))
        yield variables(own)


@pytest.fixture(scope="session")
def _new_daemon(_isolated, request, tmp_path_factory):
    validated = not request.config.getoption("--no-validation-layer")
    return lambda provider, **chosen: Daemon(tmp_path_factory.mktemp(provider), provider, validated=validated, **chosen)


@contextlib.contextmanager
def _pointing_back():
    """Afterwards the SDK points where it did before."""
    before = {name: os.environ[name] for name in POINTERS}
    try:
        yield
    finally:
        session.close()
        os.environ.update(before)


@pytest.fixture(scope="session")
def _shared_daemons(_new_daemon):
    """One daemon for each provider, kept for the whole run: parallel workers switch between providers often."""
    # They compile thousands of kernels for one client at a time, which `warmup` would only make take a third longer.
    lacking = {name: ["warmup", *BARE_DEVICE * (name == "kompute")] for name in PROVIDERS}
    daemons = {name: _new_daemon(name, disabled_features=",".join(lacking[name])) for name in PROVIDERS}
    yield daemons
    with contextlib.ExitStack() as stack:
        for daemon in daemons.values():
            if daemon.process is not None:
                stack.callback(daemon.check_output)
                stack.callback(daemon.stop)


@pytest.fixture(scope="session", params=PROVIDERS)
def provider(request, _shared_daemons):
    """The name of a provider, at whose daemon this process's SDK and environment now point."""
    daemon = _shared_daemons[request.param]
    if not daemon.is_running:
        daemon.start()
    with _pointing_back():
        daemon.use()
        yield request.param


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports SciPy, scikit-learn and Dask. The garbage collector need not walk all that, then or later."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # Dask would take `gc.disable()` during its import for the state to go back to
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


def pytest_itemcollected(item):
    """Lets `-k vulkan` and `-k kompute` also find a test that starts such a daemon itself, by a helper or a fixture."""
    if turns.gpu_of(item) is None and {"start_daemon", "start_module_daemon"} & set(item.fixturenames):
        fixtures = [each[-1].func for each in item._fixtureinfo.name2fixturedefs.values()]
        own = [each for each in (item.function, *fixtures) if each.__module__ == item.module.__name__]
        named = (vars(item.module).get(name) for each in own for name in each.__code__.co_names)
        own += [each for each in named if inspect.isfunction(each) and each.__module__ == item.module.__name__]
        source = "".join(map(inspect.getsource, own))
        item.extra_keyword_matches.update(name for name in GPU_PROVIDERS if f'"{name}"' in source)


def _file_by_file(items):
    """Files that keep a core busy compiling kernels alternate with files that mostly wait for processes.

    Within each kind the long ones come first, and quick folders last, so that parallel workers end together.
    """
    files, kinds = defaultdict(list), defaultdict(list)
    for item in items:
        files[item.path].append(item)
    for path in files:
        kinds[KIND_OF_FOLDER.get(turns.part_of(path), "compiling")].append(path)
    place = {}
    for kind, paths in kinds.items():
        if kind == "compiling":
            paths.sort(key=lambda path: -sum("vulkan" in item.name for item in files[path]))
        place |= {path: (kind == "quick") + rank / len(paths) for rank, path in enumerate(paths)}
    return [item for path in sorted(files, key=place.get) for item in files[path]]


@pytest.hookimpl(trylast=True)  # after pytest has sorted by provider
def pytest_collection_modifyitems(items):
    """A test marked `providers(...)` exists for those only."""

    def is_meant(item):
        marker = item.get_closest_marker("providers")
        return marker is None or item.callspec.params["provider"] in marker.args

    meant = list(filter(is_meant, items))
    spared = () if effort.is_thorough else turns.left_out(meant)
    items[:] = _file_by_file(item for item in meant if item not in spared)


@pytest.fixture(scope="module", autouse=True)
def _unaffected_by_other_files():
    """Which files share a worker differs from run to run. They must not decide this one's plans or warnings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "planner", PlanCache())
        patch.setattr(history.clock, "swept_at", history.clock.now)
        patch.setattr(host, "_warned", set())
        patch.setattr(slow_loops, "operations", Counter())
        patch.setattr(slow_loops, "reads", Counter())
        yield


@pytest.fixture(autouse=True)
def _daemon_of_the_test(request, _isolated):
    """Checks the shared daemon after a test that uses it, and hides it from one that does not."""
    if "provider" not in request.fixturenames:
        with contextlib.ExitStack() as stack:
            if "start_module_daemon" not in request.fixturenames:
                stack.enter_context(_pointing_back())
                session.close()
                os.environ.update(_isolated)
            yield
        return
    daemon = request.getfixturevalue("_shared_daemons")[request.getfixturevalue("provider")]
    if not daemon.is_running:  # an earlier test has already failed for it
        daemon.start()
    yield
    daemon.check_output()
    assert daemon.is_running, f"the daemon died:\n{daemon.log.read_text()[-4000:]}"


@pytest.fixture
def empty_daemon(provider, _shared_daemons):
    """The provider's daemon, once it has no clients and no arrays."""
    daemon = _shared_daemons[provider]
    daemon.use()
    try:
        wait_until(lambda: not daemon.status()["clients"] and not daemon.status()["arrays"], "the daemon is empty")
    except pytest.fail.Exception:
        daemon.kill()  # or what one test has left behind would fail all later ones, each after a minute
        raise
    return daemon


@contextlib.contextmanager
def _private_daemons(new_daemon):
    with contextlib.ExitStack() as stack:

        def start(provider="cpu", **chosen):
            daemon = new_daemon(provider, **chosen)
            stack.callback(daemon.check_output)
            stack.callback(daemon.stop)
            daemon.start()
            daemon.use()
            return daemon

        with _pointing_back():
            yield start


@pytest.fixture
def start_daemon(_new_daemon):
    """`start_daemon(provider, **settings)` starts a private daemon for this test, and points the SDK at it."""
    with _private_daemons(_new_daemon) as start:
        yield start


@pytest.fixture(scope="module")
def start_module_daemon(_new_daemon):
    """`start_daemon` for fixtures that a whole module shares. Such a module does not use `provider`."""
    with _private_daemons(_new_daemon) as start:
        yield start

import pytest
from support.gates import Gate
from support.waiters import with_gates

import vkfuse as vf


@pytest.fixture(scope="module")
def _gated_daemon(start_module_daemon, tmp_path_factory):
    return start_module_daemon(further_variables=with_gates(tmp_path_factory.mktemp("plugin")))


@pytest.fixture
def gated_daemon(_gated_daemon, start_module_daemon):
    """The module's daemon with the plugin of `gates.py`, and a new connection to it."""
    _gated_daemon.use()
    vf.sync()
    yield _gated_daemon
    _gated_daemon.check_output()


@pytest.fixture
def start_gated(start_daemon, tmp_path):
    """For a test that needs settings of its own, or kills its daemon."""
    return lambda provider="cpu", **settings: start_daemon(provider, further_variables=with_gates(tmp_path), **settings)


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()

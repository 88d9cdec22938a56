import contextlib

import pytest
from support.replays import DRIVERS, RawClient, start_audited, switched


@pytest.fixture(scope="module", params=DRIVERS)
def _audited(request, start_module_daemon, tmp_path_factory):
    daemon = start_audited(start_module_daemon, tmp_path_factory.mktemp("audited"), request.param)
    yield daemon
    daemon.stop()


@pytest.fixture
def daemon(_audited):
    """This process is a new client of it, whose first run of each plan goes group by group."""
    _audited.use()
    yield _audited
    _audited.check_output()


@pytest.fixture(params=["whole", "in_segments"])
def _either_way(request, daemon):
    with switched(daemon, "short") if request.param == "in_segments" else contextlib.nullcontext():
        yield


@pytest.fixture
def new_client(daemon):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(RawClient(daemon)))


@pytest.fixture
def client(new_client):
    return new_client()

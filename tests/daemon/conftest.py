import contextlib
from pathlib import Path

import numpy as np
import pytest
from support.daemons import wait_until, with_plugins
from support.oracle import equal
from support.peer import HELLO, Peer

import vkfuse as vf


@pytest.fixture
def stranger(empty_daemon):
    """A peer that has not greeted. Meanwhile this process holds an array, which must come to no harm."""
    bystander = vf.asarray(np.arange(100, dtype=np.int32))
    vf.sync()
    with contextlib.closing(Peer(empty_daemon.runtime_dir)) as peer:
        yield peer
        assert equal(bystander, np.arange(100))
    wait_until(lambda: (vf.stats()["clients"], vf.stats()["arrays"]) == (1, 1), "all of the peer's has gone")


@pytest.fixture
def peer(stranger):
    stranger.connect(stranger.greet(HELLO)[0])
    return stranger


@pytest.fixture
def start_fault(tmp_path):
    """The file that tells the fragile provider how to fail as it starts."""
    (tmp_path / "start").touch()
    return tmp_path / "start"


@pytest.fixture
def fragile_variables(tmp_path, start_fault):
    installed = with_plugins(tmp_path, Path(__file__).parent, fragile="fragile_provider")
    return installed | {"FRAGILE_START": str(start_fault), "VKFUSE_PROVIDER": "fragile"}


@pytest.fixture
def start_fragile(start_daemon, fragile_variables):
    return lambda **settings: start_daemon("fragile", further_variables=fragile_variables, **settings)

import contextlib

import numpy as np
import pytest
from support.daemons import wait_until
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

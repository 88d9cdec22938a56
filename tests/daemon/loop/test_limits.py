"""Each stated limit gives a clear refusal, and a client that does not read pauses only its own work."""

import contextlib
import os
import resource
import socket

import msgpack
import numpy as np
import pytest
from support.daemons import PATIENCE_S, wait_until
from support.peer import HELLO, Peer
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse._client.session import session
from vkfuse_plan import limits
from vkfuse_plan.wire import messages
from vkfuse_settings import RuntimeDir

_PAGE = bytes(range(256)) * 64
_READ = ["read", 0, 0, len(_PAGE)]


@pytest.fixture(scope="module")
def _daemon(start_module_daemon):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return start_module_daemon()


@pytest.fixture
def daemon(_daemon):
    _daemon.use()
    wait_until(lambda: not _daemon.status()["clients"], "the daemon is empty")
    yield _daemon
    assert (vf.ones(3).sum().item(), vf.stats()["pid"]) == (3, _daemon.pid)


@pytest.fixture
def peer(daemon):
    with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(HELLO)[0], unread_limit=1)
        assert peer.ask(["upload", 0, ["uint8", len(_PAGE)], 0, _PAGE]) == (None, None)
        yield peer


def post_until_paused(daemon, peer):
    """The serials of the reads that were sent."""
    serials, before = [], daemon.status()["downloaded_bytes"]

    def is_paused_or_served():
        status = daemon.status()
        return status["paused_clients"] or status["downloaded_bytes"] == before + len(serials) * len(_PAGE)

    while not daemon.status()["paused_clients"]:
        serials += [peer.post(_READ) for _ in range(256)]
        wait_until(is_paused_or_served, "the reads have been taken in")
    return serials


def test_a_client_that_does_not_read_is_paused_and_loses_nothing(daemon, peer):
    serials = post_until_paused(daemon, peer)
    done = daemon.status()["downloaded_bytes"]
    serials += [peer.post(_READ) for _ in range(500)]
    assert (vf.asarray(np.float32([1, 2])) * 2).tolist() == [2, 4]
    assert vf.stats()["downloaded_bytes"] == done + 8
    assert [peer.receive() for _ in serials] == [(serial, _PAGE, None) for serial in serials]
    assert (peer.ask(_READ), daemon.status()["paused_clients"]) == ((_PAGE, None), 0)


def test_requests_in_flight(daemon, peer):
    serials = post_until_paused(daemon, peer)
    serials += [peer.post(_READ) for _ in range(20 * limits.MAX_REQUESTS_IN_FLIGHT)]
    while (reply := peer.receive())[0] != -1:
        assert reply == (serials.pop(0), _PAGE, None)
    assert reply[2][:2] == ["LimitExceeded", "a client may have at most 1024 requests and 134217728 bytes in flight"]


def test_a_paused_client_that_leaves_is_forgotten(daemon, peer):
    post_until_paused(daemon, peer)
    peer.close()
    wait_until(lambda: not any(map(daemon.status().get, ["paused_clients", "clients", "arrays"])), "it has gone")


def test_message_and_plan_size(peer):
    assert peer.send(bytes(limits.MAX_MESSAGE_NBYTES + 1))[1][:2] == [
        "LimitExceeded",
        "a request has at most 33554432 bytes",
    ]
    assert "length <= 16777216" in peer.ask(["define", 0, bytes(limits.MAX_PLAN_NBYTES + 1)])[1][1]
    assert peer.ask(_READ) == (_PAGE, None)


def test_nodes(daemon):
    x = vf.asarray([1.0, 2.0])
    many = [x + number for number in range(limits.MAX_PLAN_NODES // 2 + 1)]
    with pytest.raises(vf.LimitExceeded, match="at most 131072 nodes"):
        vf.eval(*many)
    assert many[-1].tolist() == [65537, 65538]


def test_rank(peer):
    assert vf.ones((1,) * limits.MAX_RANK).sum().item() == 1
    with pytest.raises(ValueError, match="64"):
        vf.ones((1,) * (limits.MAX_RANK + 1))
    plan = msgpack.unpackb(messages.encode(plan_of(-lazy(4))))
    plan[4][0][0][1] = [1] * limits.MAX_RANK + [4]
    assert "length <= 64" in peer.ask(["define", 0, msgpack.packb(plan)])[1][1]


def test_array_size(peer):
    with pytest.raises(vf.LimitExceeded, match="more than 1099511627776 elements"):
        (vf.ones((1 << 21, 1)) + vf.ones(1 << 20)).sum().item()
    assert "<= 1099511627776" in peer.ask(["upload", 1, ["uint8", limits.MAX_ELEMENTS + 1], 0, b"a"])[1][1]
    with pytest.raises(vf.OutOfMemory):
        vf.eval(largest := vf.ones(limits.MAX_ELEMENTS, dtype=np.complex128) + 1)
        largest[0].item()


def test_clients(daemon):
    with contextlib.closing(Peer(daemon.runtime_dir)) as crowd:
        assert all(crowd.greet(HELLO, 4096)[0] for _ in range(limits.MAX_CLIENTS))
        with pytest.raises(vf.LimitExceeded, match="at most 1024 clients"):
            vf.sync()
    wait_until(lambda: not daemon.status()["clients"], "they have gone")


def test_links_that_never_greet_keep_nobody_out(daemon):
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(contextlib.closing(RuntimeDir(daemon.runtime_dir)))
        links = [stack.enter_context(runtime.dial()) for _ in range(limits.MAX_CLIENTS + 10)]
        vf.sync()
        links[0].settimeout(PATIENCE_S)
        assert b"greeting" in links[0].recv(1000)


def test_the_daemon_listens_on_no_network(daemon):
    session.close()
    targets = []
    for pid in (daemon.pid, daemon.process.pid):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    with socket.socket() as own:  # shows that the table would give one away
        own.bind(("127.0.0.1", 0))
        own.listen()
        with open("/proc/net/tcp") as table:
            listed = {f"socket:[{line.split()[9]}]" for line in table}
        assert f"socket:[{os.fstat(own.fileno()).st_ino}]" in listed
    assert listed.isdisjoint(targets)


@pytest.mark.parametrize("name", ["vulkan", "kompute"])
def test_256_clients_at_once_cost_no_device_memory(start_daemon, name):
    daemon = start_daemon(name)
    define = ["define", 0, messages.encode(plan_of(-lazy(64)))]

    def work(peers):
        for number, peer in enumerate(peers):
            upload = ["upload", 0, ["float32", 64], 0, np.full(64, number, np.float32).tobytes()]
            peer.post(define, upload, ["run", 0, [0], [], [[1, 1]]], ["read", 1, 0, 256], ["release", [0, 1]])
        for number, peer in enumerate(peers):
            assert np.array_equal(np.frombuffer(peer.receive()[1], np.float32), np.full(64, -number))
        status = daemon.status()
        return status["clients"], status["resident_bytes"], status["pooled_bytes"]

    with contextlib.ExitStack() as stack:

        def join():
            peer = stack.enter_context(contextlib.closing(Peer(daemon.runtime_dir)))
            peer.connect(peer.greet(HELLO)[0])
            return peer

        _, _, pooled = work(peers := [join()])
        assert pooled > 0
        assert work(peers + [join() for _ in range(255)]) == (256, 0, pooled)

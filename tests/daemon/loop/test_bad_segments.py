"""A bad segment or span fails the transfer that names it, and other clients notice nothing."""

import fcntl
import os
import socket

import msgpack
import pytest
from support.daemons import wait_until

import vkfuse as vf
from vkfuse_plan.limits import MAX_SEGMENTS

NBYTES = 64 << 10
DATA = bytes(range(16))
SLOT = ["uint8", len(DATA)]


def round_trip(peer, segment_id, nbytes=NBYTES):
    """Through a sound segment, from its last bytes to its first."""
    fd = peer.memfd(nbytes)
    os.pwrite(fd, DATA, nbytes - 16)
    peer.share(segment_id, fd)
    upload, read = ["upload", 1000, SLOT, 0, [nbytes - 16, 16, segment_id]], ["read", 1000, 0, [0, 16, segment_id]]
    assert peer.ask(upload, read, ["release", [1000]]) == (None, None)
    return os.pread(fd, 16, 0)


def assert_refused(peer, span, reason):
    assert peer.ask(["upload", 0, SLOT, 0, DATA]) == (None, None)
    for command in (["upload", 1, SLOT, 0, span], ["read", 0, 0, span]):
        kind, message = peer.ask(command)[1]
        assert (kind, reason in message) == ("ProtocolError", True), message
    assert round_trip(peer, 99) == DATA


@pytest.mark.parametrize("fault", ["unsealed", "truncated", "empty", "read-only", "no memfd", "no descriptor"])
def test_a_segment_that_cannot_be_mapped_safely(peer, fault, tmp_path):
    (tmp_path / "file").write_bytes(bytes(NBYTES))
    with (tmp_path / "file").open("r+b") as file:
        fds = {
            "unsealed": [peer.memfd(NBYTES, seals=0)],
            "truncated": [peer.memfd(NBYTES, seals=fcntl.F_SEAL_GROW)],
            "empty": [peer.memfd(0)],
            "read-only": [peer.memfd(NBYTES, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)],
            "no memfd": [file.fileno()],
            "no descriptor": [],
        }[fault]
        peer.share(7, *fds)
    if fault == "truncated":
        assert peer.ask(["sync"]) == (None, None)
        os.ftruncate(fds[0], 0)
    assert_refused(peer, [0, 16, 7], "sealed against shrinking")


@pytest.mark.parametrize(
    ("span", "reason"),
    [([0, 16, 8], "no segment has id 8"), ([NBYTES - 15, 16, 7], "outside"), ([1 << 39, 16, 7], "outside")],
    ids=["unknown segment", "over the end", "past the end"],
)
def test_a_span_that_lies_in_no_segment(peer, span, reason):
    peer.share(7, peer.memfd(NBYTES))
    assert_refused(peer, span, reason)


def test_a_released_segment_is_unknown(peer):
    assert round_trip(peer, 7) == DATA
    assert peer.ask(["release", [7]]) == (None, None)
    assert_refused(peer, [0, 16, 7], "no segment has id 7")


def test_a_segment_of_a_length_that_no_device_imports_is_staged(peer):
    assert round_trip(peer, 7, nbytes=NBYTES + 37) == DATA


@pytest.mark.parametrize(
    "messages",
    [[b"share"], [["share", -1]], [["share", 7]] * 2, [["share", each] for each in range(MAX_SEGMENTS + 1)]],
    ids=["malformed", "bad id", "id in use", "too many"],
)
def test_a_share_that_breaks_the_protocol_ends_that_client_alone(peer, messages):
    fd = peer.memfd(NBYTES)
    for each in messages:
        socket.send_fds(peer.link, [each if isinstance(each, bytes) else msgpack.packb(each)], [fd])
    assert peer.link.recv(1) == b""
    assert "unknown client" in peer.ask(["sync"])[1][1]
    wait_until(lambda: vf.stats()["clients"] == 1, "only this process is left")

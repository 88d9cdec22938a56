"""A malformed message or plan gets an error reply, and other clients notice nothing."""

import msgpack
import numpy as np
import pytest
from support.peer import HELLO
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_plan.limits import SEGMENT_NBYTES
from vkfuse_plan.wire import messages


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [
        ({"raw": b"hello"}, "malformed greeting"),
        ({"raw": msgpack.packb(["hello", 99, "auto"])}, "this client 99"),
        ({"raw": HELLO, "seals": 0}, "sealed"),
        ({"raw": HELLO, "nbytes": 0}, "not empty"),
    ],
)
def test_a_bad_greeting(stranger, greeting, reason):
    token, failure = stranger.greet(**greeting)
    assert (token, reason in failure[1]) == (b"", True)


def test_a_request_without_a_greeting(stranger):
    stranger.connect(b"nobody")
    assert "unknown client" in stranger.ask(["sync"])[1][1]


def test_bytes_that_are_no_request(peer):
    request = msgpack.packb([1, [["sync"]], True])
    wrong = [
        [1, [["dance"]], True],
        [1, [["sync", 1]], True],
        [-1, [], True],
        {"serial": 1},
        [1, [["read", 0, 3, 4]], True],
    ]
    for frames in [
        [b""], [b"\xc1"], [request[:-1]], [request + b"\0"], [request, request], [b"\xdd\xff\xff\xff\xff"],
        [b"\x91" * 100_000], [b"\x93\x01\x91\x91\xa2\xff\xfe\xc3"], *([msgpack.packb(each)] for each in wrong),
    ]:  # fmt: skip
        assert peer.send(*frames)[1][0] == "ProtocolError", frames
    assert peer.ask(["sync"]) == (None, None)


_SETUP = [
    ["upload", 0, ["float32", 4], 0, bytes(16)],
    ["upload", 1, ["float32", 8], 0, bytes(16)],
    ["upload", 2, ["int32", 4], 0, bytes(16)],
    ["define", 0, messages.encode(plan_of(lazy(4) + 1))],
]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["read", 9, 0, 4], "no array has id 9"),
        (["read", 0, 16, 4], "outside an array"),
        (["read", 1, 0, 4], "not fully uploaded"),
        (["read", 0, 0, [SEGMENT_NBYTES - 8, 16]], "outside the client's segment"),
        (["upload", 0, ["float32", 4], 0, bytes(16)], "in use"),
        (["upload", 9, ["float32", 1], 0, bytes(8)], "do not continue"),
        (["upload", 1, ["float32", 8], 32, bytes(16)], "do not continue"),
        (["define", 1, b"plan"], "malformed plan"),
        (["run", 1, [0], [bytes(4)], [[1, 9]]], "no plan"),
        (["run", 0, [2], [bytes(4)], [[1, 9]]], "sizes and dtypes"),
        (["run", 0, [0], [bytes(3)], [[1, 9]]], "scalars"),
        (["run", 0, [0], [bytes(4)], [[0, 9]]], "does not write"),
        (["run", 0, [0], [bytes(4)], [[1, 0]]], "in use"),
        (["run", 0, [0], [bytes(4)], [[1, 8], [1, 9]]], "twice"),
        (["bequeath", b"nobody"], "token"),
    ],
)
def test_a_command_that_makes_no_sense(peer, command, reason):
    assert peer.ask(*_SETUP) == (None, None)
    kind, message = peer.ask(command)[1]
    assert (kind, reason in message) == ("ProtocolError", True), message
    assert peer.ask(["run", 0, [0], [np.float32(3).tobytes()], [[1, 9]]], ["read", 9, 0, 4]) == (b"\0\0@@", None)


def test_an_array_too_large_for_any_memory(peer):
    define = ["define", 0, messages.encode(plan_of(vf.ones(1 << 39)))]
    assert peer.ask(define, ["run", 0, [], [bytes(4)], [[0, 0]]], ["read", 0, 0, 4])[1][0] == "OutOfMemory"

"""A malformed message or plan gets an error reply, and other clients notice nothing."""

import copy
import random

import msgpack
import numpy as np
import pytest
from support.peer import HELLO
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_plan import messages
from vkfuse_plan.limits import SEGMENT_NBYTES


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


def unpacked(plan):
    return msgpack.unpackb(messages.encode(plan))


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


def _valid_plans():
    x, g, i = lazy(6, 4), lazy(6, 6), lazy(6, dtype=np.int32)
    written = x.copy()
    written[1:3, ::-2] = 5
    graphs = [
        vf.where(x > 1, vf.sin(x), x[0]) + vf.eye(6, 4), (x * x).var(axis=1) + 1, vf.tanh(g @ x + x), written, i**i,
        vf.cov(x, weights=g[0], nan_policy="omit"), vf.image_normalize(x, gain=x[0, 0], gamma=2), vf.power_step(g, x),
        vf.explained_variance(x, g),
    ]  # fmt: skip
    return [unpacked(plan_of(each)) for each in graphs]


def _places(tree):
    for index, branch in enumerate(tree):
        yield tree, index
        if isinstance(branch, list):
            yield from _places(branch)


def _mutated(plan, rng):
    plan = copy.deepcopy(plan)
    places = list(_places(plan))
    parent, index = rng.choice(places)
    old = parent[index]
    alike = [each[at] for each, at in places if type(each[at]) is type(old)]
    choices = [copy.deepcopy(rng.choice(alike)), rng.choice([None, "", -1, [], 1.5, b""])]
    if isinstance(old, list):
        choices += [old[:-1], old + old[-1:], old[::-1], []]
    elif isinstance(old, str):
        choices += ["bool", "uint8", "float64", "complex64", "max", "cast"]
    elif isinstance(old, int):
        choices += [old + 1, old - 1, -old, 0, 1 << 40, (1 << 64) - 1]
    parent[index] = rng.choice(choices)
    return plan


def test_mutated_plans_are_refused_or_run_without_a_fault(provider, peer, request):
    rng, plans, accepted = random.Random(0), _valid_plans(), 0
    count = {"cpu": 3000, "kompute": 120, "vulkan": 120}[provider] * request.config.getoption("--examples-times")
    for _ in range(count):
        plan = _mutated(rng.choice(plans), rng)
        _, failure = peer.ask(["define", 0, msgpack.packb(plan)])
        if failure is not None:
            assert failure[0] in ("ProtocolError", "LimitExceeded"), (failure, plan)
            continue
        _, slots, input_count, scalars, _ = plan
        shapes = [shape for call in messages.decode_plan(msgpack.packb(plan)).calls for _, shape in call.group.leaves()]
        if any(np.prod(shape) > 1000 for shape in (*shapes, *(size for _, size in slots))):
            continue
        accepted += 1
        ids = range(len(slots))
        ones = [np.ones(size, dtype).tobytes() for dtype, size in slots[:input_count]]
        commands = [["upload", index, slots[index], 0, raw] for index, raw in enumerate(ones)]
        outputs = [[index, index] for index in ids[input_count:]]
        commands += [["run", 0, [*ids[:input_count]], [np.ones((), each).tobytes() for each in scalars], outputs]]
        commands += [*(["read", index, 0, 1] for index in ids), ["release", [*ids]]]
        assert peer.ask(*commands)[1] is None, plan
    assert 0 < accepted < count / 2

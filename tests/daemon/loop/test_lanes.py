"""Whatever their lanes, and whichever way they come, requests get the answers that they would get one after another."""

import contextlib
import random
import time

import numpy as np
import pytest
from support.daemons import wait_until
from support.peer import HELLO, LINK_HELLO, Peer
from support.plans import lazy, plan_of

from vkfuse_plan.wire import messages

SIZE = 512
# So few that each is soon used again.
ARRAY_IDS, PLAN_IDS = range(10), range(3)


def plans():
    """Each takes two arrays and gives one. One may write over an input, and one takes long enough for a thread."""
    x, y, written = (lazy(SIZE, dtype=np.int32) for _ in range(3))
    written[::2] = y[1::2]
    return [plan_of(each) for each in (x + y, x - y, written, (x[:, None] ^ y).sum(0, dtype=np.int32))]


def random_requests(rng, count):
    """Most commands make sense. The rest fail, which they must do in the same way."""
    known, live = plans(), set()
    # The result has the same slot in each, so any run suits any plan.
    assert {(len(each.slots), each.input_count, len(each.scalars)) for each in known} == {(3, 2, 0)}
    encoded = [*map(messages.encode, known * 5), b"no plan"]

    def some(ids):
        return rng.choice(sorted(ids) if ids and rng.random() < 0.97 else ARRAY_IDS)

    def new():
        live.add(chosen := some(set(ARRAY_IDS) - live))
        return chosen

    def release(array):
        live.discard(array)
        return ["release", [array]]

    def commands():
        match rng.choices(["upload", "run", "donate", "read", "release", "define", "rare"], [3, 6, 2, 6, 4, 1, 1])[0]:
            case "upload" | "run" if len(live) > 7:
                return [release(some(live))]
            case "upload":
                return [["upload", new(), ["int32", SIZE], 0, rng.randbytes(4 * SIZE)]]
            case "run":
                return [["run", rng.choice(PLAN_IDS), [some(live), some(live)], [], [[2, new()]]]]
            case "donate":
                inputs = [some(live), some(live)]
                return [["run", rng.choice(PLAN_IDS), inputs, [], [[2, new()]], [], [0]], release(inputs[0])]
            case "read":
                return [["read", some(live), 0, 64]]
            case "release":
                return [release(some(live))]
            case "define":
                return [["define", rng.choice(PLAN_IDS), rng.choice(encoded)]]
        publish = ["publish", "lanes", [["array", "int32", [SIZE]]], [some(live)], False, False]
        return [rng.choice([["sync"], ["forget", rng.choice(PLAN_IDS)], publish, publish, ["unpublish", "lanes"]])]

    requests = [[["define", each, encoded[each + 1]] for each in PLAN_IDS]]
    requests += [[each for _ in range(rng.randint(0, 3)) for each in commands()] for _ in range(count)]
    requests += [[["read", each, 0, 4 * SIZE]] for each in ARRAY_IDS]
    return [*requests, [["sync"], ["lookup", "lanes", None, [99]], ["unpublish", "lanes"], ["read", 99, 0, 64]]]


def converse(daemon, requests, hello, options):
    """The answer and the failure of each request, in the order in which they came."""
    answers = {}
    with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(hello)[0])
        for commands in requests:
            peer.post(*commands, **options())
        for _ in requests:
            serial, answer, failure, _, _, unfinished, _ = peer.reply()
            assert set(unfinished) == set(range(1, serial)).difference(answers)
            answers[serial] = answer, failure
    return answers


@pytest.mark.providers("cpu", "vulkan")
@pytest.mark.parametrize("hello", [HELLO, LINK_HELLO], ids=["zeromq", "link"])
def test_random_requests_on_random_lanes(empty_daemon, hello, request):
    def options():
        if rng.random() < change:
            lane[0] = rng.randrange(5)
        return {"lane": lane[0], "over_link": hello is LINK_HELLO and rng.random() < 0.8}

    overtaken = values = 0
    for seed in range(12 * request.config.getoption("--examples-times")):
        rng, lane, change = random.Random(seed), [0], [1, 0.3, 0.03][seed % 3]
        requests = random_requests(rng, 120)
        expected, found = (
            converse(empty_daemon, requests, HELLO, dict),
            converse(empty_daemon, requests, hello, options),
        )
        assert found == expected, f"seed {seed}"
        overtaken += list(found) != list(expected)
        values += sum(answer is not None for answer, _ in found.values())
    assert overtaken
    assert values > 200
    wait_until(lambda: not empty_daemon.status()["arrays"], "the clients have left nothing")


def test_a_daemon_that_stops_delivers_the_replies_that_had_no_room_on_the_link(start_daemon):
    daemon, count, values = start_daemon("cpu"), 100, bytes(range(256)) * 64
    with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
        peer.greet(LINK_HELLO)
        peer.post(["upload", 0, ["uint8", len(values)], 0, values], over_link=True)
        assert peer.receive() == (1, None, None)
        serials = [peer.post(["read", 0, 0, len(values)], lane=lane, over_link=True) for lane in range(count)]
        wait_until(lambda: daemon.status()["downloaded_bytes"] == count * len(values), "all have been read")
        daemon.process.terminate()
        time.sleep(0.3)  # long enough for a daemon to leave too early
        assert sorted(peer.receive() for _ in serials) == [(serial, values, None) for serial in serials]

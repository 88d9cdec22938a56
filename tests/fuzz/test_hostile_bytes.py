"""No bytes crash the daemon, and no plan touches memory outside its own arrays."""

import contextlib
import random
import typing
from collections import Counter

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hostile, unit_rows
from support.daemons import wait_until
from support.mutations import MESSAGES, is_small, mutated, valid_plans
from support.peer import HELLO, LINK_HELLO, Peer
from support.plans import lazy, plan_of

import vkfuse as vf
from vkfuse_plan import graph, plan
from vkfuse_plan.fusion.plan_cache import PlanCache
from vkfuse_plan.fusion.traces import trace
from vkfuse_plan.layout import Layout
from vkfuse_plan.wire import messages

_GUARDS, _HOLES = 1000, 2000


@pytest.fixture
def times(request):
    return request.config.getoption("--examples-times")


def test_the_plans_to_mutate_are_valid_and_have_every_kind_of_group(monkeypatch):
    unit_rows.add(monkeypatch)
    raws = [msgpack.packb(each) for each in valid_plans()]
    assert [hostile.check(raw) for raw in raws] == ["valid" if b"custom" in raw else "run" for raw in raws]
    assert {type(call.group) for raw in raws for call in messages.decode_plan(raw).calls} == set(
        typing.get_args(plan.Group)
    )


_TREES = st.recursive(
    st.none() | st.booleans() | st.integers(-(1 << 63), (1 << 64) - 1) | st.floats() | st.text() | st.binary(), st.lists
)


@given(st.binary() | _TREES.map(msgpack.packb))
def test_any_bytes_are_refused(raw):
    assert hostile.check(raw) == "refused"


def test_mutated_trees_and_bytes(times, monkeypatch):
    unit_rows.add(monkeypatch)
    rng, trees, outcomes = random.Random(0), [*valid_plans(), *MESSAGES], Counter()
    for _ in range(6000 * times):
        raw = bytearray(msgpack.packb(mutated(rng.choice(trees), rng)))
        if rng.random() < 0.2:
            raw[rng.randrange(len(raw))] = rng.randrange(256)
        outcomes[hostile.check(bytes(raw))] += 1
    assert min(outcomes["refused"], outcomes["run"]) > 500


def requests_to_mutate():
    """Lists of commands, and the commands that they build on."""
    requests = [tree[1] for tree in MESSAGES if isinstance(tree[0], int)]
    upload, define = requests[0][0], ["define", 0, messages.encode(plan_of(lazy(4) + 1))]
    requests += [[["run", 0, [0], [bytes(4)], [[1, 9]]], ["read", 9, 0, 4], ["explain", 0]]]
    requests += [[["run", 0, [-1], [bytes(4)], [[1, 9]], [], [0], [[["float32", 4], bytes(16)]]], ["read", 9, 0, 4]]]
    cache = PlanCache()
    *_, planned = (cache.plan(trace([graph.assign(lazy(4).node, Layout((), (), n), vf.ones(()).node)])) for n in (1, 2))
    with_gaps = ["define", 1, planned.template.encoded, [list(each) for each in planned.template.gaps], True]
    requests += [[with_gaps, ["run", 1, [0], [bytes(4)], [[2, 9]], [n], [0]], ["read", 9, 0, 4]] for n in (1, 3)]
    return requests, [["release", [*range(11)]], upload, define]


def test_mutated_requests_in_a_daemon(start_daemon, times):
    """An error of no stated kind is a fault of the daemon's."""
    daemon, rng, kinds = start_daemon(host_memory_limit="1MiB"), random.Random(0), Counter()
    requests, setup = requests_to_mutate()
    with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(HELLO)[0])
        for _ in range(2000 * times):
            peer.ask(*setup)
            _, failure = peer.ask(*(commands := mutated(rng.choice(requests), rng)))
            kinds[kind := failure and failure[0]] += 1
            assert kind != "Error", (failure, commands)
    assert min(kinds[None], kinds["ProtocolError"]) > 100
    assert (daemon.status()["pid"], vf.ones(3).sum().item()) == (daemon.pid, 3)


def test_mutated_requests_on_many_lanes_and_over_the_link(start_daemon, times):
    """Each gets one reply. Then the client leaves in the middle of more, some with their serials and lanes mutated."""
    daemon, rng, kinds = start_daemon(host_memory_limit="1MiB"), random.Random(0), Counter()
    requests, setup = requests_to_mutate()
    for _ in range(40 * times):
        with contextlib.closing(Peer(daemon.runtime_dir)) as peer:
            peer.connect(peer.greet(LINK_HELLO)[0])
            for _ in range(50):
                commands = mutated(rng.choice(requests), rng) if rng.random() < 0.7 else setup
                last = peer.post(*commands, lane=rng.randrange(4), over_link=rng.random() < 0.7)
            replies = [peer.receive() for _ in range(last)]
            kinds.update(failure and failure[0] for _, _, failure in replies)
            serials = [serial for serial, _, _ in replies if serial > 0]
            assert len(set(serials)) == len(serials)
            with contextlib.suppress(ConnectionError):
                for serial in range(last + 1, last + 20):
                    request = [serial, rng.choice(requests), True, False, rng.randrange(4)]
                    peer.link.send(msgpack.packb(mutated(request, rng) if rng.random() < 0.3 else request))
    assert (kinds["Error"], min(kinds[None], kinds["ProtocolError"]) > 100) == (0, True)
    wait_until(lambda: not daemon.status()["clients"], "the clients have gone")
    assert (daemon.status()["pid"], vf.ones(3).sum().item()) == (daemon.pid, 3)


def run_among_guards(peer, source, fill):
    """The answers to reads of all that the plan writes. Its arrays lie between guards, in memory full of `fill`."""
    slots, rng, guard = source.slots, np.random.default_rng(0), bytes([fill]) * 4096
    inputs, outputs = range(source.input_count), range(source.input_count, len(slots))
    values = {index: hostile.some_values(slots[index], rng) for index in inputs}
    commands = []
    for index, slot in enumerate(slots):
        commands += [["upload", _GUARDS + index, ["uint8", len(guard)], 0, guard]]
        if index in inputs:
            commands += [["upload", index, [slot.dtype, slot.size], 0, values[index]]]
        else:
            commands += [["upload", _HOLES + index, ["uint8", slot.nbytes], 0, guard[:1] * slot.nbytes]]
        values[_GUARDS + index] = guard
    scalars = [np.ones((), each).tobytes() for each in source.scalars]
    run = ["run", 0, [*inputs], scalars, [[index, index] for index in outputs]]
    assert peer.ask(*commands, ["sync"], ["release", [_HOLES + index for index in outputs]], run) == (None, None)
    answers = [peer.ask(["read", index, 0, slots[index].nbytes]) for index in outputs]
    assert {index: peer.ask(["read", index, 0, len(raw)])[0] for index, raw in values.items()} == values
    peer.ask(["release", [*values, *outputs]])
    return answers


@pytest.mark.one_gpu
def test_mutated_plans_in_a_daemon(provider, empty_daemon, times):
    rng, trees, run_count = random.Random(0), [each for each in valid_plans() if "custom" not in str(each)], 0
    with contextlib.closing(Peer(empty_daemon.runtime_dir)) as peer:
        peer.connect(peer.greet(HELLO)[0])
        while run_count < times * (200 if provider == "cpu" else len(trees)):
            tree = mutated(trees[run_count % len(trees)], rng)
            _, failure = peer.ask(["define", 0, raw := msgpack.packb(tree)])
            if failure is not None:
                assert failure[0] in ("ProtocolError", "LimitExceeded"), (failure, tree)
            elif is_small(source := messages.decode_plan(raw)):
                run_count += 1
                first, second = run_among_guards(peer, source, 0x11), run_among_guards(peer, source, 0xEE)
                # A scatter that breaks its promise of unique addresses may keep any of the values.
                assert first == second or b"unique" in raw, tree
                for failure in [failure for _, failure in first if failure]:
                    assert any(hostile.is_about_data(call.group, *failure) for call in source.calls), (first, tree)

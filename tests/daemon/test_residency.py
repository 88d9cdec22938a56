"""Residency as a state machine: events in, what to free out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vkfuse_daemon.residency import Free, Residency, Resident
from vkfuse_plan.errors import ProtocolError
from vkfuse_plan.messages import Failure
from vkfuse_plan.plan import Slot

PARENT, CHILD = b"parent", b"child"


def array(buffer="buffer", **state):
    return Resident(Slot("float32", 16), {"gpu": buffer}, **state)


@pytest.fixture
def residency():
    residency = Residency()
    residency.add(PARENT, 0, array())
    return residency


def test_a_release_frees_every_copy_of_an_array_that_was_counted_once(residency):
    residency.get(PARENT, 0).copies["cpu"] = "copy"
    assert (residency.arrays, residency.resident_nbytes) == (1, 64)
    assert residency.release(PARENT, 0) == [Free("gpu", "buffer"), Free("cpu", "copy")]
    assert (residency.arrays, residency.resident_nbytes, residency.release(PARENT, 0)) == (0, 0, [])


def test_an_inherited_array_outlives_its_first_owner(residency):
    residency.bequeath(PARENT, CHILD)
    assert residency.drop_client(PARENT) == []
    assert residency.drop_client(CHILD) == [Free("gpu", "buffer")]


def test_ids_belong_to_their_client(residency):
    assert residency.release(CHILD, 0) == []
    with pytest.raises(ProtocolError, match="no array"):
        residency.get(CHILD, 0)
    with pytest.raises(ProtocolError, match="in use"):
        residency.add(PARENT, 0, array())


def test_a_half_uploaded_array_is_not_inherited(residency):
    residency.add(PARENT, 1, array("half", missing_nbytes=32))
    residency.bequeath(PARENT, CHILD)
    assert residency.drop_client(PARENT) == [Free("gpu", "half")]


def test_only_a_new_client_inherits(residency):
    residency.add(CHILD, 0, array())
    with pytest.raises(ProtocolError, match="new client"):
        residency.bequeath(PARENT, CHILD)


def test_a_failed_array_gives_up_its_memory_at_once(residency):
    assert residency.fail(residency.get(PARENT, 0), Failure("Error", "")) == [Free("gpu", "buffer")]
    assert (residency.drop_client(PARENT), residency.arrays, residency.resident_nbytes) == ([], 0, 0)


_EVENTS = st.tuples(st.sampled_from(["add", "add", "release", "fork", "drop"]), st.integers(0, 9), st.integers(0, 2))


@given(st.lists(_EVENTS, min_size=10, max_size=40))
def test_a_buffer_is_freed_exactly_when_its_last_holder_lets_go(events):
    residency, held, live = Residency(), {PARENT: {}}, set()
    for number, (event, choice, array_id) in enumerate(events):
        client, freed = list(held)[choice % len(held)], []
        if event == "add" and array_id not in held[client]:
            residency.add(client, array_id, array(number))
            held[client][array_id] = number
        elif event == "release":
            freed = residency.release(client, array_id)
            held[client].pop(array_id, None)
        elif event == "fork":
            residency.bequeath(client, child := bytes([number]))
            held[child] = dict(held[client])
        elif event == "drop":
            freed = residency.drop_client(client)
            held[client] = {}
        before, live = live, {buffer for arrays in held.values() for buffer in arrays.values()}
        assert sorted(free.buffer for free in freed) == sorted(before - live)
        assert (residency.arrays, residency.resident_nbytes) == (len(live), 64 * len(live))

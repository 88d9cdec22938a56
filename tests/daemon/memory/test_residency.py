"""Residency as a state machine: events in, what to free out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vkfuse_daemon.residency import Account, Residency, Resident
from vkfuse_daemon.sharing.tickets import LIFETIME_S, Tickets
from vkfuse_plan.errors import OutOfMemory, ProtocolError
from vkfuse_plan.plan import Slot
from vkfuse_plan.wire.messages import Failure
from vkfuse_providers.spec import Latch

SLOT = Slot("float32", 1 << 18)
NBYTES = 1 << 20


@pytest.fixture
def residency():
    return Residency("gpu", 2 * NBYTES)


@pytest.fixture
def parent(residency):
    new(residency, account := Account(), 0)
    return account


def new(residency, account, array_id, buffer="buffer"):
    residency.add(account, array_id, array := Resident(SLOT))
    residency.place(array, "gpu", buffer)
    return array


def test_a_release_frees_every_copy_of_an_array_that_was_counted_once(residency, parent):
    residency.place(parent.arrays[0], "cpu", "copy")
    assert (residency.arrays, residency.resident_nbytes) == (1, NBYTES)
    assert list(residency.release(parent, 0)) == [("gpu", "buffer"), ("cpu", "copy")]
    assert (residency.arrays, residency.resident_nbytes, residency.release(parent, 0)) == (0, 0, [])


def test_ids_belong_to_their_client(residency, parent):
    assert residency.release(Account(), 0) == []
    with pytest.raises(ProtocolError, match="no array"):
        residency.get(Account(), 0)
    with pytest.raises(ProtocolError, match="in use"):
        new(residency, parent, 0)


def test_only_a_new_client_inherits_and_only_whole_arrays(residency, parent):
    new(residency, parent, 1, "half").missing_nbytes = 32
    residency.bequeath(parent, child := Account())
    assert residency.drop_client(parent) == [("gpu", "half")]
    with pytest.raises(ProtocolError, match="new client"):
        residency.bequeath(parent, child)
    assert residency.drop_client(child) == [("gpu", "buffer")]


def test_a_failed_array_gives_up_its_memory_at_once(residency, parent):
    assert list(residency.fail(parent, 0, Failure("Error", ""))) == [("gpu", "buffer")]
    assert (parent.nbytes, residency.arrays, residency.drop_client(parent), residency.resident_nbytes) == (0, 0, [], 0)


def test_at_its_limit_a_client_may_still_have_a_tiny_result(residency, parent):
    residency.check_room(parent, NBYTES)
    new(residency, parent, 1)
    residency.check_room(parent, 4)
    with pytest.raises(OutOfMemory, match="client_memory_limit"):
        residency.check_room(parent, NBYTES // 16)


def test_the_least_recently_used_go_first_and_those_in_use_never(residency, parent):
    first, second, third = parent.arrays[0], new(residency, parent, 1), new(residency, parent, 2)
    residency.pin(parent, "gpu", [first])
    residency.touch(first)
    third.moving = Latch()
    assert list(residency.idle("gpu")) == [second]
    unpinned = residency.next_idle()
    residency.unpin(parent)
    assert unpinned.done() and residency.next_idle() is third.moving
    third.moving = None
    assert (list(residency.idle("gpu")), residency.next_idle()) == ([second, third, first], None)


def test_an_array_that_is_dropped_while_it_moves_is_freed_by_the_mover(residency, parent):
    (array := parent.arrays[0]).moving = Latch()
    assert residency.release(parent, 0) == [] and array.is_gone
    array.moving = None
    assert list(residency.vacate(array)) == [("gpu", "buffer")]


def test_a_ticket_holds_its_array_until_it_is_redeemed_once(residency, parent):
    tickets, taker = Tickets(residency), Account()
    ticket = tickets.lend(parent, parent.arrays[0], 0)
    assert residency.drop_client(parent) == []
    for array_id in (0, 1):
        tickets.redeem(taker, ticket, array_id, SLOT)
    assert (taker.arrays[1].failure.kind, len(tickets)) == ("ArrayLost", 0)
    assert residency.drop_client(taker) == [("gpu", "buffer")]


def test_a_ticket_expires_after_ten_minutes_and_counts_against_its_lender_until_then(residency, parent):
    tickets = Tickets(residency)
    tickets.lend(parent, parent.arrays[0], 5)
    assert (residency.release(parent, 0), tickets.expire(604), parent.nbytes) == ([], [], NBYTES)
    assert tickets.next_expiry == 5 + LIFETIME_S
    assert (tickets.expire(605), parent.nbytes) == ([("gpu", "buffer")], 0)


def test_an_expired_ticket_is_good_once_for_as_long_as_its_array_lives(residency, parent):
    tickets, taker, array = Tickets(residency), Account(), parent.arrays[0]
    first, second = tickets.lend(parent, array, 0), tickets.lend(parent, array, 0)
    assert (tickets.expire(LIFETIME_S), len(tickets)) == ([], 0)
    for array_id in (0, 1):
        tickets.redeem(taker, first, array_id, SLOT)
    assert (taker.arrays[0], taker.arrays[1].failure.kind) == (array, "ArrayLost")
    assert [*residency.drop_client(parent), *residency.drop_client(taker)] == [("gpu", "buffer")]
    tickets.redeem(taker, second, 0, SLOT)
    assert (taker.arrays[0].failure.kind, residency.arrays) == ("ArrayLost", 0)


_KINDS = ["add", "add", "release", "fork", "drop", "publish", "publish", "unpublish", "lookup"]


@given(st.lists(st.tuples(st.sampled_from(_KINDS), st.integers(0, 9), st.integers(0, 2)), min_size=10, max_size=40))
def test_a_buffer_is_freed_when_its_last_holder_lets_go_and_counts_against_the_right_accounts(events):
    residency, clients, user, names, live = Residency("gpu"), [Account()], Account(is_user=True), [], {}
    for number, (event, choice, array_id) in enumerate(events):
        client, freed = clients[choice % len(clients)], []
        if event == "add" and array_id not in client.arrays:
            live[new(residency, client, array_id, number)] = number
        elif event == "release":
            freed = residency.release(client, array_id)
        elif event == "fork":
            clients.append(Account())
            residency.bequeath(client, clients[-1])
        elif event == "drop":
            freed = residency.drop_client(client)
        elif event == "publish" and array_id in client.arrays:
            names.append(client.arrays[array_id])
            residency.hold(user, names[-1])
        elif event == "unpublish" and names:
            freed = residency.let_go(user, names.pop(0))
        elif event == "lookup" and names and array_id not in client.arrays:
            residency.add(client, array_id, names[-1])
        held = {*names, *(array for each in clients for array in each.arrays.values())}
        assert sorted(buffer for _, buffer in freed) == sorted(live.pop(array) for array in set(live) - held)
        assert (residency.arrays, residency.resident_nbytes) == (len(held), NBYTES * len(held))
        assert user.nbytes == NBYTES * len(set(names))
        assert all(each.nbytes == NBYTES * len(set(each.arrays.values()) - set(names)) for each in clients)

"""A view of a persisted array survives a restart as its base does."""

import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support.oracle import equal

import vkfuse as vf

VALUES = (np.arange(720) * (1 + 2j)).astype(np.complex64).reshape(6, 10, 12)
VIEWS = [
    lambda x: x[2], lambda x: x[1:, ::-3, 4], lambda x: x.T, lambda x: x.reshape(60, 12), lambda x: x[1, 2, 3, ...],
    lambda x: x.T[3:].T[::2][1], lambda x: np.broadcast_to(x[0, 0], (3, 12)), lambda x: x.diagonal(), lambda x: x.real,
    lambda x: x[::2].imag.T, lambda x: x.reshape(-1)[5:65].reshape(6, 10).T, lambda x: x[None, :0],
]  # fmt: skip
# NumPy copies these, so they are views of nothing that is persisted later.
COPIES = [lambda x: x.T.reshape(-1)[7:90], lambda x: x[1].copy(), lambda x: x[1, 2, 3]]


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


def restart(daemon):
    daemon.kill()
    daemon.start()


def passed(x):
    return pickle.loads(ForkingPickler.dumps(x))


def published(x, persist=False):
    vf.publish("view", x, persist=persist)
    vf.unpublish("view")
    return x


def evaluated(x):
    vf.eval(x)
    return x


USES = [
    lambda x: x,
    evaluated,
    passed,
    published,
    lambda x: published(x, True),
    lambda x: passed(evaluated(x)[...].T).T,
]


@pytest.mark.parametrize("nested", [False, True])
def test_every_view_and_what_is_built_on_it_comes_back_whatever_was_done_with_it(daemon, nested):
    vf.publish("m", {"a": VALUES[0], "b": VALUES} if nested else VALUES, persist=True)
    base = vf.lookup("m")["b"] if nested else vf.lookup("m")
    made = [(use(view(base)), view(VALUES)) for view in VIEWS + COPIES for use in USES]
    del base
    for _ in range(2):
        lazy = [x * 2 for x, _ in made]
        restart(daemon)
        assert all(equal(y, expected * 2) and equal(x, expected) for y, (x, expected) in zip(lazy, made, strict=True))


@pytest.mark.parametrize(
    "make",
    [
        vf.asarray,
        lambda values: vf.asarray(values) + 0,
        lambda values: vf.asarray(np.stack([values * 0, values]))[1],
        lambda values: vf.asarray(values[::-1].T.copy()).T[::-1],
        lambda values: vf.asarray(np.asfortranarray(values)),
    ],
    ids=["uploaded", "lazy", "a part", "turned", "Fortran"],
)
def test_so_does_a_view_from_before_its_base_was_persisted(daemon, make):
    base = make(VALUES)
    views = [view for view in VIEWS if not view(base).size or np.shares_memory(view(base), base)]
    made = [(use(view(base)), view(VALUES)) for view in views for use in (lambda x: x, evaluated, published)]
    vf.publish("m", base, persist=True)
    restart(daemon)
    assert len(views) >= 10 and all(equal(x, expected) for x, expected in made)


def test_what_is_not_on_disk_is_lost_and_not_taken_for_what_is(daemon):
    whole = vf.asarray(VALUES)
    outside, across = evaluated(whole[0]), evaluated(whole[1:3])
    vf.publish("part", whole[2:], persist=True)
    vf.publish("replaced", VALUES, persist=True)
    stale, computed = evaluated(vf.lookup("replaced")[1]), evaluated(vf.lookup("part")[1].astype(np.complex128))
    vf.publish("replaced", VALUES + 1)
    written = vf.lookup("part")[1]
    written[0] = 0
    vf.eval(written)
    restart(daemon)
    for x in (outside, across, stale, computed, written):
        with pytest.raises(vf.ArrayLost):
            x.numpy()


def test_any_of_its_names_will_do_and_views_still_write_through(daemon):
    x = vf.asarray(VALUES)
    for name in "abc":
        vf.publish(name, x, persist=True)
    row = evaluated(x[1])
    vf.unpublish("c")
    vf.publish("b", VALUES * 0)
    restart(daemon)
    row += 1
    assert equal(x[:2], VALUES[:2] + np.array([0, 1])[:, None, None])


def test_a_view_that_is_on_its_way_during_the_restart_arrives(daemon):
    vf.publish("m", VALUES, persist=True)
    ticket = ForkingPickler.dumps(vf.lookup("m").T[2])
    restart(daemon)
    assert equal(pickle.loads(ticket), VALUES.T[2])


def _read_later(x, pipe):
    vf.eval(inner := x[1:])
    pipe.send(None)
    pipe.recv()
    pipe.send((x.numpy(), inner.numpy()))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_view_comes_back_in_the_process_that_it_was_handed_to(daemon, method):
    vf.publish("m", VALUES, persist=True)
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    (child := context.Process(target=_read_later, args=(evaluated(vf.lookup("m").T[2]), theirs))).start()
    theirs.close()
    with ours:
        ours.recv()
        restart(daemon)
        ours.send(None)
        x, inner = ours.recv()
    child.join()
    assert equal(x, VALUES.T[2]) and equal(inner, VALUES.T[2, 1:])


def test_small_results_of_lost_arrays_do_not_fail_a_later_call(daemon):
    large = np.ones(20 << 20, np.uint8)
    kept = [vf.asarray(large).max() for _ in range(6)]
    restart(daemon)
    assert all(vf.asarray(large).min() == 1 for _ in range(3))
    with pytest.raises(vf.ArrayLost):
        kept[0].item()


def test_a_small_lazy_result_is_not_evaluated_behind_the_users_back_and_so_lost(daemon):
    host = np.random.default_rng(0).random((1024, 256))
    vf.publish("large", host, persist=True)
    largest = (x := vf.lookup("large")).max(0)
    assert x.min() == host.min()
    del x
    vf.stats()
    restart(daemon)
    assert equal(largest, host.max(0))

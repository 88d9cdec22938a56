"""A request's arrays of moderate size travel with its run, through the ring."""

import numpy as np
import pytest
from small_models import normal, session_of
from support.oracle import equal

from vkfuse._client import transfers
from vkfuse._client.ring import Ring

SUMS = " ".join(f"t{n + 1} = Add(t{n}, b)" for n in range(40))
MODEL = f"""g (float[n] a, float[n] b, int8[m] c, float[1] d) => (float[n] y, int8[m] z) {{
    t0 = Mul(a, d) {SUMS} y = Identity(t40) z = Neg(c)
}}"""


def feed_of(length, seed):
    a, b = (np.round(9 * normal(length, seed=seed + each)) for each in (0, 100))
    return {"a": a, "b": b, "c": np.resize(a, 20_001).astype(np.int8), "d": np.full(1, seed, np.float32)}


def check(feed, y, z):
    assert equal(y, feed["a"] * feed["d"] + 40 * feed["b"]) and equal(z, -feed["c"])


def test_they_need_no_upload_of_their_own(provider, monkeypatch):
    model = session_of(MODEL)
    monkeypatch.setattr(transfers, "upload", None)
    for seed, length in enumerate((5001, 5001, 5001, 7003, 200_003, 5001)):
        check(feed := feed_of(length, seed), *model.run(None, feed))


def test_a_caller_that_does_not_wait_may_change_them_at_once(provider):
    model, results = session_of(MODEL), []
    for seed in range(8):
        results.append(model(**(feed := feed_of(5001, seed))))
        for each in feed.values():
            each[...] = 0
    for seed, outputs in enumerate(results):
        check(feed_of(5001, seed), *[each.numpy() for each in outputs.values()])


@pytest.mark.providers("cpu")
def test_they_are_uploaded_if_the_ring_has_no_room_for_all(provider, monkeypatch):
    model, take = session_of(MODEL), Ring.take
    monkeypatch.setattr(Ring, "take", lambda ring, nbytes, lane: take(ring, nbytes, lane) if nbytes < 50_000 else None)
    check(feed := feed_of(5001, 3), *model.run(None, feed))

"""On a GPU, work goes on while a check is under way. Nobody may see what came of a bad index."""

import numpy as np
import pytest
from support.oracle import assert_same, whole

import vkfuse as vf

pytestmark = pytest.mark.providers("kompute", "vulkan")
TABLE = whole(5, 2048)


def _rows(*indices):
    return vf.asarray(TABLE)[vf.asarray(indices)]


def test_checks_share_submissions(provider):
    table, index = vf.asarray(TABLE[:, :4]), vf.asarray([1, 2, 3, 4, 0])

    def submissions(count):
        order = index
        for _ in range(count):
            order = index[order]
        before = vf.stats()["submissions"]
        assert_same(table[order], np.roll(TABLE[:, :4], -count - 1, axis=0))
        return vf.stats()["submissions"] - before

    submissions(40)
    assert submissions(40) < 20


def test_a_failure_reaches_later_plans_and_nothing_else(provider):
    bad, good = _rows(0, 7), _rows(0, 4)
    for _ in range(3):
        vf.eval(bad := bad + 1, good := good + 1)
    for each in (bad, bad[0, :2], vf.sort(bad * 1j)):
        with pytest.raises(IndexError, match="index 7 is out of bounds"):
            each.numpy()
    assert_same(good, TABLE[[0, 4]] + 3)


def test_the_first_failure_is_the_one_that_is_raised(provider):
    stray = vf.asarray([9, 9])[vf.asarray([0, 2])]
    with pytest.raises(IndexError, match="index 2 is out of bounds for an axis with size 2"):
        vf.asarray(TABLE)[stray].numpy()
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        vf.linalg.inv(_rows(4, 5)[:, :2] * 0).numpy()


def test_a_failed_array_is_neither_published_nor_written_out(provider):
    with pytest.raises(IndexError):
        vf.publish("rows", _rows(5))
    assert "rows" not in vf.published()
    out = vf.host_empty((1, 2048), np.float32)
    out[...] = 77
    with pytest.raises(IndexError):
        _rows(5).numpy(out=out)
    assert (out == 77).all()


def test_verdicts_that_nobody_asks_for_leave_nothing_behind(provider, empty_daemon):
    def in_use():
        stats = vf.stats()
        return stats["arrays"], stats["device_bytes"] - stats["pooled_bytes"]

    before = in_use()
    for stray in range(50):
        vf.eval(_rows(0, stray))
    assert in_use() == before

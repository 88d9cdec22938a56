"""Plugins see plain numbers and are asked about each size, though one plan serves many."""

import numpy as np
import pytest
from support.oracle import assert_same, whole

import vkfuse as vf


def test_a_replacement_declines_one_size_of_a_class(daemon):
    before = vf.stats()["plans_received"]
    for length in (6, 7, 8, 9, 3, 10):
        result = vf.sort(vf.asarray(x := whole(2, length)))
        assert ("plugin sorter declined" in vf.explain(result).groups[0].reason) == (length == 3)
        assert_same(result, np.sort(x))
    assert vf.stats()["plans_received"] - before == 2


def test_the_daemons_shape_rule_is_asked_about_each_size(daemon):
    doubled = vf.Operation("misbehave", lambda x, how: ((min(x.shape[0], 8), 3), x.dtype))
    for length in range(4, 9):
        x = whole(length + 2, 3)
        assert_same(doubled(vf.asarray(x)[:1:-1], how="well"), x[:1:-1] * 2)
    with pytest.raises(vf.Error, match=r"client expects float32 of shape \(8, 3\)"):
        doubled(vf.asarray(whole(11, 3))[:1:-1], how="well").numpy()

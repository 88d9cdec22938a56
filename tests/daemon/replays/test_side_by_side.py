"""A replay has barriers only between dispatches that depend on each other. The audit runs the others backwards."""

import random

import numpy as np
import pytest
from support.oracle import assert_same, whole
from support.replays import RawPlan, replayed, steps_and_dispatches, upload

import vkfuse as vf
from vkfuse_providers.gpu.tasks.ordering import Touch, steps_of


@pytest.mark.parametrize("seed", range(20))
def test_work_that_shares_a_written_array_keeps_its_order(seed):
    rng = random.Random(seed)
    touches = [Touch(rng.sample(range(40), rng.randrange(3)), [rng.randrange(40)]) for _ in range(100)]
    steps = steps_of(touches)
    for later, (reads, writes) in enumerate(touches):
        for earlier, other in enumerate(touches[:later]):
            if {*writes} & {*other.reads, *other.writes} or {*reads} & {*other.writes}:
                assert steps[earlier] < steps[later]
    assert max(steps) < 50


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_caches_grow_in_one_step(daemon, dtype):
    """They are large enough for a dispatch for each part. The parts of the narrow ones share words."""

    def grown(xp, keys, values, new):
        return xp.concat([keys, new[:, :1]], axis=1), xp.concat([values, new[:, 1:]], axis=1)

    for seed in range(2):
        arrays = [whole(120_001, n, 3, seed=seed + n).astype(dtype) for n in (5, 6, 2)]
        with replayed(seed):
            vf.eval(*(found := grown(vf, *map(vf.asarray, arrays))))
        for ours, numpys in zip(found, grown(np, *arrays), strict=True):
            assert_same(ours, numpys)
    assert steps_and_dispatches(daemon) == (1, 4)


def test_branches_go_in_step_and_keep_their_temporaries_apart(daemon):
    def branches(*arrays):
        ends = []
        for x in arrays:
            for _ in range(3):
                x = (x - x.max()).T.cumsum(axis=1) % 7
            ends.append(x)
        return ends

    counts = []
    for count in (1, 3):
        for seed in range(2):
            arrays = [whole(9, 9, seed=seed + 10 * n) for n in range(count)]
            with replayed(seed):
                vf.eval(*(found := branches(*map(vf.asarray, arrays))))
            for ours, numpys in zip(found, branches(*arrays), strict=True):
                assert_same(ours, numpys)
        counts.append(steps_and_dispatches(daemon))
    (steps, dispatches), (all_steps, all_dispatches) = counts
    assert all_dispatches == 3 * dispatches
    assert all_steps < 2 * steps


def test_a_write_in_place_waits_for_readers_of_the_old_value(client):
    def function(x):
        total = (x.cumsum(axis=1).cumsum(axis=0).cumsum(axis=1) % 5 * x).sum(axis=0)
        x[1] = 0
        return total * 2, x

    x, plan = whole(30, 30), RawPlan(1, lambda x: function(x.copy()), (30, 30))
    client.do(plan.define)
    for first in (10, 20, 30):
        client.do(upload(first, x), plan.run([first], [first + 1, first + 2], donated=[first]))
        for number, expected in enumerate(function(x.copy()), first + 1):
            client.check(number, expected)

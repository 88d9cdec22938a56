"""Draws from wide or far ranges and huge populations, and generators that come from others."""

import copy

import numpy as np
import pytest
from scipy import stats
from support.oracle import assert_same

import vkfuse as vf
from vkfuse._functions.sampling import start_of_shuffle

LEAST_P = 1e-4


@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ("uniform", 1e9, 1e9 + 10), ("uniform", 10**9, 10**9 + 64), ("uniform", 0, 1e60), ("uniform", 0, 1e-60),
        ("uniform", -3e38, 3e38), ("uniform", [0, 1e9], [1, 1e9 + 10]), ("uniform", np.float64(1e9), 10**9 + 1),
        ("normal", 1e9, 1), ("normal", 0, 1e38), ("normal", 0, 1e-60), ("normal", np.int64([0, 10**9]), 1),
    ],
)  # fmt: skip
def test_a_range_that_float32_would_lose_is_drawn_in_float64(provider, method, first, second):
    drawn = getattr(vf.random.default_rng(0), method)(first, second, (1000, 2)).numpy()
    assert drawn.dtype == np.float64
    unit = (drawn - first) / (np.subtract(second, first) if method == "uniform" else second)
    assert stats.kstest(unit.ravel(), "uniform" if method == "uniform" else "norm").pvalue > LEAST_P


def test_a_far_number_beside_a_resident_parameter_is_drawn_in_float64(provider):
    rng, ones = vf.random.default_rng(0), vf.ones(1000)
    assert stats.kstest(rng.normal(1e9, ones).numpy() - 1e9, "norm").pvalue > LEAST_P
    assert stats.kstest(rng.uniform(ones - 1, 1e-60).numpy() * 1e60, "uniform").pvalue > LEAST_P
    assert rng.normal(300, ones).dtype == rng.normal(ones, 1e-3).dtype == vf.float32


def test_other_ranges_stay_float32(provider):
    rng = vf.random.default_rng(0)
    drawn = rng.uniform(0, 1e30), rng.uniform(1e4, 1e4 + 1), rng.uniform(2, 2), rng.normal(300, 0.01), rng.normal(5, 0)
    assert {each.dtype for each in (*drawn, rng.normal(1e9, 1, dtype=vf.float32))} == {vf.float32}
    assert np.isfinite(rng.uniform(vf.asarray(-6e4, vf.float16), vf.asarray(6e4, vf.float16), 9).numpy()).all()
    assert set(rng.choice([1e9, 1e9 + 1], 50).tolist()) == {1e9, 1e9 + 1}


@pytest.mark.parametrize(("n", "count"), [(1, 1), (5, 5), (40, 33), (10**6, 20)])
def test_the_start_of_a_shuffle_is_that_of_the_swaps_in_turn(provider, n, count):
    steps = np.arange(count)
    chain = np.minimum(steps + 1, n - 1)
    for partners in chain, np.full(count, n - 1), *np.random.default_rng(0).integers(steps, n, (5, count)):
        cards = np.arange(n)
        for step, partner in enumerate(partners):
            cards[[step, partner]] = cards[[partner, step]]
        assert_same(start_of_shuffle(vf.asarray(partners)), cards[:count])


@pytest.mark.parametrize("n", [2**20 + 1, 10**11, 2**63])
def test_a_sample_from_a_huge_population(provider, n):
    sample = vf.random.default_rng(0).choice(n, 20_000, replace=False).numpy()
    assert sample.dtype == np.int64 and len(set(sample)) == 20_000 and 0 <= sample.min() <= sample.max() < n
    assert stats.kstest(sample / float(n), "uniform").pvalue > LEAST_P
    assert stats.chisquare(np.bincount(sample % 64)).pvalue > LEAST_P
    assert_same(vf.random.default_rng(0).choice(n, 5, replace=False), sample[:5])
    assert vf.random.default_rng(0).choice(n, (0, 2), replace=False).numpy().shape == (0, 2)


@pytest.mark.providers("cpu")
def test_float32_chances_too_small_to_change_a_float32_sum(provider):
    p = np.full(2**20 + 1, 2.0**-27, np.float32)
    p[0] = 1 - 2.0**-7
    drawn = vf.random.default_rng(0).choice(len(p), 200_000, p=p).numpy()
    assert stats.binomtest(np.count_nonzero(drawn), len(drawn), 2.0**-7).pvalue > LEAST_P
    assert stats.chisquare(np.bincount(drawn[drawn > 0] % 8, minlength=8)).pvalue > LEAST_P


@pytest.mark.providers("cpu")
def test_a_tiny_float32_chance_does_not_win_by_a_draw_of_zero(provider):
    p = np.full(2**20, 1e-30, np.float32)
    p[-1] = 1
    seed = next(each for each in range(99) if not vf.random.default_rng(each).random(len(p)).all())
    assert int(vf.random.default_rng(seed).choice(len(p), replace=False, p=p)) == len(p) - 1


def test_spawned_generators(provider):
    rng = vf.random.default_rng(0)
    first, twin = rng.spawn(2), copy.deepcopy(rng)
    streams = [each.random(2000).numpy() for each in (rng, *first, *rng.spawn(np.int64(1)), *first[0].spawn(1))]
    assert abs(np.corrcoef(streams) - np.eye(5)).max() < 0.1
    assert_same(vf.random.default_rng(0).random(2000), streams[0])
    assert_same(twin.spawn(1)[0].random(2000), streams[3])


def test_each_call_of_a_jitted_function_spawns_anew(provider):
    def draw(rng):
        return vf.stack([each.random(3) for each in rng.spawn(2)])

    jitted, ours, plain = vf.jit(draw), vf.random.default_rng(0), vf.random.default_rng(0)
    for _ in range(3):
        assert_same(jitted(ours), draw(plain))


def test_anything_that_numpy_shuffles(provider):
    order = vf.random.default_rng(0).permutation(9).tolist()
    for items in list("abcdefghi"), np.array(list("abcdefghi")):
        vf.random.default_rng(0).shuffle(items)
        assert list(items) == ["abcdefghi"[each] for each in order]

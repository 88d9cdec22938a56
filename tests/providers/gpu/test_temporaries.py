"""Temporaries that are in use together never overlap, whatever sizes their order was found for."""

import itertools
import random

import pytest

from vkfuse_providers.gpu.runtime.slabs import ALIGNMENT
from vkfuse_providers.gpu.tasks.temporaries import Temporaries, Turnover

PLENTY = 1 << 40


@pytest.mark.parametrize("seed", range(40))
def test_those_in_use_together_lie_apart(seed):
    draw, numbers, live, turnovers, together = random.Random(seed), itertools.count(), [], [], []
    for left in reversed(range(30)):
        live += (taken := list(itertools.islice(numbers, draw.randint(0, 3))))
        together.append(live.copy())
        turnovers.append(Turnover(taken, freed := [each for each in live if not left or draw.random() < 0.3]))
        live = [each for each in live if each not in freed]
    temporaries, usual = Temporaries(turnovers), [draw.randint(1, 30) for _ in range(next(numbers))]
    for spread in (0, 1, 3, 3, 1000, 1, 0):
        sizes = [ALIGNMENT * (each + draw.randint(0, spread)) for each in usual]
        starts, end = temporaries.lay_out(sizes, PLENTY)
        assert end <= 3 * max(sum(sizes[each] for each in some) for some in together)
        for some in together:
            bounds = [
                at for each in sorted(some, key=starts.__getitem__) for at in (starts[each], starts[each] + sizes[each])
            ]
            assert [0, *bounds, end] == sorted([0, *bounds, end])


def test_an_order_that_would_waste_room_is_given_up():
    """At first the last one lies above its neighbour, and that one above the first."""
    temporaries = Temporaries([Turnover([0, 1], [0]), Turnover([2], [1, 2])])
    assert temporaries.lay_out([ALIGNMENT * each for each in (1, 1, 2)], PLENTY)[1] == 4 * ALIGNMENT
    assert temporaries.lay_out([ALIGNMENT * each for each in (2, 2, 4)], PLENTY)[1] == 8 * ALIGNMENT
    assert temporaries.lay_out([ALIGNMENT * each for each in (100, 1, 100)], PLENTY)[1] == 101 * ALIGNMENT


def test_too_many_bytes_do_not_fit_and_none_take_no_room():
    assert Temporaries([Turnover([0, 1], [0, 1])]).lay_out([ALIGNMENT] * 2, ALIGNMENT) is None
    assert Temporaries([Turnover([], [])]).lay_out([], 0) == ([], 0)

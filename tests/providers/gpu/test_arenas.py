"""An arena of the size that was worked out has a hole for every block, however the earlier ones have cut it up."""

import itertools
import random

import pytest

from vkfuse_providers.gpu.runtime.arenas import Arena, arena_nbytes
from vkfuse_providers.gpu.runtime.slabs import Slabs
from vkfuse_providers.spec import Change

MEBIBYTE = 1 << 20


def pieces(nbytes, page_nbytes):
    return [min(page_nbytes, nbytes - start) for start in range(0, nbytes, page_nbytes)]


def random_changes(seed):
    chance, changes, live = random.Random(seed), [], []
    for number in range(60):
        live.append(change := Change(number, chance.randrange(1, 9 * MEBIBYTE)))
        changes.append(change)
        while live and chance.random() < 0.48:
            freed = live.pop(chance.randrange(len(live)))
            changes.append(Change(freed.number, -freed.nbytes))
    return changes


@pytest.mark.parametrize("page_nbytes", [4 * MEBIBYTE, 1 << 30])
def test_every_block_has_a_place_of_its_own_and_the_rest_goes_back(page_nbytes):
    for seed in range(30):
        changes, pool, live = random_changes(seed), Slabs(), {}
        nbytes = arena_nbytes(changes, page_nbytes)
        assert nbytes <= 2 * max(itertools.accumulate(each.nbytes for each in changes))
        pool.add(None, 1 << 30)
        arena = Arena(tuple(map(pool.take, pieces(nbytes, page_nbytes))))
        for number, change in changes:
            if change < 0:
                assert all(map(arena.take_back, live.pop(number)))
            else:
                live[number] = list(map(arena.take, pieces(change, page_nbytes)))
            spans = sorted((block.start, block.start + block.nbytes) for blocks in live.values() for block in blocks)
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        for block in itertools.chain(arena.rest(), *live.values()):
            pool.give_back(block)
        assert len(pool.empty()) == 1


def test_a_block_follows_the_work_that_used_its_memory():
    (pool := Slabs()).add(None, MEBIBYTE)
    (page := pool.take(MEBIBYTE)).used_at = 3
    block = (arena := Arena((page,))).take(MEBIBYTE)
    assert block.used_at == 3
    block.used_at = 7
    assert arena.take_back(block) and not arena.take_back(page)
    assert [each.used_at for each in arena.rest()] == [7]

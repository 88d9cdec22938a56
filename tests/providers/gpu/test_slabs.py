"""The allocator of device memory, against a model that keeps a flag for every unit."""

import itertools
import random
import re

import pytest

from vkfuse_providers.gpu.runtime.slabs import ALIGNMENT, Slabs


def holes(model):
    """(length, slab, start) of each longest run of free units."""
    return [(len(run[0]), name, run.start()) for name, units in model.items() for run in re.finditer(b"\0+", units)]


@pytest.mark.parametrize("seed", range(5))
def test_random_use_matches_the_model(seed):
    rng, slabs, model, live, last_used, names = random.Random(seed), Slabs(), {}, [], {}, itertools.count()

    def mark(block, flag):
        start, length = block.start // ALIGNMENT, block.nbytes // ALIGNMENT
        model[block.slab.memory][start : start + length] = [flag] * length
        return [(block.slab.memory, unit) for unit in range(start, start + length)]

    for wave in range(1, 2000):
        if live and rng.random() < (0.7 if wave // 200 % 2 else 0.3):
            block = live.pop(rng.randrange(len(live)))
            block.used_at = max(block.used_at, rng.randrange(wave))
            last_used |= dict.fromkeys(mark(block, 0), block.used_at)
            slabs.give_back(block)
        else:
            length = rng.randint(1, rng.choice([3, 30]))
            fitting = [hole for hole in holes(model) if hole[0] >= length]
            block = slabs.take(length * ALIGNMENT - rng.choice([0, 1, ALIGNMENT - 1]))
            assert (block is None) == (not fitting)
            if block is None:
                model[name := next(names)] = bytearray(rng.randint(1, 100))
                slabs.add(name, len(model[name]) * ALIGNMENT)
            else:
                assert (block.nbytes, block.start % ALIGNMENT) == (length * ALIGNMENT, 0)
                assert (min(fitting)[0], block.slab.memory, block.start // ALIGNMENT) in fitting
                # New work on the block has to follow all earlier work on any of its bytes.
                assert min(block.used_at, block.written_at) >= max(last_used.get(unit, 0) for unit in mark(block, 1))
                live.append(block)
        assert {slab.memory for slab in slabs.empty()} == {name for name, units in model.items() if not any(units)}
        if slabs.empty() and rng.random() < 0.1:
            slabs.remove(slab := rng.choice(slabs.empty()))
            del model[slab.memory]
        assert slabs.nbytes == ALIGNMENT * sum(map(len, model.values()))
        assert slabs.free_nbytes == ALIGNMENT * sum(units.count(0) for units in model.values())

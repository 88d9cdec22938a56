"""Ordinary arrays travel through the ring of shared memory, in chunks."""

import numpy as np
import pytest
from support.oracle import equal

import vkfuse as vf
from vkfuse_plan.limits import CHUNK_NBYTES, INLINE_NBYTES, SEGMENT_NBYTES

NOISE = np.frombuffer(np.random.default_rng(0).bytes(1_000_003), np.uint8)


def noise(nbytes, shift=0):
    """Its period is a prime, so no chunk is like another."""
    return np.resize(np.roll(NOISE, shift), nbytes)


@pytest.mark.parametrize(
    "nbytes",
    [INLINE_NBYTES + 1, (4 << 20) + 1, CHUNK_NBYTES - 1, CHUNK_NBYTES + 1, SEGMENT_NBYTES + CHUNK_NBYTES + 4099],
)
def test_odd_sizes_survive_the_trip(provider, nbytes):
    x = noise(nbytes)
    assert equal(vf.asarray(x).numpy(), x)


def test_uploads_that_lap_the_ring_do_not_overwrite_each_other(provider):
    sizes = [700_001, 9_000_011, 20_011, 13_000_027, 900_007] * 4
    assert sum(sizes) > SEGMENT_NBYTES
    arrays = [vf.asarray(noise(nbytes, shift)) for shift, nbytes in enumerate(sizes)]
    for shift, (nbytes, each) in enumerate(zip(sizes, arrays, strict=True)):
        assert equal(each.numpy(), noise(nbytes, shift)), shift

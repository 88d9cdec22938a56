"""Under `jit`, what stands for an int or an array is the same object where the real one would be."""

import operator

import pytest

import vkfuse as vf

pytestmark = pytest.mark.providers("cpu")
FIVE = 5


@pytest.mark.parametrize(
    "test",
    [
        lambda x, n: n is FIVE,
        lambda x, n: x.shape[0] is FIVE,
        lambda x, n: x.shape[0] + 1 is not FIVE,
        lambda x, n: x.shape[0] is n,
        lambda x, n: operator.is_(n, 5),
    ],
)
def test_equal_small_ints_are_identical(provider, test):
    def plain(x, n):
        return x * (2 if test(x, n) else 3)

    jitted = vf.jit(plain)
    for length, n in [(8, 2), (9, 3), (6, 4), (5, 5), (4, 7)]:
        assert jitted(vf.ones(length), n).tolist() == plain(vf.ones(length), n).tolist()


def test_what_a_mask_picks_is_not_copied_if_astype_need_not(provider):
    def plain(x):
        picked = x[x > 1]
        same = picked.astype(x.dtype, copy=False)
        picked += 1
        x[x > 1] = same
        return x

    assert vf.jit(plain)(vf.arange(4)).tolist() == plain(vf.arange(4)).tolist() == [0, 1, 3, 4]

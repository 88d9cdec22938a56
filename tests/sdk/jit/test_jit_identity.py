"""`is` gives under `jit` what it gives for the ints that symbols stand for."""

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

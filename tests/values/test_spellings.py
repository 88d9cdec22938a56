"""An expression has its own value, whether it is a pattern, holds one or only looks like one."""

import pytest
from support.oracle import assert_product, read
from support.spellings import MATCHES, NEAR_MISSES, SURROUNDED, exact, spell

import vkfuse as vf


def check(provider, expression):
    expected = exact(expression)
    assert_product(read(provider, spell(expression, vf, vf.asarray)), expected, expected)


@pytest.mark.parametrize("expression", [each for group in MATCHES.values() for each in group])
def test_the_value_of_a_pattern(provider, expression):
    check(provider, expression)


# What can go wrong with these is in the plan, which is the same for all providers.
@pytest.mark.one_gpu(every=16)
@pytest.mark.parametrize("expression", [*NEAR_MISSES, *SURROUNDED])
def test_the_value_of_what_is_not_just_a_pattern(provider, expression):
    check(provider, expression)


@pytest.mark.parametrize("expression", [group[0] for group in MATCHES.values()])
def test_value_with_fusion_off(provider, expression):
    with vf.fusion(False):
        check(provider, expression)


def test_the_intermediates_of_patterns_can_be_read_afterwards(provider):
    outputs = "n, c.T @ c / 8, p / xp.sqrt((p * p).sum(axis=0)), d, c, p"
    arrays = spell(outputs, vf, vf.asarray)
    read(provider, *arrays[:3])
    for actual, expected in zip(arrays, exact(outputs), strict=True):
        assert_product(actual, expected, expected)

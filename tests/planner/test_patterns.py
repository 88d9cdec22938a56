"""The named patterns are found in their usual spellings, and nowhere else."""

import pytest
from support.plans import lazy, plan_of, planned_kinds
from support.spellings import MATCHES, NEAR_MISSES, spell

import vkfuse as vf


def kinds_of(expression):
    return planned_kinds(spell(expression, vf, lambda values: lazy(*values.shape)))


@pytest.mark.parametrize(("kind", "expression"), [(kind, each) for kind in MATCHES for each in MATCHES[kind]])
def test_a_usual_spelling_is_one_group(kind, expression):
    assert kinds_of(expression) == [kind]


def test_a_subtracted_number_is_negated_and_becomes_the_bias():
    assert kinds_of("n - 1") == ["elementwise", "image_normalize"]


@pytest.mark.parametrize("expression", NEAR_MISSES)
def test_a_near_miss_is_no_pattern(expression):
    assert not set(kinds_of(expression)) & set(MATCHES)


@pytest.mark.parametrize("spelling", ["x.astype('float32')", "x"])
def test_a_pattern_reads_bytes_without_a_float_copy(spelling):
    x = eval(spelling, {"x": lazy(4, 5, dtype="uint8")})
    (call,) = plan_of((x - x.mean()) / x.std()).calls
    assert (call.group.kind, call.group.x.dtype) == ("image_normalize", "uint8")


def test_a_product_that_is_also_wanted_is_not_computed_twice():
    p = lazy(9, 9) @ lazy(9, 4)
    assert planned_kinds(p, p / vf.sqrt((p * p).sum(axis=0))) == ["matmul_epilogue", "rowwise"]


@pytest.mark.parametrize("outputs", ["w / u, w", "w / u, w[1:]", "w / u, u", "w / u, w @ w"])
def test_a_power_step_leaves_a_product_whose_length_or_elements_are_wanted(outputs):
    w = lazy(9, 9) @ lazy(9)
    assert "power_step" not in planned_kinds(*eval(outputs, {"w": w, "u": vf.sqrt(w @ w)}))

"""Formulas give what the code would have, for all integers that meet their conditions."""

import math
import random

import pytest

from vkfuse_plan import layout
from vkfuse_plan.layout import Layout
from vkfuse_plan.size_classes import SizeClasses
from vkfuse_plan.symbols import Formulas, largest, opaque

FUNCTIONS = {
    "arithmetic": lambda a, b: (a * b - 3, -(-a // 4), 7 - a % (b + 20), divmod(100, abs(b) + 1), a.bit_length()),
    "branches": lambda a, b: (max(a, b), min(a, 3), sorted([a, b, 2])[1], bool(a) + (b in (1, 2)), a < math.inf),
    "lengths": lambda a, b: (largest([abs(a), 5, abs(b)]), math.prod([a, 3, b]), sum([a, b])),
    "pins": lambda a, b: (len(range(a)), b + 1),
    "floats": lambda a, b: (a / 2, b * 0.5, a > 1.5, 2**a, f"{b:3}"),
    "opaque": lambda a, b: (opaque(divmod)(a, 3), opaque(min)(a, b) + 1, opaque(pow)(0.5, b), opaque(bytes)(abs(a))),
    "division": lambda a, b: (a // b if b else None,),
    "layouts": lambda a, b: (layout.compose(Layout((2,), (1,), abs(a)), Layout((9, abs(b) + 1), (50, 2))),),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_class_gives_what_the_function_does(name):
    function, rng, classes, served = FUNCTIONS[name], random.Random(0), SizeClasses((0, 0)), 0
    for _ in range(400):
        case = rng.randint(-4, 6), rng.randint(-4, 6)
        if (found := classes.find(case)) is not None:
            served += 1
        elif (trial := classes.trial(case)) is not None:
            with trial:
                found = trial.conclude(function(*trial.numbers))
        assert found is None or repr(found) == repr(function(*case))
    assert served > (5 if name == "floats" else 100)


def test_what_is_equal_in_every_case_is_one_symbol_on_that_condition():
    formulas = Formulas()
    rows, size = formulas.variable((3, 5)), formulas.variable((12, 20))
    assert rows * 4 is size and type(size // rows) is int
    evaluate = formulas.compile([rows + size])
    assert (evaluate(7, 28), evaluate(7, 29), evaluate(0, 0)) == ((35,), None, None)


def test_an_opaque_function_makes_no_conditions():
    formulas, ordered = Formulas(), opaque(lambda a, b: (min(a, b), max(a, b) / 2))
    evaluate = formulas.compile(ordered(formulas.variable((3, 5)), 4))
    assert [evaluate(3), evaluate(9), ordered(9, 4)] == [(3, 2.0), (4, 4.5), (4, 4.5)]


def test_a_symbol_that_outlives_its_run_is_the_example():
    formulas = Formulas()
    kept = formulas.variable((3, 5))
    formulas.close()
    assert (kept + 1, kept == 3, kept.bit_length()) == (4, True, 2) and type(kept * 2) is int

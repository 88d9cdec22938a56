"""Every rule against finite differences. With `--examples-times 2`, the GPU providers run all cases."""

import random

import numpy as np
import pytest
from support import calculus
from support.calculus import Case, assert_close
from support.oracle import read

import vkfuse as vf
from vkfuse._autodiff.rules import backward, elementwise, reductions, routines
from vkfuse_plan import ops
from vkfuse_plan.composites.routines import ROUTINES

# What differences themselves are good for, and what float32 is.
FIRST, SECOND, SINGLE = 1e-7, 1e-4, 2e-5
# Between them, each kind of group that a backward pass makes. Every new shader costs lavapipe a third of a second.
SAMPLE = [
    "np.tanh(x @ y.T + w) / np.sqrt(p).max(1)",
    "np.cumsum(np.sort(line[::-1])[[3, 1, 3]])",
    "vf.image_normalize(x[:2, 1:], gamma=s)",
]


def _check(case):
    values = case.arrays(np.float64)
    curvature, gradient = vf.grad(case.slope, has_aux=True)(values)
    vf.eval(*gradient.values(), *curvature.values())
    assert_close(gradient, case.expected_gradient(), FIRST)
    assert_close(curvature, case.expected_curvature(), SECOND)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("source", [*calculus.REAL, *calculus.ROUTINES, *calculus.COMPLEX])
def test_first_and_second_derivatives(provider, source):
    _check(Case(source))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("source", calculus.ONCE_ONLY)
def test_first_derivatives_whose_second_is_refused(provider, source):
    case = Case(source)
    assert_close(vf.grad(case.loss)(case.arrays(np.float64)), case.expected_gradient(), FIRST)
    with pytest.raises(TypeError, match=r"(eig|svd) cannot be differentiated"):
        vf.grad(case.slope, has_aux=True)(case.arrays(np.float64))


def pytest_generate_tests(metafunc):
    if "narrow_source" in metafunc.fixturenames:
        # bincount and a NumPy constant are float64, which a bare device leaves to the CPU.
        narrow = [source for source in calculus.REAL if not any(word in source for word in ("bincount", " V", " X"))]
        metafunc.parametrize("narrow_source", narrow if metafunc.config.getoption("--examples-times") > 1 else SAMPLE)


def test_float32_gradients_run_on_the_provider(provider, narrow_source):
    case = Case(narrow_source)
    value, gradient = vf.value_and_grad(case.loss)(case.arrays(np.float32))
    value, *found = read(provider, value, *gradient.values())
    assert value == pytest.approx(case.loss(case.values), abs=SINGLE)
    assert_close(dict(zip(gradient, found, strict=True)), case.expected_gradient(), SINGLE, np.float32)


# Each keeps the shape (3, 4) and bounded values. `{c}` is a copy that may be written to.
_STEPS = [
    "{a} * {b}", "{a} - {b}[1]", "{a} / (2 + np.cos({b}))", "np.tanh({a})", "{a}[::-1]", "{a}.T.reshape(3, 4)",
    "{a}.mean(0) * {b}", "{a}.var(1, keepdims=True) + {b}", "np.sin({a} @ {b}.T @ {a})", "np.cumsum({a}, 0) / 3",
    "{a}[[2, 2, 0]]", "np.where(MASK, {a}, {b}[:, :1])", "np.concatenate([{a}[:, 1:], {b}[:, :1]], 1)",
    "np.broadcast_to(np.diagonal({a})[:, None], (3, 4))", "windows({a}.reshape(-1), 4)[1:6:2]",
    "{a}.copy(); {c}[1:, ::2] *= {b}[:2, 1:3]", "{a}.copy(); {c}[[0, 0], [1, 1]] = {b}[2, :2]",
    "vf.image_normalize({a}, axis=1, eps=0.5)",
]  # fmt: skip


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(provider, request, seed):
    for repeat in range(request.config.getoption("--examples-times")):
        chance, names, lines = random.Random(f"{seed} {repeat}"), ["x", "y"], ["MASK = np.eye(3, 4, 1) > 0"]
        for number in range(chance.randint(4, 12)):
            step = chance.choice(_STEPS).format(a=chance.choice(names[-3:]), b=chance.choice(names), c=f"n{number}")
            lines.append(f"n{number} = {step}")
            names.append(f"n{number}")
        with vf.fusion(seed % 4 != 0):
            _check(Case("; ".join([*lines, f"{names[-1]} + {chance.choice(names)}"])))


def test_every_operation_that_can_give_floats_has_a_rule():
    def has_float_loop(loops):
        return any(set(loop[:-1]) & set("efdFD") and loop[-1] in "efdFD" for loop in loops)

    pointwise = {name for name, op in ops.UFUNCS.items() if has_float_loop(x.replace("->", "") for x in op.ufunc.types)}
    pointwise |= {name for name, op in ops.FUNCTIONS.items() if has_float_loop(op.loops)}
    named = {value for name, value in vars(ops).items() if name.isupper() and isinstance(value, str)}
    without_arguments = {ops.INPUT, ops.CONSTANT, ops.SCALAR, ops.POSITION}
    without_floats = {ops.CHECK, ops.SEARCH_LEFT, ops.SEARCH_RIGHT}
    reducers = {name for name, reducer in ops.REDUCERS.items() if not reducer.gives_index}
    assert set(backward.RULES) == (pointwise | reducers | named | {"own_rule"}) - without_arguments - without_floats
    assert all(len(elementwise.FORMULAS[name]) == ops.ARITIES[name] for name in pointwise)
    assert set(reductions.SCANS) == set(ops.SCANS)
    counts = {name: len(rules) for name, rules in routines.LINALG.items()}
    assert counts == {name: len(routine.results) for name, routine in ROUTINES.items()}

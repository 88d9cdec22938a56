"""The oracle's bounds hold every right answer, and little else."""

import contextlib
import random

import numpy as np
import planted
import pytest
from support.oracle import ULP, normal, wide

from vkfuse_plan import graph, ops
from vkfuse_plan.dtypes import FLOAT32
from vkfuse_plan.fusion.planner import make_plan
from vkfuse_plan.fusion.traces import trace
from vkfuse_providers import oracle
from vkfuse_providers.conformance.bench import Bench, Run
from vkfuse_providers.conformance.inputs import edges, given, values_of


def planned(node):
    traced = trace([node])
    (call,) = make_plan(traced).plan.calls
    inputs = [values_of(traced.inputs[index]).ravel() for index in call.inputs]
    return Run(call.group, inputs, [traced.scalars[index].tobytes() for index in call.scalars])


def chain(names):
    """On every pair of edge cases. The second operand of any operation is the second of the pair."""
    values = edges("float32")
    x, y = given(np.repeat(values, len(values))), given(np.tile(values, len(values)))
    for name in names:
        x = graph.cast(graph.apply(name, *(x, y)[: ops.ARITIES[name]]), FLOAT32)
    return planned(x)


def test_a_provider_that_is_as_rough_as_it_may_be_stays_within_them():
    floating = [name for name in ops.UFUNCS if not name.startswith("bitwise")]
    chains = [["maximum", "reciprocal"], ["remainder", "asin"], ["remainder", "cosh"], ["asin", "pow"], ["cos", "pow"]]
    chains += [random.Random(seed).choices(floating, k=4) for seed in range(40)]
    with contextlib.closing(planted.Rough()) as provider:
        provider.name = "rough"
        for names in chains:
            run = chain(names)
            ((found,),) = Bench(provider).results(provider.prepare(run.group), run)
            assert oracle.expected(*run, {})[0].admits(found).all(), names


X = normal(300, 200)


@pytest.mark.parametrize(
    ("node", "exact", "bound"),
    [
        (graph.apply("exp", given(X)), np.exp(wide(X)), 4 * ULP * np.exp(wide(X))),
        (graph.reduce("sum", given(X), (0,)), wide(X).sum(0), 1e-6 * abs(wide(X)).sum(0)),
        (graph.reduce("var", given(X), (1,)), wide(X).var(1), 1e-5 * wide(X).var(1)),
        (graph.matmul(given(X[:9]), given(X.T)), wide(X[:9]) @ wide(X).T, 1e-5 * abs(wide(X[:9])) @ abs(wide(X)).T),
    ],
    ids=["exp", "sum", "var", "matmul"],
)
def test_they_are_the_stated_tolerances(node, exact, bound):
    ((value, error),) = oracle.expected(*planned(node), {})
    np.testing.assert_array_equal(value, exact.astype(np.float32))
    assert np.all((bound / 2 <= error) & (error <= bound + ULP * abs(exact)))


def test_a_jump_widens_only_the_elements_beside_it():
    x = given(np.float32([0.5, np.log(2), 1, np.log(3)]))
    ((_, error),) = oracle.expected(*planned(graph.apply("floor", graph.apply("exp", x))), {})
    assert error.tolist() == [0, 1, 0, 1]

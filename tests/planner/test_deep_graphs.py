"""Graphs far deeper and wider than Python's recursion limit are planned, and dropped, without recursion."""

import sys

import pytest
from support.plans import lazy, plan_of

from vkfuse_plan import graph

DEPTH = 5 * sys.getrecursionlimit()

_STEPS = {
    "chain": lambda x: graph.apply("add", x, 1.0),
    "diamonds": lambda x: graph.apply("add", graph.apply("sin", x), graph.apply("cos", x)),
    "transposes": lambda x: graph.apply("add", x, graph.transpose(x)),
    "centrings": lambda x: graph.apply("subtract", x, graph.reduce("mean", x, (0,), keepdims=True)),
    "products": lambda x: graph.matmul(x, x),
}


@pytest.mark.parametrize(
    ("shape", "most_groups"),
    [("chain", 12), ("diamonds", DEPTH // 10), ("transposes", DEPTH), ("centrings", 2 * DEPTH), ("products", DEPTH)],
)
def test_a_deep_graph(shape, most_groups):
    x = lazy(4, 4).node
    for _ in range(DEPTH):
        x = _STEPS[shape](x)
    assert len(plan_of(x).calls) <= most_groups


def test_thousands_of_outputs_share_their_passes():
    x = lazy(4, 4).node
    plan = plan_of(*(graph.apply("add", x, 1.0) for _ in range(DEPTH)))
    assert len(plan.slots) == 1 + DEPTH
    assert len(plan.calls) < DEPTH / 20

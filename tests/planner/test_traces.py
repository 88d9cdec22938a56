"""The quick ways to record and trace a graph give what the general ones do."""

import itertools

import numpy as np
import pytest

from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.fusion.traces import Rows, trace
from vkfuse_plan.graph import Node
from vkfuse_plan.symbols import Formulas


def array(dtype, shape=(3,)):
    return Node(ops.INPUT, (), shape, dtypes.DTYPES[dtype])


def outcome(make, *args):
    try:
        with np.errstate(all="ignore"):
            traced = trace([make(*args)])
    except (TypeError, ValueError, OverflowError) as error:
        return type(error), str(error)
    return traced.key, traced.inputs, [(type(each), each.tobytes()) for each in traced.scalars]


@pytest.mark.parametrize("arity", [1, 2])
def test_the_quick_constructors_make_the_same_nodes_and_raise_the_same_errors(arity):
    arrays = [*map(array, dtypes.ROWS), array("float32", ()), array("float32", (2, 1)), array("float32", (2,))]
    quick = graph.apply_to_one if arity == 1 else graph.apply_to_two
    for name in [name for name, count in ops.ARITIES.items() if count == arity]:
        for operands in itertools.product([*arrays, 2, -300, 0.1, 1e300, True, 1j], repeat=arity):
            assert outcome(quick, name, *operands) == outcome(graph.apply, name, *operands), (name, operands)


def test_rows_describe_the_sorted_graph():
    x, y = array("float32"), array("float32")
    shared = graph.apply("exp", x)
    chosen = graph.where(graph.apply("less", shared, 2.0), shared, graph.positions(3, dtypes.FLOAT32))
    roots = [y, graph.reduce("sum", graph.concat([chosen, y, shared, x], 0), (0,)), shared, y]
    (rows, numbers, _), nodes, inputs, scalars = trace(roots)
    assert (nodes, inputs, scalars) == (graph.toposort(roots), [y, x], [2.0])
    assert [nodes[number] for number in numbers] == roots
    assert [row[:4] for row in rows] == [(x.op, tuple(map(nodes.index, x.args)), x.shape, x.dtype) for x in nodes]
    assert [rows[number] for number in range(len(rows))] == list(rows)
    assert Rows.of(rows) == rows


@pytest.mark.parametrize("name", dtypes.ROWS)
def test_the_bytes_of_scalars_are_numpys(name):
    scalars = [dtypes.DTYPES[name].type(each) for each in (0, 3)]
    assert dtypes.as_bytes(scalars) == [each.tobytes() for each in scalars]


@pytest.mark.parametrize("repeats", [1, 100])
def test_formulas_fill_a_tuple_of_repeated_items(repeats):
    def results(n):
        return [(n, "a", (n + 1, 2), None) * repeats, (n,) * repeats]

    formulas = Formulas()
    evaluate = formulas.compile(results(formulas.variable([3, 4])))
    assert evaluate(7) == tuple(results(7))

"""Scans, products and the indices of extremes."""

import numpy as np
import pytest
from support.nodes import assert_all_same, node, on, shared_out, tricky, values_of
from support.oracle import SUM, assert_within, kinds, normal, quietly, runner, whole, wide

from vkfuse._array import wrap
from vkfuse_plan import graph

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


@on("vulkan")
@pytest.mark.parametrize(
    "shape, axis", [((1,), 0), ((70_001,), 0), ((300, 5), 1), ((5, 3000), 1), ((3000, 3), 0), ((3, 70, 300), 1)]
)
def test_running_sums_along_any_axis(provider, shape, axis):
    x = whole(*shape, dtype=np.int32)
    assert_all_same(provider, [(graph.scan("sum", node(x), axis), x.cumsum(axis, np.int32))])


@pytest.mark.parametrize(
    "name, dtype",
    shared_out(kompute=[("sum", "uint8"), ("prod", "int64")], vulkan=[("min", "float16")], cpu=[("max", "bool")]),
)
def test_exact_scans(provider, name, dtype):
    x = tricky(dtype, 3, 5001)
    x = x | 1 if name == "prod" else x
    assert_all_same(provider, [(graph.scan(name, node(x), 1), UFUNCS[name].accumulate(x, 1, dtype))])


@on("kompute")
def test_a_scan_takes_its_producers_in(provider):
    x = whole(40, 30)
    running = graph.scan("sum", graph.apply("square", graph.transpose(node(x))), 1)
    assert kinds(wrap(running)) == ["scan"]
    assert_all_same(provider, [(running, (x.T**2).cumsum(1))])


@on("kompute")
def test_long_float_scans_do_not_drift(provider):
    terms, factors = abs(normal(1_000_003)) + 100, 1 + normal(1_000_003) / 1000
    nodes = graph.scan("sum", node(terms), 0), graph.scan("prod", node(factors), 0)
    sums, products, product = values_of(provider, *nodes, graph.reduce("prod", node(factors), (0,)))
    assert_within(sums, wide(terms).cumsum(), SUM * wide(terms).cumsum())
    assert_within(products, wide(factors).cumprod(), SUM * wide(factors).cumprod())
    assert_within(product, wide(factors).prod(), SUM * wide(factors).prod())


@pytest.mark.parametrize("dtype", shared_out(kompute=["float32"], vulkan=["float64"]))
def test_nan_infinity_zero_and_factors_that_cancel(provider, dtype):
    rows = [
        [1, np.inf, 2, -np.inf],
        [2, np.nan, 1, 1],
        [-3, 0, 5, np.inf],
        [1, -0.0, 4, -2],
        [2.0**99, 2.0**-99] * 2,
    ]
    x = np.tile(np.array(rows, dtype), 10)
    with quietly():
        cases = [(graph.scan("sum", node(x[:4]), 1), x[:4].cumsum(1)), (graph.scan("prod", node(x), 1), x.cumprod(1))]
        assert_all_same(runner(provider, dtype), [*cases, (graph.reduce("prod", node(x), (1,)), x.prod(1))])


@on("vulkan")
def test_integer_and_empty_products(provider):
    x = tricky("int64", 40, 300) | 1
    cases = [(graph.reduce("prod", node(x), (axis,)), x.prod(axis)) for axis in (0, 1)]
    assert_all_same(provider, [*cases, (graph.reduce("prod", node(x[:0]), (0,)), x[:0].prod(0))])


@pytest.mark.parametrize(
    "dtype", shared_out(kompute=["bool", "uint64"], vulkan=["int8", "float64"], cpu=["float16", "complex64"])
)
def test_the_first_nan_or_else_the_first_extreme_is_found(provider, dtype):
    x = tricky(dtype, 500, 9)
    lazy = node(x)
    cases = [(graph.reduce(name, lazy, (1,)), getattr(x, name)(1)) for name in ("argmin", "argmax")]
    assert_all_same(runner(provider, dtype), cases)


@on("kompute")
def test_indices_count_in_c_order_whatever_the_memory_order(provider):
    x = whole(300, 4, 700)
    x[::7, 1] = -np.inf
    x[:, 2] = -np.inf
    x[[250, 20], 3, [5, 600]] = np.nan
    turned = graph.move_axis(node(x), 0, 2)
    rows = np.moveaxis(x, 0, 2)
    cases = [
        (graph.reduce("argmax", turned, (1, 2)), rows.reshape(4, -1).argmax(1)),
        (graph.reduce("argmax", turned, (0, 1, 2), keepdims=True), rows.argmax(keepdims=True)),
        (graph.reduce("argmax", turned, (2,)), rows.argmax(2)),
        (graph.reduce("argmax", node(x[0, 0, 0]), ()), np.int64(0)),
    ]
    assert_all_same(provider, cases)

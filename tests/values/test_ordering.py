"""Sorting, topk and searchsorted."""

import numpy as np
import pytest
from support.effort import pick
from support.nodes import assert_all_same, node, on, shared_out, tricky
from support.oracle import normal, runner

import vkfuse as vf
from vkfuse_plan.expressions import indexed, ordering

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
DTYPES = shared_out(
    kompute=["int64"],
    vulkan=["float16", "float64"],
    cpu=["bool", "int8", "uint16", "int32", "uint64", "float32", "complex64"],
)


def descending_order(x, axis, *, nan_first=False):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    keys = np.where(x != x, -x.size - 1 if nan_first else 1, -ranks)
    return np.argsort(keys, axis, kind="stable")


def sorts(x, axis, *, descending):
    order = descending_order(x, axis) if descending else np.argsort(x, axis, kind="stable")
    lazy = node(x)
    return [
        (ordering.argsort(lazy, axis, descending=descending), order),
        (ordering.sort(lazy, axis, descending=descending), np.take_along_axis(x, order, axis)),
    ]


def tops(x, k, axis):
    order = descending_order(x, axis, nan_first=True).take(range(k), axis)
    return list(zip(indexed.topk(node(x), k, axis), (np.take_along_axis(x, order, axis), order), strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_sorts_stably_with_nan_last(provider, dtype):
    short, long = tricky(dtype, 9, 100), tricky(dtype, 2, 9001)
    cases = [each for x in (short, long) for down in (False, True) for each in sorts(x, 1, descending=down)]
    assert_all_same(runner(provider, dtype), cases + tops(long, 7, 1))


@on("vulkan")
@pytest.mark.parametrize("shape, axis", [((1,), 0), ((700, 2), 1), ((33, 5, 4), 0), ((2048,), 0), ((2049, 3), 0)])
def test_any_shape_and_axis(provider, shape, axis):
    x = tricky("float32", *shape)
    assert_all_same(provider, sorts(x, axis, descending=False) + tops(x, shape[axis], axis) + tops(x, 1, axis))


@pytest.mark.parametrize("dtype", pick(quick=["float32"], thorough=["float32", "float64", "float16", "int64", "bool"]))
def test_a_radix_sort_is_stable_and_moves_elements_as_they_are(start_daemon, dtype):
    start_daemon("vulkan", variants="sort=radix")
    for shape in [(2, 4095), (3, 4097), (2, 13_001)]:
        x = tricky(dtype, *shape)
        x[0, 100:4000] = x[0, 0]
        assert vf.explain(vf.sort(vf.asarray(x))).groups[0].variants == "sort=radix"
        assert_all_same("vulkan", sorts(x, 1, descending=False) + sorts(x.T.copy(), 0, descending=False))


@on("vulkan")
def test_the_largest_of_millions_come_in_order(provider):
    """Enough for a workgroup of a radix sort to count several tiles."""
    x, k = tricky("int8", 17_000_003), 1_100_001
    assert_all_same(provider, [(indexed.topk(node(x), k, 0)[1], np.argsort(~x, kind="stable")[:k])])


@on("vulkan")
def test_a_long_row(provider):
    x = normal(100_001)
    cases = sorts(x, 0, descending=True) + tops(x.round(1), 10, 0) + tops(x, 5000, 0) + tops(np.sort(x), 300, 0)
    assert_all_same(provider, cases)


@pytest.mark.parametrize("dtype", shared_out(kompute=["int64"], vulkan=pick(quick=[], thorough=["float16", "float64"])))
def test_a_few_of_very_many_keep_the_order_of_ties(provider, dtype):
    assert_all_same(provider, tops(tricky(dtype, 3, 350_003), 7, 1))


@on("vulkan")
def test_a_few_of_very_many_are_found_wherever_they_lie(provider):
    """A GPU deals so many out into hands. Here the best lie together, at either end, or all in one hand."""
    n, k = 131_101, 10
    rising = np.arange(n, dtype=np.float32)
    x = np.stack([rising, -rising, 0 * rising, np.full_like(rising, -np.inf), *normal(5, n).round(1)])
    x[4, 5 :: -(-n // 32)], x[5, -3:], x[6, ::2] = 9, np.nan, np.nan
    across = np.ascontiguousarray(x.T)
    assert_all_same(
        provider, tops(x, k, 1) + tops(x, 1100, 1) + tops(across, k, 0) + tops(x.reshape(-1)[9:].reshape(-1, 75), 1, 1)
    )


@on()
def test_empty_results(provider):
    x = normal(0, 3)
    assert_all_same(provider, sorts(x, 0, descending=False) + sorts(x, 1, descending=False) + tops(normal(3), 0, 0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_searchsorted(provider, dtype):
    values, cases = tricky(dtype, 30, 11), []
    for length in (0, 1, 1000):
        table = np.sort(tricky(dtype, length))
        for side in ("left", "right"):
            found = ordering.searchsorted(node(table), node(values), right=side == "right")
            cases += [(found, table.searchsorted(values, side))] * (length > 0 or dtype == "int8")
    assert_all_same(runner(provider, dtype), cases)

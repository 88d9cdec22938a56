"""Gather, scatter, masks and concat."""

import numpy as np
import pytest
from support.nodes import assert_all_same, node, on, shared_out, tricky, values_of
from support.oracle import SUM, assert_same, assert_within, kinds, normal, quietly, runner, whole, wide

from vkfuse._array import wrap
from vkfuse_plan import graph, layout
from vkfuse_plan.composites.true_positions import true_positions
from vkfuse_plan.expressions import indexed

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
# One for each width, since these kernels only move bits.
WIDTHS = shared_out(kompute=["bool", "int64"], vulkan=["float16"], cpu=["float32", "complex128"])


def indices(n, *shape, dtype=np.int64, seed=0):
    low = -n if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng([seed, n, *shape]).integers(low, n, shape).astype(dtype)


def assigned(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def added(x, key, values):
    x = x.copy()
    with quietly():
        np.add.at(x, key, values)
    return x


@pytest.mark.parametrize("dtype", WIDTHS)
def test_gather_moves_every_width(provider, dtype):
    x, i = tricky(dtype, 301, 7), indices(301, 50, 3)
    assert_all_same(runner(provider, dtype), [(indexed.gather(node(x), [node(i)], check=False), x[i])])


@on("vulkan")
def test_gather_takes_views_several_indices_and_any_integer_dtype(provider):
    x, i, j = normal(200, 6, 5), indices(5, 4, 1, dtype=np.int8), indices(6, 3, dtype=np.uint64)
    turned = graph.view(node(x), layout.Layout((5, 6, 100), (1, 5, -60), 199 * 30))
    along, narrow = indices(6, 200, 9, 1), np.array([-128, 127], np.int8)
    cases = [
        (indexed.gather(turned, [node(i), node(j)]), x[::-2].T[i, j]),
        (indexed.gather(node(x), [node(narrow)]), x[narrow]),
        (indexed.gather(node(x), [node(7), node(-1), node(2)], check=False), x[7, -1, 2]),
        (indexed.gather(graph.positions(6), [node(j)], check=False), np.arange(6)[j]),
        (indexed.gather(graph.broadcast_to(graph.constant(3, x.dtype), (6,)), [node(j)]), np.full(3, 3, x.dtype)),
        (indexed.take_along(node(x), node(along), 1), np.take_along_axis(x, along, 1)),
        (indexed.gather(node(x), [node(j[:0])]), x[:0]),
    ]
    assert_all_same(provider, cases)


@on("vulkan")
def test_gather_fuses_into_its_consumers_but_not_into_its_table(provider):
    x, i = whole(40, 8), indices(40, 40)
    rows = wrap(indexed.gather(node(x), [node(i)], check=False))
    doubled = graph.apply("add", node(x), node(x))
    both = wrap(graph.apply("add", doubled, indexed.gather(doubled, [node(i)], check=False)))
    assert (kinds((rows * 2).sum(axis=1)), kinds(both)) == (["reduction"], ["elementwise"] * 2)
    assert_all_same(provider, [((rows * 2).sum(axis=1).node, 2 * x[i].sum(axis=1)), (both.node, 2 * (x + x[i]))])


@on("vulkan")
@pytest.mark.parametrize("bad", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_fails_the_reads_that_depend_on_it(provider, bad):
    values = whole(5, 2)
    x, index = node(values), node([0, bad, -5])
    failing = [
        indexed.gather(x, [index]),
        indexed.scatter(x, [index], graph.constant(1, x.dtype)),
        indexed.gather(graph.transpose(x), [node([1]), index]),
    ]
    for each in failing:
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for an axis with size 5"):
            wrap(each).numpy()
    assert_same(wrap(x).numpy(), values)


@on("vulkan")
def test_unchecked_addresses_stay_inside_the_array(provider):
    x, address = whole(5), np.array([-1, 5, 2**32 + 1, -(2**32) + 1, 3])
    cases = [(indexed.take(node(x), node(address)), x[[0, 4, 4, 0, 3]])]
    for combine, value in (("set", 20), ("unique", 20), ("add", x[3] + 20)):
        cases.append((indexed.put(node(x), node(address), graph.constant(20, x.dtype), combine), assigned(x, 3, value)))
    assert_all_same(provider, cases)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_the_last_write_wins(provider, dtype):
    x, i, values = tricky(dtype, 301, 3), indices(301, 30_000), tricky(dtype, 30_000, 3)
    scattered = indexed.scatter(node(x), [node(i)], node(values), check=False)
    assert_all_same(runner(provider, dtype), [(scattered, assigned(x, i, values))])


@pytest.mark.parametrize("dtype", shared_out(kompute=["float32", "int8"], vulkan=["float64"], cpu=["float16", "bool"]))
def test_a_few_updates_of_a_large_array_meet_only_at_equal_addresses(provider, dtype):
    size, cases = 1 << 22, []
    spread = np.abs(indices(size, 20_000))[indices(20_000, 60_000)] % size
    for i in (np.array([size - 1]), spread, np.tile(np.arange(0, size, 1 << 12), 3)):
        x, values = np.zeros(size, dtype), whole(len(i)).astype(dtype)
        for add, expected in ((False, assigned), (True, added)):
            cases.append((indexed.scatter(node(x), [node(i)], node(values), add=add), expected(x, i, values)))
    assert_all_same(provider, cases)


@on()
def test_scatter_writes_through_a_view(provider):
    x, i, values = normal(6, 50), np.array([3, -1, 17]), normal(3, 1)
    columns = layout.Layout((50, 3), (1, 100), 50)
    scattered = indexed.scatter(node(x), [node(i)], node(values), within=columns, unique=True, check=False)
    assert_all_same(provider, [(scattered, assigned(x, np.s_[1::2, i], values.T))])


@pytest.mark.parametrize("dtype", shared_out(kompute=["int64"], vulkan=["int8"], cpu=["bool", "uint16", "int32"]))
def test_scatter_add_of_integers_wraps(provider, dtype):
    x, i, values = tricky(dtype, 2001), indices(2001, 5000), tricky(dtype, 5000)
    scattered = indexed.scatter(node(x), [node(i)], node(values), add=True, check=False)
    assert_all_same(provider, [(scattered, added(x, i, values))])


@pytest.mark.parametrize("dtype", shared_out(kompute=["float32"], vulkan=["float64"], cpu=["float16"]))
def test_scatter_add_of_floats_is_accurate_however_many_meet(provider, dtype):
    rng, cases = np.random.default_rng(0), []
    for size, count in [(7, 300_000), (5000, 300)]:
        x, i = normal(size).astype(dtype), indices(size, count) // 3
        values = (rng.random(count) - 0.3) * 2.0 ** (i % 5 * (-2 if dtype == "float16" else 20))
        cases.append((x, i, values.astype(dtype)))
    special = np.array([np.inf, 1, np.inf, -np.inf, np.nan, 2, -np.inf, 3, -3, 0], dtype)
    cases.append((np.array([1, 1, 1, 1, 0, np.inf, 5], dtype), np.array([0, 0, 1, 1, 2, 2, 3, 4, 4, 5]), special))
    nodes = [indexed.scatter(node(x), [node(i)], node(values), add=True, check=False) for x, i, values in cases]
    share = {"float16": 2.0**-11 + SUM, "float32": SUM, "float64": 1e-13}[dtype]
    for actual, (x, i, values) in zip(values_of(runner(provider, dtype), *nodes), cases, strict=True):
        exact = added(x.astype(np.longdouble), i, values.astype(np.longdouble))
        assert_within(actual, wide(exact), share * added(wide(abs(x)), i, wide(abs(values))), dtype)


@pytest.mark.parametrize("dtype", shared_out(kompute=["int64"], vulkan=["float64"]))
def test_many_updates_of_few_places_are_summed_by_each_workgroup_first(provider, dtype):
    """The largest size has more places than shared memory holds."""
    cases = []
    for size in (1, 5, 509, 5003 if dtype == "float64" else 20_011):
        count = 17 * max(size, 4000) + 1
        x, i, values = whole(size, dtype=dtype), indices(size, count), tricky(dtype, count)
        if dtype == "float64":
            values = whole(count, dtype=dtype) * 2.0 ** (i % size % 7 * 150 - 450) + (i % size == 4) * 2.0**160
            x, i[:5], values[:5] = 0 * x, np.array([1, 2, 2, 3, -1]) % size, [np.inf, np.inf, -np.inf, np.nan, -np.inf]
        cases.append((indexed.scatter(node(x), [node(i)], node(values), add=True, check=False), added(x, i, values)))
    assert_all_same(provider, cases)


@on("kompute")
def test_scatter_add_gives_the_same_bits_every_time(provider):
    x, i, values = node(normal(7)), node(indices(7, 300_000)), node(normal(300_000))
    first, second = (values_of(provider, indexed.scatter(x, [i], values, add=True, check=False)) for _ in range(2))
    assert_same(first, second)


@on("kompute")
def test_masks(provider):
    x, mask = normal(70, 90, 2), tricky(bool, 70, 90)
    count = int(mask.sum())
    values = normal(count, 1)
    cases = [
        (true_positions(node(mask), count), np.flatnonzero(mask).astype(np.int32)),
        (indexed.place(node(x), node(mask), node(values)), assigned(x, mask, values)),
    ]
    assert_all_same(provider, cases)
    with pytest.raises(ValueError, match=f"cannot assign {count - 1} values to the {count} places"):
        wrap(indexed.place(node(x), node(mask), node(values[1:]))).numpy()


@pytest.mark.parametrize("dtype", WIDTHS)
def test_concat(provider, dtype):
    parts = [tricky(dtype, 4, n, 3) for n in (1, 0, 4, 7, 8)]
    turned = [graph.move_axis(node(part), 1, 2) for part in parts]
    cases = [
        (graph.concat([node(part) for part in parts], 1), np.concatenate(parts, 1)),
        (graph.concat(turned, 2), np.concatenate(parts, 1).swapaxes(1, 2)),
    ]
    assert_all_same(runner(provider, dtype), cases)


@on("vulkan")
def test_appending_in_a_loop_copies_each_row_only_a_few_times(provider):
    x = whole(100, 4)
    grown, whole_node = node(x[:0]), node(x)
    for row in range(100):
        grown = graph.concat([grown, graph.view(whole_node, layout.strided((1, 4), (4, 1), 4 * row))], 0)
    assert kinds(wrap(grown)).count("concat") == 6
    assert_all_same(provider, [(grown, x)])

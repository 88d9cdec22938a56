"""Products whose threads read straight from memory: few rows, small matrices, integers and quantised weights."""

import functools

import numpy as np
import pytest
from support import quantised
from support.daemons import require_features
from support.oracle import PRODUCT, assert_same, assert_within, kinds, normal, quietly, read, whole, wide
from support.quantised import of_bytes

import vkfuse as vf


@pytest.fixture(scope="module", params=["direct", "direct_tensor"])
def method(request, start_module_daemon):
    """lavapipe has cooperative matrices only with subgroups of eight."""
    wider = {"LP_NATIVE_VECTOR_WIDTH": "256"} if request.param == "direct_tensor" else {}
    start_module_daemon("vulkan", variants=f"product={request.param}", further_variables=wider, silence_timeout_s=240)
    require_features(*["cooperative_matrix", "float16"] * bool(wider))
    return request.param


def only(*methods):
    return pytest.mark.parametrize("method", methods, indirect=True)


def read_by(method, result):
    (group,) = vf.explain(result).groups
    assert f"product={method}" in group.variants.split(",")
    return read(vf.stats()["provider"], result)


def assert_close(actual, a, b):
    """Element by element, to float32's tolerance before one rounding."""
    with quietly():
        exact = wide(a) @ wide(b)
        rounding = abs(exact) * {"float16": 2.0**-11, "bfloat16": 2.0**-8}.get(a.dtype.name, 0) + 2.0**-25
        assert_within(actual.astype(float), exact, PRODUCT * (abs(wide(a)) @ abs(wide(b))) + rounding, float)
    assert actual.dtype == a.dtype


def check(method, dtype, first, second, left="a", right="b"):
    """The views leave NaN just past the end of each operand."""
    a, b = normal(*first).astype(dtype), normal(*second, seed=1).astype(dtype)
    for name, whole_array, view in (("a", a, left), ("b", b, right)):
        kept = (part := eval(view, {name: whole_array})).copy()
        whole_array[...], part[...] = np.nan, kept
    lazy = {"a": vf.asarray(a), "b": vf.asarray(b)}
    assert_close(read_by(method, eval(left, lazy) @ eval(right, lazy)), eval(left), eval(right))


@pytest.mark.parametrize(
    "case",
    [
        ((1, 520), (37, 520), "a[:, :515]", "b[:, :515].T"),
        ((3, 131), (131, 47), "a[:, 1:-1]", "b[1:-1, 1:-1]"),
        ((70, 19), (70, 90), "a.T[::-1, 1:]", "b[1:, ::2]"),
        ((45, 72), (72, 2), "a", "b"),
        ((3, 2, 2, 40), (3, 1, 40, 24), "a", "b"),
        ((2, 140_001), (140_001, 8), "a", "b"),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def test_layouts_edges_and_stacks(method, case):
    check(method, np.float16, *case)


@only("direct")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_other_floats(method, dtype):
    require_features(*{"float64"} & {dtype})
    check(method, getattr(vf, dtype), (2, 77), (21, 77), "a[:, :-1]", "b[:, 1:].T")


@only("direct")
def test_subnormal_factors_and_results(method):
    a, b, sizes = abs(whole(2, 300)) + 1, abs(whole(300, 4, seed=1)) + 1, np.array([-149, -74, 0, 100])
    expected = np.ldexp(a @ b, sizes + np.array([[0], [-74]]))[:, 1:]
    found = read_by(method, vf.asarray(np.ldexp(a, [[0], [-74]])) @ np.ldexp(b, sizes))
    assert_same(found[:, 1:], expected)
    assert_same(found[:, 0], np.float32([np.ldexp(a[0] @ b[:, 0], -149), 0]))


def test_an_epilogue_writes_over_an_array_that_is_given_up(method):
    a, b, old = (whole(*shape, dtype=np.float16) // 3 for shape in ((600, 5, 8), (600, 8, 99), (600, 5, 99)))
    operands, before = (vf.asarray(a), vf.asarray(b)), vf.stats()["writes_in_place"]
    assert_same(read_by(method, vf.asarray(old) - vf.matmul(*operands)), old - a @ b)
    assert vf.stats()["writes_in_place"] - before == 1


def test_products_of_bytes_are_exact_past_the_whole_numbers_of_float32(method):
    a, b = of_bytes(5, 9001) | 0xF0, of_bytes(9001, 13) | 0xF0
    operands = vf.asarray(a), vf.asarray(b)
    assert_same(read_by(method, vf.matmul(*(x.astype(vf.int32) for x in operands))), a.astype(np.int32) @ b)


def test_two_casts_are_taken_in(method):
    a, b = of_bytes(3, 301, dtype=np.int8), normal(301, 22).astype(np.float16)
    operands = vf.asarray(a), vf.asarray(b)
    assert_close(read_by(method, vf.matmul(*(x.astype(vf.float32) for x in operands))), a.astype(np.float32), b)


WEIGHTS = {
    "int8": (quantised.by_row, (21, 70), np.int8, (21, 1)),
    "int8 by column": (quantised.by_column, (70, 21), np.int8, (21,)),
    "zero points": (quantised.with_zero_points, (21, 48), np.uint8, (21, 3)),
    "4 bits": (quantised.shifted, (21, 48), np.uint8, (21, 3)),
    "2 bits": (functools.partial(quantised.shifted, bits=2), (21, 12), np.uint8, (21, 3)),
    "stacked": (quantised.stacked, (21, 12), np.uint8, (21, 3)),
    "signed": (quantised.signed, (21, 12), np.uint8, (21, 3)),
    "down columns": (quantised.packed_down_columns, (24, 21), np.uint8, (3, 21)),
}


def layer(name, rows, dtype):
    """The result, what it is computed from, and its two factors."""
    unpack, shape, stored, blocks = WEIGHTS[name]
    parts = [of_bytes(*shape, dtype=stored), normal(*blocks).astype(dtype)]
    parts += [of_bytes(*blocks, seed=1)] * (unpack is quantised.with_zero_points)
    weights, lazy = unpack(np, *parts).astype(dtype), list(map(vf.asarray, parts))
    lazy.append(vf.asarray(x := normal(rows, weights.shape[1]).astype(dtype)))
    return vf.nn.linear(lazy[-1], unpack(vf, *lazy[:-1])), lazy, (x, weights.T)


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantised_weights(method, name):
    result, _held, factors = layer(name, 1 if method == "direct" else 3, np.float16)
    assert kinds(result) == ["fused_matmul"]
    assert_close(read_by(method, result), *factors)


@only("direct")
@pytest.mark.parametrize(("name", "dtype"), [("4 bits", "float32"), ("int8 by column", "bfloat16")])
def test_quantised_weights_of_other_floats(method, name, dtype):
    result, _held, factors = layer(name, 1, getattr(vf, dtype))
    assert_close(read_by(method, result), *factors)


@pytest.mark.parametrize(
    ("kernel", "dtype", "names"),
    [
        ("tiles", np.float32, ["int8 by column", "4 bits", "down columns"]),
        ("reduction", np.float16, ["zero points"]),
        ("tensor", np.float16, ["int8"]),
        ("packed", np.float16, ["stacked"]),
        ("halves", np.float32, ["zero points"]),
    ],
)
def test_the_other_kernels_compute_weights_as_they_load_them(start_daemon, kernel, dtype, names):
    wider = {} if kernel in ("tiles", "reduction") else {"LP_NATIVE_VECTOR_WIDTH": "256"}
    start_daemon("vulkan", variants=f"product={kernel}", further_variables=wider, silence_timeout_s=240)
    require_features(*["cooperative_matrix", "float16"] * bool(wider))
    for name in names:
        result, _held, factors = layer(name, 37, dtype)
        assert "staged" not in vf.explain(result).groups[0].variants
        assert_close(read_by(kernel, result), *factors)


def test_few_rows_with_weights_that_the_direct_kernels_cannot_unpack(start_daemon):
    start_daemon("vulkan")
    steps, table, scales = of_bytes(21, 70), normal(256), normal(21, 14)
    for unpack, rows in (
        (lambda xp, steps, table, scales: table[steps] * scales[:, :1], 2),
        (lambda xp, steps, table, scales: quantised.with_zero_points(xp, steps, scales, steps[:, :14]), 9),
    ):
        operands, x = [vf.asarray(each) for each in (steps, table, scales)], normal(rows, 70)
        result = vf.nn.linear(x, unpack(vf, *operands))
        assert "fused_matmul" in kinds(result)
        assert_close(read("vulkan", result), x, unpack(np, steps, table, scales).T)


def test_a_complex_operand_that_is_computed_is_not_read_as_its_parts(start_daemon):
    start_daemon("vulkan", variants="fusion=fused")
    a, b = of_bytes(170, 160) % 8, (whole(160, 165) + 1j * whole(160, 165, seed=1)).astype(np.complex64)
    result = (held := vf.asarray(a)).astype(vf.complex64) @ vf.asarray(b)
    assert kinds(result) == ["fused_matmul"]
    assert_same(read("vulkan", result), held.numpy() @ b)


def test_weights_need_not_fit_in_memory_once_they_are_unpacked(start_daemon):
    start_daemon("vulkan", memory_limit="16MiB")
    steps, scales, x = of_bytes(2100, 2101, dtype=np.int8), normal(2100, 1), normal(21, 2101)
    operands = vf.asarray(steps), vf.asarray(scales)
    result = vf.nn.linear(x, quantised.by_row(vf, *operands))
    assert_close(read("vulkan", result), x, quantised.by_row(np, steps, scales).T)


def test_kompute_reaches_them_too(start_daemon):
    start_daemon("kompute", further_variables={"LP_NATIVE_VECTOR_WIDTH": "256"}, silence_timeout_s=240)
    for dtype in (np.float32, np.float16):
        result, _held, factors = layer("4 bits", 1, dtype)
        on_tensor_cores = dtype is np.float16 and "cooperative_matrix" in vf.stats()["features"]
        assert_close(read_by("direct_tensor" if on_tensor_cores else "direct", result), *factors)

"""Matrix products, and what runs after them in the same group."""

import numpy as np
import pytest
from support.oracle import assert_product, assert_same, kinds, normal, quietly, read, whole, wide
from support.quantised import by_row, of_bytes, shifted

import vkfuse as vf


def check(provider, a, b, left="a", right="b"):
    lazy, exact = {"xp": vf, "a": vf.asarray(a), "b": vf.asarray(b)}, {"xp": np, "a": wide(a), "b": wide(b)}
    actual = read(provider, eval(left, lazy) @ eval(right, lazy))
    a, b = eval(left, exact), eval(right, exact)
    with quietly():
        assert_product(actual, a @ b, abs(a) @ abs(b))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((1, 1), (1, 1)), ((3, 5), (5, 7)), ((64, 64), (64, 64)), ((129, 67), (67, 131)), ((200, 1), (1, 200)),
        ((301, 257), (257, 3)), ((2, 257), (257, 301)), ((5, 20_001), (20_001, 6)),
        ((33,), (33,)), ((33,), (33, 70)), ((70, 33), (33,)), ((9,), (4, 9, 5)), ((4, 5, 9), (9,)),
        ((3, 40, 17), (3, 17, 35)), ((3, 40, 17), (17, 35)), ((2, 1, 5, 6), (3, 6, 4)), ((2001, 3, 3), (2001, 3, 3)),
        ((7, 5, 3, 17), (17, 35)),
    ],
    ids=str,
)  # fmt: skip
def test_shapes(provider, first, second):
    check(provider, normal(*first), normal(*second, seed=1))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("a.T", "b"), ("a", "b.T"), ("a.T", "b.T"), ("a[::-1, 1:]", "b[:0:-1, ::2]"), ("a[1:, 1:65]", "b[3:67, 1:]"),
        ("xp.broadcast_to(a[0], (40, 68))", "b"), ("a * 2", "-b.T"),
    ],
)  # fmt: skip
def test_operands_that_are_views_or_lazy(provider, left, right):
    check(provider, normal(68, 68), normal(68, 68, seed=1), left, right)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1_000_001, 1), (3, 100_003, 2), (32, 970, 32), (40, 30_001, 36), (130, 4099, 129)]
)
@pytest.mark.parametrize("value", [0.1, 0.7])
def test_a_long_inner_axis_of_equal_values_does_not_drift(provider, m, k, n, value):
    check(provider, np.full((m, k), value, np.float32), np.ones((k, n), np.float32))


def test_a_product_large_enough_for_the_largest_tile(provider):
    a, b, v = whole(1541, 11), whole(11, 1540), whole(1540)
    result = vf.maximum(vf.asarray(a) @ b + v, 0)
    assert kinds(result) == ["matmul_epilogue"]
    assert np.array_equal(read(provider, result), np.maximum(a @ b + v, 0))


def test_nan_and_infinity_reach_only_their_own_rows_and_columns(provider):
    a, b = normal(35, 19), normal(19, 37)
    a[3, 18], a[4, 0], b[0, 36] = np.nan, np.inf, -np.inf
    check(provider, a, b)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64", "bool"])
def test_integer_products_wrap_as_in_numpy(provider, dtype):
    random = np.random.default_rng(0)
    a, b = (random.integers(-(2**40), 2**40, shape) * (random.random(shape) < 0.2) for shape in ((2, 9, 21), (21, 13)))
    assert_same(read(provider, vf.asarray(a.astype(dtype)) @ b.astype(dtype)), a.astype(dtype) @ b.astype(dtype))


def test_float16_is_accumulated_in_float32_and_rounded_once(provider):
    assert_same(
        read(provider, vf.asarray(np.ones((2, 5000), np.float16)) @ np.ones(5000, np.float16)), np.float16([5000] * 2)
    )


@pytest.mark.parametrize(
    "expression",
    ["xp.where(p > 0, p, c.mT) - v", "(p * v[:, None]).astype('int32')", "p > c", "(p + 1).reshape(2, -1) * 2"],
)
def test_epilogues_of_batched_products(provider, expression):
    a, b, c, v = whole(2, 37, 9), whole(9, 37), whole(2, 37, 37), whole(37)
    result = eval(expression, {"xp": vf, "p": vf.asarray(a) @ b, "c": vf.asarray(c), "v": vf.asarray(v)})
    assert kinds(result) == ["matmul_epilogue"]
    assert_same(read(provider, result), eval(expression, {"xp": np, "p": a @ b, "c": c, "v": v}))


def test_a_product_and_its_epilogue_are_both_stored_by_one_group(provider):
    a, b = whole(37, 9), whole(9, 41)
    product = vf.asarray(a) @ b
    assert kinds(product, abs(product)) == ["matmul_epilogue"]
    assert_same(read(provider, product, abs(product)), [a @ b, abs(a @ b)])


@pytest.mark.parametrize("rows", [2, 131])
def test_quantised_weights_for_few_rows_and_for_many(provider, rows):
    x, packed, scales = whole(rows, 48), of_bytes(19, 24), whole(19, 3)
    lazy = vf.asarray(packed), vf.asarray(scales)
    result = vf.nn.linear(x, shifted(vf, *lazy), scales[:, 0])
    assert kinds(result) == ["fused_matmul"]
    assert_same(read(provider, result), x @ shifted(np, packed, scales).T + scales[:, 0])


def test_repeated_heads_are_read_where_they_are(provider):
    q, k, bias = whole(2, 6, 1, 16), whole(2, 2, 21, 16), whole(6, 1, 21)
    keys = vf.asarray(k)
    result = q @ vf.repeat(keys, 3, axis=1).mT + bias
    assert kinds(result) == ["matmul_epilogue"]
    assert_same(read(provider, result), q @ k.repeat(3, axis=1).mT + bias)


def test_jit_keeps_no_unpacked_copy_of_captured_weights(provider):
    x, steps, scales = whole(1, 512), of_bytes(512, 512, dtype=np.int8), whole(512, 1)
    lazy = vf.asarray(steps), vf.asarray(scales)
    linear = vf.jit(lambda x: vf.nn.linear(x, by_row(vf, *lazy)))
    vf.sync()
    before = vf.stats()["resident_bytes"]
    assert_same(linear(x).numpy(), x @ by_row(np, steps, scales).T)
    assert vf.stats()["resident_bytes"] - before < 2 * steps.nbytes

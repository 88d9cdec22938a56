"""Every dtype survives the trip, and mixed operands give NumPy's values."""

import numpy as np
import pytest
from support.oracle import assert_same, assert_ulps, read, runner, whole

import vkfuse as vf
from vkfuse_plan.dtypes import DTYPES


@pytest.mark.both_gpus
@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_survive_the_trip_at_any_length(provider, dtype):
    for size in (1, 3, 4097, 20_001):
        raw = np.random.default_rng(size).integers(0, 2 if dtype == "bool" else 256, size * DTYPES[dtype].itemsize)
        x = raw.astype(np.uint8).view(dtype)
        back = vf.asarray(x).numpy()
        assert (back.dtype, back.tobytes()) == (x.dtype, x.tobytes())


@pytest.mark.parametrize(
    ("first", "second"),
    [("uint8", "int8"), ("bool", "uint8"), ("uint8", "float32"), ("int32", "uint32"), ("float16", "float32")],
)
def test_mixed_operands(provider, first, second):
    a, b = whole(37, dtype=np.int32).astype(first), whole(37, dtype=np.int32, seed=1).astype(second)
    x, y = vf.asarray(a), vf.asarray(b)
    results = read(provider, x * y + y, x < y, vf.where(x, x, y))
    for actual, expected in zip(results, (a * b + b, a < b, np.where(a, a, b)), strict=True):
        assert_same(actual, expected)


def test_small_integers_become_float32(provider):
    x = np.arange(256, dtype=np.uint8)
    assert_ulps(read(provider, vf.asarray(x) / 255), x / 255)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_small_integers_compare_exactly_with_any_python_number(provider, dtype):
    x = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    lazy = vf.asarray(x)
    for number in (127.5, 127.0, 127 + 1e-9, 127 - 1e-9, -1e-60, 1e300, -np.inf, np.nan, 100_000, -(10**30)):
        assert_same(
            read(provider, lazy > number, number == lazy, number >= lazy), [x > number, number == x, number >= x]
        )


@pytest.mark.both_gpus
@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_wide_dtypes_are_not_narrowed(provider, dtype):
    x = (whole(5, 5, dtype=np.float64) + 2.0**-30 * (dtype != "complex64")).astype(dtype)
    x = x * (1 + 2j) if x.dtype.kind == "c" else x
    lazy = vf.asarray(x)
    results = read(runner(provider, dtype), lazy * 2 - lazy.T, lazy.sum(axis=0), lazy @ lazy, lazy.var(axis=1))
    for actual, expected in zip(results, (x * 2 - x.T, x.sum(axis=0), x @ x, x.var(axis=1)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=64 * np.finfo(dtype).eps, atol=1e-13, strict=True)


def test_python_floats_in_a_list_are_not_narrowed_beside_float64(provider):
    numbers = [0.1, 0.2]
    x = vf.asarray(np.array(numbers))
    assert_same(x == numbers, [True, True])
    assert_same(
        [numbers - x, vf.where(False, x, numbers), numbers @ vf.eye(2, dtype="float64")], [[0, 0], numbers, numbers]
    )
    assert (x.astype("float32") - numbers).dtype == np.float32


@pytest.mark.both_gpus
def test_values_move_between_providers_within_one_plan(provider):
    x = whole(50, 3)
    result = (vf.sort(vf.asarray(x).sum(axis=1) * 1j) ** 2).astype("bool").sum().astype("float32")
    assert {group.provider for group in vf.explain(result).groups} == {provider, "cpu"}
    assert_same(result * vf.asarray(x), x * np.float32(np.count_nonzero(x.sum(axis=1))))


def test_creation_functions(provider):
    made = {
        "zeros((2, 3))": "float32", "full((2, 2), 7)": "int64", "full(3, 0.1)": "float32", "eye(3, 4, 1)": "float32",
        "arange(5)": "int64", "arange(10, -3, -4)": "int64", "arange(0, 1, 0.1)": "float32",
        "linspace(0, 1, 7)": "float32", "ones(5, 'uint8')": "uint8",
    }  # fmt: skip
    for (call, dtype), actual in zip(made.items(), read(provider, *(eval(f"vf.{call}") for call in made)), strict=True):
        assert_same(actual, eval(f"np.{call}").astype(dtype))


@pytest.mark.both_gpus
def test_a_negative_integer_power_fails_only_the_reads_that_depend_on_it(provider):
    base, exponents = vf.asarray(np.int32([2, 3])), vf.asarray(np.int32([3, -1]))
    bad, good = base**exponents + 1, base ** abs(exponents)
    vf.eval(bad, good)
    with pytest.raises(ValueError, match="negative integer powers"):
        (bad * 2).numpy()
    assert_same(good, np.int32([8, 3]))

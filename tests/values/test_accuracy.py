"""Every elementwise operation and cast on every dtype that a GPU holds, over its whole domain, against NumPy."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from support.oracle import quietly, read

import vkfuse as vf
from vkfuse_plan import dtypes, ops
from vkfuse_providers.gpu import operations

FLOATS = ["float16", "float32"]
INTEGERS = [name for name in operations.TYPES if name not in FLOATS]
# The rest are exact.
ULPS = dict.fromkeys(("divide", "sqrt", "atan2", "floor_divide", "sin", "cos", "tan", "asin", "acos", "atan"), 4)
ULPS |= dict.fromkeys(("sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"), 4)
ULPS |= {"pow": 16}
# One length for all sweeps, so that those of the same operations share their kernels.
COUNT = 1 << 18
MIN_NORMAL = np.finfo(np.float32).tiny
# Limits of domains, ranges and casts, and the points at which the shaders change method.
LANDMARKS = [
    0.5, 1, 1.2, 1.5, 2, 2.5, 3, 10, 15, 16, 30, 87.33654, 88.72284, 89.41599, 100, 126, 128, 200, 256, 3000, 6000,
    16384, 32768, 65504, 65520, 1e-8, 1e10, 0.5**0.5, 2**0.5, np.pi / 4, np.pi / 2, np.pi,
    *(2.0**power for power in (-125, -64, -25, -24, -14, 23, 24, 31, 32, 63, 64, 126, 127)),
]  # fmt: skip


def operations_on(dtype, arity):
    """The operations that take `dtype` as it is."""
    dtype = np.dtype(dtype)
    return [name for name, op in ops.UFUNCS.items() if op.ufunc.nin == arity and dtype in operand_dtypes(name, dtype)]


def operand_dtypes(name, *given):
    arity = ops.UFUNCS[name].ufunc.nin
    try:
        return ops.signature(name, (given * arity)[:arity])[:-1]
    except TypeError:
        return ()


def specials(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        with quietly():
            sizes = np.array([0, limits.tiny, limits.max, np.inf, np.nan, *LANDMARKS]).astype(dtype)
        return np.concatenate([sizes, -sizes])
    limits = np.iinfo(dtype)
    sizes = {2**power + step for power in (0, 1, 3, 4, 5, 6, 7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)}
    return np.array(sorted(n for n in sizes | {-size for size in sizes} if limits.min <= n <= limits.max), dtype)


def neighbours(x, reach):
    """The `reach` float32 values on each side of each of `x`, and `x` itself."""
    bits = np.asarray(x, np.float32).view(np.int32)[:, None] + np.arange(-reach, reach + 1, dtype=np.int32)
    return bits.ravel().view(np.float32)


def sweep(dtype, seed, first=()):
    """`first`, and then seeded values: any bit pattern but a subnormal float32, and as many of ordinary sizes."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    x = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype).copy()
    half = COUNT // 2
    if dtype.kind == "b":
        x = rng.random(COUNT) < 0.5
    elif dtype.kind == "f":
        x[half:] = rng.uniform(-1, 1, half) * 2.0 ** rng.integers(-2, 9, half)
        x[half::8] = np.round(2 * x[half::8]) / 2
        x[np.isnan(x)] = np.nan  # none that signals
        if dtype == np.float32:
            x[np.abs(x) < MIN_NORMAL] = 0
    else:
        x[half:] >>= rng.integers(0, 8 * dtype.itemsize, half).astype(dtype)
    x[: len(first)] = first
    return x


def singles(dtype):
    first = [specials(dtype)]
    if dtype == "float32":
        first += [neighbours(LANDMARKS, 64), -neighbours(LANDMARKS, 64)]
    elif dtype == "float16":
        every = np.arange(1 << 16).astype(np.uint16).view(np.float16)
        first.append(every[~np.isnan(every)])
    return sweep(dtype, 1, np.concatenate(first))


def pairs(first, second):
    a, b = np.meshgrid(specials(first), specials(second))
    return sweep(first, 2, a.ravel()), sweep(second, 3, b.ravel())


def assert_none(wrong, name, operands, actual, expected):
    at = np.flatnonzero(wrong)[:4]
    shown = [f"{name}{tuple(x[i].item() for x in operands)} gave {actual[i]!r}, not {expected[i]!r}" for i in at]
    assert not shown, f"{np.count_nonzero(wrong)} wrong: " + "; ".join(shown)


def is_close(actual, exact, ulps):
    """Where `actual` is `exact` rounded to its dtype, after an error of up to `ulps` in float32.

    NaN, infinity and the sign of zero must match. A subnormal float32 may be zero instead.
    """
    with quietly():
        expected = exact.astype(actual.dtype)
        slack = ulps * np.spacing(np.minimum(np.abs(exact), 2.0**127).astype(np.float32)).astype(np.float64)
        low, high = ((exact + error).astype(actual.dtype) for error in (-slack, slack))
        near = np.abs(actual - exact) <= slack if actual.dtype == np.float32 else (low <= actual) & (actual <= high)
    right = (actual == expected) | (near & np.isfinite(expected) & (exact != 0))
    right |= (actual == 0) & (np.abs(exact) < MIN_NORMAL)
    right &= np.signbit(actual) == np.signbit(expected)
    return np.where(np.isnan(expected), np.isnan(actual), right)


def assert_close(name, operands, actual, exact, ulps):
    assert_none(~is_close(actual, exact, ulps), name, operands, actual, exact)


def check(provider, names, *operands, exactly=False):
    arrays = [vf.asarray(x) for x in operands]
    results = read(provider, *(getattr(vf, name)(*arrays) for name in names))
    for name, actual in zip(names, results if len(names) > 1 else [results], strict=True):
        ufunc = ops.UFUNCS[name].ufunc
        with quietly():
            expected = ufunc(*operands)
            assert actual.dtype == expected.dtype, name
            if expected.dtype.kind == "f":
                exact = ufunc(*(x.astype(np.float64) for x in operands))
                assert_close(name, operands, actual, exact, 0 if exactly else ULPS.get(name, 0))
            else:
                assert_none(actual != expected, name, operands, actual, expected)


def float32s(*columns):
    return [np.asarray(column, np.float32).ravel() for column in np.broadcast_arrays(*columns)]


def test_the_glsl_table_covers_every_operation_and_signature():
    held = [dtypes.DTYPES[name] for name in operations.TYPES]
    assert {each.name for each in held} == set(dtypes.DTYPES) - {"float64", "complex64", "complex128"}
    cases = {(ops.CAST, (source, target)) for source in held for target in held}
    cases |= {(ops.WHERE, (dtypes.BOOL, each, each, each)) for each in held}
    for name, given in itertools.product(ops.UFUNCS, itertools.product(held, repeat=2)):
        if taken := operand_dtypes(name, *given):
            cases.add((name, (*taken, ops.signature(name, given[: len(taken)])[-1])))
    covered = set()
    for name, (*taken, result) in cases:
        if all(each.name in operations.TYPES for each in (*taken, result)):
            assert operations.apply(name, result.name, [(f"v{i}", each.name) for i, each in enumerate(taken)])
            covered.add(name)
    assert covered == set(ops.COSTS)


@pytest.mark.parametrize("dtype", operations.TYPES)
def test_unary_operations(provider, dtype):
    check(provider, operations_on(dtype, 1), singles(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_operations_on_floats(provider, dtype):
    a, b = pairs(dtype, dtype)
    names = operations_on(dtype, 2)
    if dtype == "float16":
        # Which of two zeros is the larger differs between NumPy's own float16 and float64 loops.
        check(provider, ["minimum", "maximum"], a, np.where((a == 0) & (b == 0), a, b))
        names = [name for name in names if name not in ("minimum", "maximum")]
    check(provider, names, a, b)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_binary_operations_on_integers(provider, dtype):
    a, b = pairs(dtype, dtype)
    names = operations_on(dtype, 2)
    if a.dtype.kind == "i":
        check(provider, ["pow"], a, np.where(b < 0, ~b, b))
        names.remove("pow")
    check(provider, names, a, b)


@pytest.mark.parametrize("first, second", [("int64", "uint64"), ("uint64", "int64")])
def test_signed_and_unsigned_64_bit_integers_compare_by_value(provider, first, second):
    a, b = pairs(first, second)
    b[-1000:] = a[-1000:].view(second)
    check(provider, sorted(ops.COMPARISONS), a, b)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_64_bit_division_next_to_whole_quotients(provider, dtype):
    a, b = pairs(dtype, dtype)
    with quietly():
        a = a // b * b + np.resize(np.array([-1, 0, 1]).astype(dtype), COUNT)
    check(provider, ["floor_divide", "remainder"], a, b)


def test_where_passes_every_dtype_through(provider):
    condition, operands = sweep("bool", 4), [pairs(dtype, dtype) for dtype in operations.TYPES]
    results = read(provider, *(vf.where(vf.asarray(condition), vf.asarray(a), vf.asarray(b)) for a, b in operands))
    for actual, (a, b) in zip(results, operands, strict=True):
        np.testing.assert_array_equal(actual, np.where(condition, a, b), strict=True)


@pytest.mark.parametrize("source", operations.TYPES)
def test_casts(provider, source):
    x = singles(source)
    if x.dtype.kind in "iu" and x.itemsize >= 4:
        # Ties between two floats, and their neighbours, which rounding twice gets wrong.
        top = 8 * x.itemsize - 1
        ties = [2**n + odd * 2 ** (n - 24) + step for n in range(24, top) for odd in (1, 3) for step in (-1, 0, 1)]
        x[-len(ties) :] = ties
    array = vf.asarray(x)
    for actual in read(provider, *(array.astype(target) for target in operations.TYPES)):
        with quietly():
            expected = x.astype(actual.dtype)
        if actual.dtype.kind == "f":
            assert_close(f"astype({actual.dtype})", [x], actual, expected.astype(np.float64), 0)
            continue
        wrong = actual != expected
        if source in FLOATS and actual.dtype == np.uint32:
            # Out of range, NumPy's vector and scalar loops disagree with each other.
            wrong &= (x >= -(2.0**15)) & (x.astype(np.float64) < 2.0**32)
        assert_none(wrong, f"astype({actual.dtype})", [x], actual, expected)


@pytest.mark.parametrize("arity", [1, 2])
def test_a_subnormal_operand_counts_as_itself_or_as_zero(provider, arity):
    tiny = np.array([1e-45, 3e-42, 1e-39, 1.1754942e-38], np.float32)
    values = np.concatenate([tiny, -tiny, specials("float32")])
    operands = [np.resize(each, COUNT) for each in np.meshgrid(*[values] * arity)]
    readings = [[x, np.where(np.abs(x) < MIN_NORMAL, np.copysign(0, x), x)] for x in operands]
    names, arrays = operations_on("float32", arity), [vf.asarray(x) for x in operands]
    count = len(values) ** arity
    for name, result in zip(names, read(provider, *(getattr(vf, name)(*arrays) for name in names)), strict=True):
        actual, right = result[:count].astype(np.float32), False
        for reading in itertools.product(*readings):
            with quietly():
                exact = ops.UFUNCS[name].ufunc(*(x[:count].astype(np.float64) for x in reading)).astype(np.float64)
            right |= is_close(actual, exact, ULPS.get(name, 0))
        assert_none(~right, name, operands, actual, exact)


def test_float16_rounds_ties_to_even(provider):
    halves = np.arange(0x7C00).astype(np.uint16).view(np.float16).astype(np.float32)
    x = neighbours((halves + np.append(halves[1:], 65536)) / 2, 1)
    x = np.concatenate([x, -x])
    with quietly():
        expected = x.astype(np.float16).astype(np.float64)
    narrow = vf.asarray(x).astype(vf.float16)
    for actual in read(provider, narrow, narrow.astype(vf.float32)):
        assert_close("astype(float16)", [x], actual, expected, 0)


def nearest_to_right_angles():
    """In each binade, floats very close to a multiple of pi / 2, found from the continued fraction of their ratio."""

    def arccot(n):
        return sum(Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(60))

    right_angle = 8 * arccot(5) - 2 * arccot(239)
    for exponent in range(-23, 105):
        rest, before, significand = Fraction(2) ** exponent / right_angle % 1, 0, 1
        while significand < 2**24:
            yield significand * 2.0**exponent
            whole, rest = divmod(1 / rest, 1)
            before, significand = significand, whole * significand + before


def test_trigonometry_where_the_reduction_cancels(provider):
    x = np.concatenate([[*nearest_to_right_angles()], neighbours(np.arange(1, 30_000) * np.pi / 2, 1)])
    check(provider, ["sin", "cos", "tan"], *float32s(np.concatenate([x, -x])))


def test_sine_and_cosine_reach_one_and_never_pass_it(provider):
    x = vf.asarray(np.concatenate([neighbours([np.pi / 2, np.pi], 20_000), np.linspace(0, 0.002, 40_000, dtype="f")]))
    for values in read(provider, vf.sin(x), vf.cos(x)):
        assert np.abs(values).max() == 1


def test_powers_up_to_the_ends_of_the_range(provider):
    rng = np.random.default_rng(5)
    x = np.concatenate([rng.uniform(0.5, 2, COUNT), 2 ** rng.uniform(-126, 127, COUNT), neighbours([1], 1000)])
    x = x.astype(np.float32)[x != 1]
    with quietly():
        y = rng.uniform(-125.9, 127.9, x.size) / np.log2(x)
    check(provider, ["pow"], *float32s(x, y))
    check(provider, ["pow"], *float32s(rng.uniform(-4, 4, (4000, 1)), np.arange(-40, 41)))


def test_floor_division_is_exact_next_to_whole_quotients(provider):
    rng = np.random.default_rng(6)
    b = rng.uniform(-10, 10, COUNT).astype(np.float32)
    a = neighbours(b * rng.integers(1, 1 << 20, COUNT) * rng.choice([-1, 1], COUNT), 1)
    check(provider, ["floor_divide", "remainder"], a, b.repeat(3), exactly=True)


WHOLE = np.arange(1, 4096)
EXPONENTS = np.arange(-126, 128)
EXACT = {
    "divide": ("divide", WHOLE[:, None] * WHOLE[::16], WHOLE[:, None]),
    "sqrt": ("sqrt", WHOLE[:, None] ** 2 * 4.0 ** np.arange(-60, 50, 7)),
    "exp2": ("exp2", EXPONENTS),
    "log2": ("log2", 2.0**EXPONENTS),
    "log10": ("log10", 10.0 ** np.arange(11)),
    "whole powers": ("pow", *np.array([(x, n) for x in range(-40, 41) for n in range(25) if abs(x**n) <= 2**24]).T),
    "powers of two": ("pow", np.array([[2], [-2]]), EXPONENTS),
    "first power": ("pow", singles("float32"), 1),
    "cos": ("cos", [0, np.pi]),
    "sin": ("sin", [0, np.pi / 2]),
    "exp": ("exp", [0, -0.0]),
    "cosh": ("cosh", [0, -0.0]),
}


@pytest.mark.parametrize("case", EXACT)
def test_results_that_a_float32_holds_are_exact(provider, case):
    name, *operands = EXACT[case]
    check(provider, [name], *float32s(*operands), exactly=True)

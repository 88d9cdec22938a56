"""Every elementwise operation and cast on every dtype that a GPU holds, over its whole domain, against NumPy."""

import functools
import itertools
import math

import numpy as np
import pytest
from support.effort import pick
from support.oracle import quietly, read

import vkfuse as vf
from vkfuse._array import wrap
from vkfuse_plan import dtypes, graph, ops
from vkfuse_providers.gpu.codegen import operations

# `read` holds each plan to the provider that it should run on.
pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")

# The floats that are computed in their own precision.
REALS = ["float32", "float64"]
FLOATS = ["float16", *REALS]
# Those that NumPy lacks cannot be held to it. They and the complex ones have tests of their own.
HELD = [name for name in operations.TYPES if name not in dtypes.EXTRA and name not in operations.PARTS]
INTEGERS = [name for name in HELD if name not in FLOATS]
# The rest are exact.
ULPS = dict.fromkeys(("divide", "sqrt", "atan2", "floor_divide", "sin", "cos", "tan", "asin", "acos", "atan"), 4)
ULPS |= dict.fromkeys(("sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"), 4)
ULPS |= dict.fromkeys(("reciprocal", "hypot", "asinh", "acosh", "atanh", "logaddexp", "erf"), 4)
ULPS |= {"pow": 16}
# One length for all sweeps, so that those of the same operations share their kernels. The shorter holds every float16.
COUNT = pick(quick=1 << 16, thorough=1 << 18)
# Limits of domains, ranges and casts, and the points at which the shaders change method.
LANDMARKS = [
    0.5, 1, 1.2, 1.5, 2, 2.5, 3, 10, 15, 16, 30, 87.33654, 88.72284, 89.41599, 100, 104, 126, 128, 200, 256, 3000, 6000,
    16384, 32768, 65504, 65520, 4, 6, 130, 1e-30, 1e-8, 1e10, 0.5**0.5, 2**0.5, np.pi / 4, np.pi / 2, np.pi,
    *(2.0**power for power in (-125, -64, -25, -24, -14, 23, 24, 28, 31, 32, 63, 64, 126, 127)),
]  # fmt: skip
FLOAT64_LANDMARKS = [
    20, 40, 708.3964185322641, 709.782712893384, 710, 710.4758600739439, 745.1332191019411, 1022, 1024, 1074, 1100,
    1e-17, 1e-9, 3**0.5, np.log(2) / 2, np.log(3) / 2, 2.0**128 - 2.0**103, 2.0**31 + 1, 2.0**52 + 1,
    *(2.0**power for power in (-1021, -512, -53, 20, 48, 51, 52, 53, 512, 1022, 1023)),
]  # fmt: skip


def erf(x):
    """The C library's, which in float64 is within 1 ULP."""
    return np.vectorize(math.erf, [np.float64])(x).astype(x.dtype)


ORACLES = {name: op.ufunc for name, op in ops.UFUNCS.items()} | {"erf": erf}


def landmarks(dtype):
    return LANDMARKS + FLOAT64_LANDMARKS * (dtype == "float64")


def runner(provider, *used):
    """The provider that must run work on these dtypes. See `BARE_DEVICE`."""
    return "cpu" if provider == "kompute" and any(dtype == "float64" for dtype in used) else provider


def computed_in(dtype):
    """The limits of the dtype that a float of `dtype` is computed in."""
    return np.finfo(np.float64 if dtype == np.float64 else np.float32)


def operations_on(dtype, arity):
    """The operations that take `dtype` as it is."""
    dtype = np.dtype(dtype)
    return [name for name in ORACLES if ops.ARITIES[name] == arity and dtype in operand_dtypes(name, dtype)]


def operand_dtypes(name, *given):
    arity = ops.ARITIES[name]
    try:
        return ops.signature(name, *(given * arity)[:arity])[:-1]
    except TypeError:
        return ()


def specials(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        with quietly():
            subnormals = np.array([1, 141, 2**limits.nmant - 1], dtype) * limits.smallest_subnormal
            sizes = np.array([0, *subnormals, limits.tiny, limits.max, np.inf, np.nan, *landmarks(dtype)]).astype(dtype)
        return np.concatenate([sizes, -sizes])
    limits = np.iinfo(dtype)
    sizes = {2**power + step for power in (0, 1, 3, 4, 5, 6, 7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)}
    return np.array(sorted(n for n in sizes | {-size for size in sizes} if limits.min <= n <= limits.max), dtype)


def neighbours(x, reach, dtype="float32"):
    """The `reach` values of `dtype` on each side of each of `x`, and `x` itself."""
    whole = dtype.replace("float", "int")
    bits = np.asarray(x, dtype).view(whole)[:, None] + np.arange(-reach, reach + 1, dtype=whole)
    return bits.ravel().view(dtype)


def sweep(dtype, seed, first=()):
    """`first`, and then seeded values: any bit pattern, and as many ordinary sizes."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    x = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype).copy()
    half = COUNT // 2
    if dtype.kind == "b":
        x = rng.random(COUNT) < 0.5
    elif dtype.kind == "f":
        x[half:] = rng.uniform(-1, 1, half) * 2.0 ** rng.integers(-2, 9, half)
        x[half::8] = np.round(2 * x[half::8]) / 2
        if dtype == np.float64:  # few of its bit patterns lie in the range of the other dtypes
            x[half + 1 :: 4] *= 2.0 ** rng.integers(-64, 64, half // 4)
        x[np.isnan(x)] = np.nan  # none that signals
    else:
        x[half:] >>= rng.integers(0, 8 * dtype.itemsize, half).astype(dtype)
    x[: len(first)] = first
    return x


def singles(dtype):
    first = [specials(dtype)]
    if dtype in REALS:
        near = neighbours(landmarks(dtype), 64, dtype)
        first += [near, -near]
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
    """Where `actual` is `exact` rounded to its dtype, after an error of up to `ulps` in the dtype it is computed in.

    NaN, infinity and the sign of zero must match.
    """
    limits = computed_in(actual.dtype)
    with quietly():
        expected = exact.astype(actual.dtype)
        size = np.minimum(np.abs(exact), 2.0 ** (limits.maxexp - 1)).astype(limits.dtype)
        slack = ulps * np.spacing(size).astype(np.float64)
        if actual.dtype in REALS:
            near = np.abs(actual - exact) <= slack
        else:
            near = ((exact - slack).astype(actual.dtype) <= actual) & (actual <= (exact + slack).astype(actual.dtype))
    right = (actual == expected) | (near & np.isfinite(expected) & (exact != 0))
    right &= np.signbit(actual) == np.signbit(expected)
    return np.where(np.isnan(expected), np.isnan(actual), right)


def assert_close(name, operands, actual, exact, ulps):
    assert_none(~is_close(actual, exact, ulps), name, operands, actual, exact)


def read_all(provider, arrays):
    values = read(provider, *arrays)
    return values if len(arrays) > 1 else [values]


def true_values(name, *operands):
    """NumPy's answer in float64, or in long double for a float64 operation that is allowed an error.

    An exact operation would round twice in long double, and there glibc gives infinity for pow(-inf, -2^63).
    """
    ufunc = ORACLES[name]
    with quietly():
        if name == "nextafter":
            return ufunc(*operands).astype(np.float64)
        values = ufunc(*(x.astype(np.float64) for x in operands))
        if name not in ULPS or operands[0].dtype != np.float64:
            return values
        return np.where(np.isinf(operands[0]), values, ufunc(*(x.astype(np.longdouble) for x in operands)))


def but_for_cancellation(name, operands, actual, exact):
    """`actual`, but exact where logaddexp nears zero and its error is within what docs/numerics.md allows there."""
    if name != "logaddexp":
        return actual
    with quietly():
        larger = np.maximum(*operands).astype(exact.dtype)
        allowed = -larger * (2.0**-50 if actual.dtype == np.float64 else 2.0**-44)
        # What is left may be too small for the dtype, and NumPy's own zero is then positive.
        allowed = np.maximum(allowed, np.where(actual == 0, np.finfo(actual.dtype).smallest_subnormal, 0))
        cancels = np.abs(exact) < -larger
        return np.where(cancels & (np.abs(actual - exact) <= allowed), exact.astype(actual.dtype), actual)


def check(provider, names, *operands, exactly=False):
    arrays = [vf.asarray(x) for x in operands]
    results = read_all(runner(provider, operands[0].dtype), [getattr(vf, name)(*arrays) for name in names])
    for name, actual in zip(names, results, strict=True):
        ufunc = ORACLES[name]
        with quietly():
            expected = ufunc(*operands)
            assert actual.dtype == expected.dtype, name
            if expected.dtype.kind == "f":
                exact = true_values(name, *operands)
                actual = but_for_cancellation(name, operands, actual, exact)
                assert_close(name, operands, actual, exact, 0 if exactly else ULPS.get(name, 0))
            else:
                assert_none(actual != expected, name, operands, actual, expected)


def columns_of(dtype, *columns):
    return [np.asarray(column, dtype).ravel() for column in np.broadcast_arrays(*columns)]


def test_the_glsl_table_covers_every_operation_and_signature():
    held = [dtypes.DTYPES[name] for name in operations.TYPES]
    assert {each.name for each in held} == set(dtypes.ROWS)
    cases = {(ops.CAST, (source, target)) for source in held for target in held}
    cases |= {(ops.WHERE, (dtypes.BOOL, each, each, each)) for each in held}
    for name, given in itertools.product(ops.ARITIES, itertools.product(held, repeat=2)):
        if taken := operand_dtypes(name, *given):
            cases.add((name, (*taken, ops.signature(name, *given[: len(taken)])[-1])))
    cases |= {("philox", (each, dtypes.UINT64, dtypes.UINT64, dtypes.UINT32)) for each in (dtypes.INT32, dtypes.INT64)}
    covered = set(ops.LOOKUPS)  # they read arrays
    for name, (*taken, result) in cases:
        if all(each.name in operations.TYPES for each in (*taken, result)):
            assert operations.apply(name, result.name, [(f"v{i}", each.name) for i, each in enumerate(taken)])
            covered.add(name)
    assert covered == set(ops.COSTS)


@pytest.mark.one_gpu
@pytest.mark.parametrize("dtype", HELD)
def test_unary_operations(provider, dtype):
    check(provider, operations_on(dtype, 1), singles(dtype))


@pytest.mark.one_gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_operations_on_floats(provider, dtype):
    a, b = pairs(dtype, dtype)
    names = operations_on(dtype, 2)
    if dtype == "float16":
        # Which of two zeros these give differs between NumPy's own loops and releases.
        choosers = ["minimum", "maximum", "nextafter"]
        check(provider, choosers, a, np.where((a == 0) & (b == 0), a, b))
        names = [name for name in names if name not in choosers]
        if provider != "cpu":
            zeros = np.array([0.0, -0.0], dtype)
            assert np.signbit(vf.nextafter(vf.asarray(zeros), vf.asarray(-zeros)).numpy()).tolist() == [True, False]
    check(provider, names, a, b)


@pytest.mark.one_gpu(every=2)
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


# Apart, so that float64 takes no other dtype with it to the CPU.
DTYPE_SETS = [[name for name in HELD if name != "float64"], ["float64"]]


@pytest.mark.both_gpus
def test_where_passes_every_dtype_through(provider):
    condition = sweep("bool", 4)
    for names in DTYPE_SETS:
        operands = [pairs(dtype, dtype) for dtype in names]
        chosen = [vf.where(vf.asarray(condition), vf.asarray(a), vf.asarray(b)) for a, b in operands]
        for actual, (a, b) in zip(read_all(runner(provider, *names), chosen), operands, strict=True):
            np.testing.assert_array_equal(actual, np.where(condition, a, b), strict=True)


@pytest.mark.one_gpu
@pytest.mark.parametrize("source", HELD)
def test_casts(provider, source):
    x = singles(source)
    if x.dtype.kind in "iu" and x.itemsize >= 4:
        # Ties between two floats, and their neighbours, which rounding twice gets wrong.
        places = [(n, n - bits) for bits in (24, 53) for n in range(bits, np.iinfo(source).max.bit_length())]
        ties = [2**n + odd * 2**last + step for n, last in places for odd in (1, 3) for step in (-1, 0, 1)]
        x[-len(ties) :] = ties
    array, results = vf.asarray(x), []
    for targets in DTYPE_SETS:
        results += read_all(runner(provider, source, *targets), [array.astype(target) for target in targets])
    for actual in results:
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


@pytest.mark.one_gpu
@pytest.mark.parametrize("dtype", REALS)
def test_operands_and_results_that_are_subnormal(provider, dtype):
    """Short significands make ties, and pairs are sized so that their sum, product or quotient underflows."""
    rng, limits = np.random.default_rng(8), np.finfo(dtype)

    def sized(exponents):
        places = rng.integers(1, limits.nmant + 1, COUNT)
        significands = np.ldexp(np.round(np.ldexp(rng.uniform(1, 2, COUNT), places)), -places)
        with quietly():
            return (rng.choice([-1, 1], COUNT) * np.ldexp(significands, exponents)).astype(dtype)

    tiny, other = limits.minexp + rng.integers(-limits.nmant - 2, limits.nmant + 6, (2, COUNT))
    part, kind = rng.integers(limits.minexp // 2, 1, COUNT), rng.integers(3, size=COUNT)
    a = sized(np.where(kind == 0, tiny, tiny - part))
    b = sized(np.choose(kind, [other, part, -part]))
    check(provider, operations_on(dtype, 1), sized(tiny))
    check(provider, operations_on(dtype, 2), a, b)


@pytest.mark.both_gpus
@pytest.mark.parametrize("source, target", [("float32", "float16"), ("float64", "float16"), ("float64", "float32")])
def test_narrowing_rounds_once_with_ties_to_even(provider, source, target):
    below = np.abs(singles(target))
    below = np.unique(below[np.isfinite(below) & ((below > 0) | (target == "float16"))])
    # The largest value's step is the one below it, and its tie is where overflow begins.
    steps = np.spacing(np.minimum(below, np.nextafter(np.finfo(target).max, 0, dtype=target)))
    x = neighbours(below.astype(source) + steps.astype(source) / 2, 1, source)
    x = np.concatenate([x, -x])
    with quietly():
        expected = x.astype(target).astype(np.float64)
    narrow = vf.asarray(x).astype(target)
    for actual in read(runner(provider, source), narrow, narrow.astype(source)):
        assert_close(f"astype({target})", [x], actual, expected, 0)


@functools.cache
def nearest_to_right_angles(dtype):
    """In each binade, floats very close to a multiple of pi / 2, found from the continued fraction of their ratio."""
    limits, one = np.finfo(dtype), 1 << 1400

    def arccot(n):
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(310))

    right_angle, found = 8 * arccot(5) - 2 * arccot(239), []
    for exponent in range(-limits.nmant, limits.maxexp - limits.nmant):
        divisor, rest = right_angle, (1 << 1400 + exponent) % right_angle
        before, significand = 0, 1
        while significand < 2 << limits.nmant:
            found.append(significand * 2.0**exponent)
            divisor, (whole, rest) = rest, divmod(divisor, rest)
            before, significand = significand, whole * significand + before
    return found


@pytest.mark.parametrize("dtype", REALS)
def test_trigonometry_where_the_reduction_cancels(provider, dtype):
    multiples = np.concatenate([np.arange(1, 30_000), np.arange(30_000, 700_000, 97)])
    x = np.concatenate([nearest_to_right_angles(dtype), neighbours(multiples * np.pi / 2, 1, dtype)])
    check(provider, ["sin", "cos", "tan"], *columns_of(dtype, np.concatenate([x, -x])))


@pytest.mark.parametrize("divisor", [10, -4, 0, 1e-41, 2e-20, 3e38, np.inf])
def test_functions_beside_a_sine_give_the_same_bits_as_alone(provider, divisor):
    """A GPU computes them in haste there, and comes back to rare operands."""
    x = vf.asarray(np.sort(singles("float32")))
    alone = read_all(provider, [x / np.float32(divisor), vf.exp(x)])
    *beside, _ = read_all(provider, [x / np.float32(divisor), vf.exp(x), vf.sin(x)])
    for actual, expected in zip(beside, alone, strict=True):
        assert_none(~is_close(actual, expected.astype(np.float64), 0), "in haste", [x.numpy()], actual, expected)


@pytest.mark.parametrize("dtype", REALS)
def test_sine_and_cosine_reach_one_and_never_pass_it(provider, dtype):
    near = neighbours([np.pi / 2, np.pi], 20_000, dtype)
    x = vf.asarray(np.concatenate([near, np.linspace(0, 0.002, 40_000, dtype=dtype)]))
    for values in read(runner(provider, dtype), vf.sin(x), vf.cos(x)):
        assert np.abs(values).max() == 1


@pytest.mark.parametrize("dtype", REALS)
def test_powers_up_to_the_ends_of_the_range(provider, dtype):
    rng, low, high = np.random.default_rng(5), np.finfo(dtype).minexp, np.finfo(dtype).maxexp
    wide = 2 ** rng.uniform(low, high - 1, COUNT)
    x = np.concatenate([rng.uniform(0.5, 2, COUNT), wide, neighbours([1], 1000, dtype)])
    x = x.astype(dtype)[x != 1]
    with quietly():
        y = rng.uniform(low + 0.1, high - 0.1, x.size) / np.log2(x)
    check(provider, ["pow"], *columns_of(dtype, x, y))
    check(provider, ["pow"], *columns_of(dtype, rng.uniform(-4, 4, (4000, 1)), np.arange(-40, 41)))


@pytest.mark.parametrize("dtype, bits", [("float32", 20), ("float64", 50)])
def test_floor_division_is_exact_next_to_whole_quotients(provider, dtype, bits):
    rng = np.random.default_rng(6)
    b = rng.uniform(-10, 10, COUNT).astype(dtype)
    a = neighbours(b * rng.integers(1, 1 << bits, COUNT) * rng.choice([-1, 1], COUNT), 1, dtype)
    check(provider, ["floor_divide", "remainder"], a, b.repeat(3), exactly=True)


@pytest.mark.parametrize("dtype", REALS)
def test_logaddexp_of_chances_that_nearly_add_up_to_one(provider, dtype):
    rng = np.random.default_rng(7)
    chance = 2.0 ** -np.concatenate([rng.uniform(1, 4, COUNT // 2), rng.uniform(1, 100, COUNT // 2)])
    miss = 1 + rng.uniform(-1, 1, COUNT) * 2.0 ** rng.integers(-24, 1, COUNT)
    check(provider, ["logaddexp"], *columns_of(dtype, np.log(chance), np.log1p(-chance) * miss))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("dtype", REALS)
def test_a_complex_number_keeps_its_parts_as_they_are(provider, dtype):
    a, b = pairs(dtype, dtype)
    z = wrap(graph.apply("complex", vf.asarray(a).node, vf.asarray(b).node))
    assert z.dtype == np.result_type(dtype, 1j)
    for actual, expected in zip(read(provider, vf.real(z), vf.imag(z)), (a, b), strict=True):
        assert actual.tobytes() == expected.tobytes()


def exact_cases(dtype):
    """Operations, each with operands whose results `dtype` holds."""
    limits, whole = np.finfo(dtype), np.arange(1, 4096)
    exponents, largest = np.arange(limits.minexp, limits.maxexp), 2 << limits.nmant
    factors = whole * (1 if dtype == "float32" else 16_381)
    powers = [(x, n) for x in range(-40, 41) for n in range(limits.nmant + 2) if abs(x**n) <= largest]
    return [
        ("divide", factors[:, None] * factors[::16], factors[:, None]),
        (
            "sqrt",
            factors[:, None] ** 2 * 4.0 ** np.linspace(limits.minexp // 2, limits.maxexp // 2 - 27, 16, dtype=int),
        ),
        ("exp2", exponents),
        ("log2", 2.0**exponents),
        ("log10", [float(10**n) for n in range(23) if 5**n <= largest]),
        ("pow", *np.array(powers).T),
        ("pow", np.array([[2], [-2]]), exponents),
        ("pow", singles(dtype), 1),
        ("cos", [0, np.pi]),
        ("sin", [0, np.pi / 2]),
        ("exp", [0, -0.0]),
        ("cosh", [0, -0.0]),
    ]


@pytest.mark.parametrize("dtype", REALS)
def test_results_that_the_dtype_holds_are_exact(provider, dtype):
    cases = [(name, columns_of(dtype, *operands)) for name, *operands in exact_cases(dtype)]
    results = [getattr(vf, name)(*map(vf.asarray, operands)) for name, operands in cases]
    for (name, operands), actual in zip(cases, read_all(runner(provider, dtype), results), strict=True):
        assert_close(name, operands, actual, true_values(name, *operands), 0)

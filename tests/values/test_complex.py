"""Complex numbers in every kind of group, against NumPy."""

import itertools

import numpy as np
import pytest
from support.effort import pick
from support.oracle import assert_same, quietly, read, runner

import vkfuse as vf
from vkfuse_plan import ops

# `read` holds each plan to the provider that it should run on.
pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")

DTYPES = ["complex64", "complex128"]
ULPS = 8
COUNT = pick(quick=20_001, thorough=400_001)
SPECIALS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 3.0, -4.0, np.inf, -np.inf, np.nan]
# Each list shares its kernels.
UNARY = [
    ["negative", "conj", "round", "square", "reciprocal", "abs", "sign", "sqrt", "isnan", "isinf", "isfinite"],
    ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p"],
    ["sin", "cos", "tan", "sinh", "cosh", "tanh"],
    ["asin", "acos", "atan", "asinh", "acosh", "atanh"],
]
BINARY = [["add", "subtract", "multiply", "divide", "minimum", "maximum", *sorted(ops.COMPARISONS)], ["pow"]]


def joined(real, imag, dtype):
    z = np.empty(np.broadcast(real, imag).shape, dtype)
    z.real, z.imag = real, imag
    return z


def normal(*shape, dtype, seed=0):
    return joined(*np.random.default_rng(seed).standard_normal((2, *shape)), dtype)


def whole(*shape, dtype, seed=0):
    return joined(*np.random.default_rng(seed).integers(-4, 5, (2, *shape)), dtype)


def sweep(dtype, seed):
    """Parts of any size, of ordinary sizes, and next to the branch points and to where exponentials overflow."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    shape = (2, COUNT)
    places = [limits.minexp - limits.nmant, limits.minexp + 9, -40, -3, -3, -3, 0, limits.maxexp - 3]
    ends = [limits.maxexp, limits.minexp + 9, 40, 3, 3, 8, 0, limits.maxexp]
    kind = np.where(rng.random(COUNT) < 0.7, rng.integers(0, 8, COUNT), rng.integers(0, 8, shape))
    parts = np.ldexp(rng.uniform(-0.999, 0.999, shape), rng.integers(np.take(places, kind), np.take(ends, kind) + 1))
    near = rng.choice([0, 0, 1, -1, np.pi / 2, np.log(limits.max)], shape)
    parts[:, ::5] = (near + np.ldexp(rng.standard_normal(shape), rng.integers(-60, 0, shape)))[:, ::5]
    return joined(*parts, dtype)


def exact(name, *operands):
    wide = [z.astype(np.clongdouble) for z in operands]
    values = ops.UFUNCS[name].ufunc(*wide)
    if name == "log1p":  # NumPy adds 1 first
        x, y = wide[0].real, wide[0].imag
        values.real = np.where(np.abs(wide[0]) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, values.real)
    return values


def assert_none(wrong, name, operands, actual, expected):
    at = np.flatnonzero(wrong)[:6]
    shown = [f"{name}{tuple(z[i].item() for z in operands)} gave {actual[i]}, not {expected[i]}" for i in at]
    assert not shown, f"{np.count_nonzero(wrong)} wrong: " + "; ".join(shown)


def ulps_off(actual, expected):
    """The larger of the parts' errors. An infinity may stand for what is beyond the largest float."""
    limits = np.finfo(actual.dtype)
    spacing = np.spacing(np.minimum(np.abs(expected), limits.max / 2).astype(limits.dtype))
    errors = [
        np.abs(np.clip(part(actual), -limits.max, limits.max) - np.clip(part(expected), -limits.max, limits.max))
        for part in (np.real, np.imag)
    ]
    return np.maximum(*errors) / spacing


def check_specials(name, operands, actual):
    """Zeros, infinities and NaN are NumPy's. The signs beside a NaN, or from one, are left open."""
    expected = ops.UFUNCS[name].ufunc(*operands)
    assert actual.dtype == expected.dtype
    if actual.dtype == bool:
        assert_none(actual != expected, name, operands, actual, expected)
        return
    is_open = np.isnan(expected) | np.isnan(operands).any(axis=0)
    if name in ("pow", "tan", "tanh", "exp", "exp2"):
        is_open |= np.isinf(operands).any(axis=0) | (name == "pow")
    # NumPy's own powers are less close than ours.
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)) * (8 if name == "pow" else 1)
    for ours, numpys in ((actual.real, expected.real), (actual.imag, expected.imag)):
        ours, numpys = (np.where(is_open & ((x == 0) | np.isnan(expected)), abs(x), x) for x in (ours, numpys))
        is_near = (ours == numpys) | (np.abs(ours - numpys) <= 2 * ULPS * np.spacing(scale))
        is_right = np.where(np.isnan(numpys), np.isnan(ours), is_near)
        is_right &= (np.signbit(ours) == np.signbit(numpys)) | np.isnan(numpys) | (name == "pow")
        assert_none(~is_right, name, operands, actual, expected)


def check(gpu, names, *operands):
    """The first of the operands' elements are replaced by every combination of special values."""
    dtype = operands[0].dtype
    parts = np.array(list(itertools.product(SPECIALS, repeat=2 * len(operands)))).T
    specials = [joined(real, imag, dtype) for real, imag in zip(parts[::2], parts[1::2], strict=True)]
    arrays = [vf.asarray(np.concatenate(each)) for each in zip(specials, operands, strict=True)]
    results = read(gpu, *[getattr(vf, name)(*arrays) for name in names])
    for name, both in zip(names, results if len(names) > 1 else [results], strict=True):
        special, actual = np.split(both, [parts.shape[1]])
        with quietly():
            check_specials(name, specials, special)
            expected = exact(name, *operands)
            if actual.dtype == bool:
                assert_none(actual != expected, name, operands, actual, expected)
                continue
            is_wrong = ~(ulps_off(actual, expected) <= ULPS) & ~np.isnan(expected)
            is_wrong &= np.abs(expected) <= np.finfo(dtype).max
            if name in ("multiply", "square"):  # as in NumPy, the product of two parts may overflow
                is_wrong &= np.abs(expected) < np.finfo(dtype).max / 2
            if name == "exp2":  # the angle, y ln(2), has only so many digits
                is_wrong &= np.abs(operands[0].imag) < (1e6 if dtype == "complex64" else 1e3)
            assert_none(is_wrong, name, operands, actual, expected)


@pytest.fixture(params=DTYPES)
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def gpu(provider, dtype):
    return runner(provider, dtype)


# The CPU's functions are NumPy's own.
on_gpus = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("complex64", marks=pytest.mark.providers("kompute", "vulkan")),
        pytest.param("complex128", marks=pytest.mark.providers("vulkan")),
    ],
    indirect=True,
)


def test_every_function_of_complex_numbers_is_swept():
    taking = {name for name, op in ops.UFUNCS.items() if any(each.startswith("F") for each in op.ufunc.types)}
    assert taking == {name for names in UNARY + BINARY for name in names}


@pytest.mark.parametrize("names", UNARY, ids=lambda names: names[0])
@on_gpus
def test_unary_functions(gpu, dtype, names):
    check(gpu, names, sweep(dtype, 1))


@on_gpus
def test_binary_functions(gpu, dtype):
    check(gpu, BINARY[0], sweep(dtype, 2), sweep(dtype, 3))


@on_gpus
def test_powers(gpu, dtype):
    exponents = normal(COUNT, dtype=dtype, seed=4) * np.resize(np.array([0.01, 0.3, 1, 10], dtype), COUNT)
    exponents[::3] = np.resize(np.arange(-105, 106), len(exponents[::3]))
    bases = np.where(np.arange(COUNT) % 7 < 5, normal(COUNT, dtype=dtype), sweep(dtype, 5))
    # Long double has only 11 more bits, and the logarithm's error is magnified.
    with quietly():
        exponents[np.abs(exponents * np.log(bases)) > 700] = 0.25
    check(gpu, ["pow"], bases, exponents)


def test_casts(gpu, dtype):
    z = normal(37, dtype=dtype) * 50
    z[:3] = 0, 1j, complex(-0.0, np.nan)
    others = ["bool", "int8", "int64", "float16", "float32", *[DTYPES[0], "float64"] * (dtype == "complex128")]
    with quietly():
        given = [(z if name in ("bool", *DTYPES) else z.real).astype(name) for name in others]
    lazy = vf.asarray(z)
    there = [(lazy if name in ("bool", *DTYPES) else lazy.real).astype(name) for name in others]
    back = [vf.asarray(each).astype(dtype) for each in given]
    for actual, expected in zip(read(gpu, *there, *back), given + [x.astype(dtype) for x in given], strict=True):
        assert_same(actual, expected)


MOVES = [
    "z.T.copy()",
    "z[::-2, 1:] * (2 - 3j) + z.real[0, 1:] * 0.5 - 1j * z.imag[::2, :1]",
    "xp.where(z.real > 0, z.conj(), 4 + 0.25j)",
    "xp.concatenate([z, z[:3] * 2, z[::-1]])",
    "z[at, at[::-1]]",
    "w = z.copy(); w[1:9:2, 3:] = z[:4, :-3]; w.imag[0] = 7; w",
    "w = z.copy(); w[at, 2] = z[1, : len(at)]; w",
    "w = z.copy(); np.add.at(w, (at, 1), z[1, : len(at)]); w",
    "z.sum()",
    "z.sum(axis=0) * 1j",
    "z - z[:, :32].mean(axis=1, keepdims=True)",
    "(z[:5] + 5).prod(axis=0)",
    "z.max(axis=1) + z.min(axis=1)",
    "z.argmax(axis=0) + z.argmin()",
    "z.cumsum(axis=1)",
    "(z[:5] + 5).cumprod(axis=0)",
    "z @ z.T.conj() + 1j",
    "z @ z[0]",
    "xp.einsum('ij,ij->j', z, z)",
]


@pytest.mark.parametrize("source", MOVES)
def test_groups_of_whole_numbers_are_exact(gpu, dtype, source):
    def run(xp):
        names = {"xp": xp, "np": np, "z": xp.asarray(whole(37, 41, dtype=dtype)), "at": np.array([3, 0, 3, -1, 7, 3])}
        *statements, last = source.split("; ")
        exec("\n".join(statements), names)
        return eval(last, names)

    assert_same(read(gpu, run(vf)), run(np))


@pytest.mark.parametrize(
    "source", ["a @ b", "a[:, 1:, 2:] @ b[2:, ::-1] * 1j + 1", "(b.T @ a.mT).imag", "a.real @ b", "a @ a.conj().mT"]
)
def test_large_products_run_as_real_ones(gpu, dtype, source):
    operands = {"a": whole(3, 113, 151, dtype=dtype), "b": whole(151, 83, dtype=dtype, seed=1)}
    lazy = eval(source, {name: vf.asarray(each) for name, each in operands.items()})
    assert_same(read(gpu, lazy), eval(source, operands))


def test_extremes_among_nan_and_ties(gpu, dtype):
    z = whole(6, 3001, dtype=dtype)
    z[1, 77], z[2, [5, 2900]], z[3] = complex(1, np.nan), [complex(np.nan, 2), complex(np.nan, 3)], np.nan
    names = "max", "argmin", "argmax", "nanmin"
    with quietly():
        expected = [getattr(np, name)(z, axis=1) for name in names]
    for actual, wanted in zip(read(gpu, *[getattr(vf, name)(z, axis=1) for name in names]), expected, strict=True):
        assert_same(actual, wanted)


@on_gpus
def test_long_reductions_do_not_drift_or_overflow_on_the_way(gpu, dtype):
    turns = np.exp(1j * normal(50_003, dtype=dtype).real).astype(dtype)
    limits, wide = np.finfo(dtype), turns.astype(np.clongdouble)
    turns[:4] *= np.ldexp(limits.dtype.type(1), [limits.maxexp - 2] * 2 + [2 - limits.maxexp] * 2)
    shifted = vf.asarray(turns[4:]) + (3 - 2j)
    product, mean, variance = read(gpu, vf.prod(turns), shifted.mean(), shifted.var())
    assert abs(product - wide.prod()) <= 8 * limits.eps
    assert abs(mean - (wide[4:].mean() + 3 - 2j)) <= 8 * limits.eps
    assert abs(variance - wide[4:].var()) <= 80 * limits.eps


def test_a_replayed_plan_takes_new_complex_scalars(gpu, dtype):
    z = whole(99, dtype=dtype)
    lazy = vf.asarray(z)
    for n in range(5):
        results = [(x * complex(n, -3) + n / 2).sum() * complex(7, n) + x for x in (lazy, z)]
        assert_same(read(gpu, results[0]), results[1])


@pytest.mark.parametrize("lacking", ["subnormals", "float_controls"])
def test_arithmetic_on_a_device_that_flushes_or_folds(start_daemon, lacking):
    start_daemon("vulkan", disabled_features=lacking)
    check("vulkan", BINARY[0][:4], sweep("complex64", 2), sweep("complex64", 3))

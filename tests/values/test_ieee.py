"""What an optimiser gets wrong if it takes floats for real numbers, in every kind of kernel, fused and unfused."""

import functools

import numpy as np
import pytest
from support.daemons import GPU_PROVIDERS, require_features
from support.oracle import assert_same, quietly, read

import vkfuse as vf

DAEMONS = [name + option for name in GPU_PROVIDERS for option in ("", " without float_controls")]
# Each is exact, or one correctly rounded operation after another.
IDENTITIES = [
    "x - x", "x + -x", "-x + x", "x * 0", "x * -0.0", "0 / x", "x / x", "x + 0", "0 - x", "x - 0", "-(x - y)", "-(-x)",
    "x * (x > 0)", "(y > 0) * x", "x * (x != x)", "x + (x > 9) * y", "x / (y > 0)", "x - (y > 0)", "x * xp.sign(y)",
    "xp.where(x > 0, x, 0)", "xp.where(x < y, x, y)", "xp.where(x >= y, x, y)", "xp.where(x < 0, -x, x)",
    "xp.where(x == 0, 0, x)", "xp.where(y > 0, x, 0) * y", "xp.where(x == y, x, y)", "xp.where(x != 0, x, y)",
    "x == x", "x != x", "x <= x", "x < x", "~(x >= y)", "~(x < y)", "(x < y) | (x >= y)", "x - y > 0", "x - y == 0",
    "x * x >= 0", "abs(x) >= 0", "-abs(x) <= 0", "x + y == y + x", "(x < y) & (x < 1)", "xp.maximum(x, y) >= x",
    "xp.maximum(x, x)", "xp.minimum(x, 1)", "xp.minimum(xp.maximum(x, -1), 1)", "xp.maximum(x * x, -1)",
    "xp.isnan(x - x)", "xp.isnan(x * y)", "xp.isinf(x + x)", "xp.isfinite(x * x)", "xp.signbit(x * 0) & (x * 0 == 0)",
    "(x + y) - y", "(x + y) - x", "(x - y) + y", "(x + 1e4) - 1e4", "x * y - x * y", "x * x - y * y", "x * y + x",
    "x * y + x * x", "(x * 256) * (1 / 256)", "abs(x) * abs(x)", "xp.sqrt(x * 0)", "x - xp.floor(x)",
    "xp.floor(x) + (x - xp.floor(x))", "x * (1 - (y > 0).astype(x.dtype)) + y * (y > 0)",
]  # fmt: skip
# One of each kind of fold.
SAMPLE = ["x - x", "x * (x > 0)", "~(x >= y) * x", "(x + y) - y", "x * x - y * y"]


@pytest.fixture(scope="module")
def started(start_module_daemon):
    return functools.cache(start_module_daemon)


@pytest.fixture
def gpu(request, started):
    name, _, disabled = request.param.partition(" without ")
    started(name, disabled_features=disabled).use()
    if not disabled:
        require_features("float_controls")
    assert disabled not in vf.stats()["features"]
    return name


def on(*dtypes):
    """Both providers, with and without float controls, for each dtype that they run."""
    cases = [(each, dtype) for each in DAEMONS for dtype in dtypes if "vulkan" in each or dtype != "float64"]
    return pytest.mark.parametrize(("gpu", "dtype"), cases, indirect=["gpu"])


def operands(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.smallest_subnormal, limits.tiny, 0.1, 1, 1 + limits.eps, 3, limits.max, np.inf], dtype)
    values = np.concatenate([sizes, -sizes, np.array([np.nan, 1e4], dtype)])
    return [each.copy() for each in np.meshgrid(values, values)]


def evaluate(formulas, xp, x, y):
    with quietly():
        return [eval(formula, {"xp": xp, "x": x, "y": y}) for formula in formulas]


def assert_identical(formulas, actuals, expecteds):
    """The sign of a zero counts."""
    for formula, actual, expected in zip(formulas, actuals, expecteds, strict=True):
        np.testing.assert_array_equal(actual, expected, formula, strict=True)
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]), formula)


@on("float16", "float32", "float64")
def test_elementwise(gpu, dtype):
    x, y = operands(dtype)
    # A few at a time: a step that many results share is not folded into any.
    for formulas in (IDENTITIES[start::6] for start in range(6)):
        results = evaluate(formulas, vf, vf.asarray(x), vf.asarray(y))
        assert_identical(formulas, read(gpu, *results), evaluate(formulas, np, x, y))


@on("float16")
def test_a_nan_keeps_its_sign_through_steps_that_are_not_arithmetic(gpu, dtype):
    x, y = np.array([np.nan, -np.nan, 1, -2], dtype), np.array([3, 3, -1, 5], dtype)
    formulas = ["-x", "xp.where(y > 0, x, x * y)", "xp.copysign(y, x) * y", "x.astype('float32')", "abs(x * y)"]
    actuals = read(gpu, *evaluate(formulas, vf, vf.asarray(x), vf.asarray(y)))
    for formula, actual, expected in zip(formulas, actuals, evaluate(formulas, np, x, y), strict=True):
        assert_same(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected), formula)


@on("float32")
def test_unfused(gpu, dtype):
    x, y = operands(dtype)
    with vf.fusion(False):
        results = read(gpu, *evaluate(SAMPLE, vf, vf.asarray(x), vf.asarray(y)))
    assert_identical(SAMPLE, results, evaluate(SAMPLE, np, x, y))


@on("float32", "float64")
def test_casts_there_and_back(gpu, dtype):
    whole = np.int64([1, 2049, 2**24 + 1, -(2**30) - 65, 2**31 - 129])
    trips = [
        (np.array([0.1, 1e-7, 1e-44, 65520, 1 / 3], dtype), "float16"),
        (np.array([0.5, -0.5, 2.5], dtype), "int32"),
    ]
    trips += [(whole.astype("int32"), dtype), (abs(whole).astype("uint32"), dtype), (whole * 2**30 + 1, dtype)]
    trips += [(np.float64([0.1, 1e-44, 1e-60, 1e60, 1 / 3]), "float32")] * (dtype == "float64")
    for x, through in trips:
        there = vf.asarray(x).astype(through)
        with quietly():
            assert_same(read(gpu, there.astype(x.dtype)), x.astype(through).astype(x.dtype))
    if dtype == "float64":
        x = whole.astype("int32")
        assert_same(read(gpu, vf.asarray(x).astype("float32").astype(dtype)), x.astype("float32").astype(dtype))


@on("float32")
@pytest.mark.parametrize(
    "kernel",
    [
        "xp.stack([{}, -y * 0], 1).sum(axis=1)",
        "({}).max(axis=1)",
        "xp.cumsum(({})[:, 1::3], axis=1)",
        "({}) + (y == y).max(axis=1, keepdims=True)",
        "xp.sort({}, axis=1)",
    ],
)
def test_inside_other_kernels(gpu, dtype, kernel):
    x, y = operands(dtype)
    formulas = [kernel.format(each) for each in SAMPLE[:2]]
    actuals = read(gpu, *evaluate(formulas, vf, vf.asarray(x), vf.asarray(y)))
    for actual, expected in zip(actuals, evaluate(formulas, np, x, y), strict=True):
        assert_same(actual, expected)


@on("float16", "float32")
def test_in_epilogues(gpu, dtype):
    column, y = operands(dtype)[0][0, :, None], operands(dtype)[1]
    column = np.where(abs(column) < np.finfo(dtype).tiny, 0, column)
    padded, ones = np.pad(column, ((0, 0), (0, 7))), np.ones((8, len(y)), dtype)
    expected = evaluate(SAMPLE, np, np.broadcast_to(column, y.shape), y)
    product = vf.asarray(padded) @ ones
    convolved = vf.nn.conv2d(vf.asarray(ones)[None, :, None], padded[:, :, None, None]).reshape(y.shape)
    summed = vf.broadcast_to(vf.asarray(padded)[:, None], (*y.shape, 8)).sum(axis=2)
    for x in (product, convolved, summed):
        for actual, each in zip(read(gpu, *evaluate(SAMPLE, vf, x, vf.asarray(y))), expected, strict=True):
            assert_same(actual, each)


@on("float32", "float64")
def test_what_rounding_loses_of_a_sum_is_kept(gpu, dtype):
    large = 4 / np.finfo(dtype).eps
    x = vf.asarray(np.array([[large, 1, 1, 1, -large, 1]] * 3, dtype))
    total, running, added = read(gpu, x.sum(axis=1), vf.cumsum(x, axis=1), x + x.sum(axis=1, keepdims=True))
    assert_same([total, running[:, -1], added[:, 1] - 1], np.full((3, 3), 4, dtype))


@on("float32", "float64")
@pytest.mark.parametrize("length", [1, 5])
def test_statistics_of_special_values(gpu, dtype, length):
    x = np.ones((4, length), dtype)
    x[:, 0] = np.inf, -np.inf, np.nan, 1
    formulas = ["x.var(axis=1)", "x.mean(axis=1)", "x.prod(axis=1)", "x - x.mean(axis=1, keepdims=True)"]
    formulas += ["x * x.var(axis=1, keepdims=True)", "(x * 0).prod(axis=1)", "xp.nanmax(x - x, axis=1)"]
    actuals = read(gpu, *evaluate(formulas, vf, vf.asarray(x), None))
    for actual, expected in zip(actuals, evaluate(formulas, np, x, None), strict=True):
        assert_same(actual, expected)

"""bfloat16 is computed in float32 and rounded once."""

import fractions
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support.oracle import read, runner

import vkfuse as vf
from vkfuse_plan import ops
from vkfuse_plan.dtypes import DTYPES

BF16 = np.dtype(ml_dtypes.bfloat16)
EVERY = np.arange(1 << 16, dtype=np.uint16).view(BF16)
TINY = 2.0**-126
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(BF16)


def assert_near(found, wide, places=1, slack=0.0):
    """Within so many places of the rounded value. A device may flush subnormal numbers."""
    found, wide = np.asarray(found), np.asarray(wide)
    assert found.shape == wide.shape
    if wide.dtype.kind != "f":
        np.testing.assert_array_equal(found, wide, strict=True)
        return
    assert found.dtype == BF16
    wanted = wide.astype(BF16).astype(np.float64)
    np.testing.assert_allclose(found.astype(np.float64), wanted, places * 2.0**-7, slack + TINY * bool(places))


def nearest(number):
    """In exact arithmetic."""
    exact = fractions.Fraction(number)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    place = fractions.Fraction(2) ** (max(exponent, -126) - 7)
    rounded = float(round(exact / place) * place)
    return rounded if abs(rounded) < 2.0**128 else rounded * np.inf


def test_its_library_is_imported_only_when_it_is_used():
    program = """
import sys, vkfuse as vf, vkfuse_providers.cpu.provider
assert "ml_dtypes" not in sys.modules
assert vf.result_type("bfloat16", 1.5) == vf.bfloat16 == sys.modules["ml_dtypes"].bfloat16
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_can_be_asked_about_it():
    info = vf.finfo(vf.bfloat16)
    assert (info.dtype, info.bits, info.eps, info.tiny, info.max) == (BF16, 16, 2.0**-7, TINY, 255 * 2.0**120)
    for kind in ("real floating", "numeric", BF16, ml_dtypes.bfloat16, ("bool", BF16)):
        assert vf.isdtype(BF16, kind)
    for kind in ("integral", "complex floating", vf.float16):
        assert not vf.isdtype(BF16, kind)
    assert not vf.isdtype(vf.float16, BF16)
    assert [vf.can_cast(BF16, each) for each in (vf.float32, vf.float16, vf.int64)] == [True, False, False]
    assert "bfloat16" not in vf.__array_namespace_info__().dtypes()


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        *[(each, BF16) for each in (True, 3, 1.5, "bool", "int8", "uint8", "bfloat16")],
        *[(each, "float32") for each in ("int16", "uint16", "float16", "float32")],
        *[(each, "float64") for each in ("int32", "uint64", "float64")],
        (1j, "complex64"),
        ("complex128", "complex128"),
    ],
)
def test_promotion(other, expected):
    x, y = vf.ones(2, BF16), vf.ones(2, other) if isinstance(other, str) else other
    for result in (x + y, y / x, vf.where(x > 0, x, y), np.multiply(x, y)):
        assert result.dtype == vf.result_type(y, x) == expected


@pytest.mark.both_gpus
def test_bits_survive_the_trip(provider):
    for values in (EVERY, EVERY[16_000:16_003], EVERY.reshape(256, 256).T):
        x = vf.asarray(values)
        for back in (x.numpy(), np.asarray(x), vf.from_dlpack(x).numpy(), pickle.loads(pickle.dumps(x)).numpy()):
            assert (back.dtype, back.tobytes()) == (BF16, values.tobytes())


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_casts_round_once_and_ties_go_to_even(provider, dtype):
    if DTYPES[dtype].kind == "f":
        ties = np.ldexp(np.array([1, 3, 5, 257, 259, 511])[:, None], [-134, -130, -8, 40, 119]).ravel().astype(dtype)
        values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties])
    else:
        limits = np.iinfo(dtype)
        near = [
            sign * (n << by) + off for n in (257, 259) for by in range(56) for off in (-1, 0, 1) for sign in (1, -1)
        ]
        values = np.array([n for n in (0, limits.min, limits.max, *near) if limits.min <= n <= limits.max], dtype)
    wanted = [nearest(each) for each in values.tolist()]
    assert read(runner(provider, dtype), vf.asarray(values).astype(BF16)).tolist() == wanted
    assert read(runner(provider, dtype), vf.asarray(values).astype(BF16).astype(vf.float32) * 1).tolist() == wanted
    assert vf.asarray(values, BF16).tolist() == vf.asarray(values.tolist(), BF16).tolist() == wanted
    assert [vf.asarray(each, BF16).item() for each in values[-9:].tolist()] == wanted[-9:]


def test_casts_keep_nan_and_every_value(provider):
    nans = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    for values in (nans, np.array([0x7FF0000000000001, 2**64 - 1], np.uint64).view(np.float64)):
        assert np.isnan(read(runner(provider, values.dtype), vf.asarray(values).astype(BF16))).all()
    x, wide = vf.asarray(EVERY), EVERY.astype(np.float32)
    for dtype in ("bool", "float16", "float32", "float64"):
        np.testing.assert_array_equal(read(runner(provider, dtype), x.astype(dtype)), wide.astype(dtype), strict=True)
    fits = np.abs(wide) < 2**31
    np.testing.assert_array_equal(read(provider, x.astype(vf.int32))[fits], wide[fits].astype(np.int32))
    assert_near(read(provider, vf.asarray(halves := EVERY.view(np.float16)).astype(BF16)), halves.astype("f4"), 0)


@pytest.mark.parametrize("arity", [1, 2])
def test_every_function_is_float32s_rounded_once(provider, arity):
    special = np.array([0, -0.0, 1, -1, 2, 0.5, -3, 255, 1e-30, 1e30, 3e38, np.inf, -np.inf, np.nan]).astype(BF16)
    some = np.concatenate([special, normal(60), normal(20, seed=1) * BF16.type(100)])
    is_subnormal = (np.abs(EVERY.astype(np.float32)) < TINY) & (EVERY != 0)
    given = [EVERY[~is_subnormal]] if arity == 1 else [np.repeat(some, some.size), np.tile(some, some.size)]
    names = [name for name, op in ops.UFUNCS.items() if op.ufunc.nin == arity and "bitwise" not in name]
    names = [name for name in names if name != "nextafter"] + ["erf"] * (arity == 1)
    narrow = [vf.asarray(each) for each in given]
    wide = [vf.asarray(each.astype(np.float32)) for each in given]
    found, wanted = (read(provider, *[getattr(vf, name)(*args) for name in names]) for args in (narrow, wide))
    for name, ours, float32s in zip(names, found, wanted, strict=True):
        is_exact = name in ("add", "subtract", "multiply", "square", "remainder") or ops.COSTS[name] == ops.LIGHT
        try:
            assert_near(ours, float32s, places=0 if is_exact else 1)
        except AssertionError as error:
            raise AssertionError(name) from error


def test_nextafter_and_each_step_of_a_chain_round_to_its_own_places(provider):
    x = vf.asarray(np.array([1, -1, 0, 256], BF16))
    up, chain = read(provider, vf.nextafter(x, np.inf), (x + 2.0**-9) - x)
    assert up.tolist() == [1 + 2.0**-7, -1 + 2.0**-8, 2.0**-133, 258]
    assert chain.tolist() == [0, 0, 2.0**-9, 0]


INDEX = np.array([3, 3, 0, 3, 8])
ONE_ROUNDING = {
    **{name: lambda x, y, name=name: getattr(vf, name)(x, axis=1) for name in (
        "sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "cumsum", "sort", "argsort", "median", "nanmean",
        "nanmax", "nanvar", "average",
    )},
    "prod": lambda x, y: vf.prod(x[:, :9], axis=1),
    "quantile": lambda x, y: vf.quantile(x, 0.3, axis=1),
    "searchsorted": lambda x, y: vf.searchsorted(vf.sort(x[0]), y[0]),
    "unique": lambda x, y: vf.unique(x),
    "take": lambda x, y: x[INDEX, ::-2],
    "mask": lambda x, y: x[y > 0],
    "concat": lambda x, y: vf.concat([x.T, y.T]),
    "matmul": lambda x, y: x @ y.T,
    "matvec": lambda x, y: x @ y[0],
    "einsum": lambda x, y: vf.einsum("ij,ij->i", x, y),
    "cov": lambda x, y: vf.cov(x.T),
    "norm": lambda x, y: vf.linalg.vector_norm(x * 2.0**100, axis=1),
    "small norm": lambda x, y: vf.linalg.vector_norm(x * 2.0**-100, axis=1) * 2.0**100,
    "linear": lambda x, y: vf.nn.linear(x, y, y[:, 0]),
    "softmax": lambda x, y: vf.nn.softmax(x, -1),
    "gelu": lambda x, y: vf.nn.gelu(x),
    "layer_norm": lambda x, y: vf.nn.layer_norm(x, (700,), y[0], y[1]),
    "conv2d": lambda x, y: vf.nn.conv2d(x.reshape(1, 9, 20, 35), y[:, :36].reshape(4, 9, 3, 3), y[0, :4], padding=1),
    "max_pool2d": lambda x, y: vf.nn.max_pool2d(x.reshape(1, 9, 20, 35), 3, padding=1),
    "attention": lambda x, y: vf.nn.scaled_dot_product_attention(x[None], y[None], y[None]),
    "jit": lambda x, y: vf.jit(lambda a, by: (a * by).astype(vf.bfloat16).astype(a.dtype))(x, BF16.type(1.5)),
    "gradient": lambda x, y: vf.grad(lambda a: ((a @ y.T) * y[:, :9]).sum())(x),
    "gradient of sort": lambda x, y: vf.grad(lambda a: (vf.sort(a) * y).sum())(x),
}  # fmt: skip


@pytest.mark.parametrize("name", ONE_ROUNDING)
def test_whole_operations_agree_with_float32(provider, name):
    x, y = vf.asarray(normal(9, 700)), vf.asarray(normal(9, 700, seed=1))
    wanted = ONE_ROUNDING[name](x.astype(vf.float32), y.astype(vf.float32))
    result = ONE_ROUNDING[name](x, y)
    assert result.shape == wanted.shape  # which counts a mask
    assert_near(read(provider, result), wanted.numpy(), slack=1e-4)


def test_nan_sorts_last_and_huge_numbers_are_not_taken_for_it(provider):
    x = vf.asarray(np.array([np.nan, 3e38, -np.inf, 1e37, np.inf, -0.0, 0, -3e38], BF16))
    assert read(provider, vf.argsort(x)).tolist() == [2, 7, 5, 6, 3, 1, 4, 0]
    assert read(provider, vf.argmax(x[1:4])) == 0


def test_long_sums_do_not_stall(provider):
    ones, bins = vf.ones(4096, BF16), vf.zeros(2, BF16)
    np.add.at(bins, np.zeros(4096, np.int32), ones)
    for total in read(provider, ones.sum(), ones.cumsum()[-1], ones @ ones, bins[0]):
        assert (total.dtype, total.item()) == (BF16, 4096)


def test_small_steps_of_an_optimiser_add_up(provider):
    weights, optimiser = vf.ones(3, BF16), vf.optim.SGD(2.0**-12)
    state = optimiser.init(weights)
    for _ in range(32):
        weights, state = optimiser.update(weights, vf.ones(3, BF16), state)
    assert (weights.dtype, weights.tolist()) == (BF16, [1 - 2.0**-7] * 3)


def test_text_and_numbers(provider):
    x = vf.asarray([1.5, -2], "bfloat16")
    assert (repr(x), f"{x[0]:.2f}", float(x[0]), int(x[1])) == ("Array([1.5, -2], dtype=bfloat16)", "1.50", 1.5, -2)
    assert str(vf.zeros(2000, BF16)) == "[0 0 0 ... 0 0 0]"


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_dlpack_both_ways(provider, max_version):
    class Exporter:
        def __dlpack__(self, **_):
            return vf.asarray(values).__dlpack__(max_version=max_version)

    values = normal(3, 5)
    try:
        in_numpy = np.from_dlpack(Exporter())
    except (RuntimeError, BufferError) as error:  # a NumPy that lacks the dtype must not take it for integers
        assert "dtype" in str(error)
    else:
        assert (in_numpy.dtype, in_numpy.tobytes()) == (BF16, values.tobytes())
    for back in (vf.from_dlpack(Exporter()), vf.asarray(Exporter()), vf.from_dlpack(values)):
        assert (back.dtype, back.tobytes()) == (BF16, values.tobytes())


def test_functions_of_several_steps_round_once(provider):
    values = normal(999) * BF16.type(9)
    x, wide = vf.asarray(values), values.astype(np.float32)
    assert_near(read(provider, vf.round(x, 1)), wide.round(1), places=0)
    assert_near(read(provider, vf.linspace(x[0] * 0, 1024, 1025)), np.arange(1025.0), places=0)
    assert np.histogram(x, 300)[0].tolist() == np.histogram(wide, 300)[0].tolist()


@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
def test_what_numpy_computes_for_us_does_not_stall_either(provider):
    ones = vf.ones(4096, BF16)
    assert np.add.reduceat(ones, [0]).tolist() == [4096]
    assert np.apply_along_axis(np.sum, 0, ones).item() == 4096
    assert np.spacing(ones)[0] == 2.0**-7
    np.put_along_axis(ones, np.array([1]), 3, 0)
    assert (ones.dtype, ones[:3].tolist()) == (BF16, [1, 3, 1])


def test_writes_leave_their_neighbours_alone(provider):
    values = normal(7, 9)
    x = vf.asarray(values)
    for each in (x, values):
        each[1:, ::2] = 0.1
        each[np.array([0, 6]), np.array([1, 3])] = np.array([5, 6], BF16)
        each[each < -1] = 3
        each[2] += np.float32(0.3)
    assert read(provider, x).tobytes() == values.tobytes()


def test_a_traced_function_rounds_its_numbers_anew_at_each_call(provider):
    scaled, x = vf.jit(lambda a, by: a * by), normal(50)
    for by in (0.1, 0.7, BF16.type(0.0), BF16.type(-0.0), BF16.type(3)):
        assert scaled(vf.asarray(x), by).tobytes() == (x * BF16.type(by)).tobytes()

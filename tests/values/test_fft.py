"""FFTs against NumPy in float64. The general kernel serves all lengths, so many cases cost few compilations."""

import math

import numpy as np
import pytest
from support import effort
from support.oracle import assert_same, kinds, normal, quietly, read, runner

import vkfuse as vf

NAMES = ["fft", "ifft", "rfft", "irfft"]
# Each way through the kernels: one pass, a convolution within a pass, several passes with and without a large prime,
# and a convolution over several passes. Even and odd ones differ for real numbers.
SHORT, PRIMES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 30, 49, 128, 1215, 2048], [11, 26, 97, 2 * 97, 1009]
LONG, LONG_PRIMES = [3**8, 3 << 12], [37 << 8, 4099, 2 * 4099]


def sample(name, real, *shape):
    x = normal(*shape).astype(real) / 3
    return x if name.startswith(("rfft", "ihfft")) else x + 1j * normal(*shape, seed=1).astype(real)


def exactly(name, x, *args, **keywords):
    return getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), *args, **keywords)


def assert_near(actual, expected, real, n, axis=None):
    """Each line along `axis`, or the whole, is within the tolerance for `n` points."""
    assert (actual.shape, actual.real.dtype, actual.dtype.kind) == (expected.shape, real, expected.dtype.kind)
    peak = np.abs(expected).max(axis, keepdims=True) + np.finfo(float).tiny
    error, size = (np.sqrt((np.abs(each / peak) ** 2).sum(axis)) for each in (actual - expected, expected))
    assert (error <= 2 * np.finfo(real).eps * math.log2(n) * size).all(), (n, error / size / np.finfo(real).eps)


def check(provider, name, x, n, axis=-1, norm=None):
    found = read(runner(provider, x.dtype), getattr(vf.fft, name)(x, n, axis, norm))
    assert_near(found, exactly(name, x, n, axis, norm), x.real.dtype, n, axis)
    return found


def taken(name, n):
    return n // 2 + 1 if name == "irfft" else n


@pytest.mark.one_gpu
@pytest.mark.parametrize(("name", "real"), [("ifft", "float64"), *[(x, "float32") for x in ("fft", "rfft", "irfft")]])
def test_every_kind_of_length(provider, name, real):
    lengths = [*SHORT, *PRIMES, *LONG, *LONG_PRIMES, *effort.pick(quick=(), thorough=(*range(10, 300), 1 << 21))]
    for number, n in enumerate(lengths):
        norm = ("backward", "ortho", "forward")[number % 3]
        found = check(provider, name, sample(name, real, 301 if n < 10 else 3, taken(name, n)), n, norm=norm)
        if name == "rfft":
            assert not found[:, [0, n // 2 * (1 - n % 2)]].imag.any()


@pytest.mark.one_gpu(every=2)
@pytest.mark.parametrize("name", NAMES)
def test_other_axes_and_views_padded_and_cut(provider, name):
    for n in (6, 15, 97, 5000, 4099):
        for given in (1, taken(name, n) - 1, taken(name, n) + 3):
            check(provider, name, sample(name, "float32", 2, given, 3), n, 1)
    x = sample(name, "float32", 70, 45)
    for view in (lambda x: x.T, lambda x: x[::-1, ::-2], lambda x: x[1:, 3:]):
        result = getattr(vf.fft, name)(view(vf.asarray(x)))
        assert kinds(result) == ["fused_fft"]
        assert_near(read(provider, result), exactly(name, view(x)), "float32", 23, -1)


@pytest.mark.one_gpu
def test_several_axes_take_one_group_each(provider):
    for name, shape, keywords in [
        ("rfft2", (3, 20, 35), {}),
        ("irfft2", (3, 20, 18), {"s": (21, 35), "norm": "ortho"}),
        ("fftn", (5, 6, 7), {}),
        ("ifftn", (5, 6, 7), {"s": (9, 4), "axes": (2, 0)}),
        ("rfftn", (5, 6, 7), {"axes": (2, 1)}),
    ]:
        x = sample(name, "float32", *shape)
        result = getattr(vf.fft, name)(x, **keywords)
        assert kinds(result) == ["fused_fft"] * (3 if name == "fftn" else 2)
        assert_near(read(provider, result), exactly(name, x, **keywords), "float32", 36)


@pytest.mark.one_gpu
def test_the_work_round_a_transform_is_fused(provider):
    for n in effort.pick(quick=[100], thorough=[100, 20000]):
        x, window = (99 * normal(5, n)).astype(np.int16), np.hanning(n).astype(np.float32)
        power = abs(vf.fft.rfft(vf.asarray(x) * window)) ** 2
        assert kinds(power) == ["fused_fft"]
        assert_near(read(provider, power), abs(exactly("rfft", x * window)) ** 2, "float32", n * n, -1)
    x, gain = normal(5, 100), sample("fft", "float32", 51)
    filtered = vf.fft.irfft(vf.fft.rfft(x) * gain) + x
    assert kinds(filtered) == ["fused_fft"] * 2
    assert_near(read(provider, filtered), np.fft.irfft(exactly("rfft", x) * gain) + x, "float32", 100**2, -1)


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", NAMES)
def test_lines_keep_their_sizes_and_their_nan_to_themselves(provider, name):
    for n in (8, 15, 97, 2 * 97, 3**8, 4099):
        tiny = 1e-37 if n < 1000 else 1e-37 * n
        x = sample(name, "float32", 7, taken(name, n)) * np.float32([1, 1, tiny, 1e35, 1, 0, 1e-20])[:, None]
        x[1, 1], x[4, 2] = np.nan, np.inf
        with quietly():
            expected = exactly(name, x, n, norm="ortho")
        found = read(provider, getattr(vf.fft, name)(x, n, norm="ortho"))
        assert np.isnan(found[1]).any() and not np.isfinite(found[4]).all() and not found[5].any()
        rows = [0, 2, 3, 6]
        assert_near(found[rows], expected[rows], "float32", n, -1)


@pytest.mark.one_gpu
@pytest.mark.parametrize("name", NAMES)
def test_sums_that_would_overflow_where_the_result_does_not(provider, name):
    scaled, unscaled = ("backward", "forward") if name.startswith("i") else ("forward", "backward")
    for n in (5, 64, 97, 3**8, 4099):
        steps = np.arange(taken(name, n))
        # A convolution's spectrum has all of a chirp in one frequency.
        chirp = np.exp((-1j if name.startswith("i") else 1j) * np.pi * steps**2 / n)
        x = np.stack([np.ones_like(chirp), steps == 1, chirp])
        x = x.real.astype(np.float32) if name == "rfft" else x.astype(np.complex64)
        check(provider, name, x * np.float32(3e38), n, norm=scaled)
        peaks = np.abs(exactly(name, x, n, norm=unscaled)).max(1, keepdims=True)
        check(provider, name, x * (1e38 / peaks).astype(np.float32), n, norm=unscaled)


@pytest.mark.one_gpu
def test_irfft_ignores_the_imaginary_parts_that_a_spectrum_cannot_have(provider):
    for n in (8, 9, 2 * 97, 3 << 12):
        x = sample("irfft", "float32", 2, n // 2 + 1)
        expected = read(provider, vf.fft.irfft(x, n))
        x.imag[:, [0, n // 2 * (1 - n % 2)]] = np.nan
        assert_same(read(provider, vf.fft.irfft(x, n)), expected)


def test_empty_arrays(provider):
    assert vf.fft.rfft(np.zeros((0, 6), np.float32)).shape == (0, 4)
    assert_same(vf.fft.fft(np.zeros((2, 0), np.float32), 3).numpy(), np.zeros((2, 3), np.complex64))


def test_kernels_for_one_length(start_daemon):
    start_daemon("vulkan", variants="fft=fixed", disabled_features="warmup")
    cases = [("rfft", "float32", 1200, -1), ("irfft", "float32", 2 * 37, -1), ("ifft", "float64", 11 * 6, 0)]
    if effort.is_thorough:
        lengths = (1, 6, 31 * 9, 1000, 1009, 13 * 11 * 64, 37 << 5, 4099)
        cases += [(name, "float32", n, -((k + j) % 2)) for k, name in enumerate(NAMES) for j, n in enumerate(lengths)]
    for name, real, n, axis in cases:
        x = np.moveaxis(sample(name, real, 7, taken(name, n) - 5 * (n > 1000)), -1, axis).copy()
        assert vf.explain(getattr(vf.fft, name)(x, n, axis)).groups[0].variants == "fft=fixed"
        check("vulkan", name, x, n, axis)


def test_new_lengths_compile_nothing_on_a_small_device(start_daemon):
    """Its arrays have several pages, and its lines need more passes."""
    limits = "shared_nbytes=16384,binding_nbytes=65536,groups_per_axis=3"
    start_daemon("vulkan", device_limits=limits, workgroup_size=64, disabled_features="warmup")
    check("vulkan", "fft", sample("fft", "float32", 2, 6000), 6000)
    built = vf.stats()["pipelines_built"]
    for n in (4200, 4375, 7203, 8192):
        check("vulkan", "fft", sample("fft", "float32", 2, n), n)
    assert vf.stats()["pipelines_built"] == built


@pytest.mark.providers("vulkan")
def test_a_prime_keeps_its_filter_and_its_bits(provider):
    for n in (101, 4111):
        x, before = sample("fft", "float32", 3, n), vf.stats()["preparations_skipped"]
        first, *later = (check(provider, "fft", x, n) for _ in range(4))
        assert vf.stats()["preparations_skipped"] >= before + 2
        for each in later:
            assert_same(each, first)

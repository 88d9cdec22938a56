"""Less usual spellings that NumPy accepts, among them a 0-d result wherever a number goes."""

import numpy as np
import pytest
from support.oracle import assert_same, normal

import vkfuse as vf
from vkfuse import nn

pytestmark = [pytest.mark.usefixtures("provider"), pytest.mark.providers("cpu")]

_VALUES = {
    "a": (normal(2, 3, 4) * 4).round(),
    "m": np.float32([[2, 1, 0], [1, 3, 1], [0, 1, 4]]),
    "v": np.float32([3, 1, 2, 5]),
    "k": np.int32([2, 0, 1, 1]),
    "u": np.uint8([1, 2]),
}


def run(call, convert, number, **names):
    scope = {name: convert(values) for name, values in _VALUES.items()}
    scope |= {name: number(n) for n, name in enumerate(["zero", "one", "two", "three"])}
    result = eval(call, {"np": np} | scope | names)
    return [np.asarray(each) for each in (result if isinstance(result, tuple | list) else [result])]


def counted(n):
    return vf.ones(n, np.int64).sum()


def check(call):
    for actual, expected in zip(run(call, vf.array, counted), run(call, np.array, np.int64), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        "np.einsum('...ij,...ik->jk', a, a, optimize=True)", "np.einsum('...i,...i->', a, a, optimize='greedy')",
        "np.einsum(a, [..., 0], a, [..., 1], [0, 1], optimize=True)", "np.einsum(b'ij->ji', m)",
        "np.einsum('ij,jk', m, m, optimize=['einsum_path', (0, 1)])",
        "np.einsum('i,i', v, v, dtype='i4', casting='unsafe')", "np.pad(u, 1, constant_values=-1)",
        "np.pad(u, 1, constant_values=(-1, 256))", "np.pad(u.astype('u8'), 1, constant_values=-2)",
        "np.concatenate([v, [1e9 + 1]], dtype='f8') - 1e9", "np.pad(u, 1, constant_values=[[-1, 2.5]])",
        "np.pad(u[None], 1, constant_values=[[1], [2]])", "np.roll(v, len(v) / 2)", "np.repeat(v, v.mean())",
        "np.average(u, weights=v[:2])", "np.fft.irfft(v.astype('f2'), 4)", "np.select([u > 1], [u], -1)",
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
def test_a_spelling_gives_numpys_value(call):
    check(call)


@pytest.mark.parametrize(("dtype", "value"), [(np.int8, np.int64(-200)), (np.int8, 300), (np.uint8, ((1, 2), (-3, 4)))])
def test_padding_that_does_not_fit_raises_as_in_numpy(dtype, value):
    for xp in (np, vf):
        with pytest.raises(OverflowError):
            np.pad(xp.ones((2, 2), dtype), 1, constant_values=value)


def test_einsum_sums_over_an_ellipsis_only_where_numpy_does():
    for xp in (np, vf):
        with pytest.raises(ValueError):
            np.einsum("...ij->ij", xp.asarray(_VALUES["a"]))


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies_that_float32_would_lose_are_float64(name):
    assert_same(getattr(vf.fft, name)(4, 1e-60), getattr(np.fft, name)(4, 1e-60))


@pytest.mark.parametrize(
    "call",
    [
        "a.sum(one)", "a.mean((zero, two))", "a.var(one, ddof=one)", "a.argmax(two)", "a.cumsum(one)", "a.all(one)",
        "a.sum().sum(zero)", "np.median(a, one)", "np.quantile(a, 0.5, one)", "np.percentile(v, three)",
        "np.ptp(a, one)", "np.average(a, two, v)", "np.nanmax(a, one)", "np.nanargmin(a, one)", "np.nancumsum(a, one)",
        "np.count_nonzero(a, one)", "np.cov(m, ddof=two)", "a.reshape(two, -1)", "a.reshape((three, -1))",
        "a.transpose(two, zero, one)", "np.swapaxes(a, zero, two)", "np.moveaxis(a, zero, two)",
        "np.expand_dims(v, one)", "np.squeeze(v[None], zero)", "np.flip(a, one)", "np.rot90(m, three)",
        "np.rot90(a, 1, (one, two))", "np.roll(a, two, one)", "np.roll(a, (one, two), (zero, two))", "np.tile(v, two)",
        "np.tile(v, (two, three))", "np.repeat(a, two, one)", "np.resize(v, (two, three))", "np.resize(v, three)",
        "np.broadcast_to(v, (two, 4))", "np.concatenate([a, a], one)", "np.stack([v, v], one)", "np.append(m, m, one)",
        "np.split(v, two)", "np.split(a, [one, three], two)", "np.array_split(v, three)", "np.unstack(m, axis=one)",
        "np.diff(a, two, two)", "np.pad(v, two)", "np.pad(v, (one, two), 'edge')",
        "np.pad(v, 1, constant_values=three)", "np.pad(v, 1, constant_values=(one, two))", "np.diag(v, one)",
        "np.diag(m, one)", "np.diagonal(a, one, one, two)", "np.trace(m, one)", "np.tril(m, one)", "np.triu(m, one)",
        "np.round(v / 7, two)", "np.sort(a, one)", "np.argsort(v, zero)", "np.partition(v, two)[2]",
        "np.argpartition(v, two)[2]", "np.take(a, k, two)", "np.take_along_axis(v, k, zero)",
        "np.bincount(k, minlength=three * 2)", "np.unique(k, axis=zero)", "np.histogram(v, three)",
        "np.histogram(v, 2, (zero, three))", "np.unravel_index(k, (two, two))", "np.gradient(m, two, axis=one)",
        "np.ravel_multi_index((k, k), (three, three))", "np.lib.stride_tricks.sliding_window_view(a, two, one)",
        "np.zeros_like(v, shape=(two, three))", "np.full_like(v, three, shape=two)", "np.tensordot(m, m, one)",
        "np.tensordot(m, m, (zero, one))", "np.tensordot(m, m, ([zero], [one]))", "np.vecdot(m, m, axis=zero)",
        "np.cross(m, m[::-1], axis=zero)", "np.einsum(m, [zero, one], [one])", "np.linalg.matrix_power(m, three)",
        "np.linalg.norm(m, one, zero)", "np.linalg.norm(m, two)", "np.linalg.norm(v, three)",
        "np.linalg.vector_norm(a, axis=(zero, one), ord=two)", "np.linalg.trace(m, offset=one)",
        "np.linalg.diagonal(m, offset=one)", "np.linalg.matrix_rank(m, two)", "np.fft.fft(a, three, one)",
        "np.fft.irfft(v, three * 2)", "np.fft.fftn(a, (two, three), (one, two))", "np.fft.fftshift(a, one)",
        "np.add.reduce(a, one)", "np.add.accumulate(a, one)", "np.cumulative_sum(a, axis=one)", "v[one:three]",
        "v[::two]", "np.delete(v, one)", "np.insert(v, one, 9)",
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
def test_numpy_takes_a_result_as_a_number(call):
    check(call)


@pytest.mark.parametrize(
    "call",
    [
        "vf.zeros(three)", "vf.ones((two, three))", "vf.full(two, three)", "vf.eye(three, two, k=one)",
        "vf.identity(two)", "vf.tri(three, two, one)", "vf.arange(one, three)", "vf.linspace(0, 1, three)",
        "vf.host_empty(two).size", "vf.topk(a, two, one)", "vf.fft.fftfreq(three, two)", "vf.fft.rfftfreq(three)",
        "vf.cov(m, ddof=two)", "vf.image_normalize(a, axis=two)", "vf.grad(lambda s, t: s * t * t, one)(2.0, 3.0)",
        "rng(three).random(two)", "rng([one, two]).normal(size=(two, three))", "rng(0).integers(1, 9, two)",
        "rng(0).permutation(three)", "rng(0).permutation(a, one)", "rng(0).choice(three, two, False)",
        "rng(0).choice(a, two, axis=one)", "rng(0).spawn(two)[1].random()", "nn.softmax(a, one)",
        "nn.layer_norm(m, three)", "nn.group_norm(a, three)", "nn.batch_norm(a, v, v, axis=two)",
        "nn.conv2d(a, a[:, None, :2, :2], None, two, one, one, two)", "nn.max_pool2d(a, two, one, one, (one, two))",
        "nn.avg_pool2d(a, two, divisor_override=three)", "nn.adaptive_avg_pool2d(a, (two, None))",
        "nn.adaptive_avg_pool2d(a, two)", "nn.interpolate(a, three)", "nn.interpolate(a, scale_factor=two)",
        "nn.embedding(k, m, one)", "nn.cross_entropy(m, k[:3], ignore_index=one)",
    ],
)  # fmt: skip
def test_our_own_functions_take_a_result_as_a_number(call):
    results = (run(call, vf.array, number, vf=vf, nn=nn, rng=vf.random.default_rng) for number in (counted, int))
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)

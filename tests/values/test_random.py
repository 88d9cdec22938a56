"""vf.random: Philox's published answers, the same stream everywhere, and SciPy's tests of the distributions."""

import copy

import numpy as np
import pytest
from scipy import special, stats
from support.nodes import assert_all_same, node, on, values_of
from support.oracle import assert_same, assert_within, kinds, read, runner
from support.plans import plan_of

import vkfuse as vf
from vkfuse_plan import dtypes, graph
from vkfuse_plan.fusion.traces import trace
from vkfuse_providers.cpu.functions import philox_blocks

pytestmark = pytest.mark.filterwarnings("ignore::vkfuse.FallbackWarning")
COUNT = 100_000
# The seeds are fixed, so a sound generator either passes for good or is unlucky at this rate.
LEAST_P = 1e-3
# From the known-answer tests of Random123 (D. E. Shaw Research): counter, key and result, as words.
PUBLISHED = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def words(key, draw, positions):
    positions = np.asarray(positions, np.uint64)
    blocks = philox_blocks(positions.ravel() >> 2, np.array([key], np.uint64), np.array([draw], np.uint64))
    return blocks[np.arange(positions.size), positions.ravel() & 3].reshape(positions.shape)


@pytest.mark.parametrize("counter, key, expected", PUBLISHED)
def test_the_published_vectors(counter, key, expected):
    number, draw, whole_key = np.array([*counter, *key], np.uint32).view(np.uint64)[:, None]
    assert philox_blocks(number, whole_key, draw).tolist() == [expected]


@on("vulkan")
def test_the_gpu_gives_those_words_however_they_are_reached(provider):
    key, draw, far = 0x299F31D0A4093822, 0x0370734413198A2E, np.array([0, 7, 2**34 + 1, 2**63 - 2])
    rng = vf.random.Generator(key, draw)
    scalars = graph.constant(key, dtypes.UINT64), graph.constant(draw, dtypes.UINT64)
    grid = np.arange(37 * 12).reshape(37, 12)
    cases = [
        (vf.random.Generator(0)._words((4,)), np.array(PUBLISHED[0][2], np.uint32)),
        (graph.apply("philox", node(far), *scalars), words(key, draw, far)),
        (rng._words((70_001,)), words(key, draw, np.arange(70_001))),
        (graph.transpose(rng._words(grid.shape)), words(key, draw + 1, grid).T),
        (graph.reduce("max", rng._words(grid.shape), (0,)), words(key, draw + 2, grid).max(0)),
        (graph.reduce("max", rng._words(grid.shape), (1,)), words(key, draw + 3, grid).max(1)),
    ]
    assert_all_same(provider, cases)


def test_the_uniform_stream_is_the_same_bits_everywhere(provider):
    rng = vf.random.Generator(5)
    bits = [words(5, draw, np.arange(1000)).astype(object) for draw in range(7)]
    drawn = rng.random(1000), rng.uniform(-3, 4, 1000), rng.integers(-5, 2**62, 1000)
    unit = [(each >> 8).astype(np.float32) / 2**24 for each in bits[:2]]
    fraction = bits[2] + (bits[3] << 32) + (bits[4] << 64)
    expected = unit[0], unit[1] * 7 - 3, ((fraction * (2**62 + 5) >> 96) - 5).astype(np.int64)
    for actual, wanted in zip(read(provider, *drawn), expected, strict=True):
        assert_same(actual, wanted)
    double = ((bits[5] << 32 | bits[6]) >> 11).astype(np.float64) / 2**53
    assert_same(read(runner(provider, "float64"), rng.random(1000, np.float64)), double)


@on("kompute")
def test_a_normal_is_the_quantile_of_its_word_out_to_the_ends(provider):
    sizes = np.concatenate([np.arange(1000), np.geomspace(1, 2**31 - 1, 20_000), np.linspace(0, 2**31 - 1, 20_000)])
    word = np.concatenate([sizes.astype(np.uint32), sizes.astype(np.uint32) + 2**31])
    exact = np.where(word >> 31, 1, -1) * special.ndtri(((word & 0x7FFFFFFF) + 0.5) / 2**32)
    assert_within(*values_of(provider, graph.apply("normal", node(word))), exact, 1e-6 * np.maximum(abs(exact), 1))


@on()
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_distributions(provider, dtype):
    rng = vf.random.default_rng(1)
    cases = [
        (rng.random(COUNT, dtype), stats.uniform()),
        (rng.uniform(-2, 5, COUNT, dtype=dtype), stats.uniform(-2, 7)),
        (rng.standard_normal(COUNT, dtype), stats.norm()),
        (rng.normal(3, np.sqrt(0.25), COUNT, dtype=dtype), stats.norm(3, 0.5)),
    ]
    samples = np.array([drawn.numpy() for drawn, _ in cases])
    assert samples.dtype == dtype
    for sample, (_, law) in zip(samples, cases, strict=True):
        assert stats.kstest(sample, law.cdf).pvalue > LEAST_P
        assert stats.pearsonr(sample[1:], sample[:-1]).pvalue > LEAST_P
    assert stats.normaltest(samples[2]).pvalue > LEAST_P
    assert abs(np.corrcoef(samples) - np.eye(4)).max() < 4 / COUNT**0.5


@on()
@pytest.mark.parametrize(
    "low, high, dtype",
    [(0, 1, bool), (-128, 127, "int8"), (3, 9, "int64"), (0, 2**32 - 1, "uint32"), (0, 3 * 2**62 - 1, "uint64"),
     (-(2**63), 2**63 - 1, "int64"), (0, 2**64 - 1, "uint64")],
)  # fmt: skip
def test_integers_are_uniform_from_end_to_end(provider, low, high, dtype):
    rng, span = vf.random.default_rng(2), high + 1 - low
    for drawn in rng.integers(low, high, 20_000, dtype, endpoint=True), rng.integers(low, high + 1, 20_000, dtype):
        assert drawn.dtype == dtype
        steps, bins = drawn.numpy().astype(object) - low, min(span, 256)
        assert 0 <= steps.min() <= steps.max() < span
        for part in steps * bins // span, steps % bins:
            assert stats.chisquare(np.bincount(part.astype(int), minlength=bins)).pvalue > LEAST_P


@on()
def test_permutations(provider):
    rng, x = vf.random.default_rng(3), np.arange(12).reshape(3, 4)
    order = rng.permutation(COUNT).numpy()
    assert_same(np.sort(order), np.arange(COUNT))
    assert stats.pearsonr(order, np.arange(COUNT)).pvalue > LEAST_P
    seen = np.asarray(vf.stack([rng.permutation(3) for _ in range(300)]))
    counts = np.unique(seen, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > LEAST_P
    shuffled = rng.permutation(x, axis=-1).numpy()
    assert_same(x[:, shuffled[0]], shuffled)
    assert rng.permutation(0).shape == (0,)


@on()
@pytest.mark.providers("cpu")
def test_choices_and_shuffles(provider):
    rng, p = vf.random.default_rng(0), np.array([0, 0.1, 0, 0.6, 0.3, 0])
    for given in (p, vf.asarray(p, vf.float32)):
        counts = np.bincount(rng.choice(6, COUNT, p=given).numpy(), minlength=6)
        assert not counts[p == 0].any() and stats.chisquare(counts[p > 0], COUNT * p[p > 0]).pvalue > LEAST_P
    draws = vf.stack([rng.choice(6, 3, replace=False, p=p) for _ in range(200)]).numpy()
    assert_same(np.sort(draws), np.tile([1, 3, 4], (200, 1)))
    assert stats.chisquare(np.bincount(draws[:, 0])[[1, 3, 4]], 200 * p[p > 0]).pvalue > LEAST_P
    table = np.arange(12).reshape(3, 4)
    assert sorted(rng.choice(table, 4, False, axis=1).T.tolist()) == table.T.tolist()
    assert set(rng.choice([3, 5], 99).tolist()) == {3, 5}
    for arguments in [(5,), (table,), (table, (2, 5)), (0, 0), (5, (2, 2), False)]:
        assert rng.choice(*arguments).shape == np.shape(np.random.default_rng(0).choice(*arguments))
    for arguments in [
        (0,),
        (3, 4, False),
        (5, 1, True, p),
        (6, 1, True, 2 * p),
        (6, 4, False, vf.asarray(p)),
        (2, 1, True, [2, -1]),
    ]:
        with pytest.raises(ValueError, match="choice"):
            rng.choice(*arguments).numpy()
    rows = np.arange(60).reshape(30, 2)
    rng.shuffle((x := vf.asarray(rows))[1:])
    assert x[0].tolist() == [0, 1] and sorted(x.tolist()) == rows.tolist() != x.tolist()
    with pytest.raises(vf.TracingError, match="copy it outside"):
        vf.jit(lambda rng: copy.deepcopy(rng).random())(rng)


def test_parameters_may_be_arrays(provider):
    rng, ends = vf.random.default_rng(4), np.array([1, 10, 100])
    for given in ends, ends.tolist(), vf.asarray(ends):
        assert_same(rng.integers(given, size=(5000, 3)).max(axis=0), ends - 1)
        dtype = np.float64 if isinstance(given, vf.Array) else np.float32  # unseen int64 values may need it
        assert_within(rng.uniform(0, given, (5000, 3)).max(axis=0), ends, ends / 100, dtype)
        assert_within(rng.normal(given, given, (5000, 3)).std(axis=0), ends, ends / 20, dtype)
    assert (rng.normal(ends * 1.0).dtype, rng.normal(np.float64(1)).dtype) == (np.float64, np.float32)
    assert (rng.random().shape, rng.random((2, 0)).numpy().shape) == ((), (2, 0))
    out = vf.zeros(5, np.float64)
    assert rng.random(out=out) is out and out.numpy().all()


@on()
@pytest.mark.parametrize(
    "call, error, message",
    [
        ("normal(0, -1)", ValueError, "scale"), ("normal(0, vf.asarray([1.0, -1.0])).numpy()", ValueError, "scale"),
        ("uniform(1, 0)", ValueError, "high"), ("uniform(0, np.inf)", OverflowError, "range"),
        ("integers(3, 3)", ValueError, "low"), ("integers([1, 0])", ValueError, "low"),
        ("integers(257, dtype='uint8')", ValueError, "dtype"), ("integers(-1, 4, dtype='uint8')", ValueError, "dtype"),
        ("integers(3, dtype=float)", TypeError, "float64"), ("random(3, 'int32')", TypeError, "int32"),
        ("random(-1)", ValueError, "negative"), ("normal([1, 2], size=1)", ValueError, "size"),
        ("uniform('a')", TypeError, "real"), ("permutation(1.5)", np.exceptions.AxisError, "axis"),
    ],
)  # fmt: skip
def test_bad_arguments_are_refused_as_numpy_does(provider, call, error, message):
    with pytest.raises(error, match=message):
        eval(f"vf.random.default_rng(0).{call}")


@on()
def test_seeds(provider):
    def first(seed):
        return vf.random.default_rng(seed).random(4).tolist()

    assert first(7) == first(np.random.SeedSequence(7)) != first(8) != first([8, 1])
    assert first(None) != first(None)
    assert first(np.random.default_rng(1)) == first(np.random.default_rng(1))
    rng = vf.random.default_rng(7)
    assert first(rng) == first(7) != first(copy.deepcopy(rng)) == first(rng)


@on()
def test_draws_fuse_and_a_new_one_reuses_the_plan(provider):
    def walk(rng):
        s = vf.ones(1000)
        for _ in range(256):
            s *= vf.exp(0.001 + 0.01 * rng.standard_normal(1000))
        return s.mean()

    rng = vf.random.default_rng(0)
    assert kinds((rng.normal(1, 2, (50, 60)) ** 2).sum()) == ["reduction"]
    calls = plan_of(walk(rng)).calls
    assert len(calls) <= 16 and all(len(call.outputs) == 1 for call in calls)
    assert trace([walk(rng).node]).key == trace([walk(vf.random.default_rng(1)).node]).key

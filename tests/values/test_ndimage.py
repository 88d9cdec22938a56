"""`vkfuse.ndimage` against SciPy. Sizes, weights and modes are parameters, so many cases share each kernel."""

import warnings

import numpy as np
import pytest
import scipy.ndimage
from support import effort
from support.images import FAMILIES, MODES, Call, Draws, image
from support.oracle import SUM, assert_same, assert_within, kinds, quietly, read, wide

import vkfuse as vf
from vkfuse import ndimage
from vkfuse_providers import selection

pytestmark = pytest.mark.one_gpu
# kompute stands for a device without float64, which integers and coordinates need.
with_float64 = pytest.mark.providers("cpu", "vulkan")


def check(provider, name, x, *args, gain=0, **options):
    call = Call(name, x, args, options, gain)
    call.check(read(provider, call.ours()))


@with_float64
@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls(provider, family):
    for seed in range(effort.pick(quick=60, thorough=250) if provider == "cpu" else effort.pick(quick=1, thorough=25)):
        call = getattr(Draws([seed, FAMILIES.index(family)]), family)()
        call.check(call.ours().numpy())


def test_float32_sums_in_every_mode(provider):
    for seed, mode in enumerate(MODES):
        x, options = image(36 + seed, 44, seed=seed), {"mode": mode, "cval": 0.5}
        check(provider, "gaussian_filter", x, (3, 0.7), (0, seed % 3), gain=3, **options)
        check(provider, "correlate1d", x[:, :41].copy(), image(seed + 2), origin=-1, gain=9, **options)
        check(provider, "convolve", image(3, 2, 5), image(7, 6, 17), origin=(1, -3, 0), gain=700, **options)


def test_long_sums_keep_their_tolerance(provider):
    x, weights = np.full((2, 4001), 0.1, np.float32), np.full(3001, 0.3)
    x[1] = abs(image(4001))
    expected = scipy.ndimage.correlate1d(wide(x), weights)
    assert_within(read(provider, ndimage.correlate1d(x, weights)), expected, SUM * expected)


def test_nan_infinity_and_the_ends_of_the_range(provider):
    x = image(9, 41)
    x[0, 3], x[1, 40], x[2, 7:9], x[3], x[4] = np.nan, np.inf, (np.inf, -np.inf), 3e38, x[4] * 1e-38
    for weights in [1, -2, 1], [-1, 0, 1], [0.25, 0.5, 0.25]:
        with quietly():
            expected, sizes = (scipy.ndimage.correlate1d(f(wide(x)), f(np.array(weights))) for f in (np.positive, abs))
            assert_within(read(provider, ndimage.correlate1d(x, weights)), expected, SUM * sizes + 3e-45)
    # Here SciPy leaves out the taps without weight.
    assert_same(read(provider, ndimage.correlate(x, [[0, 0, 1]])), scipy.ndimage.correlate(x, [[0, 0, 1]]))


@with_float64
def test_integers_are_truncated_as_in_scipy(provider):
    flat = np.arange(256, dtype=np.uint8).repeat(20)[:, None].repeat(20, 1)
    for seed, mode in enumerate(MODES):
        x, options = image(37, 44, dtype="uint8", seed=seed), {"mode": mode, "cval": 7.5}
        check(provider, "gaussian_filter", x, 1 + seed / 3, (seed % 2, 0), **options)
        check(provider, "gaussian_filter", flat, (1 + seed / 3, 1), **options)
        check(provider, "uniform_filter1d", flat, 3 + 2 * seed, 0, **options)
        check(provider, "correlate", image(5, 9, 3, dtype="int16"), image(3, 4, 1, seed=seed).round(1), **options)


@with_float64
def test_sums_past_the_dtype(provider):
    for dtype, weight in ("uint8", -3e3), ("int16", 1e9), ("int32", 1e6):
        check(provider, "correlate", image(5, 9, 3, dtype=dtype), np.full((3, 4, 1), weight + 0.1))


def test_whole_weights_need_no_float64(provider):
    check(provider, "sobel", image(7, 33, dtype="uint8"), output=np.int16)


@pytest.mark.parametrize(("dtype", "size"), [("float32", (5, 5)), ("uint8", (3, 3)), ("int16", (11, 13))])
def test_medians(provider, dtype, size):
    for seed, mode in enumerate(MODES):
        x = image(13 + seed, 36 + 4 * seed + (dtype != "uint8") * seed, dtype=dtype, seed=seed)
        check(provider, "median_filter", x, size, mode=mode, cval=3, origin=(seed % 2, -1))


@pytest.mark.providers("cpu")
@pytest.mark.parametrize(("lines", "taps"), [(13, 13), (11, 16)])
def test_the_networks_that_only_large_images_get(provider, lines, taps):
    values = image(lines * taps, 200)
    comparisons, place = selection.network(len(values), len(values) // 2, lines)
    expected = np.sort(values, axis=0)[len(values) // 2]
    for low, high, *_ in comparisons:
        values[[low, high]] = np.sort(values[[low, high]], axis=0)
    assert_same(values[place], expected)


def test_ranks_within_a_footprint(provider):
    check(provider, "rank_filter", image(3, 7, dtype="int64") << 33, 2, footprint=image(2, 3, dtype=bool) | [1, 0, 1])
    for name in "minimum_filter", "maximum_filter":
        check(provider, name, image(9, 11, 4), footprint=image(4, 3, dtype=bool), axes=(0, 1), mode="mirror")


def test_nan_ranks_highest(provider):
    x = image(13, 36)
    x.flat[::3], x[5:7], x[9:, :9] = np.nan, -np.inf, np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, "symmetric"), (5, 5))
    ranked = np.sort(windows.reshape(13, 36, 25))
    for rank in 0, 12, 24:
        assert_same(read(provider, ndimage.rank_filter(x, rank, 5)), ranked[..., rank])


@pytest.mark.providers("vulkan")
def test_a_window_too_long_for_lavapipes_loops_is_right_all_the_same(provider):
    x = image(3, 4)
    ranked = np.sort(np.lib.stride_tricks.sliding_window_view(np.pad(x, 50, "wrap"), (101, 101)).reshape(3, 4, -1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vf.FallbackWarning)
        assert_same(ndimage.median_filter(x, 101, mode="wrap"), ranked[..., 101**2 // 2])


def test_binary_morphology(provider):
    x = image(23, 28, dtype=bool)
    check(provider, "binary_opening", x, iterations=2, border_value=1)
    check(provider, "binary_dilation", ~x, image(3, 4, dtype=bool), origin=(1, -2))
    check(provider, "binary_hit_or_miss", x, [[1, 0], [0, 1]])


@pytest.mark.providers("cpu")
def test_a_long_corridor_is_flooded_in_few_steps(provider):
    walls = np.zeros((9, 3000), bool)
    walls[[0, 2, 4, 6, 8]] = walls[:, [0, -1]] = True
    walls[1, 0] = walls[2, -2] = walls[4, 1] = False
    before = vf.stats()["groups_run"]["cpu"]
    assert_same(ndimage.binary_fill_holes(walls), scipy.ndimage.binary_fill_holes(walls))
    assert vf.stats()["groups_run"]["cpu"] - before < 200


@pytest.mark.providers("cpu")
def test_without_a_gpu_only_the_front_of_a_flood_is_followed(provider):
    walls, before = np.random.default_rng(0).random((300, 301)) < 0.4, vf.stats()["groups_run"]["cpu"]
    assert_same(ndimage.binary_fill_holes(walls), scipy.ndimage.binary_fill_holes(walls))
    assert vf.stats()["groups_run"]["cpu"] - before < 20


def test_splines_of_nan_infinity_and_the_largest_floats(provider):
    x = image(40, 44) * np.float32(1e-3)
    for value in np.nan, np.inf:
        x[3, 4] = value
        assert_same(read(provider, ndimage.zoom(x, (1.5, 0.7), mode="mirror")), np.full((60, 31), np.nan, np.float32))
    x = np.where(np.indices((40, 44)).sum(axis=0) % 2, np.float32(2e38), np.float32(-2e38))
    check(provider, "zoom", x, (1.5, 0.7), mode="mirror", gain=9)


def test_zoom_and_shift(provider):
    for mode in ["mirror", "wrap", "reflect", "grid-wrap"]:
        check(provider, "zoom", image(40, 44), (1.5, 0.7), mode=mode, gain=9)
    check(provider, "shift", image(40, 44), (1.5, -0.7), order=1, cval=2, gain=1)


@with_float64
def test_warps(provider):
    check(provider, "rotate", image(21, 19, 3, dtype="uint8"), 30, order=1, mode="reflect")
    check(provider, "map_coordinates", image(21, 19), image(2, 50) * 9, gain=9)
    check(provider, "map_coordinates", image(9), [[np.nan, np.inf, -np.inf, 1e30, 8]], order=0, cval=5)


@pytest.mark.providers("cpu")
class TestWhatEveryProviderShares:
    def test_a_filter_is_one_group_for_each_pass(self, provider):
        x = vf.asarray(image(64, 64))
        assert kinds(ndimage.gaussian_filter(x, 200)) == ["window_sum"] * 2
        assert kinds(ndimage.median_filter(x, 51)) == ["window_rank"]

    def test_images_of_many_blocks(self, provider):
        x = image(301, 517, dtype="uint8")
        for mode in "wrap", "constant":
            check(provider, "gaussian_filter", x, 2, mode=mode)
            check(provider, "median_filter", x, 3, mode=mode)
        check(provider, "percentile_filter", image(60, 70, 3), 30, footprint=image(13, 12, 1, dtype=bool))
        check(provider, "shift", image(40_000), -3.3, mode="mirror", gain=3)

    @pytest.mark.parametrize("family", ["correlation", "smoothing", "rank"])
    def test_the_definitions(self, provider, family):
        for seed in range(effort.pick(quick=12, thorough=100)):
            call = getattr(Draws(seed), family)()
            with vf.fusion(False):
                call.check(call.ours().numpy())

    def test_views(self, provider):
        x, view = image(9, 8, 7), lambda x: x.T[1:, ::-2, 3]
        for name, argument in ("gaussian_filter", 1), ("median_filter", 3), ("zoom", 2), ("rotate", 20):
            Call(name, view(x), (argument,), gain=9).check(getattr(ndimage, name)(view(vf.asarray(x)), argument))

    @pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (1, 1)], ids=str)
    def test_nothing_and_next_to_nothing(self, provider, shape):
        x = np.full(shape, 7, np.int16)
        for name in "gaussian_filter", "uniform_filter", "maximum_filter", "median_filter", "grey_opening":
            assert_same(getattr(ndimage, name)(x, 3), x if not x.size else getattr(scipy.ndimage, name)(x, 3))
        assert_same(ndimage.binary_fill_holes(x), x != 0)
        if shape:
            assert_same(ndimage.zoom(x, 2), np.full([2 * n for n in shape], 7, np.int16))

    def test_output_may_be_the_input_or_numpys(self, provider):
        host = image(9, 11)
        x, earlier = vf.asarray(host), np.empty((9, 11), np.float64)
        assert ndimage.median_filter(x, 3, output=earlier) is earlier
        assert ndimage.median_filter(x, 3, output=x) is x
        assert_same(x, scipy.ndimage.median_filter(host, 3))
        assert_same(earlier, wide(x))

    def test_a_result_shares_no_memory_with_the_input(self, provider):
        x = vf.ones((3, 3))
        for result in ndimage.gaussian_filter(x, 0), ndimage.shift(x, 0), ndimage.median_filter(x, 1):
            result[0] = 5
        assert x.sum().item() == 9

    def test_lists_are_float64_and_narrow_floats_are_rounded_once(self, provider):
        assert_same(ndimage.laplace([0.1, 0.2, 0.7]), scipy.ndimage.laplace([0.1, 0.2, 0.7]))
        x = image(9, 11, dtype="float16")
        for name in "gaussian_filter", "median_filter", "zoom", "gaussian_laplace":
            function = getattr(ndimage, name)
            assert_same(function(x, 2), function(x.astype(np.float32), 2).numpy().astype(np.float16))

    def test_resident_weights_give_the_same_integers(self, provider):
        x = image(40, 9, dtype="uint8")
        for weights in [0.1, 0.2, 0.4, 0.2, 0.1], [0.3, 0.7, 0, -0.7, -0.3], [0.1, 0.2, 0.7]:
            found = ndimage.correlate1d(x, vf.asarray(weights, np.float64), 0)
            assert_same(found, scipy.ndimage.correlate1d(x, weights, 0))

    def test_structures(self, provider):
        for rank, connectivity in (0, 1), (2, 0), (3, 2):
            arguments = rank, connectivity
            assert_same(*(each.generate_binary_structure(*arguments) for each in (ndimage, scipy.ndimage)))
        for structure in image(3, 3, dtype=bool), image(5, 3, dtype=bool):
            ours, scipys = (each.iterate_structure(structure, 3, 1) for each in (ndimage, scipy.ndimage))
            assert_same(ours[0], scipys[0])
            assert ours[1] == scipys[1]

    def test_spline_filter(self, provider):
        for order, mode in zip([2, 3, 4, 5], ["mirror", "reflect", "grid-wrap", "constant"], strict=True):
            check(provider, "spline_filter", image(30, 1, 29), order, mode=mode, gain=(1 + 2 * order) ** 2)
        check(provider, "spline_filter1d", image(3, 5), axis=0, output=np.float32, gain=3)

    @pytest.mark.parametrize("mode", ["constant", "grid-constant", "nearest"])
    def test_nan_spoils_as_much_of_a_spline_as_in_scipy(self, provider, mode):
        x, options = image(40, 30, 2), {"mode": mode, "gain": 27}
        check(provider, "rotate", x, 30, cval=np.nan, **options)
        check(provider, "rotate", x * np.float32(5e37), 30, cval=1e38, **options)
        x[3, 4, 1] = np.nan
        for name, *args in ("rotate", 30), ("shift", (20.5, 0, 0)), ("shift", 0), ("map_coordinates", image(3, 5)):
            check(provider, name, x, *args, **options)
        check(provider, "spline_filter1d", x, 3, 1, **options)

    @pytest.mark.parametrize("name", ["grey_opening", "grey_closing", "white_tophat", "black_tophat"])
    def test_heights_take_a_bool_past_one_between_two_steps(self, provider, name):
        check(provider, name, image(7, 9, dtype=bool), structure=np.ones((3, 3), bool))

    def test_fourier_filters(self, provider):
        for name in "fourier_gaussian", "fourier_uniform", "fourier_shift":
            check(provider, name, image(6, 1, 7, dtype="complex64"), (1.5, 2, 0.7), gain=1)
            check(provider, name, image(5, 4, dtype="int16"), 2.5, 8, 0, gain=2)

    @pytest.mark.parametrize("name", ["sum_labels", "mean", "variance", "standard_deviation"])
    def test_labelled_regions(self, provider, name):
        labels = np.arange(11) * np.arange(9)[:, None] % 5
        for x in image(9, 11, dtype="float64"), image(9, 11, dtype="uint8"):
            for args in (), (labels,), (labels[2], 4), (labels, [[3, 9], [0, 3]]), (labels / 2, [1.5, 1]):
                with quietly():
                    expected = np.asarray(getattr(scipy.ndimage, name)(x, *args))
                found = read(provider, getattr(ndimage, name)(x, *args))
                assert_within(found, expected, 1e-14 * (abs(expected) + abs(x).sum()), expected.dtype)
        assert getattr(ndimage, name)(x, labels, []).shape == (0,)

    def test_under_jit(self, provider):
        traces = []

        def work(x, sigma, offset):
            traces.append(1)
            edges = ndimage.sobel(ndimage.median_filter(ndimage.gaussian_filter(x, sigma), 3))
            return ndimage.binary_closing(edges > 0), ndimage.shift(edges, (offset, 1), order=1)

        jitted = vf.jit(work)
        for n, sigma, offset in (9, 1.0, 0.5), (9, 1.0, -2.25), (9, 1.5, 0.5), (12, 1.5, 0.5), (15, 1.5, 0.25):
            x = vf.asarray(image(n, 11))
            for found, expected in zip(jitted(x, sigma, offset), work(x, sigma, offset), strict=True):
                assert_same(found, expected)
            if offset < 0:
                assert len(traces) == 3  # one for each plain call, and one for both offsets
        with pytest.raises(vf.TracingError, match="give iterations"):
            vf.jit(ndimage.binary_fill_holes)(x)

    @pytest.mark.parametrize("mode", MODES)
    def test_gradients_are_the_transposes(self, provider, mode):
        x, weights = wide(image(4, 5)), wide(image(3, 7)) * [1, 0, 1, 1, 1, 1, 1]
        for function, at in [
            (lambda nd, x: nd.gaussian_filter(x, 1.5, (1, 0), mode=mode), x),
            (lambda nd, x: nd.uniform_filter(x, (2, 3), mode=mode, origin=-1), x),
            (lambda nd, x: nd.convolve(x, weights, mode=mode, origin=(1, -2)), x),
            (lambda nd, w: nd.correlate(x, w, mode=mode, cval=2), weights),
            (lambda nd, w: nd.correlate1d(x, w, mode=mode), np.array([1.0, 2, 1])),
            (lambda nd, cval: nd.laplace(0 * x, mode=mode, cval=cval), np.array(2.0)),
            (lambda nd, x: nd.rotate(x, 20, mode=mode.replace("reflect", "grid-wrap")), x),
        ]:
            seed = wide(image(*function(scipy.ndimage, at).shape))
            found = vf.grad(lambda v, f=function, seed=seed: (f(ndimage, v) * seed).sum())(vf.asarray(at))
            expected = [(function(scipy.ndimage, each.reshape(at.shape)) * seed).sum() for each in np.eye(at.size)]
            assert_within(found, np.reshape(expected, at.shape), 1e-12, np.float64)

    def test_gradients_of_coordinates_and_ranks(self, provider):
        x, at, step = wide(image(9, 8)), np.array([[2.3, 5.6], [4.1, 1.7]]), np.array([[1e-6], [0]])
        slopes = vf.grad(lambda at: ndimage.map_coordinates(x, at).sum())(vf.asarray(at))
        ends = [scipy.ndimage.map_coordinates(x, at + each) for each in (step, -step)]
        assert_within(slopes[0], (ends[0] - ends[1]) / 2e-6, 1e-7, np.float64)
        counts = vf.grad(lambda x: ndimage.median_filter(x, 3).sum())(vf.asarray(x))
        assert_same(counts, wide((scipy.ndimage.median_filter(x, 3).ravel() == x[..., None]).sum(axis=-1)))

    def test_the_rest_goes_through_scipy_visibly(self, provider):
        assert sorted(ndimage.__all__) == sorted({*scipy.ndimage.__all__, "vectorized_filter"})
        x = image(9, 11, dtype=bool)
        with pytest.warns(vf.FallbackWarning, match="ndimage.label: SciPy computes it"):
            labels, count = ndimage.label(vf.asarray(x))
        assert isinstance(labels, vf.Array) and count == scipy.ndimage.label(x)[1]
        assert_same(labels, scipy.ndimage.label(x)[0])

    @pytest.mark.parametrize(
        "call",
        [
            "correlate(x, [1, 2])", "correlate1d(x, [])", "correlate1d(x, [1, 2], origin=1)", "sobel(x, 2)",
            "correlate(x, x, mode=['wrap'] * 2)", "gaussian_filter(x, (1, 2, 3))", "gaussian_filter(x, 1, -1)",
            "gaussian_filter(x, 1, radius=1.5)", "gaussian_filter(x, 1, axes=(0, 0))", "laplace(x, mode='same')",
            "uniform_filter1d(x, 0)", "median_filter(x)", "median_filter(x + 1j, 3)", "rank_filter(x, 9, 3)",
            "percentile_filter(x, 101, 3)", "maximum_filter(x, footprint=0 * x)", "grey_erosion(x)",
            "median_filter(x, 3, output=np.zeros(3))", "binary_erosion(x, iterations=1.0)", "binary_erosion(x, [1])",
            "binary_dilation(x, mask=x[0])", "zoom(x, 2, order=6)", "rotate(x[0], 3)", "map_coordinates(x, x)",
            "affine_transform(x, np.ones((3, 3)))", "affine_transform(x, [1, 2, 3])", "spline_filter(x, 1)",
        ],
    )  # fmt: skip
    def test_bad_arguments_raise_what_scipy_raises(self, provider, call):
        names = {"x": np.ones((4, 5)), "np": np}
        with pytest.raises(Exception) as scipys:
            eval(call, vars(scipy.ndimage) | names)
        with pytest.raises(scipys.type):
            eval(call, vars(ndimage) | names)

    def test_morphology_that_never_settles_raises(self, provider):
        with pytest.raises(RuntimeError, match="never stops changing"):
            ndimage.binary_propagation([0, 0, 1, 0, 0], [1, 0, 1])

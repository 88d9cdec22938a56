"""Products on tensor cores."""

import ml_dtypes
import numpy as np
import pytest
from support import convnets, layers
from support.daemons import require_features
from support.oracle import assert_same, assert_within, normal, quietly, read, whole, wide

import vkfuse as vf
from vkfuse_providers.tuning.choices import FAMILIES

NEEDS = {
    "tensor": {"cooperative_matrix"},
    "tensor2": {"cooperative_matrix2"},
    "packed": {"cooperative_matrix"},
    "packed_weights": {"cooperative_matrix"},
    "halves": {"cooperative_matrix", "float16"},
}
PRODUCT = 1e-5


def force(start, method, provider="vulkan", tile=None, **settings):
    """lavapipe has cooperative matrices only with subgroups of eight, and is silent while it compiles their kernels."""
    settings |= {"further_variables": {"LP_NATIVE_VECTOR_WIDTH": "256"}, "silence_timeout_s": 240}
    start(provider, variants=f"product={method}" + (f",{method}_tile={tile}" if tile else ""), **settings)
    require_features(*NEEDS[method])


def read_by(method, result):
    chosen = [group.variants for group in vf.explain(result).groups if "product=" in group.variants]
    assert f"product={method}," in chosen[0], chosen
    return read(vf.stats()["provider"], result)


@pytest.fixture(scope="module", params=NEEDS)
def method(request, start_module_daemon):
    force(start_module_daemon, request.param)
    return request.param


def only(*methods):
    return pytest.mark.parametrize("method", methods, indirect=True)


def assert_each_close(actual, a, b):
    """Element by element, which is stricter than in the norm."""
    with quietly():
        assert_within(actual, wide(a) @ wide(b), PRODUCT * (abs(wide(a)) @ abs(wide(b))))


@pytest.mark.parametrize("method", ["tensor", "tensor2", "packed"])
def test_kompute_reaches_them_too(start_daemon, method):
    force(start_daemon, method, "kompute")
    a, b = whole(72, 136, dtype=np.float16) // 3, whole(136, 40, dtype=np.float16, seed=1) // 3
    assert_same(read_by(method, vf.asarray(a) @ b), (wide(a) @ wide(b)).astype(np.float16))


@only("tensor", "tensor2", "packed", "halves")
def test_layouts_edges_stacks_and_epilogues(method):
    dtype = np.float32 if method == "halves" else np.float16
    odd = [((131, 67), (67, 133), "a @ b"), ((67, 131), (133, 67), "a.T[::-1] @ b.T"), ((9, 5), (5, 7), "a @ b")]
    for first, second, product in (
        ((264, 136), (136, 264), "a @ b"),
        ((72, 136), (40, 72), "a.T @ b.T"),
        ((3, 70, 40), (40, 72), "a @ b"),
        ((23, 3, 40), (40, 72), "a @ b"),
        ((40, 9000), (9000, 24), "a @ b"),
        ((300, 520), (520, 528), "a[1:, :515] @ b[:515, 8:]"),
        *(odd if method != "tensor2" else []),
    ):
        a, b = whole(*first, dtype=dtype) // 3, whole(*second, dtype=dtype, seed=1) // 3
        exact = eval(product, {"a": wide(a), "b": wide(b)}).astype(dtype)
        operands = {"a": vf.asarray(a), "b": vf.asarray(b)}  # kept, or `lazy` would be evaluated to free them
        lazy = eval(product, operands)
        bias, gain = whole(exact.shape[-1], dtype=dtype), whole(exact.shape[-2], 1, dtype=dtype) // 5
        assert_same(read_by(method, vf.maximum(lazy + bias, 0) * gain), np.maximum(exact + bias, 0) * gain)


def test_an_epilogue_writes_over_an_array_that_is_given_up(method):
    """Each element must be stored once. In `halves`, the row with NaN leaves its elements to a second dispatch."""
    dtype = np.float32 if method == "halves" else np.float16
    a, b, old = (whole(*shape, dtype=dtype) // 3 for shape in ((520, 32), (32, 536), (520, 536)))
    a[300, 0] = np.nan
    operands, before = (vf.asarray(a), vf.asarray(b)), vf.stats()["writes_in_place"]
    new = vf.asarray(old) - vf.matmul(*operands)
    assert_same(read_by(method, new), (old - wide(a) @ wide(b)).astype(dtype))
    assert vf.stats()["writes_in_place"] - before == (method != "tensor2")


@only("tensor", "tensor2", "packed", "packed_weights")
def test_float16_is_summed_in_float32_and_keeps_its_special_values(method):
    a, b = normal(40, 4096).astype(np.float16), normal(4096, 48).astype(np.float16)
    a[0], a[1, 5], a[2, 4095], b[:, 0] = 6e-8, np.nan, np.inf, 1
    with quietly():
        exact, magnitudes = wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b))
        bound = PRODUCT * magnitudes + np.spacing(abs(exact).astype(np.float16)).astype(float) / 2
    assert_within(read_by(method, vf.asarray(a) @ b), exact, bound, np.float16)


@only("packed_weights")
def test_rows_are_read_where_they_lie_if_they_are_whole_blocks(method):
    a, b = whole(3, 75, 208, dtype=np.float16) // 3, whole(3, 192, 45, dtype=np.float16, seed=1) // 3
    operands = {"a": vf.asarray(a), "b": vf.asarray(b)}
    for product in ("a[:, 2:, 8:200] @ b", "a[::2, ::2, :192] @ b[1]", "a[1, :, :96] @ b[:, 1:97]"):
        exact = eval(product, {"a": wide(a), "b": wide(b)}).astype(np.float16)
        assert_same(read_by(method, eval(product, operands)), exact)
    for product in ("a[:, :, 4:196] @ b", "a[:, ::-1, :192] @ b", "a[:, :, :40] @ b[:, :40]"):
        assert f"product={method}," not in vf.explain(eval(product, operands)).groups[0].variants


@only("tensor", "packed", "halves")
def test_convolutions(method):
    dtype = np.float32 if method == "halves" else np.float16
    for x_shape, w_shape, options in (
        ((2, 40, 9, 11), (24, 40, 3, 3), {"padding": 1}),
        ((3, 6, 17, 13), (36, 3, 5, 2), {"stride": 2, "dilation": (1, 2), "padding": (2, 1), "groups": 2}),
        ((2, 19, 9, 11), (21, 19, 1, 1), {"stride": (2, 3), "padding": (1, 0)}),
        ((1, 1000, 5, 4), (20, 1000, 3, 3), {"padding": 1}),
    ):
        x, w, bias = (whole(*shape, dtype=dtype) // 3 for shape in (x_shape, w_shape, w_shape[:1]))
        expected = layers.relu(layers.conv2d(wide(x), wide(w), wide(bias), **options)).astype(dtype)
        assert_same(read_by(method, vf.nn.relu(vf.nn.conv2d(vf.asarray(x), w, bias, **options))), expected)


@only("packed", "packed_weights")
def test_convolutions_between_arrays_that_have_their_channels_last(method):
    x = np.sign(whole(2, 32, 7, 9, dtype=np.float16))
    shapes = (64, 32, 1, 1), (32, 64, 1, 1), (32, 32, 3, 3), (40, 32, 1, 1)
    lazy, expected = vf.asarray(x), wide(x)
    for w in (np.sign(whole(*shape, dtype=np.float16, seed=seed)) for seed, shape in enumerate(shapes)):
        lazy = vf.clip(vf.nn.conv2d(lazy, w, padding=w.shape[2] // 2), -4, 4)
        expected = np.clip(layers.conv2d(expected, wide(w), padding=w.shape[2] // 2), -4, 4)
    assert sum(f"product={method}," in group.variants for group in vf.explain(lazy).groups) >= 2
    assert_same(read("vulkan", lazy), expected.astype(np.float16))


@only("halves")
@pytest.mark.parametrize("taps", [1, 3])
def test_images_that_halves_cannot_hold_are_convolved_in_float32(method, taps):
    x, w = normal(5, 20, 6, 7), normal(24, 20, taps, taps)
    x[0] *= 1e-30
    x[1, :, 2:5, 2:5] *= 1e-12
    x[2, 3, 0, 0], x[3], w[5, 0, 0, 0], w[6] = np.inf, 0, 1e-20, w[6] * 1e9
    with quietly():
        exact, magnitudes = layers.conv2d(wide(x), wide(w)), layers.conv2d(abs(wide(x)), abs(wide(w)))
    assert_within(read_by(method, vf.nn.conv2d(vf.asarray(x), w)), exact, PRODUCT * magnitudes)


@only("halves")
def test_groups_that_repeat_an_image_take_its_own_scale(method):
    x, w = normal(3, 1, 6, 7) * np.float32([1, 1e3, 1e-9]).reshape(3, 1, 1, 1), normal(40, 1, 3, 3)
    exact, magnitudes = layers.conv2d(wide(x), wide(w)), layers.conv2d(abs(wide(x)), abs(wide(w)))
    lazy = vf.nn.conv2d(vf.broadcast_to(vf.asarray(x), (3, 2, 6, 7)), w, groups=2)
    assert_within(read_by(method, lazy), exact, PRODUCT * magnitudes)


@only("halves")
def test_a_workgroup_stands_in_for_several_tiles(method):
    a, b = normal(300, 9, 8), normal(300, 8, 9)
    a[::7, 3, 0], b[299, 0, 8] = 1e-20, 1e25
    assert_each_close(read_by(method, vf.asarray(a) @ b), a, b)


@only("packed")
def test_bfloat16_keeps_its_whole_range(method):
    require_features("float16")
    a, b = normal(70, 101) * np.logspace(-15, 15, 70)[:, None], normal(101, 45) * np.logspace(-9, 9, 45)
    a[30, 0], a[31, 1], a[32], b[100, 20] = 1e-25, np.nan, 0, np.inf
    a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
    with quietly():
        exact, magnitudes = wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b))
    actual = read_by(method, vf.asarray(a) @ vf.asarray(b)).astype(np.float32)
    assert_within(actual, exact, PRODUCT * magnitudes + 2.0**-8 * abs(exact))


@only("halves")
def test_halves_do_the_work_themselves(method):
    """They leave out the product of two low halves, which shows that no float32 tile stood in."""
    a = np.eye(40, dtype=np.float32) * np.float32(1 + 2.0**-11)
    exact = a @ a
    assert_same(read_by(method, vf.asarray(a) @ a), exact - np.float32(2.0**-22) * (exact != 0))


@only("halves")
def test_halves_hold_the_tolerance_over_the_whole_range(method):
    random = np.random.default_rng(0)

    def spread(shape, *, rows=0, elements=0):
        exponents = random.uniform(-rows, rows, (shape[0], 1)) + random.uniform(-elements, elements, shape)
        return (random.choice([-1, 1], shape) * 2.0**exponents).astype(np.float32)

    for rows, elements in ((20, 14), (0, 1), (55, 1), (0, 16), (0, 55)):
        a, b = (spread((n, 96), rows=rows, elements=elements) for n in (260, 140))
        # Half of the products hang on single terms, however small those are in their rows.
        b[::2] *= np.eye(96, dtype=np.float32)[random.integers(96, size=70)]
        assert_each_close(read_by(method, vf.asarray(a) @ vf.asarray(b).T), a, b.T)


@only("halves")
def test_lines_that_halves_cannot_hold_are_computed_in_float32(method):
    a, b = normal(400, 96), normal(140, 96)
    a[3, 0], a[4], a[5, 1], b[139, 2], b[0] = np.nan, 0, 3e30, -np.inf, 0
    a[399], b[1] = np.r_[1e9, np.full(95, 1e-9)], np.r_[0, np.ones(95)]
    assert_each_close(read_by(method, vf.asarray(a) @ vf.asarray(b).T), a, b.T)


@only("halves")
def test_halves_of_equal_terms_do_not_drift(method):
    for k, value in ((8192, 0.1), (8192, 0.7), (8192, 1 + 2.0**-11), (30_000, 1 / 3)):
        a, b = np.full((8, k), value, np.float32), np.full((k, 8), value, np.float32)
        assert_each_close(read_by(method, vf.asarray(a) @ b), a, b)


@only("halves")
def test_covariance_in_halves_keeps_every_correlation(method):
    x = normal(3001, 140) * np.logspace(-8, 8, 140, dtype=np.float32)
    x[:, 1], x[:, 2], x[0, 3] = 7, x[:, 70] + 5000, 1e3
    for spoilt in (0, np.nan):
        x[5, 139] = spoilt
        centred = wide(x) - wide(x).mean(axis=0)
        actual = read_by(method, vf.cov(vf.asarray(x)))
        assert_each_close(actual, centred.T / 3000, centred)
        assert_same(actual, actual.T)


@pytest.mark.parametrize(
    ("method", "dtype"), [("packed", np.float16), ("packed_weights", np.float16), ("halves", np.float32)]
)
def test_operands_larger_than_the_spare_memory_are_packed_in_passes(start_daemon, method, dtype):
    force(start_daemon, method, memory_limit="16MiB")
    for first, second in (((70, 21024), (21024, 24)), ((37, 70, 160), (37, 160, 90))):
        a, b = whole(*first, dtype=dtype) // 3, whole(*second, dtype=dtype, seed=1) // 3
        assert_same(read_by(method, vf.asarray(a) @ b + 1), (wide(a) @ wide(b)).astype(dtype) + 1)


def test_long_columns_are_packed_by_no_more_subgroups_than_the_device_allows(start_daemon):
    force(start_daemon, "halves", tile="32x64x32,split_k=1")
    a, b = normal(40, 3000), normal(3000, 24)
    assert_each_close(read_by("halves", vf.asarray(a) @ b), a, b)


@only("tensor")
def test_convolutions_with_channels_last(method):
    for found, expected in convnets.wide_layers():
        assert_same(wide(read_by(method, found)), expected)


@pytest.mark.parametrize(
    ("method", "tile"),
    [(method, tile) for method in ("packed", "packed_weights", "halves") for tile in FAMILIES[f"{method}_tile"]],
)
def test_every_tile_at_odd_sizes(start_daemon, method, tile):
    force(start_daemon, method, tile=tile)
    dtype, k = np.float32 if method == "halves" else np.float16, 224 if method == "packed_weights" else 203
    a, b = whole(263, k, dtype=dtype) // 3, whole(k, 277, dtype=dtype, seed=1) // 3
    lazy = vf.asarray(a) @ b
    assert f"_tile={tile}," in vf.explain(lazy).groups[0].variants
    assert_same(read_by(method, lazy), (wide(a) @ wide(b)).astype(dtype))

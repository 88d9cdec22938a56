"""Networks whose arrays have their channels last, on values that are exact in any order."""

import functools

import numpy as np
import pytest
from support import convnets, layers
from support.oracle import assert_same, kinds, read, whole, wide

import vkfuse as vf
from vkfuse import nn
from vkfuse._core import runs
from vkfuse_plan.fusion import channels_last
from vkfuse_plan.fusion.plan_cache import PlanCache

LAST = "channels_last_convolution"


def both(function, x, *args, dtype="float16"):
    """Ours, still lazy, and NumPy's."""
    ours = convnets.Layers(nn, vf, lambda values: vf.asarray(values.astype(np.float32)).astype(dtype))
    found = function(ours, vf.asarray(x.astype(np.float32)).astype(dtype), *args)
    return found, function(convnets.Layers(layers, np, wide), wide(x), *args)


def check(provider, found, expected):
    assert LAST in kinds(found)
    assert len(np.unique(expected)) > 3
    assert_same(wide(read(provider, found)), expected)


@pytest.mark.parametrize(
    ("name", "shape", "width", "dtype"),
    [
        ("resnet", (3, 3, 19, 13), 20, "float16"),
        ("mobilenet", (2, 3, 13, 18), 17, "bfloat16"),
        ("unet", (1, 3, 12, 20), 18, "float16"),
    ],
)
def test_networks(provider, name, shape, width, dtype):
    check(provider, *both(getattr(convnets, name), whole(*shape) // 4, width, dtype=dtype))


@pytest.mark.parametrize("name", convnets.STEPS)
def test_steps_between_two_layers(provider, name):
    def network(make, x):
        return make.conv(convnets.STEPS[name](make, make.conv(x, 36)), 16)

    check(provider, *both(network, whole(3, 3, 7, 9) // 4))


@pytest.mark.parametrize("chunks", [1, 2])
def test_tiles_take_the_windows_as_either_operand(start_daemon, chunks):
    start_daemon("vulkan", variants=f"product=tiles,split_k={chunks}")
    for found, expected in convnets.wide_layers() if chunks == 1 else convnets.wide_layers([(True, True)]):
        assert {"product=tiles", f"split_k={chunks}"} <= set(vf.explain(found).groups[0].variants.split(","))
        assert_same(wide(read("vulkan", found)), expected)


@pytest.mark.parametrize(
    ("images", "filters", "options", "reads_last", "writes_last"),
    [
        pytest.param((2, 20, 31, 29), (20, 1, 3, 3), {"padding": 1}, True, True, id="depthwise"),
        pytest.param((3, 19, 49, 53), (19, 1, 5, 5), {"padding": 2, "stride": 2}, True, True, id="odd channels"),
        pytest.param((2, 10, 23, 25), (20, 2, 3, 2), {"padding": 9, "dilation": (2, 17)}, True, True, id="far taps"),
        pytest.param((2, 20, 29, 31), (20, 1, 4, 5), {"padding": 2}, True, True, id="a wide patch"),
        pytest.param((2, 20, 29, 31), (20, 1, 7, 7), {"padding": 3}, True, True, id="line by line"),
        pytest.param((1, 120, 5, 7), (16, 30, 3, 3), {}, True, True, id="two folds"),
        pytest.param((2, 20, 7, 5), (20, 1, 3, 3), {}, False, True, id="from channels first"),
        pytest.param((2, 20, 7, 5), (20, 1, 3, 3), {}, True, False, id="to channels first"),
    ],
)
def test_groups_of_few_filters(provider, images, filters, options, reads_last, writes_last):
    groups = images[1] // filters[1]
    found, expected = convnets.one_layer(
        images, filters, reads_last=reads_last, writes_last=writes_last, groups=groups, **options
    )
    assert (LAST in kinds(found)) == writes_last
    assert_same(wide(read(provider, found)), expected)


def two_layers(make, x):
    first = make.conv(x, 16)
    return make.conv(make.nn.max_pool2d(make.conv(first, 16), 3, 2, 1), 16), first


def test_an_array_that_is_still_held_is_kept_in_its_usual_order(start_daemon):
    start_daemon()
    (found, first), expected = both(two_layers, whole(2, 3, 7, 9) // 4)
    assert [kind for kind in kinds(found) if "convolution" in kind] == ["convolution", LAST, "convolution"]
    assert_same(wide(found), expected[0])
    assert "convolution" not in kinds(first)
    assert_same(wide(first), expected[1])


def test_gradients_are_the_same_and_do_not_repeat_the_forward_pass(start_daemon, monkeypatch):
    start_daemon()
    x, weights = whole(2, 16, 7, 9) // 5, [whole(16, 16, 3, 3, seed=seed) // 8 for seed in range(3)]

    def loss(weights):
        y = vf.asarray(x.astype(np.float16))
        for w in weights:
            y = nn.max_pool2d(nn.conv2d(y, w / 8, padding=1), 3, 1, 1)
        return y.astype(np.float32).sum()

    def gradients():
        value, found = vf.value_and_grad(loss)([vf.asarray(w.astype(np.float16)) for w in weights])
        return float(value), sum("convolution" in kind for kind in kinds(*found)), *read("cpu", *found)

    found = gradients()
    monkeypatch.setattr(channels_last, "DTYPES", frozenset())
    monkeypatch.setattr(runs, "planner", PlanCache())
    np.testing.assert_equal(found, gradients())
    assert found[1] == 5
    assert all(each.any() for each in found[2:])


SIZES = [(2, 13, 9), (3, 17, 11), (4, 21, 15), (5, 19, 23), (2, 25, 13)]


def _weights():
    return [whole(16, channels, 3, 3, seed=seed) // 8 for seed, channels in enumerate([3, 16])]


def _pooled(nn, x, a, b):
    return nn.conv2d(nn.max_pool2d(nn.conv2d(x, a, padding=1), 3, 2, 1), b, padding=1)


def test_a_jitted_network_at_many_sizes(start_daemon):
    start_daemon()
    jitted, weights = vf.jit(functools.partial(_pooled, nn)), _weights()
    for batch, *size in SIZES:
        arrays = [whole(batch, 3, *size) // 8, *weights]
        found = jitted(*(vf.asarray(each.astype(np.float16)) for each in arrays))
        assert_same(wide(found), _pooled(layers, *map(wide, arrays)))


def test_a_transposed_depthwise_layer_skips_the_gaps_between_its_pixels(provider):
    x, w = whole(2, 20, 15, 13), whole(20, 1, 3, 3)
    found = nn.conv_transpose2d(x.astype(np.float16), w.astype(np.float16), None, (2, 3), 1, groups=20)
    expected = layers.conv_transpose2d(wide(x), wide(w), None, (2, 3), 1, groups=20)
    found = found.transpose(0, 2, 3, 1).copy()
    check(provider, found, expected.transpose(0, 2, 3, 1))

"""Networks whose arrays have their channels last, on values that are exact in any order."""

import numpy as np
import pytest
from support import convnets, layers
from support.oracle import assert_same, kinds, read, whole, wide

import vkfuse as vf
from vkfuse import nn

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
        pytest.param((2, 20, 23, 21), (20, 1, 3, 3), {"padding": 1}, True, True, id="depthwise"),
        pytest.param((3, 19, 37, 41), (19, 1, 5, 5), {"padding": 2, "stride": 2}, True, True, id="odd channels"),
        pytest.param((2, 10, 23, 25), (20, 2, 3, 2), {"padding": 9, "dilation": (2, 17)}, True, True, id="far taps"),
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

"""Bad arguments raise at the call, and the options that have no place among the values' cases."""

import numpy as np
import pytest
from support import layers
from support.oracle import assert_same, assert_within, normal, read, whole, wide
from support.plans import lazy as x

import vkfuse as vf
from vkfuse import nn

on_cpu = pytest.mark.providers("cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("conv2d(x(1, 5, 8, 8), x(4, 2, 3, 3), groups=2)", "5 channels and 4 filters do not both divide into 2"),
        ("conv2d(x(1, 4, 8, 8), x(3, 2, 3, 3), groups=2)", "4 channels and 3 filters"),
        ("conv2d(x(1, 4, 8, 8), x(4, 4, 3, 3), groups=0)", "into 0 groups"),
        ("conv2d(x(1, 8, 8, 3), x(4, 3, 3, 3))", "takes 3 channels, not 8"),
        ("conv2d(x(1, 3, 4, 8), x(4, 3, 7, 3), padding=1)", r"spans \(7, 3\), more than the padded input's \(6, 10\)"),
        ("conv2d(x(1, 3, 4, 4), x(4, 3, 3, 3), dilation=2)", r"spans \(5, 5\)"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3, 3), x(3))", r"bias has shape \(3,\)"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3))", "weight"),
        ("conv2d(x(8, 8), x(4, 3, 3, 3))", "height, width"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3, 3), stride=0)", "stride"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3, 3), padding=-1)", "padding"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3, 3), padding=(1, 1, 1))", "one or 2"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3, 3), stride=2, padding='same')", "stride of 1"),
        ("conv2d(x(1, 3, 8, 8), x(4, 3, 3, 3), padding='full')", "'same', 'valid'"),
        ("conv1d(x(1, 3, 8, 8), x(4, 3, 3))", "channels, length"),
        ("conv3d(x(1, 3, 8, 8, 8), x(4, 3, 3, 3))", "depth, height, width"),
        ("conv_transpose1d(x(1, 3, 8), x(4, 3, 3))", "takes 4 channels, not 3"),
        ("conv_transpose1d(x(1, 3, 8), x(3, 3, 3), groups=2)", "3 channels do not divide into 2"),
        ("conv_transpose1d(x(1, 3, 2), x(3, 3, 3), padding=2)", "leaves nothing"),
        ("conv_transpose2d(x(1, 3, 8, 8), x(3, 3, 3, 3), stride=2, output_padding=2)", "less than stride"),
        ("max_pool3d(x(1, 1, 8, 8, 8), (2, 2))", "one or 3"),
        ("max_pool2d(x(1, 1, 2, 8), 3)", "spans 3, more than the padded input's 2"),
        ("max_pool2d(x(1, 1, 8, 8), 3, padding=2)", "at most half"),
        ("avg_pool2d(x(1, 1, 8, 8), 9)", "spans 9"),
        ("avg_pool2d(x(1, 1, 8, 8), 2, divisor_override=0)", "divisor_override"),
        ("adaptive_avg_pool2d(x(1, 1, 8, 8), 0)", "output_size"),
        ("linear(x(2, 5), x(5, 3))", r"\(outputs, inputs\)"),
        ("linear(x(2, 5), x(3, 5), x(2, 3))", "bias"),
        ("layer_norm(x(2, 5), 4)", "does not end in"),
        ("layer_norm(x(2, 5), 5, x(1))", "weight"),
        ("group_norm(x(2, 6, 3), 4)", "6 channels do not divide into 4"),
        ("group_norm(x(2, 6, 3), 3, x(3))", "weight"),
        ("batch_norm(x(2, 3), x(2), x(3))", "running_mean"),
        ("batch_norm(x(2, 3), None, None)", "unless training"),
        ("batch_norm(x(1, 3), None, None, training=True)", "more than one value"),
        ("softmax(x(2, 3, 4))", "dim=-1"),
        ("softmax(x(2, 3), 2)", "out of bounds"),
        ("gelu(x(2), 'erf')", "'none' or 'tanh'"),
        ("dropout(x(2), 1.5)", "between 0 and 1"),
        ("dropout(x(2), np.array(1.5))", "between 0 and 1"),
        ("interpolate(x(1, 1, 4, 4), scale_factor=[2])", "one for each"),
        ("interpolate(x(1, 1, 4, 4), 2, mode='bilinear', antialias=True)", "antialias"),
        ("embedding([0], x(3))", r"\(rows, features\)"),
        ("embedding([0], x(3, 2), 3)", "padding_idx"),
        ("interpolate(x(1, 1, 4, 4))", "either size or scale_factor"),
        ("interpolate(x(1, 1, 4, 4), 2, 2)", "either size or scale_factor"),
        ("interpolate(x(1, 1, 4, 4), scale_factor=0.1)", "at least 1"),
        ("interpolate(x(1, 4, 4), 2, mode='bilinear')", "2 axes"),
        ("interpolate(x(1, 1, 4, 4), 2, mode='bicubic')", "nearest, "),
        ("interpolate(x(1, 1, 4, 4), 2, align_corners=False)", "no meaning"),
        ("scaled_dot_product_attention(x(3, 4), x(5, 3), x(5, 2))", "must be"),
        ("scaled_dot_product_attention(x(2, 3, 4), x(3, 5, 4), x(3, 5, 2))", "broadcast"),
        ("scaled_dot_product_attention(x(3, 4), x(5, 4), x(5, 2), x(5, 3))", "attn_mask"),
        ("mse_loss(x(4, 1), x(4))", "shape of input"),
        ("mse_loss(x(4), x(4), reduction='avg')", "'none', 'sum' or 'mean'"),
        ("cross_entropy(x(4, 3), x(3, dtype=int))", r"labels \(4,\)"),
        ("cross_entropy(x(4, 3), x(4, dtype=int), x(4))", "weight"),
    ],
)
def test_a_wrong_shape_or_option_is_a_value_error(call, message):
    with pytest.raises(ValueError, match=f"^{call.partition('(')[0]}: .*{message}"):
        eval(call, {"x": x, "np": np, **vars(nn)})


@pytest.mark.parametrize(
    "call",
    [
        "embedding(x(2), x(3, 2))",
        "cross_entropy(x(4, 3), x(4))",
        "cross_entropy(x(4, 3), x(4, 3, dtype=int))",
        "conv2d(x(1, 1, 4, 4), x(1, 1, 2, 2), stride=1.5)",
        "sigmoid(x(2, dtype=complex))",
        "softmax(x(2, 2), 0, axis=0)",
        "linear(x(2), None)",
        "mse_loss(x(2), None)",
        "scaled_dot_product_attention(x(3, 4), None, x(5, 2))",
        "batch_norm(x(2, 3), None, None, training=True, momentum=None)",
        "scaled_dot_product_attention(x(3, 4), x(5, 4), x(5, 2), x(3, 5, dtype=int))",
    ],
)
def test_a_wrong_type_is_a_type_error(call):
    with pytest.raises(TypeError, match=f"^{call.partition('(')[0]}: "):
        eval(call, {"x": x, **vars(nn)})


@pytest.mark.parametrize("stray", [5, -1])
def test_a_stray_index_raises_at_once_from_the_host_and_at_the_read_from_the_daemon(provider, stray):
    indices, table = np.array([0, stray, 4]), vf.asarray(normal(5, 5))
    for call in (lambda each, w: nn.embedding(each, w).sum(), lambda each, w: nn.cross_entropy(w[:3], each)):
        with pytest.raises(IndexError, match=f"index {stray} is out of bounds .* size 5"):
            call(indices, table)
        resident = vf.asarray(indices)
        for result in (call(resident, table), vf.grad(call, argnums=1)(resident, table)):
            with pytest.raises(IndexError, match=f"index {stray} is out of bounds .* size 5"):
                result.numpy()


@on_cpu
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64])
def test_labels_of_any_integer_dtype(provider, dtype):
    logits, labels = normal(4, 300), np.array([3, 255, 0, 7], dtype)
    for given in (labels, vf.asarray(labels), labels.tolist()):
        assert_within(nn.cross_entropy(logits, given), layers.cross_entropy(wide(logits), labels), 1e-5)


@on_cpu
def test_ignored_labels_pass_the_check_and_masked_classes_stay_finite(provider):
    logits, labels = np.float32([[0, -np.inf, 0], [1, 2, 3]]), vf.asarray([2, -100])
    loss, gradient = vf.value_and_grad(lambda z: nn.cross_entropy(z, labels))(vf.asarray(logits))
    assert_within(loss, np.log(2), 1e-7)
    assert_within(gradient, [[0.5, 0, -0.5], [0, 0, 0]], 1e-7)


@on_cpu
def test_the_padding_row_gets_no_gradient(provider):
    gradient = vf.grad(lambda w: nn.embedding([2, 0, 2, 1, 0], w, padding_idx=-1).sum())(vf.ones((3, 2)))
    assert_same(gradient, np.float32([[2, 2], [1, 1], [0, 0]]))


@on_cpu
def test_kinks_and_ties_go_as_in_pytorch(provider):
    assert_same(vf.grad(lambda v: nn.relu(v).sum())(vf.asarray([-1.0, 0, 1])), np.float32([0, 0, 1]))
    assert_same(nn.relu([np.nan, -2.0]), np.float32([np.nan, 0]))
    flat = vf.full((1, 2, 3), -np.inf)
    assert_same(nn.max_pool2d(flat, 2, 2, 1, return_indices=True)[1], np.array([[[0, 1], [3, 4]]]))
    assert_same(vf.grad(lambda v: nn.max_pool2d(v, 2, 1).sum())(vf.ones((1, 2, 3))), np.float32([[[1, 1, 0], [0] * 3]]))


@on_cpu
def test_choosing_elements_keeps_integers(provider):
    pixels = whole(1, 2, 5, 6, dtype=np.int8)
    assert_same(nn.max_pool2d(pixels, 3, 2, 1), layers.max_pool2d(wide(pixels), 3, 2, 1).astype(np.int8))
    assert_same(nn.interpolate(pixels, scale_factor=2), pixels.repeat(2, 2).repeat(2, 3))
    assert_within(nn.avg_pool2d(pixels, 2), layers.avg_pool2d(wide(pixels), 2), 0)


@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (5, 1, 2)])
def test_the_largest_of_bools_is_any(provider, window):
    mask = normal(2, 6, 7) > 1
    pooled, places = nn.max_pool2d(mask, *window, return_indices=True)
    assert_same(nn.relu(pooled), layers.max_pool2d(wide(mask)[None], *window)[0] > 0)
    assert_same(places, nn.max_pool2d(wide(mask), *window, return_indices=True)[1])


@on_cpu
def test_interpolation_keeps_an_infinity_and_its_neighbours(provider):
    x = np.float32([[[-np.inf, 1, np.inf]]])
    y = nn.interpolate(x, 5, mode="linear", align_corners=True)
    assert_same(y, np.float32([[[-np.inf, -np.inf, 1, np.inf, np.inf]]]))


@on_cpu
@pytest.mark.parametrize("layer", [nn.relu, nn.silu, nn.dropout])
def test_a_write_in_place_reaches_a_numpy_array_or_raises(provider, layer):
    x = normal(50)
    assert_same(layer(x, inplace=True), x)
    assert (x != normal(50)).any()
    with pytest.raises(TypeError, match="leave out inplace"):
        layer([1.0, -1.0], inplace=True)


@on_cpu
def test_batch_norm_returns_new_running_statistics_with_channels_anywhere(provider):
    images, mean, var = normal(8, 5, 3) * 2 + 1, normal(3), abs(normal(3))
    y, new_mean, new_var = nn.batch_norm(images, mean, var, training=True, momentum=0.25, axis=-1)
    assert_within(y, layers.batch_norm(wide(images).swapaxes(1, 2), 0, 0, training=True).swapaxes(1, 2), 2e-6)
    assert_within(new_mean, 0.75 * mean + 0.25 * wide(images).mean((0, 1)), 1e-6)
    assert_within(new_var, 0.75 * var + 0.25 * wide(images).var((0, 1), ddof=1), 1e-6)
    assert_within(nn.batch_norm(images, mean, var, axis=2), (wide(images) - mean) / np.sqrt(wide(var) + 1e-5), 1e-5)


@on_cpu
def test_running_statistics_do_not_keep_earlier_batches_resident(provider):
    statistics, figures = (vf.zeros(3), vf.ones(3)), []
    for _ in range(6):
        y, *statistics = nn.batch_norm(vf.asarray(normal(50, 3)), *statistics, training=True)
        y.numpy()
        figures.append([vf.stats()[key] for key in ("resident_bytes", "plans_received")])
    assert figures[-1][0] <= figures[3][0]
    assert figures[-1][1] == figures[3][1]


@on_cpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_python_number_as_target_takes_the_inputs_dtype(provider, dtype):
    for loss in (nn.mse_loss, vf.jit(nn.mse_loss)):
        assert_same(loss(vf.ones(3, dtype), 3), dtype(4))
    assert float(nn.mse_loss(vf.zeros(1, np.float64), 0.1)) == 0.1**2


def test_dropout_draws_its_share_and_its_gradient_has_the_same_mask(provider):
    def total(v):
        y = nn.dropout(v, 0.25, rng=vf.random.default_rng(0))
        return y.sum(), y

    gradient, y = read(provider, *vf.grad(total, has_aux=True)(vf.ones(40000)))
    assert_same(gradient, y)
    assert_within(np.unique(y), [0, 4 / 3], 2e-7)
    assert abs((y == 0).mean() - 0.25) < 0.01


@on_cpu
def test_dropout_at_its_ends_and_under_jit(provider):
    ones = vf.ones(100)
    assert_same(nn.dropout(ones, 0), np.ones(100, np.float32))
    assert_same(nn.dropout(ones, 1), np.zeros(100, np.float32))
    assert_same(nn.dropout(ones, training=False), np.ones(100, np.float32))
    dropped = vf.jit(lambda v, p: nn.dropout(v, p))
    assert (dropped(ones, 0.5).numpy() != dropped(ones, 0.5).numpy()).any()
    assert set(dropped(ones, 0.75).tolist()) == {0, 4}
    with pytest.raises(ValueError, match="between 0 and 1"):
        dropped(ones, 1.5)
    weights = nn.scaled_dot_product_attention(vf.zeros((50, 2)), vf.zeros((4, 2)), vf.eye(4), dropout_p=0.5)
    assert set(weights.ravel().tolist()) == {0, 0.5}


@on_cpu
@pytest.mark.parametrize("name", ["relu", "silu"])
def test_inplace_writes_through(provider, name):
    values = vf.asarray(start := normal(2, 3))
    getattr(nn, name)(values[0], inplace=True)
    assert_within(values, [getattr(layers, name)(wide(start[0])), start[1]], 1e-6)


@on_cpu
@pytest.mark.parametrize(
    "layer",
    [
        lambda v: nn.softmax(v, -1),
        lambda v: nn.log_softmax(v, 1),
        lambda v: nn.silu(nn.layer_norm(v, 4)),
        lambda v: nn.conv2d(v, v[:, :, :2, :3], stride=2, padding=1),
        lambda v: nn.max_pool2d(nn.relu(v), 3, 1, 1) + nn.avg_pool2d(v, 3, 1, 1),
    ],
)
def test_second_derivatives(provider, layer):
    at, direction = wide(normal(2, 3, 4, 4)), wide(normal(2, 3, 4, 4, seed=1))
    first = vf.grad(lambda v: vf.sin(layer(v)).sum())
    expected = (first(vf.asarray(at + 1e-6 * direction)) - first(vf.asarray(at - 1e-6 * direction))).numpy() / 2e-6
    second = vf.grad(lambda v: (first(v) * direction).sum())(vf.asarray(at))
    assert_within(second, expected, 1e-7 * abs(expected).max(), np.float64)

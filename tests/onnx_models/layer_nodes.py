"""Random nodes for the operators of layers. A case takes a `Draw`, and gives a `Node`."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

MICROSOFT = "com.microsoft."
CASES = {}


class Node(NamedTuple):
    inputs: list
    attributes: dict
    outputs: int = 1


def node(*inputs, outputs=1, **attributes):
    return Node(list(inputs), {key: value for key, value in attributes.items() if value is not None}, outputs)


def feeds_of(node):
    return {f"x{number}": np.asarray(each) for number, each in enumerate(node.inputs) if each is not None}


def model_of(name, opset, node, other):
    """The lengths in which the inputs of the two nodes differ are left free."""
    feeds, others = feeds_of(node), feeds_of(other)
    shapes = {
        key: [n if n == m else None for n, m in zip(each.shape, others[key].shape, strict=True)]
        for key, each in feeds.items()
    }
    names = ["" if each is None else f"x{number}" for number, each in enumerate(node.inputs)]
    names = names[: names.index(list(feeds)[-1]) + 1]
    # ONNX Runtime leaves the statistics of the skip norms unwritten.
    outputs = ["" if "Skip" in name and number in (1, 2) else f"y{number}" for number in range(node.outputs)]
    domain, _, op_type = name.rpartition(".")
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, domain=domain, **node.attributes)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(each.dtype), shapes[key])
            for key, each in feeds.items()
        ],
        [onnx.ValueInfoProto(name=each) for each in outputs if each],
    )
    opsets = (
        [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)] if domain else [helper.make_opsetid("", opset)]
    )
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def case(names, *opsets):
    def register(function):
        CASES.update({(name, opset): function for name in names.split() for opset in opsets or [1]})
        return function

    return register


class Draw:
    """The random choices of one case. `length` is in none of its attributes, so one model serves for any."""

    def __init__(self, name, opset, seed, length):
        self.name, self.opset, self.length = name.removeprefix(MICROSOFT), opset, length
        self._choices, self._values = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])

    def int(self, low, high):
        return int(self._choices.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def maybe(self, value):
        return self.pick(value, None)

    def since(self, opset, value):
        return value if self.opset >= opset else None

    def x(self, *shape):
        return self._values.standard_normal(shape, np.float32)

    def positive(self, *shape):
        return np.asarray(self._values.uniform(0.5, 2, shape), np.float32)

    def scale(self, *shape, near=-5):
        """Powers of two, so that both sides round the same quotients."""
        return np.asarray(2.0 ** self.whole(near - 1, near + 1, *shape), np.float32)

    def whole(self, low, high, *shape, dtype=np.int32):
        return np.asarray(self._values.integers(low, high + 1, shape), dtype)

    def bytes(self, dtype, *shape):
        return self.whole(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def image(self, rank):
        return [*self.ints(5, 7, rank - 1), self.length]

    def window(self, rank, dilates=True):
        taps, auto_pad = self.ints(1, 3, rank), self.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
        same = auto_pad not in (None, "VALID")
        return {
            "kernel_shape": taps,
            "strides": [self.int(1, n if same else 3) for n in taps],
            "auto_pad": auto_pad,
            "pads": None if auto_pad else [self.int(0, n - 1) for n in taps * 2],
            "dilations": self.ints(1, 2, rank) if dilates and not same else None,
        }


case("Relu Sigmoid Tanh Softplus Softsign Selu", 7, 22)(lambda d: node(d.x(3, d.length) * 9))
case("Elu LeakyRelu HardSigmoid Celu ThresholdedRelu", 12)(lambda d: node(d.x(d.length) * 3, alpha=d.maybe(0.7)))
case("HardSwish Mish com.microsoft.Gelu com.microsoft.QuickGelu", 18)(lambda d: node(d.x(2, d.length) * 4))
case("Swish", 24)(lambda d: node(d.x(d.length) * 3, alpha=d.maybe(0.7)))
case("Gelu", 20)(lambda d: node(d.x(d.length) * 3, approximate=d.maybe("tanh")))
case("Shrink", 9)(lambda d: node(d.x(d.length), bias=d.maybe(0.25), lambd=d.maybe(1.0)))
case("PRelu", 7, 16)(lambda d: node(d.x(2, 3, d.length), d.x(*d.pick((1,), (3, 1), (2, 1, 1)))))
case("com.microsoft.BiasGelu com.microsoft.FastGelu")(lambda d: node(d.x(2, d.length, 4), d.x(4)))
case("Softmax LogSoftmax Hardmax", 7, 11, 13)(lambda d: node(d.x(2, d.length, 4) * 5, axis=d.maybe(d.int(-3, 2))))
case("Dropout", 7, 10, 13)(lambda d: node(d.x(2, d.length)))
case("GlobalAveragePool GlobalMaxPool GlobalLpPool", 7)(lambda d: node(d.x(2, 3, *d.image(d.int(1, 3)))))
case("InstanceNormalization", 7)(lambda d: node(d.x(2, 3, *d.image(d.int(1, 3))), d.x(3), d.x(3), epsilon=0.1))
case("GroupNormalization", 21)(lambda d: node(d.x(2, 6, d.length), d.x(6), d.x(6), num_groups=d.pick(1, 2, 6)))
case("LpNormalization", 7)(lambda d: node(d.x(2, d.length, 3), axis=d.int(-3, 2), p=d.int(1, 2)))
case("MeanVarianceNormalization", 9, 13)(lambda d: node(d.x(2, 3, 4, d.length), axes=d.maybe([2, 3])))
case("LRN", 7)(lambda d: node(d.x(2, 6, 2, d.length), size=d.pick(1, 3, 5, 19), alpha=0.3, beta=d.maybe(0.5)))
case("DynamicQuantizeLinear", 11)(lambda d: node((d.x(3, d.length) + d.pick(-9, 0, 9)) * d.pick(0, 1, 1), outputs=3))


@case("MatMul", 7, 13)
def _(d):
    return node(d.x(*d.pick((), (d.length,), (2, 1, d.length)), 4), d.x(*d.pick((4,), (4, 3), (3, 4, 2))))


@case("Gemm", 7, 13)
def _(d):
    flips, c = d.ints(0, 1, 2), d.x(*d.pick((), (3,), (1, 3), (d.length, 1), (d.length, 3)))
    a, b = (each.T if flip else each for each, flip in zip((d.x(d.length, 4), d.x(4, 3)), flips, strict=True))
    return node(a, b, c, transA=flips[0], transB=flips[1], alpha=d.maybe(0.5), beta=d.pick(None, None, 0.0, 2.0))


@case("com.microsoft.FusedMatMul")
def _(d):
    flips, moves = d.ints(0, 1, 2), d.ints(0, 1, 2)
    pair = (
        each.mT if flip else each for each, flip in zip((d.x(2, 3, d.length, 4), d.x(2, 3, 4, 5)), flips, strict=True)
    )
    a, b = (np.moveaxis(each, -2, 0) if move else each for each, move in zip(pair, moves, strict=True))
    return node(a, b, alpha=d.maybe(0.5), transA=flips[0], transB=flips[1], transBatchA=moves[0], transBatchB=moves[1])


@case("BatchNormalization", 7, 9, 15)
def _(d):
    spatial, training = d.int(0, 1) if d.opset == 7 else None, d.since(14, d.int(0, 1))
    own = (3, 4) if spatial == 0 else (3,)
    inputs = d.x(d.length, 3, 4), d.x(*own), d.x(*own), d.x(*own), d.positive(*own)
    return node(*inputs, spatial=spatial, training_mode=training, outputs=3 if training else 1)


@case("LayerNormalization", 11, 17)
@case("SimplifiedLayerNormalization", 14)
@case("RMSNormalization", 23)
def _(d):
    x, axis, has_mean = d.x(d.length, 3, 4) + 1, d.pick(1, -1), d.name == "LayerNormalization"
    bias = d.maybe(d.x(*x.shape[axis:])) if has_mean else None
    return node(x, d.x(*x.shape[axis:]), bias, axis=axis, epsilon=d.maybe(0.1), outputs=d.int(1, 3) if has_mean else 1)


@case("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization")
def _(d):
    optional = [d.maybe(d.x(8)) for _ in range(1 if "Simplified" in d.name else 2)]
    skip = d.x(*d.pick((2,), (1,), ()), d.length, 8)
    return node(d.x(2, d.length, 8), skip, d.x(8), *optional, epsilon=d.maybe(0.1), outputs=d.pick(1, 4))


@case("com.microsoft.EmbedLayerNormalization")
def _(d):
    segment_ids, segments = d.pick((None, None), (d.whole(0, 1, 2, d.length), d.x(2, 8)))
    mask = d.maybe((np.arange(d.length) < np.array([[3], [99]])).astype(np.int32))
    tables, positions = (d.x(9, 8), d.x(20, 8), segments), d.maybe(d.whole(0, 19, d.pick(1, 2), d.length))
    return node(d.whole(0, 8, 2, d.length), segment_ids, *tables, d.x(8), d.x(8), mask, positions, outputs=d.int(2, 3))


@case("com.microsoft.QEmbedLayerNormalization")
def _(d):
    dtype, has_segments = d.pick("u1", "i1"), d.int(0, 1)
    mask = d.maybe((np.arange(d.length) < np.array([[3], [99]])).astype(np.int32))
    weights = [d.bytes(dtype, *shape) for shape in ((9, 8), (20, 8), (2, 8), (8,), (8,))]
    scales, zero_points = [d.positive() / 64 for _ in weights], [d.bytes(dtype) for _ in weights]
    if not has_segments:
        weights[2] = scales[2] = zero_points[2] = None
    ids = d.whole(0, 8, 2, d.length), d.whole(0, 1, 2, d.length) if has_segments else None
    return node(*ids, *weights, mask, *scales, *zero_points, outputs=2)


@case("Conv", 7, 11, 22)
def _(d):
    rank, group = d.int(1, 3), d.int(1, 2)
    window = d.window(rank)
    x, w = d.x(2, 2 * group, *d.image(rank)), d.x(3 * group, 2, *window["kernel_shape"])
    return node(x, w, d.maybe(d.x(3 * group)), group=group, **window)


@case("com.microsoft.FusedConv")
def _(d):
    name, parameters = d.pick(("Relu", None), ("Clip", [0.0, 1.5]), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4]))
    inputs = d.x(2, 2, 5, d.length), d.x(3, 2, 3, 3), d.x(3), d.maybe(d.x(2, 3, 5, d.length))
    return node(*inputs, pads=[1] * 4, activation=name, activation_params=parameters)


@case("com.microsoft.FusedGemm")
def _(d):
    name, parameters = d.pick(
        ("Relu", {}), ("Tanh", {}), ("LeakyRelu", {"activation_alpha": 0.2}),
        ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.4}),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 1.2}),
    )  # fmt: skip
    return node(d.x(d.length, 4), d.x(3, 4), d.x(3), transB=1, alpha=d.maybe(0.5), activation=name, **parameters)


@case("ConvTranspose", 7, 11, 22)
def _(d):
    rank, group = d.int(1, 3), d.int(1, 2)
    window = d.window(rank)
    x, w = d.x(2, 2 * group, *d.image(rank)), d.x(2 * group, 3, *window["kernel_shape"])
    extra = None if window["auto_pad"] else d.maybe([d.int(0, n - 1) for n in window["strides"]])
    return node(x, w, d.maybe(d.x(3 * group)), group=group, output_padding=extra, **window)


@case("MaxPool", 7, 8, 12)
@case("AveragePool", 7, 11, 19)
@case("LpPool", 7, 18)
def _(d):
    rank, (ceils, dilates) = d.int(1, 3), {"MaxPool": (10, 10), "AveragePool": (10, 19), "LpPool": (18, 18)}[d.name]
    window = d.window(rank, d.opset >= dilates) | {"ceil_mode": d.since(ceils, d.int(0, 1))}
    if d.name == "MaxPool" and d.opset >= 8:
        window |= {"storage_order": d.int(0, 1), "outputs": d.int(1, 2)}
    elif d.name == "AveragePool":
        window["count_include_pad"] = 0 if window["dilations"] and window["ceil_mode"] else d.int(0, 1)
    return node(d.x(2, 2, *d.image(rank)), **window, p=d.int(1, 3) if d.name == "LpPool" else None)


@case("MaxUnpool", 9, 11)
def _(d):
    indices = (np.arange(6 * d.length) * 4 + d.whole(0, 3, 6 * d.length)).reshape(1, 2, 3, d.length)
    return node(d.x(*indices.shape), indices, kernel_shape=[2, 2], strides=[2, 2])


@case("Col2Im", 18)
def _(d):
    rank = 2  # with three axes and uneven pads, ONNX Runtime departs from ONNX's reference
    image, taps = np.array(d.image(rank)), np.array(d.ints(1, 3, rank))
    strides, gaps, pads = d.ints(1, 3, rank), d.ints(1, 2, rank), d.ints(0, 2, 2 * rank)
    outputs = (image + pads[:rank] + pads[rank:] - (taps - 1) * gaps - 1) // strides + 1
    return node(d.x(2, 2 * taps.prod(), outputs.prod()), image, taps, strides=strides, dilations=gaps, pads=pads)


@case("Upsample", 7, 9)
@case("Resize", 10)
def _(d):
    scales = [1.0, 1.0, *(d.pick(2.0, 1.5, 3.3, *([0.6, 0.5] if d.name == "Resize" else [])) for _ in range(2))]
    x, mode = d.x(1, 2, 5, d.length), d.pick("nearest", "linear")
    return node(x, scales=scales, mode=mode) if d.opset == 7 else node(x, np.float32(scales), mode=mode)


@case("Resize", 11, 13, 19)
def _(d):
    x, mode, none = d.x(1, 2, 7, d.length), d.pick("nearest", "linear", "cubic"), np.float32([])
    coordinates = d.pick(
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
        d.since(19, "half_pixel_symmetric"),
    )  # fmt: skip
    crops = coordinates == "tf_crop_and_resize"
    roi = np.float32([0, 0, 0.21, -0.23, 1, 1, 0.83, 1.13]) if crops else none
    scales = np.float32([1, 1, d.pick(2, 3, 0.6, 1.7), d.pick(2, 0.5, 0.3, 2.5)])
    target = d.pick(*[(scales,)] * (not crops), (none, np.array([1, 2, d.pick(1, 3, 14, 10), d.pick(2, 4, 17)])))
    if d.opset >= 13:
        roi, target = roi if crops else None, [each if each.size else None for each in target]
    return node(
        x, roi, *target, mode=mode, coordinate_transformation_mode=coordinates, extrapolation_value=7.0,
        nearest_mode=d.pick(None, "round_prefer_ceil", "floor", "ceil"), cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.int(0, 1) if mode == "cubic" else None,
        antialias=d.since(18, d.int(0, 1)) if mode != "nearest" and coordinates == "half_pixel" else None,
    )  # fmt: skip


@case("QuantizeLinear DequantizeLinear", 10, 13, 21)
@case("com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear")
def _(d):
    dtype = d.pick("u1", "i1", *(["u2", "i2"] if d.opset >= 21 else []))
    shape, block_size = d.pick(
        *[((), None), ((5,), None), ((2, 3, d.length), 2)][: 1 + (d.opset > 10) + (d.opset > 13)]
    )
    x = d.x(2, 5, d.length) * 3 if d.name == "QuantizeLinear" else d.bytes(dtype, 2, 5, d.length)
    return node(x, d.scale(*shape), d.maybe(d.bytes(dtype, *shape)), block_size=block_size)


def _integer_product(d):
    """`a`, `b` and their zero points. The longest sums pass what float32 holds."""
    k, columns = d.pick(5, 300, 2500), d.pick((), (3,))
    return d.whole(200, 255, 2, d.length, k, dtype="u1"), d.bytes("u1", k, 3), d.bytes("u1"), d.bytes("u1", *columns)


@case("MatMulInteger", 10)
def _(d):
    a, b, *zero_points = _integer_product(d)
    return node(a, b, *map(d.maybe, zero_points))


@case("QLinearMatMul", 10, 21)
def _(d):
    a, b, a_zero, b_zero = _integer_product(d)
    return node(a, d.scale(), a_zero, b, d.scale(*b_zero.shape), b_zero, d.scale(near=4), d.bytes("u1"))


@case("com.microsoft.MatMulIntegerToFloat com.microsoft.DynamicQuantizeMatMul")
def _(d):
    a, b, a_zero, b_zero = _integer_product(d)
    if d.name == "DynamicQuantizeMatMul":
        return node(d.x(*a.shape), b, d.scale(*b_zero.shape), b_zero, d.maybe(d.x(3)))
    return node(a, b, d.scale(), d.scale(*b_zero.shape), a_zero, b_zero, d.maybe(d.x(3)))


@case("com.microsoft.QGemm")
def _(d):
    (a, b, a_zero, b_zero), flip = _integer_product(d), d.int(0, 1)
    factors = a[0], d.scale(), a_zero, b.T if flip else b, d.scale(*b_zero.shape), b_zero
    result = d.pick((), (d.scale(near=4), d.bytes("u1")))
    return node(*factors, d.maybe(d.whole(-9999, 9999, 3)), *result, transB=flip, alpha=d.maybe(0.5))


@case("ConvInteger QLinearConv", 10)
def _(d):
    rank, group, depth = d.int(1, 2), d.int(1, 2), d.pick(2, 150, 1500)
    window = d.window(rank)
    x = d.whole(200, 255, 1, depth * group, *d.image(rank), dtype="u1")
    w, zeros = d.bytes("u1", 2 * group, depth, *window["kernel_shape"]), (d.bytes("u1"), d.bytes("u1"))
    if d.name == "ConvInteger":
        return node(x, w, *map(d.maybe, zeros), group=group, **window)
    factors = x, d.scale(), zeros[0], w, d.scale(*d.pick((), (2 * group,))), zeros[1]
    bias = d.maybe(d.whole(-9999, 9999, 2 * group))
    return node(*factors, d.scale(near=4), d.bytes("u1"), bias, group=group, **window)


@case("com.microsoft.QLinearAdd com.microsoft.QLinearMul com.microsoft.QLinearConcat com.microsoft.QLinearSigmoid")
@case("com.microsoft.QLinearLeakyRelu com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool")
def _(d):
    dtype = d.pick("u1", "i1")
    a, b = ([d.bytes(dtype, 2, 3, 4, d.length), d.positive() / 64, d.bytes(dtype)] for _ in range(2))
    y = d.positive() / 64, d.bytes(dtype)
    if d.name == "QLinearConcat":
        return node(*y, *a, *b, axis=d.int(0, 3))
    taps = [3, 3] if d.name == "QLinearAveragePool" else None
    return node(*a, *(b if d.name in ("QLinearAdd", "QLinearMul") else ()), *y, kernel_shape=taps)


@case("com.microsoft.QLinearSoftmax")
def _(d):
    dtype = d.pick("u1", "i1")
    x, zero_point = d.bytes(dtype, 2, 3, d.length), np.array(np.iinfo(dtype).min, dtype)
    y_scale = np.float32(d.pick(1 / 256, 1 / 255, 0.0071))
    return node(x, d.positive() / 64, d.bytes(dtype), y_scale, zero_point, axis=d.int(-1, 1), opset=d.pick(11, 13))


@case("com.microsoft.QLinearWhere")
def _(d):
    dtype = d.pick("u1", "i1")
    a, b = ([d.bytes(dtype, *shape), d.positive() / 64, d.bytes(dtype)] for shape in ((3, d.length), (d.length,)))
    return node(d.x(3, d.length) > 0, *a, *b, d.positive() / 64, d.bytes(dtype))


@case("com.microsoft.MatMulNBits")
def _(d):
    k, bits, block_size = d.pick(32, 40, 96), d.pick(2, 4, 4, 8), d.pick(16, 32)
    blocks = math.ceil(k / block_size)
    zeros = d.pick(None, d.bytes("u1", 5, math.ceil(blocks * bits / 8)), d.x(5, blocks) if bits == 4 else None)
    inputs = d.x(2, d.length, k), d.bytes("u1", 5, blocks, block_size * bits // 8), d.x(5, blocks), zeros
    # ONNX Runtime misreads packed zero points beside `g_idx`, even if that changes no element's block.
    takes_groups = bits == 4 and k != 40 and (zeros is None or zeros.dtype.kind == "f")
    groups = d.maybe(d.whole(0, blocks - 1, k)) if takes_groups else None
    return node(*inputs, groups, d.maybe(d.x(5)), K=k, N=5, bits=bits, block_size=block_size)


@case("com.microsoft.GatherBlockQuantized")
def _(d):
    width, bits = d.pick(32, 40, 48), d.pick(2, 4, 8)
    blocks = math.ceil(width / 16)
    table, zeros = d.bytes("u1", 7, width * bits // 8), d.maybe(d.bytes("u1", 7, math.ceil(blocks * bits / 8)))
    return node(table, d.whole(-7, 6, 2, d.length, dtype="i8"), d.x(7, blocks), zeros, bits=bits, block_size=16)


@case("Attention", 23)
def _(d):
    shared, past = d.pick(1, 2, 4), d.pick(0, 3)
    mask = d.pick(None, d.x(d.length, d.length + past), d.x(2, 1, d.length, d.length + past) > -2)
    pasts = [d.x(2, shared, past, width) if past else None for width in (8, 6)]
    return node(
        d.x(2, d.length, 32), d.x(2, d.length, 8 * shared), d.x(2, d.length, 6 * shared), mask, *pasts, q_num_heads=4,
        kv_num_heads=shared, is_causal=d.int(0, 1), scale=d.maybe(0.2), softcap=d.maybe(2.0), outputs=3 if past else 1,
    )  # fmt: skip


@case("RotaryEmbedding", 23)
@case("com.microsoft.RotaryEmbedding")
def _(d):
    x, width = d.pick(d.x(2, d.length, 24), d.x(2, 3, d.length, 8)), d.pick(4, 8)
    caches, positions = (d.x(30, width // 2), d.x(30, width // 2)), d.whole(0, 29, 2, d.length, dtype="i8")
    inputs = (*caches, positions) if d.opset > 1 else (d.pick(positions, np.array([4])), *caches)
    return node(x, *inputs, num_heads=3, rotary_embedding_dim=width, interleaved=d.int(0, 1))


def _key_mask(d, total):
    ends, flags = np.int32([total - 2, total]), d.whole(0, 1, 2, d.length, total) | (np.arange(total) == 0)
    return d.pick(None, ends, flags[:, 0], flags)


@case("com.microsoft.Attention com.microsoft.QAttention")
def _(d):
    past = d.maybe(d.x(2, 2, 3, 4, 4))
    total = d.length + (0 if past is None else 4)
    options = {"num_heads": 3, "unidirectional": d.int(0, 1), "outputs": 1 if past is None else 2}
    if d.name == "QAttention":
        factors = d.bytes("u1", 2, d.length, 8), d.bytes("u1", 8, 36), d.x(36), d.scale(near=-7), d.scale(near=-8)
        return node(*factors, _key_mask(d, total), d.bytes("u1"), d.bytes("u1"), past, **options)
    widths = d.maybe([12, 12, 6]) if past is None else None
    weights, bias = d.x(8, sum(widths or [36])) / 2, d.maybe(d.x(d.pick(1, 2), 3, d.length, total))
    inputs = d.x(2, d.length, 8), weights, d.x(weights.shape[1]), _key_mask(d, total), past
    return node(*inputs, bias if past is None else None, qkv_hidden_sizes=widths, scale=d.maybe(0.3), **options)


@case("com.microsoft.MultiHeadAttention")
def _(d):
    q, bias = d.x(2, d.length, 12), d.maybe(d.x(36))
    if d.int(0, 3) == 0:
        return node(q, d.x(2, 3, 5, 4), d.x(2, 3, 5, 4), bias, _key_mask(d, 5), num_heads=3)
    past = d.pick(0, 4)
    masks = _key_mask(d, d.length + past), d.maybe(d.x(1, 3, d.length, d.length + past))
    pasts = [d.x(2, 3, past, 4) if past else None for _ in range(2)]
    return node(
        q, d.x(*q.shape), d.x(*q.shape), bias, *masks, *pasts, num_heads=3, unidirectional=d.int(0, 1),
        scale=d.maybe(0.3), mask_filter_value=d.maybe(-3.0), outputs=3 if past else 1,
    )  # fmt: skip


@case("com.microsoft.GroupQueryAttention")
def _(d):
    # A first prompt, a later one, and the next token of sequences of two lengths.
    length, past, ends = d.pick(
        (d.length, 0, [d.length] * 2), (d.length, 3, [d.length + 3]), (1, d.length, [4, d.length + 1])
    )
    batch, rotates = len(ends), d.int(0, 1)
    parts = [d.x(batch, length, 16 * heads) for heads in (4, 2, 2)]
    parts = d.pick(parts, [np.concatenate(parts, -1), None, None])
    caches = [d.x(30, 8) if rotates else None for _ in range(2)]
    return node(
        *parts, d.x(batch, 2, past, 16), d.x(batch, 2, past, 16), np.int32(ends) - 1, np.int32(past + length), *caches,
        None, d.maybe(d.x(1, 4, length, past + length)), d.maybe(d.x(4)), num_heads=4, kv_num_heads=2,
        do_rotary=rotates, rotary_interleaved=d.int(0, 1), local_window_size=d.maybe(3), softcap=d.maybe(2.0),
        smooth_softmax=d.maybe(1), scale=d.maybe(0.2), outputs=3,
    )  # fmt: skip


@case("RNN GRU LSTM", 7, 14)
def _(d):
    gates, functions, states = {"RNN": (1, 1, 1), "GRU": (3, 2, 1), "LSTM": (4, 3, 2)}[d.name]
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, is_lstm = 1 + (direction == "bidirectional"), d.name == "LSTM"
    inputs = [d.x(d.length, 3, 2), d.x(ways, 4 * gates, 2), d.x(ways, 4 * gates, 4) / 3]
    optional = [d.x(ways, 8 * gates), np.int32([d.length, 2, d.int(0, 1)]), *(d.x(ways, 3, 4) for _ in range(states))]
    options = d.pick({}, {
        "activations": ["HardSigmoid", "Softsign", "Tanh"][:functions] * ways, "activation_alpha": [0.3] * ways,
        "activation_beta": [0.4] * ways,
    })  # fmt: skip
    return node(
        *inputs, *map(d.maybe, optional), d.maybe(d.x(ways, 12)) if is_lstm else None, hidden_size=4,
        direction=direction, clip=d.maybe(0.9), input_forget=d.int(0, 1) if is_lstm else None,
        linear_before_reset=d.int(0, 1) if d.name == "GRU" else None, outputs=d.int(1, 1 + states), **options,
    )  # fmt: skip


@case("com.microsoft.DynamicQuantizeLSTM")
def _(d):
    direction = d.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    own = d.pick((ways,), (ways, 16))
    w, r = (d.bytes("i1", ways, width, 16) // 2 for width in (2, 4))  # or ONNX Runtime's sums saturate without VNNI
    optional = d.x(ways, 32), None, d.x(ways, 3, 4), d.x(ways, 3, 4), d.x(ways, 12)
    steps = [each for _ in (w, r) for each in (d.positive(*own) / 128, np.zeros(own, "i1"))]
    inputs = d.x(d.length, 3, 2), w, r, *map(d.maybe, optional), *steps
    return node(*inputs, hidden_size=4, direction=direction, outputs=3)


@case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 13)
def _(d):
    rest = d.ints(2, 3, d.int(0, 2))
    inputs = d.x(d.length, 4, *rest), d.whole(0, 3, d.length, *rest, dtype="i8"), d.maybe(d.positive(4))
    return node(*inputs, reduction=d.pick("none", "sum", "mean"), ignore_index=d.maybe(1))


@case("GridSample", 16, 20)
def _(d):
    rank, prefix = (2, "bi") if d.opset == 16 else (d.int(2, 3), "")
    mode = d.pick("nearest", prefix + "linear", prefix + "cubic" if rank == 2 else None)
    x, grid = d.x(2, 2, *d.image(rank)), d.x(2, *d.ints(2, 4, rank), rank) * 1.5
    return node(x, grid, mode=mode, padding_mode=d.pick("zeros", "border", "reflection"), align_corners=d.int(0, 1))


@case("DeformConv", 19)
def _(d):
    group, offset_group, size = d.int(1, 2), d.int(1, 2), (2, d.length)
    inputs = d.x(2, 4, 5, d.length), d.x(6, 4 // group, 2, 3), d.x(2, 12 * offset_group, *size), d.maybe(d.x(6))
    return node(
        *inputs, d.maybe(d.x(2, 6 * offset_group, *size)), group=group, offset_group=offset_group, pads=[0, 2, 0, 0],
        strides=[2, 1], dilations=[2, 1],
    )  # fmt: skip


@case("RoiAlign", 10, 16)
@case("MaxRoiPool", 7)
def _(d):
    x, starts, images = d.x(2, 3, 9, 8), d.x(d.length, 2) * 3 + 2, d.whole(0, 1, d.length, dtype="i8")
    rois, scale = np.hstack([starts, starts + d.positive(d.length, 2) ** 4]), d.maybe(0.5)
    if d.name == "MaxRoiPool":
        return node(x, np.hstack([images[:, None], rois], dtype="f4"), pooled_shape=[2, 4], spatial_scale=scale)
    ratio = d.int(0, 2)
    return node(
        x, rois, images, output_height=2, output_width=3, sampling_ratio=ratio, spatial_scale=scale,
        mode=d.maybe("max") if ratio else None,
        coordinate_transformation_mode=d.since(16, d.maybe("output_half_pixel")),
    )  # fmt: skip

"""Random nodes for the operators on tensors.

A case gives the leading inputs by position and the rest by name. A name becomes an attribute or an input, whichever the
operator's version has, and is dropped if it has neither.
"""

import math

import numpy as np

SPECIALS = [0.0, -0.0, 0.5, -1.5, 2.5, 1.0, -1.0, np.inf, -np.inf, np.nan]
INT64 = np.iinfo(np.int64)


class Draw:
    """The random choices of one case. `shape` is that of its main input, and `axis` one of its axes."""

    def __init__(self, rng, opset, dtype):
        self.rng, self.opset, self.dtype = rng, opset, np.dtype(dtype)
        self.shape = self.lengths(self.int(1, 4))
        self.rank = len(self.shape)
        self.axis = self.signed(self.int(0, self.rank - 1), self.rank)
        self.n = self.shape[self.axis]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, shape):
        return np.asarray(self.rng.integers(low, np.add(high, 1), shape))

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def flag(self):
        return self.int(0, 1)

    def lengths(self, rank):
        return tuple(self.ints(1, 5, rank).tolist())

    def signed(self, axis, rank):
        return axis - rank * (self.opset >= 11 and self.flag())

    def axes(self, rank=None, count=None):
        rank = rank or self.rank
        return [self.signed(int(axis), rank) for axis in self.rng.permutation(rank)[: count or self.int(1, rank)]]

    def any_shape(self):
        """Also without axes or elements."""
        return self.pick(self.shape, self.shape, self.shape, (), self.with_axis(0))

    def with_axis(self, n):
        return tuple(n if axis == self.axis % self.rank else each for axis, each in enumerate(self.shape))

    def narrower(self):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick(n, n, 1) for n in self.shape[self.int(0, self.rank) :])

    def x(self, shape=None, low=-6, high=6, dtype=None):
        """Quarters, so that there are ties and short sums are exact."""
        shape, dtype = self.shape if shape is None else shape, np.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            return np.asarray(self.ints(4 * low, 4 * high, shape) / 4, dtype)
        return self.ints(0 if dtype.kind in "bu" else low, 1 if dtype.kind == "b" else high, shape).astype(dtype)

    def wild(self, shape=None):
        """With infinities and NaN, or over the whole range of integers."""
        x = self.x(shape)
        if x.dtype.kind in "iu":
            other = self.rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, x.shape, x.dtype)
        else:
            other = self.rng.choice(SPECIALS, x.shape)
        return np.where(self.rng.random(x.shape) < 0.3, other, x).astype(x.dtype)

    def divisor(self):
        x = self.x(self.narrower())
        return np.where(x == 0, 3, x).astype(x.dtype)

    def indices(self, n, shape):
        return self.ints(-np.asarray(n) * (self.opset >= 11), np.subtract(n, 1), shape)

    def sequence(self):
        return [self.x(self.with_axis(self.int(1, 3))) for _ in range(3)]


def node(*inputs, outputs=1, **named):
    return inputs, outputs, named


def _slice(d):
    axes = d.axes()
    starts, ends = d.ints(-7, 7, (2, len(axes))).tolist()
    steps = [d.pick(1, 1, 2, -1, -3) for _ in axes]
    ends = [d.pick(end, INT64.min if step < 0 else INT64.max) for end, step in zip(ends, steps, strict=True)]
    return node(d.x(), starts=starts, ends=ends, axes=d.pick(axes, None), steps=steps)


def _split(d):
    lengths = d.ints(0, 3, 3).tolist()
    if d.flag():
        return node(d.x(d.with_axis(sum(lengths))), outputs=3, axis=d.axis, split=lengths)
    return node(d.x(d.with_axis(d.pick(6, 7, 8) if d.opset >= 18 else 6)), outputs=3, axis=d.axis, num_outputs=3)


def _pad(d):
    mode = d.pick("constant", "edge", "reflect", *["wrap"] * (d.opset >= 19))
    axes = d.axes() if d.opset >= 18 else range(d.rank)
    pads = d.ints(-1, 2 if mode == "reflect" else 7, 2 * len(axes)).tolist()
    x = d.x(tuple(n + 4 for n in d.shape[:2]) + (5,) * (d.rank - 2))
    return node(x, pads=pads, mode=mode, value=1.5, constant_value=d.pick(d.x(()), None), axes=list(axes))


def _reshape(d):
    lengths = [d.pick(0, d.shape[0]), *d.pick([-1], [1, -1], [math.prod(d.shape[1:])])]
    return d.pick(node(d.x(), shape=lengths), node(d.x((0, 3)), shape=[3, 0] if d.opset >= 14 else [0, 3], allowzero=1))


def _squeeze(d):
    axes = d.axes(d.rank + 2, 2)
    return node(np.expand_dims(d.x(), axes), axes=d.pick(axes, axes[:1], None))


def _reduce(low, high, *, may_be_empty=True):
    def case(d):
        x = d.x(d.pick(d.shape, d.shape, d.with_axis(0)) if may_be_empty else d.shape, low, high)
        # On an empty input, ONNX Runtime passes over negative axes.
        axes = [axis if x.size else axis % d.rank for axis in d.axes()]
        return node(x, axes=d.pick(axes, axes, None), keepdims=d.flag(), noop_with_empty_axes=d.flag())

    return case


def _reduction(d):
    return d.pick("none", *["add", "mul"] * (d.opset >= 16), *["max", "min"] * (d.opset >= 18))


def _scatter_elements(d):
    reduction, shape = _reduction(d), [d.int(1, n) for n in d.shape]
    shape[d.axis] = d.n
    indices = d.rng.random(shape).argsort(d.axis) if reduction == "none" else d.indices(d.n, shape)
    return node(d.x(), indices, d.x(shape, -2, 2), axis=d.axis, reduction=reduction)


def _scatter_nd(d):
    reduction, depth = _reduction(d), d.int(1, d.rank)
    distinct = d.rng.permutation(np.argwhere(np.ones(d.shape[:depth])))[:4]
    indices = distinct if reduction == "none" else d.indices(d.shape[:depth], (2, 3, depth))
    return node(d.x(), indices, d.x(indices.shape[:-1] + d.shape[depth:], -2, 2), reduction=reduction)


def _gather_nd(d):
    batch = d.int(0, d.rank - 1) if d.opset >= 12 else 0
    depth = d.int(1, d.rank - batch)
    indices = d.indices(d.shape[batch : batch + depth], (*d.shape[:batch], *d.lengths(d.int(0, 2)), depth))
    return node(d.x(), indices, batch_dims=batch)


def _einsum(d):
    equation, *shapes = d.pick(
        ("bij, bjk -> bik", (2, 3, 4), (2, 4, 5)), ("...ii->...i", (2, 3, 3)), ("ba", (2, 3)), ("i,i", (4,), (4,)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 3, 4, 2)), ("ij,jk,kl->li", (2, 3), (3, 4), (4, 2)), ("ij->", (3, 2)),
    )  # fmt: skip
    return node(*(d.x(shape, -2, 2) for shape in shapes), equation=equation)


def _dft(d):
    onesided, inverse = d.flag(), d.flag()
    x = d.x((2, d.int(2, 9), d.int(2, 9), 1 + inverse if onesided else d.int(1, 2)), -1, 1)
    axis = d.int(1, 2)
    # ONNX Runtime takes the last bin of a one-sided spectrum for the highest, whatever the length.
    length = d.pick(None, np.array(2 * x.shape[axis] + d.int(-2, -1) if onesided and inverse else d.int(2, 9)))
    return node(
        x, dft_length=length, axis=np.array(axis) if d.opset >= 20 else axis, onesided=onesided, inverse=inverse
    )


def _suppression(d):
    return node(
        d.x((2, 20, 4), 0, 3), d.rng.random((2, 3, 20), np.float32), np.array([d.int(0, 9)]),
        np.float32([d.pick(0, 0.25, 0.5)]), np.float32([0.3]), center_point_box=d.flag(),
    )  # fmt: skip


def _ngrams(d):
    return node(
        d.x(d.pick((12,), (3, 9), (2, 1)), 0, 2), mode=d.pick("TF", "IDF", "TFIDF"), max_skip_count=d.int(0, 2),
        min_gram_length=d.int(1, 2), max_gram_length=d.int(2, 3), pool_int64s=[0, 2, 0, 1, 2, 2, 1, 0, 2],
        ngram_counts=[0, 2, 6], ngram_indexes=d.rng.permutation(5).tolist(), weights=[0.5, 2.0, 3.0, 0.25, 4.0],
    )  # fmt: skip


def _each(names, case):
    return dict.fromkeys(names.split(), case)


CASES = {
    **_each("Abs Neg Ceil Floor Round Reciprocal Sqrt IsNaN Not BitwiseNot", lambda d: node(d.wild(d.any_shape()))),
    **_each("Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh", lambda d: node(d.wild())),
    **_each("Sign Erf Identity", lambda d: node(d.x(d.any_shape()))),
    **_each("Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor", lambda d: node(d.wild(d.narrower()), d.wild())),
    **_each("Equal Less LessOrEqual Greater GreaterOrEqual", lambda d: node(d.wild(), d.wild(d.narrower()))),
    **_each(
        "Max Min Sum Mean",
        lambda d: node(d.x(), *(d.x(d.narrower() if d.opset > 7 else None) for _ in range(d.int(0, 2)))),
    ),
    "Div": lambda d: node(d.x(low=-99, high=99), d.divisor()),
    "Mod": lambda d: node(d.x(low=-99, high=99), d.divisor(), fmod=int(d.dtype.kind == "f" or d.flag())),
    "Pow": lambda d: node(
        d.divisor(),
        d.x(d.pick((), d.shape), -2, 3, d.pick("f4", "i4", "i8") if d.opset >= 12 and d.dtype.kind == "f" else None),
    ),
    "BitShift": lambda d: node(d.wild(), d.x(d.narrower(), 0, 7), direction=d.pick("LEFT", "RIGHT")),
    "IsInf": lambda d: node(d.wild(), detect_negative=d.flag(), detect_positive=d.flag()),
    "Where": lambda d: node(d.x(d.narrower(), dtype=bool), d.x(d.narrower(), dtype="f4"), d.x(dtype="f4")),
    "Clip": lambda d: node(
        d.x(), **{k: d.pick(None, d.x(()) if d.opset >= 11 else v) for k, v in (("min", -1.5), ("max", 2.0))}
    ),
    "Cast": lambda d: d.pick(
        node(d.x(low=0), to=d.pick(2, 4, 12, 13)), node(d.x(), to=d.pick(1, 3, 5, 6, 7, 9, 10, 11))
    ),
    "CastLike": lambda d: node(d.x(), d.x((1,), dtype=d.pick("f2", "i4", "?", "f8"))),
    "BitCast": lambda d: node(d.wild(), to={1: 3, 2: 5, 4: d.pick(1, 12), 8: d.pick(7, 11)}[d.dtype.itemsize]),
    **_each("ReduceSum ReduceL1 ReduceL2 ReduceSumSquare ReduceMax ReduceMin", _reduce(-2, 2)),
    **_each("ReduceMean ReduceLogSumExp", _reduce(-6, 6, may_be_empty=False)),
    "ReduceLogSum": _reduce(1, 6, may_be_empty=False),
    "ReduceProd": _reduce(-1, 1),
    **_each(
        "ArgMax ArgMin",
        lambda d: node(
            d.x(high=-4 if d.dtype.kind == "f" else 1), axis=d.axis, keepdims=d.flag(), select_last_index=d.flag()
        ),
    ),
    **_each(
        "CumSum CumProd", lambda d: node(d.x(low=-2, high=2), np.array(d.axis), exclusive=d.flag(), reverse=d.flag())
    ),
    "TopK": lambda d: node(d.x(), outputs=2, k=(k := d.int(1, d.n)), K=[k], axis=d.axis, largest=d.flag()),
    "Unique": lambda d: node(d.x(low=0, high=1).round(), outputs=4, axis=d.pick(d.axis, None), sorted=d.flag()),
    "Einsum": _einsum,
    "Det": lambda d: node(d.x((*d.shape[:-1], 2, 2), -1, 1)),
    "Reshape": _reshape,
    "Flatten": lambda d: node(d.x(d.pick(d.shape, d.with_axis(0))), axis=d.pick(d.axis, d.rank)),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda d: node(d.x(), axes=d.axes(d.rank + 2, 2)),
    "Transpose": lambda d: node(d.x(), perm=d.pick(None, d.rng.permutation(d.rank).tolist())),
    "Expand": lambda d: node(d.x(d.narrower()), np.array(d.narrower(), np.int64)),
    "Tile": lambda d: node(d.x(), d.ints(0, 3, d.rank)),
    "Concat": lambda d: node(*(d.x(d.with_axis(d.int(0, 3))) for _ in range(d.int(1, 3))), axis=d.axis),
    "DepthToSpace": lambda d: node(d.x((2, 36, 2, 3)), blocksize=d.int(1, 3), mode=d.pick("DCR", "CRD")),
    "SpaceToDepth": lambda d: node(d.x((2, 2, 6, 12)), blocksize=d.int(1, 3), mode=d.pick("DCR", "CRD")),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "CenterCropPad": lambda d: node(d.x(), d.ints(1, 8, len(axes := d.axes())), axes=axes),
    "Gather": lambda d: node(
        d.x(), d.indices(d.n, d.pick((), (0,), (3,), (2, 2))).astype(d.pick("i4", "i8")), axis=d.axis
    ),
    "GatherElements": lambda d: node(d.x(), d.indices(d.n, [d.int(1, n) for n in d.with_axis(7)]), axis=d.axis),
    "GatherND": _gather_nd,
    **_each("Scatter ScatterElements", _scatter_elements),
    "ScatterND": _scatter_nd,
    "TensorScatter": lambda d: node(
        d.x((2, 3, 6, 2)),
        d.x((2, 3, 2, 2)),
        d.ints(0, 4 + 5 * (wraps := d.flag()), 2),
        mode=("linear", "circular")[wraps],
    ),
    "Compress": lambda d: node(d.x(), d.x((d.int(1, d.n),), dtype=bool), axis=d.pick(d.axis, None)),
    "NonZero": lambda d: node(d.x(d.pick(d.shape, d.with_axis(0)), 0, 1)),
    "ReverseSequence": lambda d: node(
        d.x((4, 4, *d.shape[2:])), d.ints(1, 4, 4), batch_axis=(b := d.flag()), time_axis=1 - b
    ),
    "OneHot": lambda d: node(
        d.x(low=-6 * (d.opset >= 11), dtype="i8"), np.array(4), d.x((2,), dtype="f4"), axis=d.pick(d.axis, d.rank)
    ),
    "Trilu": lambda d: node(d.x((*d.shape, d.int(0, 4))), k=d.pick(None, np.array(d.int(-6, 6))), upper=d.flag()),
    "Range": lambda d: node(d.x(()), d.x(()), np.array(d.pick(1, 2, -1, -3), d.dtype)),
    "EyeLike": lambda d: node(d.x(d.lengths(2)), k=d.int(-5, 5), dtype=d.pick(None, 1, 7)),
    "ConstantOfShape": lambda d: node(
        np.array(d.any_shape(), np.int64), value=d.pick(None, d.x((1,), dtype=d.pick("f2", "i8", "?")))
    ),
    "SequenceAt": lambda d: node(d.sequence(), np.array(d.int(-3, 2))),
    "SequenceConstruct": lambda d: node(*d.sequence()),
    "SequenceErase": lambda d: node(d.sequence(), position=d.pick(None, np.array(d.int(-3, 2)))),
    "SequenceInsert": lambda d: node(d.sequence(), d.x(), position=d.pick(None, np.array(d.int(-3, 3)))),
    "SequenceLength": lambda d: node(d.sequence()),
    "SequenceEmpty": lambda d: node(dtype=d.pick(1, 7)),
    "ConcatFromSequence": lambda d: d.pick(
        node(d.sequence(), axis=d.axis), node([d.x(), d.x()], axis=d.axis, new_axis=1)
    ),
    "SplitToSequence": lambda d: d.pick(
        node(d.x(), axis=d.axis, keepdims=d.flag()), node(d.x(), np.array(d.pick(2, [1, d.n - 1])), axis=d.axis)
    ),
    "DFT": _dft,
    "STFT": lambda d: node(
        d.x((2, 30, 1), -1, 1),
        np.array(d.int(1, 9)),
        window=d.pick(None, d.x((8,), 0, 1)),
        frame_length=np.array(8),
        onesided=d.flag(),
    ),
    **_each(
        "HannWindow HammingWindow BlackmanWindow",
        lambda d: node(np.array(d.int(2, 40), d.dtype), periodic=d.flag(), output_datatype=d.pick(1, 11)),
    ),
    "MelWeightMatrix": lambda d: node(
        *np.array([d.int(2, 40), d.pick(16, 400, 512), 16000], d.dtype),
        *np.float32([d.pick(0, 20, 300), d.pick(4000, 7600)]),
    ),
    "NonMaxSuppression": _suppression,
    "TfIdfVectorizer": _ngrams,
}

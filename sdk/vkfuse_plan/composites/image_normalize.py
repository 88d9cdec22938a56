"""`(x - mean) / sqrt(var + eps) * gain + bias` over `axes`, then `maximum(that, 0) ** gamma`.

Any of the four numbers may be left out. `x` is cast to `dtype` as it is read.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from vkfuse_plan import dtypes, graph, layout, ops, plan
from vkfuse_plan.composites import Composite, Example, Gradients, Normal, Recogniser, check_floats
from vkfuse_plan.custom import ArrayType
from vkfuse_plan.dtypes import DType
from vkfuse_plan.expressions import idioms, refs
from vkfuse_plan.expressions.idioms import Axes
from vkfuse_plan.expressions.terms import Term, call, centred, pow_by_base, pow_by_exponent, summed_to, where
from vkfuse_plan.graph import Node, apply, reduce


def _shape(x: ArrayType, *, dtype: DType, axes: Axes, **numbers: ArrayType) -> list[ArrayType]:
    check_floats("image_normalize", dtype, *numbers.values())
    if dtypes.kind_of(x.dtype) == "c":
        raise TypeError(f"image_normalize: takes real numbers, not {x.dtype}")
    if list(axes) != sorted(set(axes)) or (axes and axes[-1] >= len(x.shape)):
        raise ValueError(f"image_normalize: axes {axes[:8]} do not fit {x.shape}")
    return [ArrayType(x.shape, dtype)]


def _root(x: Node, axes: Axes, numbers: dict[str, Node]) -> Node:
    spread = reduce("var", x, axes, keepdims=True)
    return apply("sqrt", apply("add", spread, numbers["eps"]) if "eps" in numbers else spread)


def _finished(result: Node, numbers: dict[str, Node]) -> list[Node]:
    if "gain" in numbers:
        result = apply("multiply", result, numbers["gain"])
    if "bias" in numbers:
        result = apply("add", result, numbers["bias"])
    if "gamma" in numbers:
        result = apply("pow", apply("maximum", result, 0), numbers["gamma"])
    return [result]


def _define(x: Node, *, dtype: DType, axes: Axes, **numbers: Node) -> list[Node]:
    x = graph.cast(x, dtype)
    centre, error = (reduce(name, x, axes, keepdims=True) for name in ("centre", "centre_error"))
    scale = apply("divide", 1, _root(x, axes, numbers))
    return _finished(apply("multiply", apply("subtract", apply("subtract", x, centre), error), scale), numbers)


def _formula(x: Node, *, dtype: DType, axes: Axes, **numbers: Node) -> list[Node]:
    x = graph.cast(x, dtype)
    deviation = apply("subtract", x, reduce("mean", x, axes, keepdims=True))
    return _finished(apply("divide", deviation, _root(x, axes, numbers)), numbers)


def _gradient(
    grad: Term, results: Sequence[Term], given: Term, *, dtype: DType, axes: Axes, **numbers: Term
) -> Gradients:
    """Only `vf.image_normalize` is differentiated, and it gives every number but for gamma."""
    (out,), by_shifted, found = results, grad, {}
    x = given.like(out)
    scale = 1 / call("sqrt", x.reduce("var", *axes) + numbers["eps"])
    unit = centred(x, axes) * scale
    if "gamma" in numbers:
        shifted = unit * numbers["gain"] + numbers["bias"]
        is_clamped = shifted <= 0
        operands = by_shifted, out, where(is_clamped, 1, shifted), numbers["gamma"]
        found["gamma"] = pow_by_exponent(*operands)
        by_shifted = where(is_clamped, 0, pow_by_base(*operands) or 0.0).like(out)
        by_shifted = Term(graph.broadcast_to(by_shifted.node, x.shape))
    aligned = (by_shifted * unit).reduce("mean", *axes)
    count, gained = x.node.size // aligned.node.size, scale * numbers["gain"]
    found |= {"eps": aligned * gained * scale * (-0.5 * count), "gain": aligned * count, "bias": by_shifted}
    by_x = (by_shifted - by_shifted.reduce("mean", *axes) - unit * aligned) * gained
    return {0: by_x.like(given), **{name: Term(summed_to(found[name].node, ())) for name in numbers}}


def _normalized(node: Node, context: idioms.Context) -> tuple[Node, Axes, dict[str, Node]] | None:
    """`(x, axes, numbers)` if `node` is `(x - mean) / sqrt(var + eps)`, with or without a gain inside it."""
    for top, bottom, gain in idioms.over_root(refs.ref_to(node), context.equals):
        if not idioms.is_whole(top) or (found := idioms.centred(top.node)) is None:
            continue
        for spread, eps in idioms.beside_number(bottom, "add"):
            if (squared := idioms.under(spread, "square")) and (deviation := idioms.under(squared[0], "sqrt")):
                spread = deviation[0]
            if idioms.statistic(spread, "var", node.shape) == found:
                return *found, {name: each for name, each in (("eps", eps), ("gain", gain)) if each is not None}
    return None


def _with_number(node: Node, context: idioms.Context, op: str) -> tuple[Node, Node] | None:
    """`(array, number)` if `node` combines the two by `op` and nothing else reads the array."""
    for array, number in (node.args, node.args[::-1]) if node.op == op else ():
        if not number.shape and array.shape == node.shape and context.uses[array] == 1 and array.op in ops.UFUNCS:
            return array, number
    return None


def _find(node: Node, context: idioms.Context) -> Node | None:
    inner, tail = node, {}
    if node.op in ("pow", "square", "sqrt") and context.sole(node.args[0], "maximum"):
        fixed = {"square": 2, "sqrt": 0.5}.get(node.op)
        gamma = node.args[1] if fixed is None else graph.constant(fixed, node.dtype)
        clamp = _with_number(node.args[0], context, "maximum")
        if gamma.shape or clamp is None or not context.equals(clamp[1], 0):
            return None
        inner, tail["gamma"] = clamp[0], gamma
    if (shifted := _with_number(inner, context, "add")) is not None:
        inner, tail["bias"] = shifted
    elif (shifted := _with_number(inner, context, "subtract")) is not None and shifted[0] is inner.args[0]:
        inner, tail["bias"] = shifted[0], graph.apply("negative", shifted[1])
    found = _normalized(inner, context)
    if found is None and (scaled := _with_number(inner, context, "multiply")) is not None:
        found, tail["gain"] = _normalized(scaled[0], context), scaled[1]
    if found is None or found[2].keys() & tail.keys():  # the pattern has room for one gain
        return None
    x, axes, numbers = found
    if node in context.continued and layout.has_short_rows(node.shape, axes):  # one rowwise group takes the rest too
        return None
    return IMAGE_NORMALIZE(idioms.uncast(x), dtype=node.dtype, axes=axes, **numbers, **tail)[0]


def _examples(normal: Normal) -> Iterator[Example]:
    def over_images(**numbers: object) -> dict[str, object]:
        usual = {"eps": np.float32(1e-6), "gain": np.float32(0.5), "bias": np.float32(-2)}
        return {"dtype": dtypes.FLOAT32, "axes": (1, 2), **usual, **numbers}

    images = normal(300, 19, 23) * 3 + 100
    images[1, 0, 2], images[2, -1, -1], images[2, 0, 0], images[3, 0, 1], images[4] = np.nan, np.nan, np.nan, -np.inf, 3
    yield "small images with NaN", [images], over_images()
    yield "bytes", [normal(2, 67, 71, dtype="uint8")], over_images()
    yield "a resident gain", [normal(3, 1, 5)], over_images(eps=np.float32(0.1), gain=normal(), bias=np.float32(1))
    yield "channels last, with gamma", [normal(2, 31, 29, 3)], over_images(bias=np.float32(1), gamma=np.float32(2.2))
    yield "float64 columns, without numbers", [normal(9, 4, dtype="float64")], {"dtype": dtypes.FLOAT64, "axes": (0,)}


_RECOGNISER = Recogniser(("add", "subtract", "multiply", "divide", "pow", "square", "sqrt"), _find)
IMAGE_NORMALIZE = Composite(
    "image_normalize", _shape, _define, [_gradient], _RECOGNISER, _examples, _formula, group=plan.ImageNormalizeGroup
)

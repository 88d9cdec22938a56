"""Linear layers, convolutions, embeddings and dropout."""

import math
import operator

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._core.small_results import summary
from vkfuse._core.tape import held
from vkfuse.nn._arguments import Lengths, Operands, checked_indices, delivered, image_size, lengths
from vkfuse.random import Generator, default_rng
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.expressions import convolution, indexed
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape
from vkfuse_plan.plan import Window


def _operands(given: Operands) -> tuple[Node, Node]:
    """A product reads float16 as it is stored, and sums in float32 by itself."""
    return graph.cast(given.input.node, given.dtype), given.needed("weight", given.dtype)


def _biased(given: Operands, product: Node, bias: Node | None, shape: Shape) -> Array:
    """The bias meets the product's own float32 sum, which in float16 could overflow or lose all that is left."""
    if bias is not None and product.op in ops.PRODUCTS:
        product = Node(product.op, product.args, product.shape, given.working, product.attr)
    product = summary(product)
    return given.result(graph.reshape(product if bias is None else apply("add", product, bias), shape))


def linear(input: Like, weight: Like, bias: "Like | None" = None) -> Array:
    """`input @ weight.T + bias`."""
    given = Operands("linear", input, weight=weight, bias=bias)
    x, w = _operands(given)
    if not x.shape or len(w.shape) not in (1, 2) or w.shape[-1] != x.shape[-1]:
        raise ValueError(
            f"linear: weight {w.shape} must be (outputs, inputs) for input {x.shape}, whose last are inputs"
        )
    # As one matrix, a batch shares its tiles of the weights.
    rows, columns = (graph.reshape(each, (math.prod(each.shape[:-1]), x.shape[-1])) for each in (x, w))
    product = graph.matmul(rows, graph.transpose(columns))
    return _biased(given, product, given.parameter("bias", w.shape[:-1]), x.shape[:-1] + w.shape[:-1])


def _paddings(padding: Lengths | str, spans: list[int], strides: Shape) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(n, n) for n in lengths("conv2d", "padding", padding, 0)]
    if padding not in ("same", "valid"):
        raise ValueError(f"conv2d: padding must be 'same', 'valid' or numbers, not {padding!r}")
    if padding == "same" and strides != (1, 1):
        raise ValueError(f"conv2d: padding='same' needs a stride of 1, not {strides}")
    return [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]


def conv2d(
    input: Like, weight: Like, bias: "Like | None" = None, stride: Lengths = 1, padding: Lengths | str = 0,
    dilation: Lengths = 1, groups: int = 1,
) -> Array:  # fmt: skip
    """`input` is (batch, channels, height, width), and `weight` (filters, channels / groups, height, width)."""
    given = Operands("conv2d", input, weight=weight, bias=bias)
    (x, w), groups = _operands(given), operator.index(groups)
    image = image_size("conv2d", x.shape)
    if len(w.shape) != 4 or 0 in w.shape[2:]:
        raise ValueError(f"conv2d: weight {w.shape} must be (filters, channels / groups, height, width)")
    channels, (filters, depth, *taps) = x.shape[-3], w.shape
    if groups < 1 or channels % groups or filters % groups:
        raise ValueError(f"conv2d: {channels} channels and {filters} filters do not both divide into {groups} groups")
    if depth * groups != channels:
        raise ValueError(
            f"conv2d: weight {w.shape} with groups={groups} takes {depth * groups} channels, not {channels}"
        )
    strides, dilations = lengths("conv2d", "stride", stride), lengths("conv2d", "dilation", dilation)
    spans = [(n - 1) * gap + 1 for n, gap in zip(taps, dilations, strict=True)]
    paddings = _paddings(padding, spans, strides)
    padded = [n + sum(each) for n, each in zip(image, paddings, strict=True)]
    if any(map(operator.gt, spans, padded)):
        raise ValueError(f"conv2d: the kernel spans {tuple(spans)}, more than the padded input's {tuple(padded)}")
    size = [(n - span) // step + 1 for n, span, step in zip(padded, spans, strides, strict=True)]
    product = convolution.convolve(
        graph.reshape(x, (math.prod(x.shape[:-3]), groups, depth, *image)),
        graph.reshape(w, (groups, filters // groups, depth, *taps)),
        list(map(Window, strides, [before for before, _ in paddings], dilations)),
        size,
    )
    offsets = given.parameter("bias", (filters,), (groups, filters // groups, 1, 1))
    return _biased(given, product, offsets, (*x.shape[:-3], filters, *size))


def embedding(input: Like, weight: Like, padding_idx: int | None = None) -> Array:
    """The rows of `weight` that `input` names. No index is negative. Row `padding_idx` gets no gradient."""
    table = asarray(weight)
    if table.ndim != 2:
        raise ValueError(f"embedding: weight {table.shape} must be (rows, features)")
    n = len(table)
    if padding_idx is not None and not -n <= operator.index(padding_idx) < n:
        raise ValueError(f"embedding: padding_idx {padding_idx} is not among the {n} rows")
    indices, passed = checked_indices("embedding", input, n)
    index = indices.node
    rows = indexed.gather(table.node, [index if passed is None else graph.after(passed, index)], check=False)
    if padding_idx is not None:
        is_padding = apply("equal", graph.reshape(index, (*index.shape, 1)), operator.index(padding_idx) % n)
        rows = graph.where(is_padding, held(rows), rows)
    return wrap(rows, indices, table)


def dropped(x: Node, p: Node, rng: Generator | None) -> Node:
    draws = default_rng(rng).random(x.shape, dtypes.FLOAT32).node
    scale = graph.where(apply("greater_equal", draws, p), apply("reciprocal", apply("subtract", 1, p)), 0)
    return apply("multiply", x, scale)


def dropout(
    input: Like, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Generator | None = None
) -> Array:
    """Zeroes each element with chance `p`, and scales the rest by `1 / (1 - p)`. Without `rng`, it is seeded afresh."""
    given = Operands("dropout", input)
    chance = given.share("p", p)
    return delivered("dropout", given.result(dropped(given.x, chance, rng) if training else given.x), input, inplace)

"""Linear layers, embeddings and dropout."""

import math
import operator

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray
from vkfuse._core.small_results import summary
from vkfuse._core.tape import held
from vkfuse.nn._arguments import Operands, checked_indices, delivered
from vkfuse.random import Generator, default_rng
from vkfuse_plan import dtypes, graph, ops
from vkfuse_plan.expressions import indexed
from vkfuse_plan.graph import Node, apply
from vkfuse_plan.layout import Shape


def factors(given: Operands) -> tuple[Node, Node]:
    """A product reads float16 as it is stored, and sums in float32 by itself."""
    return graph.cast(given.input.node, given.dtype), given.needed("weight", given.dtype)


def biased(given: Operands, product: Node, bias: Node | None, shape: Shape) -> Array:
    """The bias meets the product's own float32 sum, which in float16 could overflow or lose all that is left."""
    if bias is not None and product.op in ops.PRODUCTS:
        product = Node(product.op, product.args, product.shape, given.working, product.attr)
    product = summary(product)
    return given.result(graph.reshape(product if bias is None else apply("add", product, bias), shape))


def linear(input: Like, weight: Like, bias: "Like | None" = None) -> Array:
    """`input @ weight.T + bias`."""
    given = Operands("linear", input, weight=weight, bias=bias)
    x, w = factors(given)
    if not x.shape or len(w.shape) not in (1, 2) or w.shape[-1] != x.shape[-1]:
        raise ValueError(
            f"linear: weight {w.shape} must be (outputs, inputs) for input {x.shape}, whose last are inputs"
        )
    # As one matrix, a batch shares its tiles of the weights.
    rows, columns = (graph.reshape(each, (math.prod(each.shape[:-1]), x.shape[-1])) for each in (x, w))
    product = graph.matmul(rows, graph.transpose(columns))
    return biased(given, product, given.parameter("bias", w.shape[:-1]), x.shape[:-1] + w.shape[:-1])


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

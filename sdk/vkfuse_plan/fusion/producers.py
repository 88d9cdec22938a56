"""The producers that a matrix product takes in: those that make a large operand from fewer bytes.

They are casts to a wider dtype, quantised weights with their scales, and heads that are repeated. A thin product takes
in a scaled matrix too. Strides cannot follow a reshape of something broadcast, so the product's axes are split at the
blocks or the heads until they can.
"""

import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.expressions import refs
from vkfuse_plan.expressions.refs import Ref
from vkfuse_plan.graph import Node
from vkfuse_plan.layout import Shape
from vkfuse_plan.symbols import largest

# In one operand.
_MAX_NODES, _MAX_COST = 24, 64
_MAX_SPLITS = 4
# A node this small, such as the shifts that unpack a byte, may have other readers too.
_TINY_SIZE = 8
# An operand that has other readers too is computed again by a product that uses each element at most this often.
_FEW_USES = 16
# Such a product also takes in an operand of this size that is as cheap as `alpha * a`, to spare its way to memory.
_MIN_STREAMED_SIZE, _MAX_STREAMED_COST = 1 << 16, 8


class Intake(NamedTuple):
    """A product over (*batch, m, *terms) and (*batch, n, *terms), and the nodes that are computed inside it."""

    batch: Shape
    terms: Shape
    sources: tuple[Ref, ...]
    nodes: frozenset[Node]


def _is_copy(node: Node) -> bool:
    return node.op == ops.CAST and node.args[0].dtype == node.dtype


def _widens(node: Node) -> bool:
    return node.op == ops.CAST and node.args[0].dtype.itemsize < node.dtype.itemsize


def _reads(node: Node) -> dict[Node, int]:
    """The arrays under the node's arguments, and how many of the elements of each it reads."""
    views = [graph.peel(arg) for arg in refs.pointwise_args(node) if arg.op not in refs.NUMBERS]
    return {x: math.prod([n for n, step in zip(*seen_as[:2], strict=True) if step]) for x, seen_as in views}


def _expansion(
    top: Node, is_private: Callable[[Node], bool], in_epilogues: Container[Node], *, is_streamed: bool = False
) -> list[Node]:
    """The nodes that compute `top` from fewer bytes than it has, or as many if it `is_streamed`, consumers first."""
    if _is_copy(top) and any(count < top.size for count in _reads(top).values()):
        return [top]
    nodes, large = [top], set[Node]()
    for node in nodes:
        if node in in_epilogues or len(nodes) > _MAX_NODES:
            return []
        for arg, count in _reads(node).items():
            is_open = arg.op in ops.COSTS and (is_private(arg) or arg.size <= _TINY_SIZE)
            if not is_open or (arg in in_epilogues and arg.size < top.size):
                large.update([arg] if count >= top.size else [])
            elif arg not in nodes:
                nodes.append(arg)
    itemsize = sum([leaf.dtype.itemsize for leaf in large])
    cost = sum([ops.COSTS[x.op] for x in nodes])
    if is_streamed and len(large) == 1 and itemsize == top.dtype.itemsize:
        return nodes if cost <= _MAX_STREAMED_COST else []
    return nodes if itemsize < top.dtype.itemsize and cost <= _MAX_COST else []


def is_quantised(operand: Node) -> bool:
    """Whether a product would compute it from bytes."""
    nodes = _expansion(operand, lambda _: True, ()) if operand.op in ops.COSTS else []
    return any(x.dtype.itemsize == 1 and 4 * n >= operand.size for each in nodes for x, n in _reads(each).items())


def _blocked(source: Ref, nodes: Container[Node]) -> Iterator[Ref]:
    """The nodes whose arguments no strides reach from `source`."""
    waiting = [source]
    for ref in waiting:
        if ref.node in nodes and ref.layout is not refs.TABLE:
            if (operands := refs.operands(ref)) is None:
                yield ref
            waiting += [each for each in operands or () if each not in waiting]


def _split(ref: Ref, fixed: int) -> Shape | None:
    """The iteration shape, with an axis other than `fixed` split where an argument's index carries."""
    shape, strides, _ = ref.layout
    for arg in refs.pointwise_args(ref.node):
        inner = layout.broadcast(graph.peel(arg)[1], ref.node.shape)
        for boundary in layout.dense(layout.collapse(inner.shape, [inner.strides])[0]).strides[:-1]:
            for axis, (n, step) in enumerate(zip(shape, strides, strict=True)):
                if axis != fixed and 0 < step < boundary < step * n and not (boundary % step or step * n % boundary):
                    return (*shape[:axis], step * n // boundary, boundary // step, *shape[axis + 1 :])
    return None


def _sources(product: Node, batch: Shape, terms: Shape) -> tuple[Ref, ...]:
    a, b = map(refs.ref_to, product.args)
    rank, found = len(b.layout.shape), []
    for node, seen_as in (a, Ref(b.node, layout.permuted(b.layout, [*range(rank - 2), rank - 1, rank - 2]))):
        finer = layout.compose(layout.dense((*batch, seen_as.shape[-2], *terms)), seen_as)
        assert finer is not None  # strides follow any split
        found.append(Ref(node, finer))
    return tuple(found)


def _reached(product: Node, side: int, nodes: list[Node], batch: Shape, terms: Shape) -> tuple[Shape, Shape] | None:
    """Axes that are split finely enough for the large ones among the nodes of one operand."""
    for _ in range(_MAX_SPLITS + 1):
        blocked = list(_blocked(_sources(product, batch, terms)[side], nodes))
        shape = next(filter(None, (_split(ref, len(batch)) for ref in blocked)), None)
        if shape is None:
            return None if any(ref.node.size >= nodes[0].size for ref in blocked) else (batch, terms)
        rank = len(batch) + (shape[: len(batch)] != batch)
        batch, terms = shape[:rank], shape[rank + 1 :]
    return None


def intake(product: Node, is_private: Callable[[Node], bool], in_epilogues: Container[Node]) -> Intake | None:
    """`is_private` says whether a node has one reader. `in_epilogues` are free in another group."""
    tops = [graph.peel(arg)[0] for arg in product.args]
    if tops[0] is tops[1] or not any(top.op in ops.COSTS for top in tops):
        return None
    trees = []
    for top, arg, uses in zip(tops, product.args, product.shape[:-3:-1], strict=True):
        is_own = is_private(top) and is_private(arg)
        is_open = top.op in ops.COSTS and (is_own or uses <= _FEW_USES)
        # One comparison, since each of two would divide a class of sizes where the answer stays the same.
        is_streamed = is_open and is_own and largest([_MIN_STREAMED_SIZE - top.size, uses - _FEW_USES]) <= 0
        trees.append(_expansion(top, is_private, in_epilogues, is_streamed=is_streamed) if is_open else [])
    # Two narrow operands are worth a cast that would otherwise be free.
    narrow = [tree or [top] * _widens(top) for tree, top in zip(trees, tops, strict=True)]
    batch, terms, taken = product.shape[:-2], product.args[0].shape[-1:], list[Node]()
    for side, tree in enumerate(narrow if all(narrow) else trees):
        if tree and (axes := _reached(product, side, tree, batch, terms)) is not None:
            (batch, terms), taken = axes, taken + tree
    return Intake(batch, terms, _sources(product, batch, terms), frozenset(taken)) if taken else None

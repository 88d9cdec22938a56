"""Finding the four named patterns in plain expressions. A pattern matches exactly or not at all."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from vkfuse_plan import dtypes, graph, idioms, layout, ops, refs
from vkfuse_plan.graph import Node
from vkfuse_plan.idioms import Axes, Equals, Scale
from vkfuse_plan.rows import Rows

_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT64)
# From the longest spelling of a power step down to its product: multiply, divide, sqrt, add, sum, square.
_MAX_STEPS = 6


def _bases(node: Node) -> set[Node]:
    """What `node` reads, directly or through views."""
    return {arg.args[0] if arg.op == ops.VIEW else arg for arg in node.args}


class _Rewriter:
    def __init__(self, order: list[Node], roots: Sequence[Node], equals: Equals) -> None:
        self.equals = equals
        self.uses = Counter(arg for node in order for arg in set(node.args))
        self.uses.update(roots)
        # The same count, looking through views.
        self.readers = Counter(base for node in order if node.op != ops.VIEW for base in _bases(node))
        self.readers.update(graph.peel(root)[0] for root in roots)
        self.continued = {arg for node in order if node.op in ops.COSTS for arg in node.args if arg.shape == node.shape}

    def sole(self, node: Node, op: str) -> bool:
        """Whether `node` applies `op` and has one reader, so that a pattern can swallow it without repeating it."""
        return node.op == op and self.uses[node] == 1

    def respell(self, node: Node) -> None:
        """Bring the usual spellings of squares, means and variances to one form. Arguments come first."""
        if node.op == "multiply" and node.args[0] is node.args[1]:
            node.become("square", node.args[:1], None)
        elif (
            node.op == "divide"
            and self.sole(total := node.args[0], "sum")
            and total.shape == node.shape
            and self.equals(node.args[1], total.args[0].size // total.size)
        ):
            node.become("mean", total.args, total.attr)
        if node.op == "mean":
            inner, axes = node.args[0], node.attr[0]
            if self.sole(inner, "mean") and (left := idioms.axes_left(inner)) is not None:
                node.become("mean", inner.args, (tuple(sorted({*inner.attr[0], *(left[axis] for axis in axes)})), 0.0))
            inner, axes = node.args[0], node.attr[0]
            if inner.op == "square" and (found := idioms.centred(inner.args[0])) is not None and found[1] == axes:
                node.become("var", found[:1], node.attr)
        elif node.op == "var" and (found := idioms.centred(node.args[0])) is not None and found[1] == node.attr[0]:
            node.become("var", found[:1], node.attr)

    def is_private(self, source: Node, node: Node) -> bool:
        """Whether `source` lies just under `node`, and nothing else needs it or any step between the two."""
        met: Counter[Node] = Counter()
        level = [node]
        for _ in range(_MAX_STEPS):
            bases = [base for each in level for base in _bases(each)]
            met.update(bases)
            level = [base for base in set(bases) if met[base] == self.readers[base]]
            if source in level:
                return True
        return False

    def normalized(self, node: Node) -> tuple[Node, Axes, dict[str, Node]] | None:
        """`(x, axes, numbers)` if `node` is `(x - mean) / sqrt(var + eps)`, with or without a gain inside it."""
        for top, bottom, gain in idioms.over_root(refs.ref_to(node), self.equals):
            if not idioms.is_whole(top) or (found := idioms.centred(top.node)) is None:
                continue
            for spread, eps in idioms.beside_number(bottom, "add"):
                if (squared := idioms.under(spread, "square")) and (deviation := idioms.under(squared[0], "sqrt")):
                    spread = deviation[0]
                if idioms.statistic(spread, "var", node.shape) == found:
                    return *found, {name: each for name, each in (("eps", eps), ("gain", gain)) if each is not None}
        return None

    def with_number(self, node: Node, op: str) -> tuple[Node, Node] | None:
        """`(array, number)` if `node` combines the two by `op` and nothing else reads the array."""
        for array, number in (node.args, node.args[::-1]) if node.op == op else ():
            if not number.shape and array.shape == node.shape and self.uses[array] == 1 and array.op in ops.UFUNCS:
                return array, number
        return None

    def image_normalize(self, node: Node) -> bool:
        inner, tail = node, {}
        if node.op in ("pow", "square", "sqrt") and self.sole(node.args[0], "maximum"):
            fixed = {"square": 2, "sqrt": 0.5}.get(node.op)
            gamma = node.args[1] if fixed is None else graph.constant(fixed, node.dtype)
            clamp = self.with_number(node.args[0], "maximum")
            if gamma.shape or clamp is None or not self.equals(clamp[1], 0):
                return False
            inner, tail["gamma"] = clamp[0], gamma
        if (shifted := self.with_number(inner, "add")) is not None:
            inner, tail["bias"] = shifted
        elif (shifted := self.with_number(inner, "subtract")) is not None and shifted[0] is inner.args[0]:
            inner, tail["bias"] = shifted[0], graph.apply("negative", shifted[1])
        found = self.normalized(inner)
        if found is None and (scaled := self.with_number(inner, "multiply")) is not None:
            found, tail["gain"] = self.normalized(scaled[0]), scaled[1]
        if found is None or found[2].keys() & tail.keys():  # the pattern has room for one gain
            return False
        x, axes, numbers = found
        if node in self.continued and Rows(node.shape, axes).are_short:  # one rowwise group takes the rest too
            return False
        numbers |= tail
        node.become(ops.IMAGE_NORMALIZE, (idioms.uncast(x), *numbers.values()), (axes, tuple(numbers)))
        return True

    def scaled_products(self, node: Node) -> Iterator[tuple[Node, Node, Scale]]:
        """Each way to read `node` as `a @ b` scaled by a number, which may stand on the product or on either side."""
        if node.op == ops.MATMUL:
            a, b = node.args
            yield from ((plain, b, scale) for plain, scale in idioms.scalings(a))
            yield from ((a, plain, scale) for plain, scale in idioms.scalings(b))
        for product, scale in idioms.scalings(node):
            if self.sole(product, ops.MATMUL):
                yield product.args[0], product.args[1], scale

    def covariance(self, node: Node) -> bool:
        for a, b, scale in self.scaled_products(node) if len(node.shape) == 2 else ():
            if not idioms.is_transpose(a, b):
                continue
            if (found := idioms.centred(b)) is not None and found[1] == (0,):
                x = idioms.uncast(found[0])
            elif (found := idioms.centred(a)) is not None and found[1] == (1,):
                x = graph.transpose(idioms.uncast(found[0]))
            else:
                continue
            for ddof in (1, 0):
                divisor = x.shape[0] - ddof
                if divisor and self.equals(scale.number, divisor if scale.divides else 1 / divisor):
                    node.become(ops.COVARIANCE, (x,), (float(ddof), "propagate"))
                    return True
        return False

    def power_step(self, node: Node) -> bool:
        for top, bottom, gain in idioms.over_root(refs.ref_to(node), self.equals):
            product = top.node
            if gain is not None or product.op != ops.MATMUL or not idioms.is_columns(top):
                continue
            for total, eps in idioms.beside_number(bottom, "add"):
                if idioms.is_squared_length(total, top) and self.is_private(product, node):
                    node.become(ops.POWER_STEP, (*product.args, eps or graph.constant(0, node.dtype)), None)
                    return True
        return False

    def quadratic_forms(self, node: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Each way to read `node` as the diagonal of `left @ g @ q`."""
        if node.op == ops.VIEW and self.sole(outer := node.args[0], ops.MATMUL) and len(outer.shape) == 2:
            if node.attr == layout.diagonal(outer.shape):
                a, b = outer.args
                if self.sole(a, ops.MATMUL):
                    yield a.args[0], a.args[1], b
                if self.sole(b, ops.MATMUL):
                    yield a, b.args[0], b.args[1]
        elif node.op == "sum" and self.sole(terms := node.args[0], "multiply") and len(terms.shape) == 2:
            for other, product in (terms.args, terms.args[::-1]):
                if self.sole(product, ops.MATMUL) and other.shape == product.shape:
                    if node.attr[0] == (0,):
                        yield graph.transpose(other), product.args[0], product.args[1]
                    elif node.attr[0] == (1,):
                        yield product.args[0], product.args[1], graph.transpose(other)

    def explained_variance(self, node: Node) -> bool:
        for left, g, q in self.quadratic_forms(node):
            if idioms.is_transpose(left, q) and math.prod(node.shape) == q.shape[1]:
                node.become(ops.EXPLAINED_VARIANCE, (q, g), None)
                return True
        return False


# The patterns that can end in each operation.
_RULES: dict[str, list[Callable[[_Rewriter, Node], bool]]] = {
    **{op: [_Rewriter.image_normalize] for op in ("add", "subtract", "pow", "square", "sqrt")},
    **{op: [_Rewriter.image_normalize, _Rewriter.covariance, _Rewriter.power_step] for op in ("multiply", "divide")},
    **{op: [_Rewriter.explained_variance] for op in (ops.VIEW, "sum")},
    ops.MATMUL: [_Rewriter.covariance],
}


def find_patterns(roots: Sequence[Node], equals: Equals) -> None:
    """Rewrite the graph under `roots` in place. Equal subexpressions must already be one node."""
    order = graph.toposort(roots)
    if not any(node.op in ops.REDUCERS or node.op == ops.MATMUL for node in order):
        return
    rewriter = _Rewriter(order, roots, equals)
    for node in order:
        if node.dtype in _FLOATS:
            rewriter.respell(node)
    # Consumers first, so that the longest match wins.
    needed = set(roots)
    for node in reversed(order):
        if node not in needed:
            continue
        if node.dtype in _FLOATS:
            for rule in _RULES.get(node.op, ()):
                if rule(rewriter, node):
                    break
        fresh = list(node.args)
        while fresh:
            arg = fresh.pop()
            needed.add(arg)
            if arg not in rewriter.uses:  # made by a rewrite, so this loop will not come to it
                fresh += arg.args

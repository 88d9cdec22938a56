"""Finding the four named patterns in plain expressions. A pattern matches exactly or not at all."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from vkfuse_plan import dtypes, graph, layout, ops, refs
from vkfuse_plan.graph import Node
from vkfuse_plan.refs import Ref

# Whether a node is a number equal to this value. The answer becomes a condition on reusing the plan.
Equals = Callable[[Node, float], bool]
Axes = tuple[int, ...]

_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT64)


def _under(ref: Ref | None, op: str) -> tuple[Ref, ...]:
    """The operands of `ref` if it applies `op`, else nothing."""
    return (refs.operands(ref) or ()) if ref is not None and ref.node.op == op else ()


def _either_way(ref: Ref | None, op: str) -> Iterator[tuple[Ref, Ref]]:
    if operands := _under(ref, op):
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def _is_whole(ref: Ref) -> bool:
    """Whether `ref` reads its node just as it stands."""
    return ref.layout == layout.dense(ref.node.shape)


def _number(ref: Ref) -> Node | None:
    """`ref` as a 0-d node, if it is the same at every index."""
    return None if any(ref.layout.strides) else graph.view(ref.node, layout.Layout((), (), ref.layout.offset))


def _statistic(ref: Ref, op: str, shape: layout.Shape) -> tuple[Node, Axes] | None:
    """The operand and axes of a reduction over `shape`, if `ref` broadcasts it back along just those axes."""
    node = ref.node
    if node.op != op or node.args[0].shape != shape or node.attr[1] != 0:
        return None
    back = layout.broadcast(layout.dense(layout.kept(shape, node.attr[0], keepdims=True)), shape)
    return (node.args[0], node.attr[0]) if ref.layout == back else None


def _centred(node: Node) -> tuple[Node, Axes] | None:
    """`(x, axes)` if `node` is `x - x.mean(axes, keepdims=True)`."""
    if node.op == "subtract" and (operands := refs.operands(refs.ref_to(node))):
        found = _statistic(operands[1], "mean", node.shape)
        if found is not None and refs.ref_to(found[0]) == operands[0]:
            return found
    return None


def _axes_left(reduction: Node) -> Sequence[int] | None:
    """The operand's axis for each of the result's. None for merged means of which only some kept their axes."""
    rank = len(reduction.args[0].shape)
    dropped = [axis for axis in range(rank) if axis not in reduction.attr[0]]
    return next((left for left in (range(rank), dropped) if len(left) == len(reduction.shape)), None)


def _uncast(node: Node) -> Node:
    """Patterns widen their input as they read it."""
    return node.args[0] if node.op == ops.CAST and node.args[0].dtype.kind != "c" else node


def _is_transpose(a: Node, b: Node) -> bool:
    base, seen_as = graph.peel(b)
    return len(b.shape) == 2 and graph.peel(a) == (base, layout.permuted(seen_as, (1, 0)))


class _Rewriter:
    def __init__(self, order: list[Node], roots: Sequence[Node], equals: Equals) -> None:
        self.equals = equals
        self.uses = Counter(arg for node in order for arg in set(node.args))
        self.uses.update(roots)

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
            if self.sole(inner, "mean") and (left := _axes_left(inner)) is not None:
                node.become("mean", inner.args, (tuple(sorted({*inner.attr[0], *(left[axis] for axis in axes)})), 0.0))
            inner, axes = node.args[0], node.attr[0]
            if inner.op == "square" and (found := _centred(inner.args[0])) is not None and found[1] == axes:
                node.become("var", found[:1], node.attr)
        elif node.op == "var" and (found := _centred(node.args[0])) is not None and found[1] == node.attr[0]:
            node.become("var", found[:1], node.attr)

    def over_root(self, ref: Ref) -> Iterator[tuple[Ref, Ref]]:
        """Each way to read `ref` as `top / sqrt(bottom)`."""
        if (quotient := _under(ref, "divide")) and (root := _under(quotient[1], "sqrt")):
            yield quotient[0], root[0]
        for top, factor in _either_way(ref, "multiply"):
            if (quotient := _under(factor, "divide")) and (root := _under(quotient[1], "sqrt")):
                if self.equals(quotient[0].node, 1):
                    yield top, root[0]
            elif (power := _under(factor, "pow")) and self.equals(power[1].node, -0.5):
                yield top, power[0]

    @staticmethod
    def plus_eps(ref: Ref) -> Iterator[tuple[Ref, Node | None]]:
        yield ref, None
        for term, other in _either_way(ref, "add"):
            if (eps := _number(other)) is not None:
                yield term, eps

    def normalized(self, node: Node) -> tuple[Node, Axes, dict[str, Node]] | None:
        """`(x, axes, numbers)` if `node` is `(x - mean) / sqrt(var + eps)`."""
        for top, bottom in self.over_root(refs.ref_to(node)):
            if not _is_whole(top) or (found := _centred(top.node)) is None:
                continue
            for spread, eps in self.plus_eps(bottom):
                if (squared := _under(spread, "square")) and (deviation := _under(squared[0], "sqrt")):
                    spread = deviation[0]
                if _statistic(spread, "var", node.shape) == found:
                    return *found, {} if eps is None else {"eps": eps}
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
        if found is None:
            return False
        x, axes, numbers = found
        numbers |= tail
        node.become(ops.IMAGE_NORMALIZE, (_uncast(x), *numbers.values()), (axes, tuple(numbers)))
        return True

    def covariance(self, node: Node) -> bool:
        if node.op not in ("divide", "multiply") or len(node.shape) != 2:
            return False
        for product, factor in [node.args] if node.op == "divide" else [node.args, node.args[::-1]]:
            if not self.sole(product, ops.MATMUL) or factor.shape or not _is_transpose(*product.args):
                continue
            a, b = product.args
            if (found := _centred(b)) is not None and found[1] == (0,):
                x = _uncast(found[0])
            elif (found := _centred(a)) is not None and found[1] == (1,):
                x = graph.transpose(_uncast(found[0]))
            else:
                continue
            for ddof in (1, 0):
                divisor = x.shape[0] - ddof
                if divisor and self.equals(factor, divisor if node.op == "divide" else 1 / divisor):
                    node.become(ops.COVARIANCE, (x,), (float(ddof), "propagate"))
                    return True
        return False

    def power_step(self, node: Node) -> bool:
        for top, bottom in self.over_root(refs.ref_to(node)) if len(node.shape) == 2 else ():
            product = top.node
            if product.op != ops.MATMUL or self.uses[product] != 2 or not _is_whole(top):
                continue
            for total, eps in self.plus_eps(bottom):
                found = _statistic(total, "sum", node.shape)
                if found is not None and found[1] == (0,) and found[0].op == "square" and found[0].args[0] is product:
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
        elif node.op == "sum" and node.attr[0] == (0,) and self.sole(terms := node.args[0], "multiply"):
            for q, product in (terms.args, terms.args[::-1]):
                if self.sole(product, ops.MATMUL) and q.shape == product.shape and len(q.shape) == 2:
                    yield graph.transpose(q), product.args[0], product.args[1]

    def explained_variance(self, node: Node) -> bool:
        for left, g, q in self.quadratic_forms(node):
            if _is_transpose(left, q) and math.prod(node.shape) == q.shape[1]:
                node.become(ops.EXPLAINED_VARIANCE, (q, g), None)
                return True
        return False


# The patterns that can end in each operation.
_RULES: dict[str, list[Callable[[_Rewriter, Node], bool]]] = {
    **{op: [_Rewriter.image_normalize] for op in ("add", "subtract", "pow", "square", "sqrt")},
    **{op: [_Rewriter.image_normalize, _Rewriter.covariance, _Rewriter.power_step] for op in ("multiply", "divide")},
    **{op: [_Rewriter.explained_variance] for op in (ops.VIEW, "sum")},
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

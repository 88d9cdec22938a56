"""Reading the phrases that patterns are made of, however they are spelt. Nothing here changes a graph."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vkfuse_plan import graph, layout, ops
from vkfuse_plan.attributes import Reduction
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.expressions import refs
from vkfuse_plan.expressions.refs import Ref
from vkfuse_plan.graph import Node

# Whether a node is a number equal to this value. The answer becomes a condition on reusing the plan.
Equals = Callable[[Node, float], bool]
Axes = tuple[int, ...]


class Scale(NamedTuple):
    number: Node
    divides: bool


def _bases(node: Node) -> set[Node]:
    """What `node` reads, directly or through views."""
    return {arg.args[0] if arg.op == ops.VIEW else arg for arg in node.args}


class Context:
    """Who reads each node of a sorted graph, and what its numbers are."""

    def __init__(self, order: list[Node], roots: Sequence[Node], equals: Equals) -> None:
        self.equals = equals
        self.uses = Counter([arg for node in order for arg in set(node.args)] + [*roots])
        # The same count, looking through views.
        bases = [base for node in order if node.op != ops.VIEW for base in _bases(node)]
        self.readers = Counter(bases + [graph.peel(root)[0] for root in roots])
        self.continued = {arg for node in order if node.op in ops.COSTS for arg in node.args if arg.shape == node.shape}
        self._made: dict[tuple[object, ...], Node] = {}

    def once(self, make: Callable[..., Node], *args: object) -> Node:
        """`make(*args)`, as one node for all the matches that need it."""
        return self._made.get((make, *args)) or self._made.setdefault((make, *args), make(*args))

    def sole(self, node: Node, op: str) -> bool:
        """Whether `node` applies `op` and has one reader, so that a pattern can swallow it without repeating it."""
        return node.op == op and self.uses[node] == 1

    def is_private(self, source: Node, node: Node, depth: int) -> bool:
        """Whether `source` lies up to `depth` steps under `node`, and nothing else needs it or any step between."""
        met: Counter[Node] = Counter()
        level = [node]
        for _ in range(depth):
            bases = [base for each in level for base in _bases(each)]
            met.update(bases)
            level = [base for base in set(bases) if met[base] == self.readers[base]]
            if source in level:
                return True
        return False


def under(ref: Ref | None, op: str) -> tuple[Ref, ...]:
    """The operands of `ref` if it applies `op`, else nothing."""
    return (refs.operands(ref) or ()) if ref is not None and ref.node.op == op else ()


def either_way(ref: Ref | None, op: str) -> Iterator[tuple[Ref, Ref]]:
    if operands := under(ref, op):
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def is_whole(ref: Ref) -> bool:
    """Whether `ref` reads its node just as it stands."""
    return ref.layout == layout.dense(ref.node.shape)


def number_in(ref: Ref) -> Node | None:
    """`ref` as a 0-d node, if it is the same at every index."""
    return None if any(ref.layout.strides) else graph.view(ref.node, layout.Layout((), (), ref.layout.offset))


def statistic(ref: Ref, op: str, shape: layout.Shape) -> tuple[Node, Axes] | None:
    """The operand and axes of a reduction over `shape`, if `ref` broadcasts it back along just those axes."""
    node, attr = ref.node, ref.node.attr
    if node.op != op or not isinstance(attr, Reduction) or node.args[0].shape != shape or attr.ddof != 0:
        return None
    back = layout.broadcast(layout.dense(layout.kept(shape, attr.axes, keepdims=True)), shape)
    return (node.args[0], attr.axes) if ref.layout == back else None


def centred(node: Node) -> tuple[Node, Axes] | None:
    """`(x, axes)` if `node` is `x - x.mean(axes, keepdims=True)`."""
    if node.op == "subtract" and (operands := refs.operands(refs.ref_to(node))):
        found = statistic(operands[1], "mean", node.shape)
        if found is not None and refs.ref_to(found[0]) == operands[0]:
            return found
    return None


def axes_left(reduction: Node, axes: Axes) -> Sequence[int] | None:
    """The operand's axis for each of the result's. None for merged means of which only some kept their axes."""
    rank = len(reduction.args[0].shape)
    dropped = [axis for axis in range(rank) if axis not in axes]
    return next((left for left in (range(rank), dropped) if len(left) == len(reduction.shape)), None)


def uncast(node: Node) -> Node:
    """Patterns widen their input as they read it."""
    return node.args[0] if node.op == ops.CAST and kind_of(node.args[0].dtype) != "c" else node


def is_transpose(a: Node, b: Node) -> bool:
    base, seen_as = graph.peel(b)
    return len(b.shape) == 2 and graph.peel(a) == (base, layout.permuted(seen_as, (1, 0)))


def beside_number(ref: Ref, op: str) -> Iterator[tuple[Ref, Node | None]]:
    """`ref` alone, then each way to read it as a term and a number that the commutative `op` combines."""
    yield ref, None
    for term, other in either_way(ref, op):
        if (number := number_in(other)) is not None:
            yield term, number


def scalings(ref: Ref) -> Iterator[tuple[Node, Scale]]:
    """Each way to read `ref` as an array times a number, or over one."""
    for term, number in beside_number(ref, "multiply"):
        if number is not None:
            yield graph.view(*term), Scale(number, divides=False)
    if (quotient := under(ref, "divide")) and (number := number_in(quotient[1])) is not None:
        yield graph.view(*quotient[0]), Scale(number, divides=True)


def quotients(ref: Ref, equals: Equals) -> Iterator[tuple[Ref, Ref]]:
    """Each way to read `ref` as `top / bottom`."""
    if quotient := under(ref, "divide"):
        yield quotient[0], quotient[1]
    for top, factor in either_way(ref, "multiply"):
        if inverse := under(factor, "reciprocal"):
            yield top, inverse[0]
        elif (inverse := under(factor, "divide")) and equals(inverse[0].node, 1):
            yield top, inverse[1]


def _root_quotients(ref: Ref, equals: Equals) -> Iterator[tuple[Ref, Ref, list[Node | None]]]:
    """Each way to read `ref` as `top / sqrt(bottom)` times the numbers that stand with the root."""
    if (quotient := under(ref, "divide")) and (root := under(quotient[1], "sqrt")):
        yield quotient[0], root[0], []
    for top, scaled in either_way(ref, "multiply"):
        for factor, gain in beside_number(scaled, "multiply"):
            if (quotient := under(factor, "divide")) and (root := under(quotient[1], "sqrt")):
                if (numerator := number_in(quotient[0])) is not None:
                    yield top, root[0], [gain] if equals(numerator, 1) else [gain, numerator]
            elif (power := under(factor, "pow")) and equals(power[1].node, -0.5):
                yield top, power[0], [gain]


def over_root(ref: Ref, equals: Equals) -> Iterator[tuple[Ref, Ref, Node | None]]:
    """Each way to read `ref` as `top / sqrt(bottom)`, times at most one number wherever that stands."""
    for scaled, bottom, numbers in _root_quotients(ref, equals):
        for top, number in beside_number(scaled, "multiply"):
            gains = [each for each in (*numbers, number) if each is not None]
            if len(gains) <= 1:
                yield top, bottom, gains[0] if gains else None

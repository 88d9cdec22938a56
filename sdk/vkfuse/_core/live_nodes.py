"""What can be told of a node whose values only a later call of a traced function will have."""

from vkfuse._core.tracing import tracing
from vkfuse_plan import ops
from vkfuse_plan.graph import Node, Unknown


def is_live(node: Node) -> bool:
    """Whether it depends on the arguments. What depends only on captured arrays can be read, at the cost of a trace."""
    waiting, seen = [] if tracing.get() is None else [node], set[Node]()
    while waiting:
        if type(attr := (each := waiting.pop()).attr) is Unknown and attr.reveal is None:
            return True
        waiting += (fresh := set(each.args) - seen)
        seen |= fresh
    return False


def _label(node: Node) -> tuple[object, ...]:
    attr: object = node.attr
    if type(attr) is Unknown:
        attr = attr.tracer, attr.number
    elif node.op == ops.INPUT:
        attr = node
    return node.op, len(node.args), node.shape, node.dtype, attr


def are_equal(first: Node, second: Node) -> bool:
    """Whether they are the same expression, as the masks of `x[x > 0] = y[x > 0]` are."""
    if first is second:
        return True
    waiting, seen = [(first, second)], set[tuple[Node, Node]]()
    while waiting:
        a, b = pair = waiting.pop()
        if a is not b and pair not in seen:
            if _label(a) != _label(b) or (a.op == ops.CONSTANT and repr(a.attr) != repr(b.attr)):  # as for -0.0
                return False
            seen.add(pair)
            waiting += zip(a.args, b.args, strict=True)
    return True

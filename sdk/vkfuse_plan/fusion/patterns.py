"""Finding composites in plain expressions. One matches exactly or not at all."""

from collections.abc import Sequence

from vkfuse_plan import dtypes, graph
from vkfuse_plan.attributes import Output, Reduction
from vkfuse_plan.composites import FLOATS
from vkfuse_plan.composites.table import COMPOSITES
from vkfuse_plan.expressions import idioms
from vkfuse_plan.graph import Node


def _respell(node: Node, context: idioms.Context) -> None:
    """Bring the usual spellings of squares, means and variances to one form. Arguments come first."""
    if node.op == "multiply" and node.args[0] is node.args[1]:
        node.become("square", node.args[:1], None)
    elif (
        node.op == "divide"
        and context.sole(total := node.args[0], "sum")
        and total.shape == node.shape
        and context.equals(node.args[1], total.args[0].size // total.size)
    ):
        node.become("mean", total.args, total.attr)
    if not isinstance(attr := node.attr, Reduction):
        return
    if node.op == "mean":
        inner = node.args[0]
        if (
            context.sole(inner, "mean")
            and isinstance(first := inner.attr, Reduction)
            and (left := idioms.axes_left(inner, first.axes)) is not None
        ):
            attr = Reduction(tuple(sorted({*first.axes, *(left[axis] for axis in attr.axes)})), 0.0)
            node.become("mean", inner.args, attr)
        inner = node.args[0]
        if inner.op == "square" and (found := idioms.centred(inner.args[0])) is not None and found[1] == attr.axes:
            node.become("var", found[:1], attr)
    elif node.op == "var" and (found := idioms.centred(node.args[0])) is not None and found[1] == attr.axes:
        node.become("var", found[:1], attr)


def find_patterns(roots: Sequence[Node], equals: idioms.Equals) -> None:
    """Rewrite the graph under `roots` in place. Equal subexpressions must already be one node."""
    order = graph.toposort(roots)
    context = idioms.Context(order, roots, equals)
    recognisers = [each.recogniser for each in COMPOSITES.values() if each.recogniser]
    for node in order:
        if node.dtype in FLOATS:
            _respell(node, context)
    # Consumers first, so that the longest match wins.
    needed = set(roots)
    for node in reversed(order):
        if node not in needed:
            continue
        for ends_in, find, takes_narrow in recognisers:
            if node.op not in ends_in or (dtypes.working(node.dtype) if takes_narrow else node.dtype) not in FLOATS:
                continue
            if (found := find(node, context)) is not None:
                output = found.args[found.attr.number] if isinstance(found.attr, Output) else found
                node.become(output.op, output.args, output.attr)
                break
        fresh = list(node.args)
        while fresh:
            arg = fresh.pop()
            needed.add(arg)
            if arg not in context.uses:  # made by a rewrite, so this loop will not come to it
                fresh += arg.args

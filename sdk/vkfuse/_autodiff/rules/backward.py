"""The backward pass: the table of rules, and one sweep through it from a result to the variables."""

from collections.abc import Sequence

from vkfuse._autodiff.rules import composites, elementwise, moves, products, reductions, transforms
from vkfuse._autodiff.rules.parts import Total
from vkfuse._autodiff.rules.steps import Step, StepRule
from vkfuse._core import history, runs
from vkfuse._core.history import MAX_NODES, clock
from vkfuse._core.rounds import BLOCK_LENGTH
from vkfuse._core.tape import OWN_RULE, Origin, Rule, Tape, walk
from vkfuse._core.tracing import tracing
from vkfuse_plan import graph, ops
from vkfuse_plan.graph import Node

# About how many nodes the reverse of one step adds to a graph.
_NODES_PER_STEP = 3
_MIN_BLOCK = _NODES_PER_STEP * BLOCK_LENGTH // 4


def _own_rule(grad: Node, step: Step[Rule]) -> Sequence[Node | None]:
    found = step.attr(grad, step.out, *step.args)
    for each, arg in zip(found, step.args, strict=True):
        if each is not None and (each.shape, each.dtype) != (arg.shape, arg.dtype):
            raise ValueError(
                f"grad: {step.attr} gave {each.dtype} {each.shape} for an input of {arg.dtype} {arg.shape}"
            )
    return found


RULES: dict[str, StepRule] = {
    **dict.fromkeys(elementwise.FORMULAS, elementwise.reverse),
    **dict.fromkeys(reductions.REDUCTIONS, reductions.reduction),
    ops.SCAN: reductions.scan,
    ops.VIEW: moves.view,
    ops.ASSIGN: moves.assign,
    ops.CONCAT: moves.concat,
    ops.TAKE: moves.take,
    ops.SCATTER: moves.scatter,
    ops.SORT: moves.sort,
    ops.MATMUL: products.matmul,
    ops.CONVOLUTION: products.convolved,
    ops.FFT: transforms.transformed,
    ops.COMPOSITE: composites.of_only_output,
    ops.OUTPUT: composites.of_one_output,
    OWN_RULE: _own_rule,
}


class Path:
    """The steps by which a tape's variables lead to `result`. Make it while the tape is open."""

    def __init__(self, tape: Tape, result: Node) -> None:
        def origin_of(node: Node) -> Origin:
            origin = tape.origin(node)
            if origin.op in (ops.COMPOSITE, ops.OUTPUT):
                return composites.origin_of(origin, tape)
            return (
                origin._replace(args=tuple(map(products.unstacked, origin.args))) if origin.op == ops.MATMUL else origin
            )

        known = dict.fromkeys(tape.variables, True)
        found = walk(result, known, origin_of)
        self._steps = [
            Step(op, out, args, attr, tuple(map(known.__getitem__, args))) for out, (op, args, attr) in found
        ]
        self._result, self._variables = result, tape.variables

    def nodes(self) -> list[Node]:
        return [self._result, *[arg for step in self._steps for arg in step.args]]

    def gradients(self, replaced: dict[Node, Node]) -> list[Node | None]:
        """One for each variable, in terms of the nodes that have `replaced` others. It uses the path up."""
        steps, totals = self._steps, {self._result: Total(self._result)}
        totals[self._result].add(graph.constant(1, self._result.dtype))
        may_flush, count = tracing.get() is None, 0
        clock.now += _NODES_PER_STEP * len(steps)
        while steps:
            op, out, args, attr, wanted = step = steps.pop()
            if (total := totals.pop(out, None)) is None:
                continue
            if (rule := RULES.get(op)) is None:
                raise TypeError(f"grad: {op} cannot be differentiated: it has no gradient rule")
            if replaced:
                step = Step(op, replaced.pop(out, out), tuple([replaced.get(x, x) for x in args]), attr, wanted)
            for arg, part, is_wanted in zip(args, rule(total.node(), step), wanted, strict=True):
                if is_wanted and part is not None:
                    (totals.get(arg) or totals.setdefault(arg, Total(arg))).add(part)
            # Where a loop was cut on the way here, the way back has equal blocks too.
            is_at_cut = count >= _MIN_BLOCK and steps and history.was_carried(steps[-1].out)
            if ((count := count + _NODES_PER_STEP) >= MAX_NODES or is_at_cut) and may_flush:
                runs.evaluate(history.storable(node for total in totals.values() for node in total.take_news()))
                count = 0
        return [totals[each].node() if each in totals else None for each in self._variables]

"""The steps that reverse composites, by their own rules or else through their definitions."""

from collections.abc import Sequence

from vkfuse._autodiff.rules.steps import Step
from vkfuse._core.tape import Origin, Siblings, Tape
from vkfuse_plan import ops
from vkfuse_plan.attributes import Output
from vkfuse_plan.composites import Use, together
from vkfuse_plan.expressions.terms import Term
from vkfuse_plan.graph import Node


def origin_of(result: Origin, tape: Tape) -> Origin:
    """One of several results goes straight back to the operands, and takes the others along for its rule."""
    own = tape.origin(result.args[result.attr.number]) if isinstance(result.attr, Output) else result
    if not isinstance(use := own.attr, Use):  # it was evaluated, and follows no variable
        return own
    if use.composite.define and not use.composite.gradients:
        return Origin(ops.CAST, (use.defined(own.args)[use.output],))
    return own if own is result else Origin(ops.OUTPUT, own.args, (use, result.args))


def _reverse(grad: Node, use: Use, results: Sequence[Node], args: Sequence[Node]) -> list[Node | None]:
    if not use.composite.gradients:
        raise TypeError(f"grad: {use.composite.name} cannot be differentiated: it has no gradient rule")
    (arrays, numbers), rule = use.bound(list(map(Term, args))), use.composite.gradients[use.output]
    found = rule(Term(grad), list(map(Term, results)), *arrays, **numbers, **dict(use.options))
    return [found[key].node if key in found else None for key in (*range(len(arrays)), *numbers)]


def of_only_output(grad: Node, step: Step[Use]) -> list[Node | None]:
    return _reverse(grad, step.attr, [step.out], step.args)


def of_one_output(grad: Node, step: Step[Siblings]) -> list[Node | None]:
    use, outputs = step.attr
    return _reverse(grad, use, together(outputs), step.args)

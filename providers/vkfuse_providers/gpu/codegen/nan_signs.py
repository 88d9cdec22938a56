"""Where the sign of a float16 NaN does not matter. Keeping it takes more steps than the conversion itself."""

from vkfuse_plan import ops, plan

# As in float32, these take no notice of a NaN's sign, and give either.
_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "square", "minimum", "maximum", "exp", "tanh", "erf"})


def plain_steps(expression: plan.Expression, terms: int) -> set[int]:
    """The float16 steps whose NaN has no sign, or none that is seen. It is not in the first `terms` outputs."""
    steps, seen = expression.steps, set(expression.outputs[terms:])
    applies = [(index, step) for index, step in enumerate(steps) if isinstance(step, plan.Apply)]
    signless = {index for index, step in enumerate(steps) if isinstance(step, plan.Result)}
    for index, step in applies:
        if step.op in _ARITHMETIC or (step.op == ops.CAST and step.args[0] in signless):
            signless.add(index)
    for index, step in reversed(applies):
        if step.op not in _ARITHMETIC and (step.op not in (ops.CAST, ops.WHERE) or index in seen):
            seen.update(step.args)
    halves = {index for index, step in enumerate(steps) if step.dtype == "float16"}
    return halves - (seen - signless)

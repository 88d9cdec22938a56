"""The client's half of an operation that a plugin adds to the daemon."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from vkfuse._array import Array, Like, wrap
from vkfuse._conversion import asarray, in_usual_dtype
from vkfuse_plan import custom, graph
from vkfuse_plan.composites import Gradients, plugin_use
from vkfuse_plan.custom import ArrayType, Option, ShapeRule
from vkfuse_plan.dtypes import kind_of
from vkfuse_plan.errors import PluginError
from vkfuse_plan.expressions.terms import Term
from vkfuse_plan.graph import Node
from vkfuse_plan.limits import MAX_GROUP_OPERANDS

GradientRule: TypeAlias = Callable[..., Array | Sequence[Array | None] | None]


def _as_returned(nodes: Sequence[Node], *sources: Array) -> Array | tuple[Array, ...]:
    return wrap(nodes[0], *sources) if len(nodes) == 1 else tuple(wrap(node, *sources) for node in nodes)


@dataclass(frozen=True)
class Operation:
    """Calls the operation that a plugin gave the daemon as `name`. Arrays go by position, options by keyword.

    `shape(*operands, **options)` sees each operand's `.shape` and `.dtype`, and returns the result's or raises.
    `gradient(grad, out, *operands, **options)` returns, in ordinary operations, an array or None for each operand.

    For several results, `shape` returns a list of pairs and the call a tuple. `gradient` is then a list with a rule or
    None for each result. A rule gets that result's `grad`, and the whole tuple as `out`.
    """

    name: str
    shape: ShapeRule
    gradient: GradientRule | Sequence[GradientRule | None] | None = None

    def __post_init__(self) -> None:
        custom.checked_name(self.name)

    def __call__(self, /, *operands: Like, **options: Option) -> Array | Any:
        """An array, or a tuple of them."""
        if not 0 < len(operands) < MAX_GROUP_OPERANDS:
            raise TypeError(f"{self.name}: takes from 1 to {MAX_GROUP_OPERANDS - 1} arrays, not {len(operands)}")
        # A plugin's code is written for NumPy's own dtypes.
        arrays = [in_usual_dtype(asarray(each)) for each in operands]
        chosen = custom.checked_options(self.name, options)
        types = [ArrayType(each.shape, each.dtype) for each in arrays]
        results = custom.result_types(self.name, self.shape, types, chosen)
        if len(types) + len(results) > MAX_GROUP_OPERANDS:
            counts = f"{len(types)} operands and {len(results)} results"
            raise TypeError(f"{self.name}: {counts} must not be more than {MAX_GROUP_OPERANDS} together")
        if any(0 in each.shape for each in (*types, *results)):
            if all(0 in each.shape for each in results):
                return _as_returned([graph.full(shape, 0, dtype) for shape, dtype in results])
            shapes = " ".join(str(each.shape) for each in types)
            rule = "an operand may be empty only if the result is, and one of several results only if all are"
            raise ValueError(f"{self.name}: shapes {shapes}: {rule}")
        gradients = [functools.partial(self._reverse, number) for number in range(len(results))]
        use = plugin_use(self.name, chosen, results, gradients)
        return _as_returned(use.results(tuple([each.node for each in arrays])), *arrays)

    def _reverse(
        self, number: int, grad: Term, results: Sequence[Term], /, *args: Term, **options: Option
    ) -> Gradients:
        rules = self.gradient if isinstance(self.gradient, Sequence) else [self.gradient]
        if self.gradient is not None and len(rules) != len(results):
            raise PluginError(f"{self.name}: `gradient` must be a list with a rule for each of {len(results)} results")
        if self.gradient is None or (rule := rules[number]) is None:
            raise TypeError(f"{self.name} cannot be differentiated: its plugin gave vf.Operation no gradient rule")
        out = _as_returned([each.node for each in results])
        answer = rule(wrap(grad.node), out, *(wrap(each.node) for each in args), **options)
        found = answer if isinstance(answer, Sequence) else [answer]
        if len(found) != len(args):
            raise PluginError(f"{self.name}: its gradient rule gave {len(found)} values for {len(args)} operands")
        nodes = {index: asarray(each).node for index, each in enumerate(found) if each is not None}
        for index, node in nodes.items():
            if node.shape != args[index].shape:
                shapes = f"shape {node.shape} for an operand of shape {args[index].shape}"
                raise PluginError(f"{self.name}: its gradient rule gave {shapes}: they must match")
        dtypes = [each.node.dtype for each in args]
        return {n: Term(graph.cast(node, dtypes[n])) for n, node in nodes.items() if kind_of(dtypes[n]) in "fc"}

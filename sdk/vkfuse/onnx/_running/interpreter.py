"""Runs steps one by one, which records their operations lazily."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import vkfuse as vf
from vkfuse.onnx._graph import ABSENT, Graph, Slot, Step
from vkfuse.onnx._operators import shape_arithmetic
from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._operators.host import Host, Value, as_host, known, on_device
from vkfuse.onnx._operators.signatures import Place
from vkfuse.onnx._operators.values import Unsupported

Values: TypeAlias = dict[Slot, Value]
# Gives a graph's outputs from its inputs and what it captures.
RunGraph: TypeAlias = Callable[[Graph, Values], list[Value]]

_MOVES: dict[Place, Callable[[Value], Any]] = {
    Place.DEVICE: on_device,
    Place.HOST: known,
    Place.EITHER: lambda x: x,
    Place.SYMBOLIC: as_host,
}


@dataclass(frozen=True, slots=True)
class _Body:
    graph: Graph
    captured: Values
    run: RunGraph

    @property
    def declared(self) -> Sequence[Declared]:
        return self.graph.declared

    def __call__(self, *inputs: Value) -> list[Value]:
        if len(inputs) != len(self.graph.inputs):
            raise ValueError(f"its graph takes {len(self.graph.inputs)} inputs, and is given {len(inputs)}")
        return self.run(self.graph, self.captured | dict(zip(self.graph.inputs, inputs, strict=True)))


class Interpreter:
    def __init__(self, constants: Mapping[Slot, Value], needed_on_host: Collection[Slot]) -> None:
        self.constants = {**constants, ABSENT: None}
        self.needed_on_host = needed_on_host

    def get(self, slots: Sequence[Slot], values: Values) -> list[Value]:
        return [values[slot] if slot in values else self.constants[slot] for slot in slots]

    def run_graph(self, graph: Graph, values: Values) -> list[Value]:
        """A value that is still held when something is read would be stored, so each goes after its last use."""
        last_user = {slot: step for step in graph.steps for slot in step.reads() if slot not in graph.outputs}
        for step in graph.steps:
            self.run_step(step, values, self.run_graph)
            for slot in step.reads():
                if last_user.get(slot) is step:
                    values.pop(slot, None)
        return self.get(graph.outputs, values)

    def run_step(self, step: Step, values: Values, run_graph: RunGraph) -> None:
        """Adds its results to `values`."""
        try:
            results = self._results(step, values, run_graph)
        except Exception as error:
            error.add_note(f"in the ONNX node {step.label.removeprefix('the node ')}")
            raise
        if any(slot != ABSENT for slot in step.outputs[len(results) :]):
            raise Unsupported(f"{step.label} has {len(step.outputs)} outputs, and vkfuse computes {len(results)}")
        for slot, result in zip(step.outputs, results, strict=False):
            if slot != ABSENT:
                values[slot] = vf.asarray(result) if isinstance(result, np.ndarray | np.generic) else result

    def _results(self, step: Step, values: Values, run_graph: RunGraph) -> Sequence[Any]:
        inputs = self.get(step.inputs, values)
        may_grow = step.operator not in shape_arithmetic.GROWING or step.outputs[0] in self.needed_on_host
        if step.on_host and may_grow and any(type(each) is Host for each in inputs):
            on_host = shape_arithmetic.apply(step.on_host, inputs, step.attributes)
            if on_host is not None:
                return on_host
        bodies = {
            name: _Body(graph, {slot: values[slot] for slot in graph.captured if slot in values}, run_graph)
            for name, graph in step.graphs.items()
        }
        moved = [_MOVES[place](each) for place, each in zip(step.places, inputs, strict=True)]
        results = step.function(*moved, **step.attributes, **bodies)
        return results if isinstance(results, tuple) else (results,)

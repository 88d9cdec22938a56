"""Runs a graph as few programs as it can.

A graph starts as one stage. If tracing it meets a step that needs Python in each call, because it reads a value, draws
random numbers or loops, the stage is cut there, and that step runs by itself from then on.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import vkfuse as vf
from vkfuse._core.tracing import tracing
from vkfuse.onnx._graph import Graph, Slot, Step
from vkfuse.onnx._operators.control import LOOPS
from vkfuse.onnx._operators.host import Value
from vkfuse.onnx._operators.layers import recurrent
from vkfuse.onnx._operators.layers.time_steps import MAX_WRITTEN_OUT
from vkfuse.onnx._programs.arguments import packed, unpacked
from vkfuse.onnx._programs.functions import Function, MustCut, Shared
from vkfuse.onnx._running.interpreter import Interpreter, Values


class _Stage(NamedTuple):
    """The steps up to `end`. Without a function it is one step that runs by itself."""

    end: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    # The values that no later stage needs.
    spent: tuple[Slot, ...]
    function: Function | None


def _is_loop(interpreter: Interpreter, step: Step, values: Values) -> bool:
    if step.operator not in recurrent.OPERATORS:
        return step.operator in LOOPS
    x: Any = interpreter.get(step.inputs[:1], values)[0]
    return len(x.shape) == 3 and x.shape[step.attributes.get("layout", 0)] > MAX_WRITTEN_OUT


def trace_steps(interpreter: Interpreter, steps: Sequence[Step], start: int, values: Values) -> None:
    """Adds their results to `values`. `start` is the number of the first."""
    tracer = tracing.get()
    assert tracer is not None

    def trace_branch(graph: Graph, given: Values) -> list[Value]:
        trace_steps(interpreter, graph.steps, 0, given)
        return interpreter.get(graph.outputs, given)

    for number, step in enumerate(steps, start):
        if not _is_loop(interpreter, step, values):
            with contextlib.suppress(vf.TracingError, MustCut):
                interpreter.run_step(step, values, trace_branch)
                if not tracer.has_steps:
                    continue
        raise MustCut(number)


class Stages:
    """Threads share it without a lock. At worst two of them cut the same stage."""

    def __init__(self, interpreter: Interpreter, shared: Shared) -> None:
        self._interpreter, self._shared = interpreter, shared
        # By the id of a graph, and the number of their first step.
        self._stages: dict[tuple[int, int], _Stage] = {}

    def run_graph(self, graph: Graph, values: Values) -> list[Value]:
        if list in map(type, values.values()):  # no program takes a sequence
            return self._interpreter.run_graph(graph, values)
        start = 0
        while start < len(graph.steps):
            stage = self._stages.get((id(graph), start)) or self._add(graph, start, len(graph.steps))
            arguments = [packed(values[slot]) for slot in stage.inputs] if stage.function else []
            try:
                call = stage.function.call_for(arguments) if stage.function else None
            except MustCut as cut:
                self._add(graph, cut.step, cut.step + 1, is_traced=False)
                if cut.step > start:
                    self._add(graph, start, cut.step)
                continue
            if call is None:
                for step in graph.steps[start : stage.end]:
                    self._interpreter.run_step(step, values, self.run_graph)
            else:
                values.update(zip(stage.outputs, map(unpacked, call.submit(arguments)), strict=True))
            del arguments  # or the run could not write over those that are spent
            for slot in stage.spent:
                values.pop(slot, None)
            start = stage.end
        return self._interpreter.get(graph.outputs, values)

    def _add(self, graph: Graph, start: int, end: int, *, is_traced: bool = True) -> _Stage:
        steps = graph.steps[start:end]
        made = dict.fromkeys(slot for step in steps for slot in step.outputs)
        read = dict.fromkeys(slot for step in steps for slot in step.reads())
        later = {*graph.outputs, *(slot for step in graph.steps[end:] for slot in step.reads())}
        constants = self._interpreter.constants
        inputs = tuple(slot for slot in read if slot not in made and slot not in constants)
        outputs = tuple(slot for slot in made if slot in later and slot not in constants)
        function = self._function(steps, start, inputs, outputs) if is_traced else None
        stage = _Stage(end, inputs, outputs, tuple(slot for slot in inputs if slot not in later), function)
        self._stages[id(graph), start] = stage
        return stage

    def _function(self, steps: Sequence[Step], start: int, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> Function:
        interpreter = self._interpreter

        def stage(*given: Any) -> list[Any]:
            trace_steps(interpreter, steps, start, values := dict(zip(inputs, map(unpacked, given), strict=True)))
            return [packed(values[slot]) for slot in outputs]

        # A slot is made by one step of one graph.
        return Function(self._shared, f"{len(steps)} steps from {steps[0].outputs}", lambda: stage)

"""Runs a graph as few programs as it can.

A graph starts as one stage. If tracing it meets a step that has to read a value, such as `NonZero`, the stage is cut
there, and that step runs by itself from then on.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import vkfuse as vf
from vkfuse._core.tracing import tracing
from vkfuse.onnx._graph import Graph, Slot, Step
from vkfuse.onnx._operators.control import LOOPS
from vkfuse.onnx._operators.host import Value
from vkfuse.onnx._programs.arguments import packed, unpacked
from vkfuse.onnx._programs.compiling import MAX_DERIVED_NBYTES
from vkfuse.onnx._programs.functions import Function, MustCut, Shared
from vkfuse.onnx._running.interpreter import Interpreter, Values


class _Stage(NamedTuple):
    """The steps up to `end`. Without a function it is one step that runs by itself."""

    end: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    # The values that no later stage needs.
    spent: tuple[Slot, ...]
    function: Callable[[list[Any]], list[Any]] | None


def _has_loop(step: Step) -> bool:
    return step.operator in LOOPS or any(_has_loop(x) for graph in step.graphs.values() for x in graph.steps)


def trace_steps(interpreter: Interpreter, steps: Sequence[Step], start: int, values: Values) -> None:
    """Adds their results to `values`. `start` is the number of the first."""
    for number, step in enumerate(steps, start):
        if not _has_loop(step):
            with contextlib.suppress(vf.TracingError):
                interpreter.run_step(step, values, interpreter.run_graph)
                continue
        raise MustCut(number)


class Stages:
    """Threads share it without a lock. At worst two of them cut the same stage."""

    def __init__(self, interpreter: Interpreter, shared: Shared) -> None:
        self._interpreter, self._shared = interpreter, shared
        # By the id of a graph, and the number of their first step.
        self._stages: dict[tuple[int, int], _Stage] = {}

    def run_graph(self, graph: Graph, values: Values) -> list[Value]:
        # Each length of a sequence would need a trace, and in a loop it often grows.
        if list in map(type, values.values()):
            return self._interpreter.run_graph(graph, values)
        start = 0
        while start < len(graph.steps):
            stage = self._stages.get((id(graph), start)) or self._add(graph, start, len(graph.steps))
            if stage.function is None:
                self._interpreter.run_step(graph.steps[start], values, self.run_graph)
            else:
                try:
                    results = stage.function([packed(values[slot]) for slot in stage.inputs])
                except MustCut as cut:
                    self._add(graph, cut.step, cut.step + 1, is_traced=False)
                    if cut.step > start:
                        self._add(graph, start, cut.step)
                    continue
                values.update(zip(stage.outputs, map(unpacked, results), strict=True))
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

    def _function(
        self, steps: Sequence[Step], start: int, inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> Callable[[list[Any]], list[Any]]:
        interpreter = self._interpreter

        # `jit` does not look into the closures of vkfuse's own functions, so a call checks only the weights.
        def stage(*given: Any) -> list[Any]:
            if (tracer := tracing.get()) is not None:
                tracer.max_derived_nbytes = MAX_DERIVED_NBYTES
            trace_steps(interpreter, steps, start, values := dict(zip(inputs, map(unpacked, given), strict=True)))
            return [packed(values[slot]) for slot in outputs]

        # A slot is made by one step of one graph.
        name = f"{len(steps)} steps from {steps[0].outputs}"
        programs, jitted = Function(self._shared, name, lambda: stage), vf.jit(stage)

        def run(arguments: list[Any]) -> list[Any]:
            call = None if list in map(type, arguments) else programs.call_for(arguments)
            return jitted(*arguments) if call is None else call.submit(arguments)

        return run

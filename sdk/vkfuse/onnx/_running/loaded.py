"""A model whose graph is in this process, which it has to be for tracing and for running it in parts."""

from collections.abc import Sequence
from typing import Any

from vkfuse.onnx._graph import Imported
from vkfuse.onnx._operators.host import Value
from vkfuse.onnx._programs.arguments import Argument, packed, unpacked
from vkfuse.onnx._programs.functions import Shared
from vkfuse.onnx._running.interpreter import Interpreter, Values
from vkfuse.onnx._running.stages import Stages, trace_steps


class Loaded:
    """There is an argument for each input. The input's name stands for its default."""

    def __init__(self, imported: Imported, shared: Shared) -> None:
        self._graph, self._defaults = imported.graph, imported.defaults
        self.step_count = len(imported.graph.steps)
        constants = imported.small | dict(zip(imported.once.outputs, shared.weights, strict=True))
        self._interpreter = Interpreter(constants, imported.needed_on_host)
        self._stages = Stages(self._interpreter, shared)

    def _values(self, arguments: Sequence[Argument]) -> Values:
        constants = self._interpreter.constants
        values = [constants[self._defaults[x]] if isinstance(x, str) else unpacked(x) for x in arguments]
        return dict(zip(self._graph.inputs, values, strict=True))

    def whole(self, *arguments: Argument) -> list[Any]:
        """The model as one function to trace."""
        trace_steps(self._interpreter, self._graph.steps, 0, values := self._values(arguments))
        return list(map(packed, self._interpreter.get(self._graph.outputs, values)))

    def record(self, arguments: Sequence[Argument]) -> list[Value]:
        """The outputs as lazy arrays."""
        return self._interpreter.run_graph(self._graph, self._values(arguments))

    def submit(self, arguments: Sequence[Argument]) -> list[Value]:
        """The outputs, which the daemon has been asked to compute."""
        return self._stages.run_graph(self._graph, self._values(arguments))

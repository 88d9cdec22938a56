"""Writes an ONNX graph node by node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.data import Values

Shape = Sequence[int | str]


class Writer:
    """Values are names. As in PyTorch's exports, each use of a number or a length has nodes of its own."""

    def __init__(self, opset: int, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self.element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self._opset = opset
        self._model = helper.make_model_gen_version(
            helper.make_graph([], "main_graph", [], []), opset_imports=[helper.make_opsetid("", opset)]
        )
        self._graph = self._model.graph

    def _described(self, name: str, shape: Shape, dtype: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    def input(self, name: str, shape: Shape, dtype: Any = None) -> str:
        self._graph.input.append(self._described(name, shape, dtype or self.dtype))
        return name

    def weight(self, values: Values) -> str:
        name = f"weight_{len(self._graph.initializer)}"
        values = np.ascontiguousarray(values, self.dtype if values.dtype.kind == "f" else None)
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        self._graph.initializer.add(name=name, dims=values.shape, data_type=kind, raw_data=values.tobytes())
        return name

    def _operand(self, given: Any) -> str:
        if isinstance(given, str):
            return given
        values = np.array(given, self.dtype if isinstance(given, float) else np.int64)
        return self.node("Constant", value=numpy_helper.from_array(values))

    def nodes(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        """A node with `count` outputs. An operand may be a float, an int or a list of ints."""
        inputs = list(map(self._operand, operands))
        outputs = [f"{operator}_{len(self._graph.node)}_{each}" for each in range(count)]
        self._graph.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.nodes(1, operator, *operands, **attributes)[0]

    def length(self, x: str, axis: int) -> str:
        return self.node("Gather", self.node("Shape", x), axis, axis=0)

    def unsqueeze(self, x: str, axis: int = 0) -> str:
        return self.node("Unsqueeze", x, axes=[axis]) if self._opset < 13 else self.node("Unsqueeze", x, [axis])

    def reshape(self, x: str, *lengths: str | int) -> str:
        parts = [self.unsqueeze(each) if isinstance(each, str) else [each] for each in lengths]
        return self.node("Reshape", x, self.node("Concat", *parts, axis=0))

    def finished(self, outputs: Mapping[str, tuple[str, Shape]]) -> bytes:
        """`outputs` has, by its public name, each one's value and shape."""
        names = {value: name for name, (value, _) in outputs.items()}
        for node in self._graph.node:
            for values in node.input, node.output:
                values[:] = [names.get(each, each) for each in values]
        self._graph.output.extend(self._described(name, shape, self.dtype) for name, (_, shape) in outputs.items())
        return bytes(self._model.SerializeToString())

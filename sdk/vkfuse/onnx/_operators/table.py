"""All operators that have a function."""

from vkfuse.onnx._operators import control, layers, measures, tensors
from vkfuse.onnx._operators.values import Operators

OPERATORS: Operators = tensors.OPERATORS | layers.OPERATORS | control.OPERATORS | measures.OPERATORS

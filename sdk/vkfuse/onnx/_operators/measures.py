"""Operators that need no element of their input, and so never wait: shapes, sizes and optionals."""

import math
from typing import Any

import numpy as np

from vkfuse.onnx._operators.host import Host, Value, of_numbers
from vkfuse.onnx._operators.values import Operators, Unmoved
from vkfuse_plan.dtypes import BOOL


def shape(data: Unmoved, *, start: int = 0, end: int | None = None) -> Host:
    lengths = data.shape[start:end]
    return of_numbers(lengths, [len(lengths)])


def size(data: Unmoved) -> Host:
    return of_numbers([math.prod(data.shape)], ())


def optional(element: Unmoved = None, *, type: Any = None) -> Value:
    found: Value = element
    return found


def optional_has_element(given: Unmoved = None) -> Host:
    return Host(np.asarray(given is not None), BOOL)


def optional_get_element(given: Unmoved) -> Value:
    if given is None:
        raise ValueError("OptionalGetElement: the optional has no element")
    return optional(given)


OPERATORS: Operators = {
    "Shape": {1: shape},
    "Size": {1: size},
    "Optional": {15: optional},
    "OptionalHasElement": {15: optional_has_element},
    "OptionalGetElement": {15: optional_get_element},
}

"""The operators on tensors: all numeric ones that are not a network's layers."""

from vkfuse.onnx._operators.tensors import (
    arithmetic,
    casts,
    creation,
    gathers,
    ngrams,
    ordering,
    padding,
    products,
    random,
    reductions,
    scans,
    scatters,
    sequences,
    shapes,
    signals,
    slices,
    suppression,
)  # fmt: skip
from vkfuse.onnx._operators.values import Operators

_MODULES = (
    arithmetic, casts, creation, gathers, ngrams, ordering, padding, products, random, reductions, scans, scatters,
    sequences, shapes, signals, slices, suppression,
)  # fmt: skip
OPERATORS: Operators = {name: versions for module in _MODULES for name, versions in module.OPERATORS.items()}

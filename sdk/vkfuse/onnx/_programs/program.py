"""A function as data: its plan, and where a call's arrays, scalars, sizes and results come from."""

from typing import Literal, TypeAlias

from msgspec import Struct

from vkfuse.onnx._programs.formulas import Formulas, Register
from vkfuse.onnx._resident import Tensor
from vkfuse_plan.dtypes import DType
from vkfuse_plan.size_classes import Case

# An array, by its number among those of its kind. An output's is its slot in the plan.
Source: TypeAlias = tuple[Literal["argument", "weight", "constant", "output"], int]


class _Data(Struct, frozen=True, array_like=True):
    pass


class ArrayResult(_Data, frozen=True, tag="array"):
    # None if it has no elements.
    source: Source | None
    dtype: DType
    shape: tuple[Register, ...]


class IntegersResult(_Data, frozen=True, tag="integers"):
    code: str
    shape: tuple[int, ...]
    numbers: tuple[Register, ...]


class SequenceResult(_Data, frozen=True, tag="sequence"):
    items: list[ArrayResult]


Result: TypeAlias = ArrayResult | IntegersResult | SequenceResult | None


class Plan(_Data, frozen=True):
    """`Planned`, with registers for its symbols."""

    encoded: bytes
    # Encoded too, since they take far more memory once decoded, and a process may never use this class.
    gaps: bytes
    sizes: tuple[Register, ...]
    overwritable: tuple[int, ...]
    # A float there is the value itself.
    conditions: tuple[tuple[int, Register | float, bool], ...]
    inputs: list[Source]
    scalars: list[tuple[DType, Register | bytes]]


class Program(_Data, frozen=True):
    # The case that it was traced for.
    example: Case
    formulas: Formulas
    # None if there is nothing to compute.
    plan: Plan | None
    results: list[Result]
    # None if they are too large for a record, so that no other process can run it.
    constants: list[Tensor] | None

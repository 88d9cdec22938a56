"""What an operator's signature can say about its inputs.

An operator is a plain function. Its inputs are positional, with None for one that is left out, and its attributes are
keyword-only under ONNX's names. An attribute that the signature lacks, or a value outside a `Literal`, is refused when
the model is opened. A function that takes `output_count` is told how many outputs the node has.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from numpy.typing import NDArray

from vkfuse_plan import dtypes
from vkfuse_plan.dtypes import DType

ON_HOST, AS_IT_IS = "on the host", "as it is"
# An input whose values the operator needs, such as a shape. Any other is a `vf.Array`, or a list of them.
# While a model is traced on symbols, one that is made of lengths has the dtype `object`. Read it with `integers`,
# `tolist` or `item`: `int`, `astype` and `range` are right too, but cost a new trace for each length.
Known: TypeAlias = Annotated[NDArray[Any], ON_HOST]
# An input that is only measured or handed on, and so stays on the host if it is there.
Unmoved: TypeAlias = Annotated[Any, AS_IT_IS]
# By the operator's name, with its domain in front unless that is the default, and by the opset since which it holds.
Operators: TypeAlias = dict[str, dict[int, Callable[..., Any]]]

# By their numbers in `TensorProto.DataType`.
ELEMENT_TYPES: dict[int, dtypes.DTypeName] = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
}  # fmt: skip


class Unsupported(NotImplementedError):
    """The model is valid, but needs something that vkfuse does not have."""


def integers(values: Known) -> tuple[int, ...]:
    """All its elements. Symbols among them stay symbols."""
    return tuple(values.ravel().tolist())


def dtype_of(element_type: int) -> DType:
    if element_type not in ELEMENT_TYPES:
        raise Unsupported(f"the element type {element_type} of TensorProto.DataType is not supported")
    return dtypes.DTYPES[ELEMENT_TYPES[element_type]]

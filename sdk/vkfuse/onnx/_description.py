"""All that a process needs to know of a model besides its weights, as one record."""

from msgspec import Struct

from vkfuse.onnx._graph import Slot
from vkfuse.onnx._metadata import ModelMetadata
from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._resident import Tensor
from vkfuse_plan.dtypes import DType


class Input(Struct, frozen=True):
    declared: Declared
    has_default: bool
    is_needed_on_host: bool


class Skeleton(Struct, frozen=True):
    """The file without its weights. The graph can be imported from this, whatever has become of the file."""

    proto: bytes
    types: list[tuple[DType, tuple[int, ...]]]
    # By their numbers, the few weights whose values the importer needs, such as attributes.
    values: dict[int, Tensor]
    # Those that the resident weights belong in.
    slots: tuple[Slot, ...]


class Description(Struct, frozen=True):
    metadata: ModelMetadata
    inputs: dict[str, Input]
    outputs: list[tuple[str, Declared]]
    skeleton: Skeleton

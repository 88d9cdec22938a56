"""Reads what a model says about itself and the types of its values."""

import onnx

from vkfuse.onnx._metadata import ModelMetadata
from vkfuse.onnx._operators.declared import Declared
from vkfuse.onnx._operators.values import ELEMENT_TYPES, dtype_of


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    custom = {each.key: each.value for each in model.metadata_props}
    graph = model.graph
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, model.model_version, custom
    )


def _element_name(number: int) -> str:
    return (
        onnx.TensorProto.DataType.Name(number).lower() if number in onnx.TensorProto.DataType.values() else str(number)
    )


def _length(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = str(dim.dim_param)
    return name if name and not name.startswith("unk__") else None  # such names are made up by inference


def declared_of(kind: onnx.TypeProto) -> Declared:
    if kind.HasField("optional_type"):
        inner = declared_of(kind.optional_type.elem_type)
        return inner._replace(text=f"optional({inner.text})", is_optional=True)
    if kind.HasField("sequence_type"):
        inner = declared_of(kind.sequence_type.elem_type)
        return inner._replace(text=f"seq({inner.text})", is_sequence=True)
    if (number := kind.tensor_type.elem_type) not in ELEMENT_TYPES:
        return Declared()
    shape = tuple(map(_length, kind.tensor_type.shape.dim)) if kind.tensor_type.HasField("shape") else None
    return Declared(f"tensor({_element_name(number)})", dtype_of(number), shape)


def unsupported_in(kind: onnx.TypeProto) -> str | None:
    """What vkfuse lacks for values of this type."""
    if (which := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        return unsupported_in(getattr(kind, which).elem_type)
    if which not in ("tensor_type", None):
        return f"type {which.removesuffix('_type')}"
    number = kind.tensor_type.elem_type
    return f"type {_element_name(number)}" if number and number not in ELEMENT_TYPES else None

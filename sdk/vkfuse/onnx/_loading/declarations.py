"""Reads what a model says about itself and the types of its values."""

from collections.abc import Collection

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


def names_of_lengths(graph: onnx.GraphProto) -> set[str]:
    return {dim.dim_param for each in (*graph.input, *graph.output) for dim in each.type.tensor_type.shape.dim}


def _length(dim: onnx.TensorShapeProto.Dimension, own_names: Collection[str]) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = str(dim.dim_param)
    return name if name and (name in own_names or not name.startswith("unk__")) else None


def declared_of(kind: onnx.TypeProto, own_names: Collection[str] = ()) -> Declared:
    """Inference makes up names for lengths, which are left out unless the file has them too."""
    if kind.HasField("optional_type"):
        inner = declared_of(kind.optional_type.elem_type, own_names)
        return inner._replace(text=f"optional({inner.text})", is_optional=True)
    if kind.HasField("sequence_type"):
        inner = declared_of(kind.sequence_type.elem_type, own_names)
        return inner._replace(text=f"seq({inner.text})", is_sequence=True)
    if (number := kind.tensor_type.elem_type) not in ELEMENT_TYPES:
        return Declared()
    shape = tuple(_length(dim, own_names) for dim in kind.tensor_type.shape.dim)
    return Declared(
        f"tensor({_element_name(number)})", dtype_of(number), shape if kind.tensor_type.HasField("shape") else None
    )


def unsupported_in(kind: onnx.TypeProto) -> str | None:
    """What vkfuse lacks for values of this type."""
    if (which := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        return unsupported_in(getattr(kind, which).elem_type)
    if which not in ("tensor_type", None):
        return f"type {which.removesuffix('_type')}"
    number = kind.tensor_type.elem_type
    return f"type {_element_name(number)}" if number and number not in ELEMENT_TYPES else None

"""What a session tells about its model, under ONNX Runtime's names."""

from dataclasses import dataclass

import onnx


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A length is a number, a name, or None if the model says nothing about it."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    custom = {each.key: each.value for each in model.metadata_props}
    graph = model.graph
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, model.model_version, custom
    )
